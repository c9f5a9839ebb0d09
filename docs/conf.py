"""Sphinx's settings for `make docs`."""

from typing import Any

import jaxnets

project, release = "jaxnets", jaxnets.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = f"jaxnets {release}"
html_show_copyright = False
myst_heading_anchors = 3  # so that links to a section are written as they are for GitHub

default_role = "code"  # docstrings mark code with single backticks, as Markdown does
add_module_names = False
autodoc_default_options = {"members": True, "special-members": "__call__, __getitem__"}
autodoc_inherit_docstrings = False  # `init` and `apply` are described once, under `Layer`
autodoc_typehints = "none"  # most are `Any` or `Array`, and the docstrings give the shapes
maximum_signature_line_length = 100
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def _is_tuple_field(app: Any, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """A named tuple describes its fields in its own docstring, so their made-up ones are hidden."""
    return (member.__doc__ or "").startswith("Alias for field number") or None


def _without_internal_constructor(app: Any, what: str, name: str, *details: Any) -> Any:
    """A class that needs private arguments is made by its class methods, so they are not shown."""
    *_, signature, returned = details
    return ("", returned) if what == "class" and ", _" in (signature or "") else None


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", _without_internal_constructor)
    app.connect("autodoc-skip-member", _is_tuple_field)
