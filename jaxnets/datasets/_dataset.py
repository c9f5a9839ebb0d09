"""What the functions of `jaxnets.datasets` return."""

import dataclasses
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np


class Texts(NamedTuple):
    """`n` texts, and the name of each one's class."""

    texts: list[str]
    labels: list[str]


class Images(NamedTuple):
    """float32 `(n, height, width, channels)`, and the number of each one's class, int32 `(n,)`."""

    images: np.ndarray
    labels: np.ndarray


Split = TypeVar("Split", Texts, Images)


@dataclasses.dataclass(frozen=True)
class Dataset(Generic[Split]):
    """`name` is `"sample"` where the bundled sample stands in for the real set."""

    name: str
    folder: Path
    classes: tuple[str, ...]
    train: Split = dataclasses.field(repr=False)
    test: Split = dataclasses.field(repr=False)
