"""Low-rank adapters: adding them to a model, merging them, and their files. See docs/lora.md."""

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
    """The model with a low-rank adapter beside its dense layers, float or int8.

    It takes and gives the same shapes, and at first the same values. Train the adapters with
    `jn.fit(..., trainable="*lora*")`. Nothing is mutated.

    Args:
        model: Any layer.
        params: Its parameters, shaped as by `init`.
        state: Its state, if it has any.
        rank: The width between an adapter's two factors.
        key: To draw each first factor. The second starts as zeros.
        targets: Patterns over the paths of the dense layers, or of layers that hold them.
        alpha: An adapter's output is scaled by `alpha / rank`. None is `rank`.
        dropout: The rate on an adapter's input.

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

    return _changed(Checkpoint(model, params, state or {}), paths, adapt)


def merge_lora(model: Layer, params: Params, state: State | None = None) -> Checkpoint:
    """The model that `lora` was given, in its shapes, with each adapter added to its weight.

    An int8 weight is rounded again, which blurs a small change. For the most exact result, load
    the adapters into the float model, merge them there, and then quantize.
    """

    def merge(path: str, layer: Any, params: Params) -> tuple[Layer, Params]:
        base, (weight, bias) = layer.base, layer._affine(params)
        if not isinstance(base, Int8Dense):
            return base, params["base"] | {"weight": weight}
        dense, arrays = Dense(base.inputs, base.outputs), {"weight": weight, "bias": bias}
        return base, quantize(dense, arrays, input_bits=base.input_bits).params

    return _changed(Checkpoint(model, params, state or {}), _adapters(model), merge)


def save_lora(path: PathLike, model: Layer, params: Params) -> None:
    """Writes the adapters alone, `(inputs, rank)` and `(rank, outputs)` each, for `load_lora`."""
    adapters = _adapters(model)
    pairs = [Sequential(*(layer._children[n] for n in _FACTORS)) for layer in adapters.values()]
    held, arrays = Sequential(*pairs), []
    for place, layer in adapters.items():
        own = params
        for name in filter(None, place.split("/")):
            own = own.get(name, {})
        layer._begin(own, None, None)  # it checks the parameters
        arrays.append({str(i): own[name] for i, name in enumerate(_FACTORS)})
    about = [{"path": p, "alpha": a.alpha, "dropout": a.dropout} for p, a in adapters.items()]
    save(path, held, dict(zip(held._listed, arrays, strict=True)), metadata={"lora": about})


def load_lora(
    path: PathLike, model: Layer, params: Params, state: State | None = None
) -> Checkpoint:
    """The model with the adapters that `save_lora` wrote. It takes and gives the same shapes.

    `model` is the one that `lora` was given, with float or int8 weights.
    """
    saved: Any = load(path)
    if "lora" not in saved.metadata:
        raise InputError(f"{path} holds a whole model, not adapters; open it with jn.load")
    places = [about["path"] for about in saved.metadata["lora"]]
    dense = _dense_layers(model)
    if missing := [place for place in places if place not in dense]:
        raise InputError(
            f"{path} has an adapter for {missing[0]}, where {model!r} has no Dense layer; give "
            "the model that the adapters were trained on"
        )

    def adapt(place: str, base: Any, params: Params) -> tuple[Layer, Params]:
        index = places.index(place)
        (a, b), about = saved.model[index].layers, saved.metadata["lora"][index]
        if (a.inputs, b.outputs) != (base.inputs, base.outputs):
            raise InputError(
                f"{path} has an adapter from {a.inputs} to {b.outputs} features for {place}, which "
                f"is {base!r}; give the model that the adapters were trained on"
            )
        factors = saved.params[saved.model._listed[index]]
        layer = LoRA(base, a.outputs, about["alpha"], dropout=about["dropout"])
        return layer, _with_factors(params, [factors["0"], factors["1"]])

    return _changed(Checkpoint(model, params, state or {}), places, adapt)


def _with_factors(base: Params, factors: list[Params]) -> Params:
    return {"base": base, "dropout": {}, **dict(zip(_FACTORS, factors, strict=True))}


def _ancestors(path: str) -> list[str]:
    return [path[:i] for i, character in enumerate(path) if character == "/"]


def _dense_layers(model: Layer) -> dict[str, Layer]:
    """A subclass may compute anything, so it gets no adapter."""
    check_model(model)
    layers = layers_of(model)
    if any(isinstance(layer, LoRA) for layer in layers.values()):
        raise InputError(f"{model!r} has adapters already; first merge them with jn.merge_lora")
    return {path: layer for path, layer in layers.items() if type(layer) in (Dense, Int8Dense)}


def _adapters(model: Layer) -> dict[str, LoRA]:
    check_model(model)
    found = {path: layer for path, layer in layers_of(model).items() if isinstance(layer, LoRA)}
    if not found:
        raise InputError(f"{model!r} has no adapters; give the model that jn.lora returned")
    return found


def _changed(whole: Checkpoint, paths: Iterable[str], change: Callable[..., Any]) -> Checkpoint:
    """With `change(path, layer, params)` at each of these paths. None is inside another."""
    chosen = set(paths)
    if "" in chosen:
        return Checkpoint(*change("", whole.model, whole.params))
    in_order = (path for path, _ in walk(whole.model) if path in chosen)  # as `replace` meets them

    def by(layer: Layer, params: Params, state: State) -> Any:
        return *change(next(in_order), layer, params), state

    return replace(*whole, at=map(glob.escape, chosen), by=by)
