"""Imports of libraries that come with an extra."""

import importlib
from types import ModuleType


def import_optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"The module {error.name or module} is missing, and comes with the {extra!r} extra. "
            f'In your clone of rashomon_rep, run: pip install ".[{extra}]"'
        ) from error
