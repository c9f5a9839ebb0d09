"""Which devices share the rows of a batch, and how precisely they multiply matrices."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnets._errors import InputError
from jaxnets_kernels import has_jax_started, native

PRECISIONS = "highest", "float32", "tensorfloat32", "bfloat16"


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


class Shardings(NamedTuple):
    """Where the arrays go: rows are split over the devices, and the rest is copied to each."""

    rows: Any
    replicated: Any

    @classmethod
    def on(cls, devices: Sequence[Any]) -> "Shardings":
        if len(devices) == 1:
            return cls(*[jax.sharding.make_single_device_sharding(devices[0])] * 2)
        mesh = jax.sharding.Mesh(np.array(devices), ("rows",), (jax.sharding.AxisType.Auto,))
        return cls(jax.NamedSharding(mesh, jax.P("rows")), jax.NamedSharding(mesh, jax.P()))

    def put(self, tree: Any) -> Any:
        return tree and jax.device_put(tree, self.replicated)

    def fitting(self, count: int) -> Any:
        """The sharding for an array of `count` rows: split if they divide evenly, else copied."""
        return self.replicated if count % self.rows.num_devices else self.rows
