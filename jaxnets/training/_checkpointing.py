"""Checkpoints: their file, the folder that holds it and the log, and when to save."""

import contextlib
import functools
import json
import math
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
from jaxnets._io import PathLike
from jaxnets._io.writing import remove_drafts
from jaxnets._model_file import CHECKPOINT_VERSION, reading, remove_unused_shards, write_together
from jaxnets._processes import Processes
from jaxnets._runs import CHECKPOINT, LOG, Holder, locked
from jaxnets.training._data import Shuffled
from jaxnets.training._earlier import Corrections, compare_with_earlier, with_earlier_defaults
from jaxnets.training._fingerprint import differences, fingerprint, only_longer
from jaxnets.training._metrics import Tally
from jaxnets.training._placement import Placement
from jaxnets.training._run import Best, FitConfig, Run
from jaxnets.training._state import as_trees, describe_or_none, from_trees

_MOST_DIFFERENCES = 6
_PLAIN_FIELDS = "step", "history", "timings", "stale"  # of a `Run`, saved as JSON


def _save(
    path: Path, run: Run, config: FitConfig, settings: dict[str, Any], processes: Processes
) -> None:
    trees = as_trees(run.training) | {"best": run.best and run.best._asdict()}
    progress = {name: getattr(run, name) for name in _PLAIN_FIELDS}
    progress |= {"rooms": run.capacities, "tally": run.tally.rows(), "position": run.position}
    training = {"format": CHECKPOINT_VERSION, "settings": settings, **progress}
    entries = {"metadata": {"step": run.step}, "training": training}
    write_together(processes, path, describe_or_none(config.trainer._model), trees, **entries)


def _load(
    path: Path, config: FitConfig, settings: dict[str, Any], shardings: Any
) -> tuple[Run, Corrections]:
    with reading(path) as (header, _):
        if "training" not in header:
            raise InputError("it is a model file or a Trainer's state, not a checkpoint of fit")
        saved = header["training"]
        began = with_earlier_defaults(saved["settings"])
    # This runs a user's functions, whose errors are not the file's.
    settings, corrections = compare_with_earlier(began, settings, config)
    with reading(path) as (header, tree):
        if not only_longer(began, settings, config):
            _refuse(list(differences(began, settings)))
        training = from_trees(tree, header, config.shapes, shardings, corrections.newly_frozen)
        best = tree("best", shardings and {"params": shardings.params, "state": shardings.state})
        if best and corrections.masks_loss:
            best["merit"] = math.nan  # the loop validates it again
        epoch, taken = saved.get("position") or (0, saved["step"])
        if "position" not in saved:  # older checkpoints lack it, and their epochs have one length
            epoch = (taken - 1) // config.data.length
            taken -= epoch * config.data.length
        run = Run(
            training,
            position=(epoch, taken),
            tally=Tally(saved["tally"]),
            capacities=saved["rooms"],
            best=best and Best(**best),
            **{name: saved[name] for name in _PLAIN_FIELDS},
        )
    return run, corrections


def _refuse(found: list[str]) -> None:
    if found:
        more = len(found) - _MOST_DIFFERENCES
        shown = "; ".join(found[:_MOST_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
        raise InputError(
            f"it is of another run ({shown}). Resume with the same settings and data, or train in "
            "another folder"
        )


def saved_fingerprint(folder: PathLike) -> dict[str, Any]:
    """The resolved settings in the folder's checkpoint; empty if there is none."""
    if not (path := Path(folder) / CHECKPOINT).exists():
        return {}
    with reading(path) as (header, _):
        return with_earlier_defaults(header["training"]["settings"]) if "training" in header else {}


def saved_settings(folder: PathLike) -> dict[str, Any] | None:
    """Returns the `settings` that were given to the `jn.fit` whose checkpoint is in `folder`.

    It is None if the folder has no checkpoint. A script whose own defaults have changed can use it
    to resume an older run with the settings that the run began with.
    """
    return saved_fingerprint(folder).get("settings")


class Folder:
    """A run's checkpoint and log. Every process reads them, and writes its own shards."""

    def __init__(self, path: Path, config: FitConfig, placement: Placement) -> None:
        self.checkpoint = path / CHECKPOINT
        self._path, self._config, self._placement = path, config, placement
        self._processes, self._writes = placement.processes, placement.processes.writes
        self.saved: tuple[int, int] | None = None  # the checkpoint's step and number of records
        self._log: Any = None
        self._held = contextlib.ExitStack()
        self._logged = 0

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return fingerprint(self._config)  # hashing the data is slow, and a short run never needs it

    def lock(self) -> None:
        if self._writes:
            self._held.enter_context(locked(self._path, Holder.LOOP))
            self._path.mkdir(parents=True, exist_ok=True)
            self._log = self._held.enter_context((self._path / LOG).open("ab", buffering=0))

    def open(self, resume: bool) -> Run | None:
        """Returns the run in the checkpoint, if there is one."""
        run, corrections = None, Corrections()
        if self.checkpoint.exists():
            if not resume:
                raise InputError(
                    f"{self.checkpoint} already exists; resume that run, or choose another folder"
                )
            shardings = self._placement.shardings_of(self._config.shapes)
            run, corrections = _load(self.checkpoint, self._config, self._settings, shardings)
            self.saved = run.step, len(run.history)
        if self._writes:
            remove_drafts(self.checkpoint)
            remove_unused_shards(self.checkpoint)
            self._log.truncate(0)  # it may be ahead of the checkpoint, so it is rewritten from that
            if run:
                self.log(run)
                total = f" of {self._config.steps:,}" if self._config.steps else ""
                notice(f"Resuming {self._path} after step {run.step:,}{total}.")
                corrections.announce()
            elif resume:
                notice(f"There is no checkpoint in {self._path}, so training starts afresh.")
        return run

    def close(self) -> None:
        self._held.close()

    def log(self, run: Run) -> None:
        """Appends the records that the log lacks."""
        while self._writes and self._logged < len(run.history):
            record = run.history[self._logged] | run.timings[self._logged]
            valid = {name: v if math.isfinite(v) else None for name, v in record.items()}
            line = json.dumps(valid).encode() + b"\n"
            with self._naming(self._path / LOG):
                while line:
                    line = line[self._log.write(line) :]
            self._logged += 1

    def save(self, run: Run) -> None:
        if (position := (run.step, len(run.history))) != self.saved and run.step:
            run.check_finite()
            with self._processes.together():  # hashing sharded arrays takes every process
                settings = self._settings if self._writes or self._config.trainer._layout else {}
            with self._naming(self.checkpoint):
                _save(self.checkpoint, run, self._config, settings, self._processes)
            self.saved = position

    def kept(self) -> str:
        """Says which checkpoint survives, as the last clause of an error message."""
        return f"; the checkpoint of step {self.saved[0]:,} is kept" if self.saved else ""

    @contextlib.contextmanager
    def _naming(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = f"{error.strerror or error}{self.kept()}"
            raise OSError(error.errno, reason, str(path)) from error


# Processes must save or stop at the same step. Agreeing stalls their devices, so it is this rare.
_SYNC_SECONDS = 1.0


class Checkpointer:
    """Saves checkpoints on a timer and on SIGINT or SIGTERM. With no folder it does nothing."""

    def __init__(
        self, folder: PathLike | None, seconds: float, config: FitConfig, placement: Placement
    ) -> None:
        if not (isinstance(seconds, int | float | np.number) and seconds >= 0):
            raise InputError(f"checkpoint_seconds: expected 0 or more, got {seconds!r}")
        self._folder = None if folder is None else Folder(Path(folder), config, placement)
        self._seconds, self._config, self._processes = seconds, config, placement.processes
        self._last_save = self._last_sync = time.monotonic()
        self._gap = self._countdown = 1  # calls of `maybe_save` between synchronisations
        self._signals: list[int] = []

    @contextlib.contextmanager
    def running(self, resume: bool) -> Iterator[Run | None]:
        """Yields the run to go on with, if there is one."""
        if self._folder is None:
            if resume:
                raise InputError("resume needs the folder of the run; pass folder=...")
            yield self._agreed(None)
            return
        with contextlib.closing(self._folder):
            with self._processes.together():
                self._folder.lock()
            # Reading shards takes every process, so all must find the checkpoint or none.
            self._check_alike(int(self._folder.checkpoint.exists()))
            with self._processes.together():
                run = self._folder.open(resume)
            try:
                with self._deferring_signals():
                    yield self._agreed(run)
            except FloatingPointError as error:
                error.args = (f"{error}{self._folder.kept()}",)
                raise

    def maybe_save(self, run: Run, last: bool = False) -> None:
        """Logs, saves if it is time, and raises after a signal. Call it only between steps."""
        self._countdown -= 1
        if self._folder is None or (self._countdown and not last):
            return
        due = time.monotonic() - self._last_save >= self._seconds
        stop, save, self._gap = self._processes.all_max(bool(self._signals), due, self._next_gap())
        # A run that ends before its first checkpoint is due writes none: it is quick to repeat.
        save = stop or save or (last and self._folder.saved is not None)
        with self._processes.together():
            self._folder.log(run)
        if save:
            self._folder.save(run)
            self._last_save = time.monotonic()
        self._countdown, self._last_sync = self._gap, time.monotonic()
        if stop:
            if self._processes.writes and run.step:
                notice(f"Saved step {run.step:,} in {self._folder.checkpoint}; resume to go on.")
            raise KeyboardInterrupt

    def _next_gap(self) -> int:
        if not self._processes.are_several:
            return 1
        each = max(time.monotonic() - self._last_sync, 1e-9) / self._gap
        return max(1, min(int(min(_SYNC_SECONDS, self._seconds) / each), 2 * self._gap))

    def _agreed(self, run: Run | None) -> Run | None:
        """Checks that all processes start alike. Otherwise they would train nonsense, or hang."""
        if self._processes.are_several:
            config = self._config
            sources = config.data, config.validation
            sizes = [len(data.examples) if isinstance(data, Shuffled) else 0 for data in sources]
            sizes += config.batch_size, config.epochs or 0, config.steps or 0
            start = [*sizes, *np.asarray(jax.random.key_data(config.key)), run.step if run else 0]
            self._check_alike(zlib.crc32(np.array(start, np.int64).tobytes()) >> 1)
        return run

    def _check_alike(self, mark: int) -> None:
        if sum(self._processes.all_max(mark, -mark)):
            raise InputError(
                "the processes differ in their data, settings, key or checkpoint; give all the "
                "same arguments, and a folder on a file system that they share"
            )

    @contextlib.contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Holds signals until `maybe_save`, since a running step's arrays cannot be saved."""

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
        if self._signals:  # after the last `maybe_save`
            raise KeyboardInterrupt
