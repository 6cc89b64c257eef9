"""Sphinx's settings. Build with: sphinx-build docs build/docs"""

import re

from sphinx.application import Sphinx

import rashomon_rep

project = "rashomon_rep"
release = rashomon_rep.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

# Formulas and links to headings, as GitHub reads them.
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4

autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseException, OSError, tuple, Backend",
}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False


def _skip_scikit_learn_members(
    app: Sphinx, what: str, name: str, member: object, skip: bool, options: object
) -> bool | None:
    is_inherited = str(getattr(member, "__module__", "")).startswith("sklearn.")
    return True if is_inherited or re.fullmatch(r"set_\w+_request", name) else None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", _skip_scikit_learn_members)
