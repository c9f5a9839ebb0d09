"""What a resumed run must share with its checkpoint, as JSON, and how two of those differ.

An optimiser or a loss is an opaque function, so it is known by what it returns for fixed inputs.
Unlike its code or its trace, that stays the same when JAX or optax is upgraded.
"""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._trees import by_path, digest, name_of
from jaxnets.layers._base import Layer, Params
from jaxnets.training import _optimizers
from jaxnets.training._data import Shuffled, Stream
from jaxnets.training._run import FitConfig

_MEASURED = "learning_rate", "optimizer", "loss"  # these may round differently on another machine
_PROBE_STEPS = 32
REVISION = 2  # of what training computes; `_earlier.py` says how the one before differs


def fingerprint(config: FitConfig) -> dict[str, Any]:
    """Describes the run, with every default resolved."""
    trainer, start, training = config.trainer, config.start, config.shapes
    shapes = jax.tree.leaves_with_path({"params": training.params, "state": training.state})
    trained = trainer._freezer.trained(training.params)
    metrics = trainer._scorer.metrics
    counts = "epochs", "batch_size", "max_steps", "patience", "monitor", "sparse", "validate_every"
    described = {
        "revision": REVISION,
        "settings": config.settings,
        **{name: _plain(getattr(config, name)) for name in counts},
        "key": np.asarray(jax.random.key_data(config.key)).tolist(),
        "data": _examples(config.data),
        "validation": _examples(config.validation),
        "metrics": None if metrics is None else sorted(metrics),
        "validation_metrics": sorted(config.validation_metrics) or None,
        "accumulate": trainer._accumulate if trainer._accumulate > 1 else None,
        "learning_rate": _rates(config),
        "optimizer": {"probe": probe_optimizer(trainer._optimizer, trained)},
        "loss": {"probe": _probe_loss(config)},
        "model": _plain(trainer._model),
        "shapes": {name_of(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in shapes},
        "params": None if start.params is None else digest(start.known_as or start.params),
        "state": digest(start.state) if start.state else None,
        "opt_state": None if start.opt_state is None else digest(start.opt_state),
        "start": start.step or None,
        "frozen": sorted(by_path(training.params).keys() - by_path(trained).keys()),
        "ema": trainer._ema,
        "precision": trainer._precision,
        "full_batches": config.full_batches,
        "float64": config.float64,
    }
    return json.loads(json.dumps(described))


def only_longer(saved: dict[str, Any], now: dict[str, Any], config: FitConfig) -> bool:
    """Whether `config`, whose fingerprint is `now`, asks for the saved run with more steps."""
    length = {name: saved[name] for name in ("epochs", "max_steps")}
    if any((now[name] or math.inf) < (count or math.inf) for name, count in length.items()):
        return False
    rates = _rates(dataclasses.replace(config, **length))
    return not any(differences(saved, now | length | {"learning_rate": rates}))


def differences(saved: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields lines such as `batch_size was 32, is 64`."""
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
    """Describes any layer, registered or not, as JSON. Other objects are given by their name."""
    if isinstance(value, Layer):
        fields: Any = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        names = (field.name for field in fields if not field.metadata.get("no_effect"))
        own = {name: _plain(getattr(value, name)) for name in names}
        return own | {"layer": type(value).__name__}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, np.number | np.bool):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _examples(data: Shuffled | Stream | None) -> Any:
    if not isinstance(data, Shuffled):
        return data and "stream"
    return {"examples": len(data.examples), "fingerprint": data.examples.fingerprint()}


def _rates(config: FitConfig) -> Any:
    if not callable(config.learning_rate):
        return config.rate(1).get("learning_rate")
    steps = config.steps or 10_000  # a stream's length is not known
    rates = {f"{n}%": config.rate(1 + steps * n // 100) for n in (1, 25, 75)}
    return {share: _rounded(rate["learning_rate"]) for share, rate in rates.items()}


def _rounded(value: Any) -> float:
    return float(f"{float(value):.6g}")


def _probe_loss(config: FitConfig) -> float | None:
    if isinstance(config.data, Stream):  # its first batch may be another one each time
        return None
    trainer, training, batch = config.trainer, config.shapes, config.first_batch

    def forward(params: Params, state: Any, batch: Any) -> Any:
        given = {
            "key": config.key,
            "mask": batch.mask,
            "state": state,
            **trainer._passes.keywords(batch),
        }
        return params, *trainer._scorer.front.apply_train(params, batch.x, **given)

    def fixed(like: Any) -> Any:
        return (
            config.key
            if jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
            else _optimizers.probe_values(like.shape).astype(like.dtype)
        )

    def probe(batch: Any) -> Array:
        shapes = jax.eval_shape(forward, training.params, training.state, batch)
        params, outputs, state = jax.tree.map(fixed, shapes)
        context = trainer._passes.context(params, state, jnp.ones((), jnp.int32), config.key)
        return trainer._scorer.loss(outputs, batch, context).mean()

    return _rounded(jax.jit(probe)(batch))


def probe_optimizer(optimizer: Any, params: Params) -> float | None:
    """Runs the optimiser on a miniature of the parameters, and sums the sizes of its updates."""

    def filled(scale: Any, phase: Any) -> Params:
        return jax.tree.map(
            lambda a: scale * _optimizers.probe_values((2,) * a.ndim, phase), params
        )

    def update(state: Any, number: Array) -> tuple[Any, Any]:
        # Gradients of many sizes show clipping and momentum, and large weights show their decay.
        gradients = filled(10 ** (2 * jnp.cos(number) - 1), number)
        extras = {"value": 2 + jnp.cos(number)}
        updates, state = _optimizers.update(optimizer, gradients, state, filled(100.0, 0.0), extras)
        return state, sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(updates))

    def probe() -> Array:
        numbers = jnp.arange(_PROBE_STEPS, dtype=jnp.float32)
        return jax.lax.scan(update, optimizer.init(filled(100.0, 0.0)), numbers)[1].sum()

    try:
        with jax.numpy_dtype_promotion("standard"):
            return _rounded(jax.jit(probe)())
    except Exception:  # one that is tied to the true shapes must still get its checkpoint
        return None
