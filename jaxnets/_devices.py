"""Which devices share the rows of a batch, and how precisely they multiply matrices."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxnets._errors import InputError
from jaxnets._trees import is_key, whole
from jaxnets_kernels import has_jax_started, native

PRECISIONS = "highest", "float32", "tensorfloat32", "bfloat16"
DATA = "data"  # the mesh axis that splits the rows of a batch

_forked_from: set[int] = set()  # the processes that forked while JAX was running


def _note_fork() -> None:
    if has_jax_started():
        _forked_from.add(os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_fork)


def is_forked() -> bool:
    """Whether this process was forked after JAX had started, so that JAX's threads are gone."""
    return bool(_forked_from) and _forked_from != {os.getpid()}


def check_not_forked() -> None:
    if is_forked():
        raise RuntimeError(
            "JAX cannot run in a process that was forked after it had started. Start processes "
            'with multiprocessing.get_context("spawn"), or use threads.'
        )


def runs_native_kernels(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "cpu" and native.is_in_use()


def check_precision(precision: str) -> str:
    """Checks the precision of a model's matrix products and convolutions."""
    if precision not in PRECISIONS:
        raise InputError(f"precision: expected one of {PRECISIONS}, got {precision!r}")
    return precision


def choose_devices(devices: Any, *, local: bool) -> tuple[Any, ...]:
    """Returns `devices` as a checked tuple.

    None stands for JAX's default device if one is set, and otherwise for all devices, which with
    `local` are this process's only.
    """
    every = jax.local_devices if local else jax.devices
    if devices is None:
        default = jax.default_device.value  # a device, a platform's name, or None
        return (default,) if isinstance(default, jax.Device) else tuple(every(backend=default))
    given = tuple(devices) if isinstance(devices, Sequence | np.ndarray) else (devices,)
    valid = given and all(isinstance(device, jax.Device) for device in given)
    if not valid or len(set(given)) < len(given):
        source = "jax.local_devices()" if local else "jax.devices()"
        raise InputError(f"devices: expected distinct ones from {source}, got {devices!r}")
    if jax.process_index() not in {device.process_index for device in given}:
        raise InputError(f"devices: expected at least one of this process's, got {devices!r}")
    return given


def automatic(mesh: Mesh) -> Mesh:
    """Returns the mesh with axes along which XLA decides how a program's values are split."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Leaves the caller's `jax.set_mesh`, which may have other devices or explicit axes."""
    return (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )


def put(array: Any, sharding: Any) -> jax.Array:
    """Like `jax.device_put`, for an array on the host that every process has, or any on a mesh.

    `device_put` would first compare the former between all the processes.
    """
    if is_key(array):
        data = put(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    if isinstance(array, jax.Array) and array.sharding.device_set == sharding.device_set:
        return jax.device_put(array, sharding)
    array = whole(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])


class Shardings(NamedTuple):
    """Where the arrays go: rows are split into `parts`, and the rest is copied to each device."""

    rows: Any
    replicated: Any
    parts: int

    @classmethod
    def on(cls, devices: Sequence[Any]) -> "Shardings":
        if len(devices) == 1:
            alone = jax.sharding.make_single_device_sharding(devices[0])
            return cls(alone, alone, 1)
        return cls.on_mesh(Mesh(np.array(devices), (DATA,), (AxisType.Auto,)), (DATA,))

    @classmethod
    def on_mesh(cls, mesh: Mesh, axes: tuple[str, ...]) -> "Shardings":
        rows, replicated = (
            jax.NamedSharding(mesh, spec) for spec in (jax.P(axes or None), jax.P())
        )
        return cls(rows, replicated, math.prod(mesh.shape[name] for name in axes))

    def put(self, tree: Any) -> Any:
        return tree and jax.device_put(tree, self.replicated)

    def fitting(self, count: int) -> Any:
        """The sharding for an array of `count` rows: split if they divide evenly, else copied."""
        return self.replicated if count % self.parts else self.rows
