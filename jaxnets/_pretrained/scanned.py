"""Puts a loaded model's equal blocks into a `Scan`, while its tensors are still in their files."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxnets._transforms.replace import transform
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params
from jaxnets.layers._containers import Sequential
from jaxnets.layers._scan import Scan
from jaxnets.layers._transformer import TransformerEncoder


@dataclasses.dataclass(frozen=True)
class Stacked:
    """Tensors of one shape, which stand for one with a new first axis."""

    tensors: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.tensors), *self.tensors[0].shape

    def __getitem__(self, part: tuple[slice, ...]) -> np.ndarray:
        return np.stack([tensor[part[1:]] for tensor in self.tensors[part[0]]])


def scanned(loaded: Checkpoint) -> Checkpoint:
    """Makes each `TransformerEncoder` a `Sequential`, in which a `Scan` is named `"blocks"`."""

    def change(path: str, own: Checkpoint, sizes: Any) -> Checkpoint:
        if not isinstance(encoder := own.model, TransformerEncoder):
            return own
        children = {name: (layer, own.params[name]) for name, layer in encoder._children.items()}
        names, layers = list(children), [layer for layer, _ in children.values()]
        start, period, count = _longest_repetition(layers[: encoder.layers])
        end = start + period * count
        units = [
            _joined([children[n] for n in names[i : i + period]]) for i in range(start, end, period)
        ]
        params = jax.tree.map(lambda *tensors: Stacked(tensors), *(unit[1] for unit in units))
        parts = {name: children[name] for name in names[:start]}
        parts["blocks"] = Scan(units[0][0], count), params
        after = enumerate(names[end:], end)
        parts |= {name if i < encoder.layers else "norm": children[name] for i, name in after}
        model = Sequential(**{name: layer for name, (layer, _) in parts.items()})
        return Checkpoint(model, {name: arrays for name, (_, arrays) in parts.items()})

    return dataclasses.replace(transform(loaded, change), metadata=loaded.metadata)


def _longest_repetition(blocks: list[Layer]) -> tuple[int, int, int]:
    """Returns the start, the period and the count of the repetition that leaves least to trace."""
    found = [(0, 1, 1)]
    for period in range(1, len(blocks) // 2 + 1):
        start = 0
        for i in range(period, len(blocks)):
            if blocks[i] != blocks[i - period]:
                start = i - period + 1
            elif not (i + 1 - start) % period:
                found.append((start, period, (i + 1 - start) // period))
    return max(found, key=lambda own: own[1] * (own[2] - 1))


def _joined(blocks: list[tuple[Layer, Params]]) -> tuple[Layer, Params]:
    if len(blocks) == 1:
        return blocks[0]
    model = Sequential(*(layer for layer, _ in blocks))
    return model, dict(zip(model._listed, (params for _, params in blocks), strict=True))
