"""Makes Ctrl-C stop a call, even where Python or a library would lose it."""

import _thread
import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _InterruptWhenFreed:
    # A built-in, since any Python code that ran here would itself get the interrupt, and lose it.
    __del__ = _thread.interrupt_main


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a long call, so that a Ctrl-C that lands in a callback still stops it.

    Python ignores an exception in a finaliser or in a callback of the garbage collector. JAX has
    such a callback, which is often the first Python code to run after a long native call.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        usual = sys.unraisablehook

        def hook(ignored: Any) -> object:
            # Python frees a hook's result at once, which repeats the interrupt outside the hook.
            return (
                _InterruptWhenFreed() if ignored.exc_type is KeyboardInterrupt else usual(ignored)
            )

        sys.unraisablehook = hook
        try:
            return function(*args, **kwargs)
        finally:
            sys.unraisablehook = usual

    return wrapper


@contextlib.contextmanager
def raising_keyboard_interrupt() -> Iterator[None]:
    """Makes Ctrl-C leave the block as KeyboardInterrupt, unless the program handles or ignores it.

    An extension module that is interrupted while it loads raises ImportError or the like instead.
    """
    before, is_interrupted = signal.getsignal(signal.SIGINT), False
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or before not in (signal.SIG_DFL, signal.default_int_handler):
        yield
        return

    def interrupt(*_: Any) -> NoReturn:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if is_interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, before)
