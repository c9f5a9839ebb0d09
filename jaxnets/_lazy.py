"""Keeps importing quick, and safe to interrupt."""

import contextlib
import gc
import importlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any


def let_ctrl_c_end_the_command() -> None:
    """If this process is the `jaxnets` command, Ctrl-C ends it at once until `cli.command` runs.

    Python imports the package, and so JAX, before any of the command's own code. Any other program
    that imports jaxnets keeps its usual KeyboardInterrupt.
    """
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module that it was asked to run
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    is_ours = program == "jaxnets" or program.endswith("bin/jaxnets")
    if is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with contextlib.suppress(ValueError):  # only the main thread may set a handler
            signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def without_collecting(*, leaves_garbage: bool = False) -> Iterator[None]:
    """Pauses the garbage collector, whose scans add a tenth to importing JAX or reading a table.

    The objects that the block made then count as long-lived, unless it `leaves_garbage`.
    """
    if not gc.isenabled() or gc.get_freeze_count():  # the program manages its own collector
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not leaves_garbage:
            gc.freeze()  # freezing and unfreezing moves them to the oldest generation, with no scan
            gc.unfreeze()
        gc.enable()


def on_first_use(
    package: str, **homes: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns a `__getattr__` and a `__dir__` with which a package imports names on first use.

    The package should import the same names under `TYPE_CHECKING`, for editors and mypy.

    Args:
        package: The package's `__name__`.
        homes: For each name, the submodule that holds it; for a submodule, its own name.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return find, lambda: list(sys.modules[package].__all__)
