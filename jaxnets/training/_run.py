"""How far a run has come: all that a checkpoint must hold for it to go on unchanged."""

import dataclasses
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._trees import is_key, to_host
from jaxnets.layers._base import Params, State
from jaxnets.training._progress import Record
from jaxnets.training._scores import Tally
from jaxnets.training._step import Training


class Best(NamedTuple):
    """The best epoch so far. Its arrays are on the host."""

    step: int
    merit: float  # higher is better
    params: Params
    state: State


@dataclasses.dataclass
class Run:
    training: Training
    step: int = 0
    history: list[Record] = dataclasses.field(default_factory=list)
    timings: list[Record] = dataclasses.field(default_factory=list)  # one for each record
    tally: Tally = dataclasses.field(default_factory=Tally)  # of the steps since the last record
    rooms: dict[str, int] = dataclasses.field(default_factory=dict)  # the Selector's
    best: Best | None = None
    stale: int = 0  # validations since the best

    def __post_init__(self) -> None:
        self._since, self._inherited = time.perf_counter(), self.tally.examples()

    def scores(self) -> Record:
        """The training scores since the last record."""
        self._check_loss()
        self._paused = time.perf_counter()
        return self.tally.means() | {"loss": self.tally.step_loss()}

    def record(self, record: Record) -> None:
        """Adds a record made from `scores`. The time since then is not counted as training."""
        now, before = time.perf_counter(), self.timings[-1]["seconds"] if self.timings else 0
        speed = (self.tally.examples() - self._inherited) / max(self._paused - self._since, 1e-9)
        seconds = round(before + now - self._since, 3)
        self.history.append(record)
        self.timings.append({"seconds": seconds, "examples_per_second": round(speed, 1)})
        self.tally, self._since, self._inherited = Tally(), now, 0

    def judge(self, merit: float) -> None:
        """Keeps the present arrays if they validate better than all before."""
        if merit > (self.best.merit if self.best else -math.inf):
            arrays = to_host((self.training.params, self.training.state))
            self.best, self.stale = Best(self.step, merit, *arrays), 0
        else:
            self.stale += 1

    def check_finite(self) -> None:
        """Raises unless this is fit to keep. An update can ruin the arrays after a finite loss."""
        self._check_loss()
        for part in ("params", "state", "optimizer"):
            for path, leaf in jax.tree.leaves_with_path(getattr(self.training, part)):
                # A running minimum or a best value so far may well start at infinity.
                if _is_ruined(leaf, may_be_infinite=part != "params"):
                    raise FloatingPointError(
                        f"{part}{jax.tree_util.keystr(path)} stopped being finite by step "
                        f"{self.step}; lower the learning rate, or clip the gradients"
                    )

    def _check_loss(self) -> None:
        if self.tally and not math.isfinite(loss := self.tally.step_loss()):
            raise FloatingPointError(
                f"the loss became {loss} by step {self.step}; check the data for NaN and for "
                "labels or ids out of range, or lower the learning rate"
            )


def _is_ruined(leaf: Any, may_be_infinite: bool) -> bool:
    if is_key(leaf) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return False
    array = np.asarray(leaf)
    return bool(np.isnan(array).any() if may_be_infinite else not np.isfinite(array).all())
