"""What the functions of `jaxnets.datasets` return."""

import dataclasses
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np


class Texts(NamedTuple):
    """A split of a text data set: `n` texts, and the name of each one's class."""

    texts: list[str]
    labels: list[str]


class Images(NamedTuple):
    """A split of an image data set.

    `images` is float32 `(n, height, width, channels)`, and `labels` has their class numbers, int32
    `(n,)`.
    """

    images: np.ndarray
    labels: np.ndarray


Split = TypeVar("Split", Texts, Images)


@dataclasses.dataclass(frozen=True)
class Dataset(Generic[Split]):
    """A data set: its `train` and `test` splits, its `classes`, and the `folder` it was read from.

    `name` is `"sample"` where the bundled sample stands in for the real set.
    """

    name: str
    folder: Path
    classes: tuple[str, ...]
    train: Split = dataclasses.field(repr=False)
    test: Split = dataclasses.field(repr=False)
