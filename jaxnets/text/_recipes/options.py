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
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PRESETS = {"burn": "transformer"}
DTYPES = "float32", "bfloat16"
MOST_TOKENS = 1 << 20


@dataclasses.dataclass(frozen=True)
class Defaults:
    """The settings that no option sets and that releases differ in. A run saves its own."""

    copies: str = "near"  # those that a split keeps together: "near", "exact" or "none"
    several_labels: bool = True  # whether `jaxnets train` looks for them in a file
    featurizer: int = 3
    largest_bag_batch: int = 512
    # From this many rows up, `bag` is calibrated on a few rows that it is not trained on, instead
    # of by cross-validation.
    plenty_of_rows: int | None = 40_000
    validate_one_in: int = 10  # of the rows of a small set
    most_bert_epochs: int = 3
    fewest_bert_steps: int = 1
    fits_bert_head: bool = True  # to the frozen encoder, before a short run
    finds_pairs_and_scores: bool = True  # whether `jaxnets train` looks for them in a file
    most_windows: int = 4096  # that `embed` reads of a text

    @classmethod
    def of(cls, saved: Any) -> "Defaults":
        """Reads a run's entry `defaults`."""
        try:
            return cls(**(saved if isinstance(saved, dict) else _EARLIER[saved]))
        except (KeyError, TypeError):
            raise InputError("cannot resume a run of a later release; upgrade jaxnets") from None


# How the defaults of earlier releases differ, by what their runs have as `defaults`.
_SECOND = {"copies": "exact", "finds_pairs_and_scores": False, "most_windows": 1}
_EARLIER: dict[int | None, dict[str, Any]] = {
    None: {
        **_SECOND,
        "copies": "none",
        "several_labels": False,
        "featurizer": 2,
        "largest_bag_batch": 256,
        "plenty_of_rows": None,
        "validate_one_in": 20,
        "most_bert_epochs": 1,
        "fewest_bert_steps": 100,
        "fits_bert_head": False,
    },
    2: _SECOND,
}


def current_defaults() -> dict[str, Any]:
    return dataclasses.asdict(Defaults())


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
    max_length: int | None = None
    precision: str | None = None  # that of training: "bfloat16", or None for the usual one
    # As the run saves them. A resumed run has those that it began with.
    saved_defaults: Any = dataclasses.field(default_factory=current_defaults)

    def __post_init__(self) -> None:
        for name, choices in ("model", MODELS), ("preset", (None, *PRESETS)), ("dtype", DTYPES):
            if (value := getattr(self, name)) not in choices:
                expected = ", ".join(filter(None, choices))
                raise InputError(f"{name}: expected one of {expected}, got {value!r}")
        check_seed(self.seed)
        rate = self.learning_rate
        if rate is not None and not (isinstance(rate, numbers.Real) and 0 < rate < math.inf):
            raise InputError(f"learning_rate: expected a positive number, got {rate!r}")
        counts = "epochs", "batch_size", "max_steps", "max_size", "max_length"
        check_counts(**{name: vars(self)[name] for name in counts})
        if self.max_length and self.model == "bag":
            raise InputError("max_length is for a model that reads tokens; bag reads whole texts")
        if (self.max_length or 0) > MOST_TOKENS:
            raise InputError(f"max_length: expected at most {MOST_TOKENS:,}, got {self.max_length}")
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
        others = ["folder", "resume", "progress", "saved_defaults"]
        others += [name for name in ("precision", "max_length") if vars(self)[name] is None]
        values = {n: v for n, v in vars(self).items() if n not in others}
        values["defaults"] = self.saved_defaults
        return {n: v.item() if isinstance(v, np.generic) else v for n, v in values.items()}

    @property
    def defaults(self) -> Defaults:
        return Defaults.of(self.saved_defaults)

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
    resolved: dict[str, Any]  # the values that the options left at None came to
    held_out: int = 0  # the number of rows that the model was not trained on
