"""The code in the README, the manual and the docstrings runs, and their links resolve."""

import doctest
import importlib
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import rashomon_rep
from rashomon_rep.encoders import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def read_text(page):
    return page.read_text(encoding="utf-8")


def find_python_blocks(text):
    """Yield each block's code, padded so that a traceback gives the line of the page."""
    for block in PYTHON_BLOCK.finditer(text):
        indent, code = block.groups()
        lines = [line.removeprefix(indent) for line in code.splitlines(keepends=True)]
        yield "\n" * text.count("\n", 0, block.start(2)) + "".join(lines)


def find_pages_with_code():
    for page in PAGES:
        if PYTHON_BLOCK.search(text := read_text(page)):
            marks = [pytest.mark.download] if "<!-- needs downloads -->" in text else []
            yield pytest.param(page, marks=marks, id=page.name)


def find_modules_with_examples():
    package = Path(rashomon_rep.__file__).parent
    for path in sorted(package.rglob("*.py")):
        if ">>> " in read_text(path):
            parts = path.relative_to(package.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__")


@pytest.fixture
def isolated_directory(tmp_path, monkeypatch):
    """Run in an empty directory, and restore the global state that a page changes."""
    plt.switch_backend("Agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_specs", dict(registry._specs))
    monkeypatch.setattr(plt, "show", lambda: None)
    settings = rashomon_rep.get_config()
    yield
    rashomon_rep.set_config(**settings)
    plt.close("all")


def test_blocks_are_found_with_their_line_numbers():
    text = "# A\n```sh\nls\n```\n- item\n  ```python\n  if a:\n      b\n  ```\n```python\nc\n```"
    assert list(find_python_blocks(text)) == ["\n" * 6 + "if a:\n    b\n", "\n" * 10 + "c\n"]


@pytest.mark.usefixtures("isolated_directory")
@pytest.mark.parametrize("page", list(find_pages_with_code()))
def test_page_code_runs(page):
    namespace = {"__name__": "__main__"}
    for code in find_python_blocks(read_text(page)):
        exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.usefixtures("isolated_directory")
@pytest.mark.parametrize("name", list(find_modules_with_examples()))
def test_docstring_examples_pass(name):
    module = importlib.import_module(name)
    # An example's namespace holds only the documented object and NumPy.
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    tests = [test for test in doctest.DocTestFinder().find(module) if test.examples]
    assert tests
    for test in tests:
        documented = test.name.removeprefix(f"{name}.").split(".")[0]
        test.globs = {documented: getattr(module, documented, None), "np": np}
        assert not runner.run(test).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`.*?`", "", read_text(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
