"""The input of a recipe, `Options`, and its result, `Fitted`."""

import dataclasses
import math
import numbers
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.checkpoint import Checkpoint
from jaxnets.text._tasks import Task
from jaxnets.training._progress import Record
from jaxnets.training._run import check_counts, check_seed

MODELS = "bag", "embed", "transformer", "lstm", "bert"
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
PRESETS = {"burn": "transformer"}
DTYPES = "float32", "bfloat16"
# The version of the default settings. A run records it, so that it resumes with the same ones.
DEFAULTS = 2


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `Classifier.fit`. None means the model's default."""

    model: str
    preset: str | None = None
    pretrained: str | None = None
    dtype: str = "float32"
    seed: int = 0
    epochs: int | None = None
    batch_size: int | None = None
    max_steps: int | None = None
    learning_rate: float | None = None
    folder: Path | None = None
    resume: bool = False
    progress: bool = True
    max_size: int | None = None
    first_defaults: bool = False  # use the first release's defaults, to resume one of its runs

    def __post_init__(self) -> None:
        for name, choices in ("model", MODELS), ("preset", (None, *PRESETS)), ("dtype", DTYPES):
            if (value := getattr(self, name)) not in choices:
                expected = ", ".join(filter(None, choices))
                raise InputError(f"{name}: expected one of {expected}, got {value!r}")
        check_seed(self.seed)
        rate = self.learning_rate
        if rate is not None and not (isinstance(rate, numbers.Real) and 0 < rate < math.inf):
            raise InputError(f"learning_rate: expected a positive number, got {rate!r}")
        check_counts(
            **{n: vars(self)[n] for n in ("epochs", "batch_size", "max_steps", "max_size")}
        )
        if self.preset and self.model != PRESETS[self.preset]:
            raise InputError(
                f"preset {self.preset} is for model {PRESETS[self.preset]}, not {self.model}"
            )
        if self.pretrained is not None and self.model not in ("embed", "bert"):
            raise InputError(f"pretrained is for model embed or bert, not {self.model}")
        if self.max_size is not None and self.model != "bag":
            raise InputError(f"max_size is for model bag, not {self.model}")
        if self.model in ("bag", "embed") and self.dtype != "float32":
            raise InputError(
                f"model {self.model} trains only in float32; leave out dtype {self.dtype}"
            )
        if self.resume and self.folder is None:
            raise InputError("resume: expected the folder of the run to go on with, got none")

    def chosen(self) -> dict[str, Any]:
        """Returns the options that affect the trained model, as JSON values."""
        others = "folder", "resume", "progress", "first_defaults"
        values = {n: v for n, v in vars(self).items() if n not in others}
        values["defaults"] = None if self.first_defaults else DEFAULTS
        return {n: v.item() if isinstance(v, np.generic) else v for n, v in values.items()}

    @property
    def key(self) -> Array:
        """Equals `jax.random.key(seed)`, but avoids the compilation that that call needs."""
        data: Any = np.array([0, self.seed], np.uint32)
        return jax.random.wrap_key_data(data, impl="threefry2x32")

    def count_epochs(self, rows: int, batch_size: int, usual: int, fewest_steps: int) -> int:
        """Returns the user's epochs, or else `usual`, raised so as to take `fewest_steps` steps."""
        return self.epochs or max(usual, math.ceil(fewest_steps / math.ceil(rows / batch_size)))


class Fitted(NamedTuple):
    model: Checkpoint
    tokenizer: Any
    task: Task
    history: list[Record]
    held_out: int = 0  # the number of rows that the model was not trained on
