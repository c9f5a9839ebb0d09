"""Shared by the readers: each format's activations, and a builder of `Sequential` models."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import numbered
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense

FKB_EPS = 1e-3
MAX_SIZE = 10**7  # a larger size or count means that the file is damaged

_COMMON = ("linear", "relu", "sigmoid", "tanh", "gaussian", "step")
NEURAL_FORTRAN = {name: Activation(name) for name in _COMMON}
# MieAI's fork of FKB adds GELU.
FKB = NEURAL_FORTRAN | {"leakyrelu": Activation("leaky_relu"), "gelu": Activation("gelu_tanh")}
RRTMGP = NEURAL_FORTRAN | {
    "softsign": Activation("softsign"),
    "hard_sigmoid": Activation("hard_sigmoid", slope=0.2),
}

Arrays = dict[str, np.ndarray]


def find_activation(name: str, known: dict[str, Activation], place: str) -> Activation:
    if name.lower() not in known:
        raise InputError(
            f"{place}: unknown activation {name[:40]!r}; this format has {', '.join(known)}"
        )
    return known[name.lower()]


@dataclasses.dataclass
class ModelBuilder:
    """Collects layers in order, each with its parameters and state, into a `Checkpoint`."""

    path: Path
    parts: list[tuple[Layer, Arrays, Arrays]] = dataclasses.field(default_factory=list)

    def add(self, layer: Layer, params: Arrays | None = None, state: Arrays | None = None) -> None:
        if layer != Activation("linear"):
            self.parts.append((layer, params or {}, state or {}))

    def add_dense(self, weight: np.ndarray, bias: np.ndarray, activation: Activation) -> None:
        self.add(Dense(*weight.shape), {"weight": weight, "bias": bias})
        self.add(activation)

    def finish(self, **metadata: Any) -> Checkpoint:
        layers = [layer for layer, _, _ in self.parts]
        named = dict(zip(numbered(layers), self.parts, strict=True))
        params = {name: part[1] for name, part in named.items()}
        state = {name: part[2] for name, part in named.items() if part[2]}
        if not all(np.isfinite(array).all() for array in jax.tree.leaves((params, state))):
            notice(f"{self.path} holds NaN or infinite weights; its training may have diverged")

        def place(array: np.ndarray) -> Any:
            array = np.ascontiguousarray(array)
            fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
            return jax.device_put(array) if fits else array

        params, state = jax.tree.map(place, (params, state))
        return Checkpoint(Sequential(*layers), params, state, metadata)
