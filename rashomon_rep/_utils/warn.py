"""Warnings that point at the user's call."""

import os
import warnings
from pathlib import Path

_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Attribute the warning to the first frame outside this package, at any call depth."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PREFIX,))
