"""Decides when a run is saved: every so often, at its end, and when it is told to stop."""

import contextlib
import signal
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets._files import PathLike
from jaxnets.training._folder import Folder
from jaxnets.training._placement import Placement
from jaxnets.training._plan import Plan
from jaxnets.training._run import Run

_CONFER_SECONDS = 1.0  # processes must act at the same step, and agreeing stalls their devices


class Keeper:
    """With no folder it only checks, and signals keep their usual meaning."""

    def __init__(
        self, folder: PathLike | None, seconds: float, plan: Plan, placement: Placement
    ) -> None:
        if not (isinstance(seconds, int | float | np.number) and seconds >= 0):
            raise InputError(f"checkpoint_seconds: expected 0 or more, got {seconds!r}")
        self._folder = None if folder is None else Folder(Path(folder), plan, placement.writes)
        self._seconds, self._plan, self._placement = seconds, plan, placement
        self._last_save = self._last_talk = time.monotonic()
        self._gap = self._countdown = 1  # in calls of `pause`
        self._signals: list[int] = []

    @contextlib.contextmanager
    def keeping(self, resume: bool) -> Iterator[Run | None]:
        """Yields the run to go on with, if there is one."""
        if self._folder is None:
            if resume:
                raise InputError("resume needs the folder of the run; pass folder=...")
            yield self._agreed(None)
            return
        with contextlib.closing(self._folder):
            with self._placement.together():
                run = self._folder.open(resume)
            try:
                with self._deferring_signals():
                    yield self._agreed(run)
            except FloatingPointError as error:
                error.args = (f"{error}{self._folder.kept()}",)
                raise

    def pause(self, run: Run, last: bool = False) -> None:
        """Call where `run` is whole. Logs, saves if it is time, and raises if told to stop."""
        self._countdown -= 1
        if self._folder is None or (self._countdown and not last):
            return
        due = time.monotonic() - self._last_save >= self._seconds
        stop, save, self._gap = self._placement.most(bool(self._signals), due, self._next_gap())
        # A run that ends before its first checkpoint is as quick to repeat as a lost stretch is.
        save = stop or save or (last and self._folder.saved is not None)
        with self._placement.together():
            self._folder.log(run)
            if save:
                self._folder.save(run)
                self._last_save = time.monotonic()
        self._countdown, self._last_talk = self._gap, time.monotonic()
        if stop:
            if self._placement.writes and run.step:
                notice(f"Saved step {run.step:,} in {self._folder.checkpoint}; resume to go on.")
            raise KeyboardInterrupt

    def _next_gap(self) -> int:
        if not self._placement.shared:
            return 1
        each = max(time.monotonic() - self._last_talk, 1e-9) / self._gap
        return max(1, min(int(min(_CONFER_SECONDS, self._seconds) / each), 2 * self._gap))

    def _agreed(self, run: Run | None) -> Run | None:
        """Processes that start from different places would train nonsense, or wait for ever."""
        if self._placement.shared:
            plan = self._plan
            sizes = len(plan.data), len(plan.validation or ()), plan.batch_size, plan.steps
            start = [*sizes, *np.asarray(jax.random.key_data(plan.key)), run.step if run else 0]
            mark = zlib.crc32(np.array(start, np.int64).tobytes()) >> 1
            if sum(self._placement.most(mark, -mark)):
                raise InputError(
                    "the processes differ in their data, settings, key or checkpoint; give all the "
                    "same arguments, and a folder on a file system that they share"
                )
        return run

    @contextlib.contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """A step consumes its arrays, so an exception in the middle would leave none to save."""

        def defer(number: int, frame: Any) -> None:
            if number == signal.SIGINT and number in self._signals:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            self._signals.append(number)

        on_main = threading.current_thread() is threading.main_thread()
        wanted = (signal.SIGINT, signal.SIGTERM) if on_main else ()
        before = {
            n: signal.signal(n, defer) for n in wanted if signal.getsignal(n) != signal.SIG_IGN
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._signals:  # after the last pause
            raise KeyboardInterrupt
