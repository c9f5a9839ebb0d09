"""What a resumed run must share with its checkpoint, as JSON, and how two of those differ.

An optimiser or a loss is an opaque function, so it is known by what it returns for fixed inputs.
Unlike its code or its trace, that stays the same when JAX or optax is upgraded.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._trees import digest, name_of
from jaxnets.layers._base import Layer, Params
from jaxnets.training._data import Examples, first_batch
from jaxnets.training._run import FitConfig
from jaxnets.training._step import TrainState, start

_MEASURED = "learning_rate", "optimizer", "loss"  # these may round otherwise on another machine
_PROBE_STEPS = 32


def fingerprint(config: FitConfig) -> dict[str, Any]:
    begin = functools.partial(start, config.model, config.optimizer)
    training = jax.eval_shape(begin, config.key, config.params, config.state)
    shapes = jax.tree.leaves_with_path({"params": training.params, "state": training.state})
    counts = "epochs", "batch_size", "max_steps", "patience", "monitor", "sparse"
    described = {
        "settings": config.settings,
        **{name: _plain(getattr(config, name)) for name in counts},
        "key": np.asarray(jax.random.key_data(config.key)).tolist(),
        "data": _examples(config.data),
        "validation": _examples(config.validation),
        "metrics": None if config.scorer.metrics is None else sorted(config.scorer.metrics),
        "learning_rate": _rates(config),
        "optimizer": {"probe": _probe_optimizer(config.optimizer, training.params)},
        "loss": {"probe": _probe_loss(config, training)},
        "model": _plain(config.model),
        "shapes": {name_of(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in shapes},
        "params": None if config.params is None else digest(config.params),
        "state": digest(config.state) if config.state else None,
    }
    return json.loads(json.dumps(described))


def differences(saved: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Lines such as `batch_size was 32, is 64`."""
    if isinstance(saved, dict) and isinstance(now, dict):
        if path[:1] != ("model",):
            names = list(saved | now)
        elif saved["layer"] == now["layer"]:
            names = list(saved)  # a later release may give a layer more settings
        else:
            names = ["layer"]
        for name in names:
            yield from differences(saved.get(name), now.get(name), (*path, name))
    elif (
        isinstance(saved, list) and isinstance(now, list) and any(isinstance(a, dict) for a in now)
    ):
        if len(saved) != len(now):
            yield f"{'.'.join(path)} had {len(saved)} items, has {len(now)}"
        else:
            for i, pair in enumerate(zip(saved, now, strict=True)):
                yield from differences(*pair, (*path, str(i)))
    elif not _same(saved, now, 1e-3 if path[0] in _MEASURED else 0):
        yield f"{'.'.join(path)} was {json.dumps(saved)}, is {json.dumps(now)}"


def _same(saved: Any, now: Any, tolerance: float) -> bool:
    if isinstance(saved, float) and isinstance(now, float):
        return math.isclose(saved, now, rel_tol=tolerance) or repr(saved) == repr(now)
    return saved == now


def _plain(value: Any) -> Any:
    """Unlike the registry, this takes any layer, and knows an odd setting only by its name."""
    if isinstance(value, Layer):
        fields: Any = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        own = {field.name: _plain(getattr(value, field.name)) for field in fields}
        return own | {"layer": type(value).__name__}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, np.number | np.bool):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _examples(data: Examples | None) -> dict[str, Any] | None:
    return None if data is None else {"examples": len(data), "fingerprint": data.fingerprint()}


def _rates(config: FitConfig) -> Any:
    if not callable(config.learning_rate):
        return config.rate(1).get("learning_rate")
    rates = {f"{n}%": config.rate(1 + config.steps * n // 100) for n in (1, 25, 75)}
    return {share: _rounded(rate["learning_rate"]) for share, rate in rates.items()}


def _rounded(value: Any) -> float:
    return float(f"{float(value):.6g}")


def _filled(shape: tuple[int, ...], phase: Any = 0.0) -> Array:
    """Uneven numbers from 0.1 to 0.9, which suit a loss of logits or of probabilities."""
    places = (jnp.arange(math.prod(shape)) % 101).astype(jnp.float32).reshape(shape)
    return 0.5 + 0.4 * jnp.sin(places + phase)


def _probe_loss(config: FitConfig, training: TrainState) -> float:
    batch = first_batch(config.data, config.batch_size)
    apply = functools.partial(config.model.apply_train, key=config.key, mask=batch.mask)
    outputs, _ = jax.eval_shape(apply, training.params, batch.x, state=training.state)

    def probe(batch: Any) -> Array:
        fixed = jax.tree.map(lambda a: _filled(a.shape).astype(a.dtype), outputs)
        return config.scorer.mean_loss(fixed, batch)

    return _rounded(jax.jit(probe)(batch))


def _probe_optimizer(optimizer: Any, params: Params) -> float | None:
    """The total size of some updates to a miniature of the parameters."""

    def filled(scale: Any, phase: Any) -> Params:
        return jax.tree.map(lambda a: scale * _filled((2,) * a.ndim, phase), params)

    def update(state: Any, number: Array) -> tuple[Any, Any]:
        # Gradients of many sizes show clipping and momentum, and large weights show their decay.
        gradients = filled(10 ** (2 * jnp.cos(number) - 1), number)
        updates, state = optimizer.update(gradients, state, filled(100.0, 0.0))
        return state, sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(updates))

    def probe() -> Array:
        numbers = jnp.arange(_PROBE_STEPS, dtype=jnp.float32)
        return jax.lax.scan(update, optimizer.init(filled(100.0, 0.0)), numbers)[1].sum()

    try:
        with jax.numpy_dtype_promotion("standard"):
            return _rounded(jax.jit(probe)())
    except Exception:  # one that is tied to the true shapes must still get its checkpoint
        return None
