"""How a command ends: a mistake or Ctrl-C gives one line and an exit status, not a traceback."""

import argparse
import atexit
import contextlib
import functools
import gc
import io
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn, ParamSpec

import numpy as np

from jaxnets import kernels
from jaxnets._errors import InputError, notice, printable
from jaxnets._interrupts import interruptible, raising_keyboard_interrupt
from jaxnets_kernels import attend

P = ParamSpec("P")
_HELD: ContextVar[contextlib.ExitStack | None] = ContextVar("held", default=None)


def hold(resource: contextlib.AbstractContextManager[Any]) -> None:
    """Enters `resource` until the running `command` ends. With none running, it exits at once."""
    with contextlib.ExitStack() as briefly:
        (_HELD.get() or briefly).enter_context(resource)


def program() -> str:
    """What to type to run this installation's `jaxnets`, even outside its environment."""
    script = Path(sys.executable).with_name("jaxnets")
    if (found := shutil.which("jaxnets")) and (Path(found) == script or not script.exists()):
        return "jaxnets"
    if script.exists():
        here = script.parent.parent.parent == Path.cwd()
        return shlex.quote(str(script.relative_to(Path.cwd()) if here else script))
    return f"{shlex.quote(sys.executable)} -m jaxnets"


def _fail(message: str, status: int = 2) -> NoReturn:
    notice(printable(message))
    sys.exit(status)


def _backend_fault() -> str | None:
    """Says why the back end that JAXNETS_BACKEND names cannot run, or None if it can."""
    if name := os.environ.get("JAXNETS_BACKEND"):
        try:
            # Every back end has one of these two ops.
            probe = np.zeros((2, 8), np.float16)
            attend(probe, probe, probe, heads=1), kernels.softmax(probe)
        except ValueError as error:
            reason = str(error).partition(". Use ")[0]
            return f"JAXNETS_BACKEND={name} cannot be used ({reason}); unset it"
    return None


class Parser(argparse.ArgumentParser):
    """An `argparse.ArgumentParser` that reports a mistake in one line, and takes no abbreviations.

    `prog` is how the script is run, such as `"python train.py"`; `settings` go to argparse.
    """

    def __init__(self, prog: str, **settings: Any) -> None:
        # An abbreviation that works today would stop working when an option is added.
        super().__init__(prog, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        """Prints the message on standard error, and exits with status 2."""
        _fail(f"error: {message}; see {self.prog} --help")


def command(function: Callable[P, None]) -> Callable[P, None]:
    """Decorates a script's `main`: mistakes and Ctrl-C end it with one line, not a traceback.

    A mistake is a `jn.InputError` or an `OSError`, and gives exit status 2. Ctrl-C gives 130. The
    function keeps its arguments.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        atexit.register(gc.freeze)  # skips the garbage collection at exit, which JAX makes slow
        try:
            with raising_keyboard_interrupt(), contextlib.ExitStack() as held:
                held.callback(_HELD.reset, _HELD.set(held))
                interruptible(function)(*args, **kwargs)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`; Python would complain again on its way out
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except (InputError, FloatingPointError) as error:
            _fail(f"error: {error}")
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            _fail(f"error: {place}{error.strerror or error}")
        except ValueError:
            if fault := _backend_fault():
                _fail(f"error: {fault}")
            raise
        except KeyboardInterrupt:
            _fail("Interrupted.", 130)

    return wrapper
