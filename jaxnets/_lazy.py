"""Keeps importing quick."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """JAX makes 100,000 lasting objects, and looking among them for garbage adds a tenth to it."""
    if not gc.isenabled() or gc.get_freeze_count():  # the program manages its own collector
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # these two move them to the oldest generation, unexamined
        gc.unfreeze()
        gc.enable()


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
