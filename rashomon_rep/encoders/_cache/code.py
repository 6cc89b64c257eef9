"""Describes the user's code independently of the Python version."""

import ast
import dis
import functools
import linecache
import sys
import sysconfig
import types
from collections.abc import Iterator

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_library_code(code: type | types.FunctionType | types.ModuleType) -> bool:
    """Whether a class, function or module comes from an installed package, not from the user."""
    name = code.__name__ if isinstance(code, types.ModuleType) else code.__module__ or ""
    package = sys.modules.get(name.partition(".")[0])
    if package is None or package.__name__ == "__main__":
        return False
    file = getattr(package, "__file__", None)
    is_installed = (
        file.startswith(_LIBRARY_DIRECTORIES) if file else not hasattr(package, "__path__")
    )
    return is_installed or package.__name__ in ("rashomon_rep", "torch")


def read_source(code: types.CodeType) -> str | types.CodeType:
    """Return a function's source without comments or layout, or ``code`` if that is unavailable."""
    linecache.checkcache(code.co_filename)
    functions = _index_functions("".join(linecache.getlines(code.co_filename)))
    nodes = functions.get((code.co_name, code.co_firstlineno), [])
    return ast.unparse(nodes[0]) if len(nodes) == 1 else code


@functools.lru_cache(16)
def _index_functions(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """Return the functions of a file by name and first line."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file was edited after it was imported.
        return {}
    functions: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            functions.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first_line = (node.decorator_list[0] if node.decorator_list else node).lineno
            functions.setdefault((node.name, first_line), []).append(node)
    return functions


def list_read_names(code: types.CodeType) -> list[str]:
    """Return the non-local names that ``code`` reads, except containers that it only writes to."""
    return sorted(set(_find_read_names(code)))


def _find_read_names(code: types.CodeType) -> Iterator[str]:
    instructions = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    padded = [*instructions, instructions[-1]]
    for first, second, third in zip(padded, padded[1:], padded[2:], strict=False):
        if first.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            if second.opname == "LOAD_ATTR":
                is_write_only = second.argval == "append"
            else:
                is_write_only = second.opname.startswith("LOAD_") and third.opname == "STORE_SUBSCR"
            if not is_write_only:
                yield first.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _find_read_names(constant)
