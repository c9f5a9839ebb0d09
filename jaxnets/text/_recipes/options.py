"""What a user may choose when training a classifier."""

import dataclasses
import math
import numbers
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._errors import InputError
from jaxnets.training._run import check_counts, check_seed

MODELS = "bag", "transformer", "lstm", "bert"
PRESETS = {"burn": "transformer"}
DTYPES = "float32", "bfloat16"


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

    def __post_init__(self) -> None:
        for name, choices in ("model", MODELS), ("preset", (None, *PRESETS)), ("dtype", DTYPES):
            if (value := getattr(self, name)) not in choices:
                expected = ", ".join(filter(None, choices))
                raise InputError(f"{name}: expected one of {expected}, got {value!r}")
        check_seed(self.seed)
        rate = self.learning_rate
        if rate is not None and not (isinstance(rate, numbers.Real) and 0 < rate < math.inf):
            raise InputError(f"learning_rate: expected a positive number, got {rate!r}")
        check_counts(epochs=self.epochs, batch_size=self.batch_size, max_steps=self.max_steps)
        if self.preset and self.model != PRESETS[self.preset]:
            raise InputError(
                f"preset {self.preset} is for model {PRESETS[self.preset]}, not {self.model}"
            )
        if self.pretrained is not None and self.model != "bert":
            raise InputError(f"pretrained is for model bert, not {self.model}")
        if self.model == "bag" and self.dtype != "float32":
            raise InputError(f"model bag trains only in float32; leave out dtype {self.dtype}")
        if self.resume and self.folder is None:
            raise InputError("resume: expected the folder of the run to go on with, got none")

    def chosen(self) -> dict[str, Any]:
        """Those that decide the model, as JSON."""
        values = {n: v for n, v in vars(self).items() if n not in ("folder", "resume", "progress")}
        return {n: v.item() if isinstance(v, np.generic) else v for n, v in values.items()}

    def count_epochs(self, rows: int, batch_size: int, usual: int, fewest_steps: int) -> int:
        """By default, a small file gets more passes."""
        return self.epochs or max(usual, math.ceil(fewest_steps / math.ceil(rows / batch_size)))

    def for_fit(self) -> dict[str, Any]:
        """The keywords of `jn.fit` that every model passes on."""
        chosen = {name: vars(self)[name] for name in ("max_steps", "folder", "resume", "progress")}
        return chosen | {"sparse": True}
