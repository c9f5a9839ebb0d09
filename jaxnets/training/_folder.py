"""The folder of a run in progress: its checkpoint and its log."""

import contextlib
import functools
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError, notice
from jaxnets._files import remove_drafts
from jaxnets.training import _snapshot
from jaxnets.training._plan import Plan
from jaxnets.training._run import Run
from jaxnets.training._settings import describe

CHECKPOINT, LOG = FILES = "checkpoint.safetensors", "metrics.jsonl"


class Folder:
    """Every process reads it, and only one has `writes`."""

    def __init__(self, path: Path, plan: Plan, writes: bool) -> None:
        self.checkpoint = path / CHECKPOINT
        self._path, self._plan, self._writes = path, plan, writes
        self.saved: tuple[int, int] | None = None  # the checkpoint's step and number of records
        self._log: Any = None
        self._logged = 0

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return describe(self._plan)  # hashes the data, so a short run never asks

    def open(self, resume: bool) -> Run | None:
        """The run in the checkpoint, if there is one."""
        if self._writes:
            self._path.mkdir(parents=True, exist_ok=True)
            self._log = (self._path / LOG).open("ab", buffering=0)
            self._lock()
        run = None
        if self.checkpoint.exists():
            if not resume:
                raise InputError(
                    f"{self.checkpoint} already exists; resume that run, or choose another folder"
                )
            run = _snapshot.load(self.checkpoint, self._plan, self._settings)
            self.saved = run.step, len(run.history)
        if self._writes:
            remove_drafts(self.checkpoint)
            self._log.truncate(0)  # it may be ahead of the checkpoint, which has its true lines
            if run:
                self.log(run)
                notice(f"Resuming {self._path} after step {run.step:,} of {self._plan.steps:,}.")
            elif resume:
                notice(f"There is no checkpoint in {self._path}, so training starts afresh.")
        return run

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _lock(self) -> None:
        """The system lifts this lock however the process ends."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run is training in {self._path}; stop it, or choose another folder"
                ) from None
            except OSError:  # some clusters' file systems have no locks
                pass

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
            if self._writes:
                with self._naming(self.checkpoint):
                    _snapshot.save(self.checkpoint, run, self._plan, self._settings)
            self.saved = position

    def kept(self) -> str:
        """The end of a message about a failure."""
        return f"; the checkpoint of step {self.saved[0]:,} is kept" if self.saved else ""

    @contextlib.contextmanager
    def _naming(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = f"{error.strerror or error}{self.kept()}"
            raise OSError(error.errno, reason, str(path)) from error
