"""Lets a package export a name without importing it until it is used."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def on_first_use(
    package: str, **homes: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Import the same names under `TYPE_CHECKING`.

    Args:
        package: Its `__name__`.
        homes: For each name, the submodule that holds it; for a submodule, its own name.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return find, lambda: list(sys.modules[package].__all__)
