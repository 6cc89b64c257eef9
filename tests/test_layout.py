"""The package's layers, and what importing it costs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import rashomon_rep

PACKAGE = Path(rashomon_rep.__file__).parent

# Top to bottom. A package imports only from lower lines, and from itself.
LAYERS = [
    ("__init__",),
    ("plot", "persistence"),
    ("selective", "comparison"),
    ("calibration", "detection"),
    ("_evidence", "regression"),
    ("agreement",),
    ("neighbors", "encoders"),
    ("metrics",),
    ("_classifier",),
    ("views",),
    ("_utils",),
]
DEPTHS = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}


def find_imports(source):
    """Return the path, below rashomon_rep, of each name that ``source`` imports from it."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    paths = [tuple(name.split(".")[1:]) for name in names if name.split(".")[0] == "rashomon_rep"]
    # Any other name is one that the top level re-exports.
    return {path if path and path[0] in DEPTHS else ("__init__", *path) for path in paths}


def is_private(path):
    """Whether ``path`` has an underscore name, or bypasses a private package's ``__init__.py``."""
    package, *names = path
    if package in ("_utils", "_classifier", "_evidence"):
        return len(names) != 1 or (PACKAGE / package / f"{names[0]}.py").exists()
    return any(name.startswith("_") and name != "__version__" for name in names)


@pytest.fixture(scope="module")
def imports_between_packages():
    return [
        (file.relative_to(PACKAGE), package, path)
        for file in PACKAGE.rglob("*.py")
        for package in [file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for path in find_imports(file.read_text(encoding="utf-8"))
        if path[0] != package
    ]


def test_every_form_of_import_is_found():
    source = """
import numpy, rashomon_rep.plot.matrix
from rashomon_rep import Views, metrics
def import_late():
    from rashomon_rep._utils import to_numpy
"""
    expected = {("plot", "matrix"), ("__init__", "Views"), ("metrics",), ("_utils", "to_numpy")}
    assert find_imports(source) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("neighbors._cpu.tiles", True),
        ("neighbors.pool._MATCH_DISTANCE", True),
        ("_utils.arrays", True),
        ("_utils.arrays.to_numpy", True),
        ("_utils.to_numpy", False),
        ("neighbors.pool.Pool", False),
    ],
)
def test_private_imports_are_recognized(name, expected):
    assert is_private(name.split(".")) == expected


def test_top_level_has_only_the_listed_packages():
    entries = [*PACKAGE.glob("*.py"), *(file.parent for file in PACKAGE.glob("*/__init__.py"))]
    assert {entry.stem for entry in entries} == DEPTHS.keys()


def test_imports_point_down(imports_between_packages):
    assert not [
        (file, path)
        for file, package, path in imports_between_packages
        if DEPTHS[path[0]] <= DEPTHS[package]
    ]


def test_no_package_imports_the_private_modules_of_another(imports_between_packages):
    assert not [(file, path) for file, _, path in imports_between_packages if is_private(path)]


@pytest.fixture(scope="module")
def loaded_by_import():
    public = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    code = f"import sys, rashomon_rep.{', rashomon_rep.'.join(public)}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize(
    "library", ["torch", "numba", "faiss", "matplotlib", "dask", "skops", "PIL", "transformers"]
)
def test_importing_the_public_packages_loads_no_heavy_library(library, loaded_by_import):
    assert "rashomon_rep.encoders" in loaded_by_import
    assert library not in loaded_by_import
