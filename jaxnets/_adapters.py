"""Adds low-rank adapters to a model, merges them, and saves and loads them. See docs/lora.md."""

import glob
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._surgery import quantize, replace
from jaxnets.checkpoint import Checkpoint, load, save
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_key, check_model
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._int8 import Int8Dense
from jaxnets.layers._lora import LoRA
from jaxnets.layers._paths import Globs, Patterns, layers_of, walk

_FACTORS = "lora_a", "lora_b"


def lora(
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    rank: int,
    key: Array,
    targets: Patterns = "*",
    alpha: float | None = None,
    dropout: float = 0.0,
) -> Checkpoint:
    """Returns a `Checkpoint` of the model with a low-rank adapter on each targeted dense layer.

    The new model takes and returns the same shapes, and computes the same values until it is
    trained. Train only the adapters with `jn.fit(..., trainable="*lora*")`. The arguments are not
    mutated.

    Each adapter has two factors, `(inputs, rank)` and `(rank, outputs)`. The first is drawn from
    `key` and the second starts as zeros. `dropout` is the dropout rate on the adapter's input. Its
    output is scaled by `alpha / rank`, and `alpha` defaults to `rank`.

    `targets` is one or more glob patterns over the paths of the dense layers, or of layers that
    contain them. The dense layers may have float or int8 weights.

    >>> import jaxnets as jn
    >>> model, key = jn.MLP([3, 8, 2]), jax.random.key(0)
    >>> model, params, _ = lora(model, model.init(key), rank=1, key=key, targets="0")
    >>> params["0"]["lora_a"]["weight"].shape
    (3, 1)
    """
    check_key(model, key)
    globs, dense = Globs("targets", targets), _dense_layers(model)
    globs.check([path for path, _ in walk(model)] or [""])
    paths = [path for path in dense if globs.match(path, *_ancestors(path))]
    if not paths:
        raise InputError(f"targets: {targets!r} leaves no Dense layer of {model!r} to adapt")

    def adapt(path: str, base: Any, params: Params) -> tuple[Layer, Params]:
        layer = LoRA(base, rank, rank if alpha is None else alpha, dropout=dropout)
        keys = jax.random.split(jax.random.fold_in(key, list(dense).index(path)))
        factors = [layer._children[n].init(k) for n, k in zip(_FACTORS, keys, strict=True)]
        return layer, _with_factors(params, factors)

    return _replace_at(Checkpoint(model, params, state or {}), paths, adapt)


def merge_lora(model: Layer, params: Params, state: State | None = None) -> Checkpoint:
    """Returns a `Checkpoint` of the model with each adapter added into its base weight.

    The result has the layers and parameter shapes of the model that was passed to `lora`.

    An int8 weight is rounded again, which can lose a small update. For the most accurate result,
    load the adapters into the float model, merge them there, and then quantize.
    """

    def merge(path: str, layer: Any, params: Params) -> tuple[Layer, Params]:
        base, (weight, bias) = layer.base, layer._affine(params)
        if not isinstance(base, Int8Dense):
            return base, params["base"] | {"weight": weight}
        dense, arrays = Dense(base.inputs, base.outputs), {"weight": weight, "bias": bias}
        return base, quantize(dense, arrays, input_bits=base.input_bits).params

    return _replace_at(Checkpoint(model, params, state or {}), _adapters_of(model), merge)


def save_lora(path: PathLike, model: Layer, params: Params) -> None:
    """Writes only the adapters of `model` to `path`, for `load_lora` to read.

    The file holds each adapter's two factors, `(inputs, rank)` and `(rank, outputs)`, along with
    its layer's path, its `alpha` and its dropout rate.
    """
    adapters = _adapters_of(model)
    pairs = [Sequential(*(layer._children[n] for n in _FACTORS)) for layer in adapters.values()]
    container, arrays = Sequential(*pairs), []
    for layer_path, layer in adapters.items():
        layer_params = params
        for name in filter(None, layer_path.split("/")):
            layer_params = layer_params.get(name, {})
        layer._begin(layer_params, None, None)  # validates the parameters
        arrays.append({str(i): layer_params[name] for i, name in enumerate(_FACTORS)})
    settings = [{"path": p, "alpha": a.alpha, "dropout": a.dropout} for p, a in adapters.items()]
    container_params = dict(zip(container._listed, arrays, strict=True))
    save(path, container, container_params, metadata={"lora": settings})


def load_lora(
    path: PathLike, model: Layer, params: Params, state: State | None = None
) -> Checkpoint:
    """Returns a `Checkpoint` of the model with the adapters that `save_lora` wrote to `path`.

    `model` is the base model that was passed to `lora`, with either float or int8 weights. The new
    model takes and returns the same shapes.
    """
    saved: Any = load(path)
    if "lora" not in saved.metadata:
        raise InputError(f"{path} holds a whole model, not adapters; open it with jn.load")
    layer_paths = [settings["path"] for settings in saved.metadata["lora"]]
    dense = _dense_layers(model)
    if missing := [layer_path for layer_path in layer_paths if layer_path not in dense]:
        raise InputError(
            f"{path} has an adapter for {missing[0]}, where {model!r} has no Dense layer; give "
            "the model that the adapters were trained on"
        )

    def adapt(layer_path: str, base: Any, params: Params) -> tuple[Layer, Params]:
        index = layer_paths.index(layer_path)
        (a, b), settings = saved.model[index].layers, saved.metadata["lora"][index]
        if (a.inputs, b.outputs) != (base.inputs, base.outputs):
            raise InputError(
                f"{path} has an adapter from {a.inputs} to {b.outputs} features for {layer_path}, "
                f"which is {base!r}; give the model that the adapters were trained on"
            )
        factors = saved.params[saved.model._listed[index]]
        layer = LoRA(base, a.outputs, settings["alpha"], dropout=settings["dropout"])
        return layer, _with_factors(params, [factors["0"], factors["1"]])

    return _replace_at(Checkpoint(model, params, state or {}), layer_paths, adapt)


def _with_factors(base: Params, factors: list[Params]) -> Params:
    return {"base": base, "dropout": {}, **dict(zip(_FACTORS, factors, strict=True))}


def _ancestors(path: str) -> list[str]:
    return [path[:i] for i, character in enumerate(path) if character == "/"]


def _dense_layers(model: Layer) -> dict[str, Layer]:
    """Returns the dense layers by path. Subclasses are skipped, as they may compute anything."""
    check_model(model)
    layers = layers_of(model)
    if any(isinstance(layer, LoRA) for layer in layers.values()):
        raise InputError(f"{model!r} has adapters already; first merge them with jn.merge_lora")
    return {path: layer for path, layer in layers.items() if type(layer) in (Dense, Int8Dense)}


def _adapters_of(model: Layer) -> dict[str, LoRA]:
    check_model(model)
    found = {path: layer for path, layer in layers_of(model).items() if isinstance(layer, LoRA)}
    if not found:
        raise InputError(f"{model!r} has no adapters; give the model that jn.lora returned")
    return found


def _replace_at(
    checkpoint: Checkpoint, paths: Iterable[str], change: Callable[..., Any]
) -> Checkpoint:
    """Applies `change(path, layer, params)` at each path. No path may lie inside another."""
    chosen = set(paths)
    if "" in chosen:
        return Checkpoint(*change("", checkpoint.model, checkpoint.params))
    in_order = (path for path, _ in walk(checkpoint.model) if path in chosen)  # `replace`'s order

    def by(layer: Layer, params: Params, state: State) -> Any:
        return *change(next(in_order), layer, params), state

    return replace(*checkpoint, at=map(glob.escape, chosen), by=by)
