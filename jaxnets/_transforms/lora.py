"""Adds low-rank adapters to a model, merges them, and saves and loads them. See docs/lora.md."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike
from jaxnets._transforms.lora_base import (
    base_arrays,
    base_checksums,
    changed_arrays,
    first_mismatch,
    sample_values,
    with_base_checksums,
)
from jaxnets._transforms.quantize import quantize
from jaxnets._transforms.replace import for_each_layer, transform
from jaxnets._trees import by_path, name_of
from jaxnets.checkpoint import Checkpoint, load, save
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_key, check_model
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._int8 import Int8Dense
from jaxnets.layers._lora import LoRA
from jaxnets.layers._paths import (
    Globs,
    Patterns,
    layers_of,
    layers_with_statistics,
    lineage,
    stack_sizes,
    subtree,
    walk,
)
from jaxnets.layers._scan import layer_of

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
    trained. `jn.fit` trains only the adapters by default. The arguments are not mutated.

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
    paths = [path for path in dense if globs.match(*lineage(path))]
    if not paths:
        raise InputError(f"targets: {targets!r} leaves no Dense layer of {model!r} to adapt")

    def adapt(path: str, base: Any, params: Params, *numbers: int) -> tuple[Layer, Params]:
        layer = LoRA(base, rank, rank if alpha is None else alpha, dropout=dropout)
        keys = jax.random.split(
            functools.reduce(jax.random.fold_in, (list(dense).index(path), *numbers), key)
        )
        factors = [layer._children[n].init(k) for n, k in zip(_FACTORS, keys, strict=True)]
        return layer, with_factors(params, factors)

    return adapted(Checkpoint(model, params, state or {}), paths, adapt)


def merge_lora(model: Layer, params: Params, state: State | None = None) -> Checkpoint:
    """Returns a `Checkpoint` of the model with each adapter added into its base weight.

    The result has the layers and parameter shapes of the model that was passed to `lora`.

    An int8 weight is rounded again, which can lose a small update. For the most accurate result,
    load the adapters into the float model, merge them there, and then quantize.
    """

    def merge(path: str, layer: Any, params: Params, *numbers: int) -> tuple[Layer, Params]:
        base, (weight, bias) = layer.base, layer._affine(params)
        if not isinstance(base, Int8Dense):
            return base, params["base"] | {"weight": weight}
        dense, arrays = Dense(base.inputs, base.outputs), {"weight": weight, "bias": bias}
        return base, quantize(dense, arrays, input_bits=base.input_bits).params

    return _replace_at(Checkpoint(model, params, state or {}), _adapters_of(model), merge)


def save_lora(path: PathLike, model: Layer, params: Params, state: State | None = None) -> None:
    """Writes what `model` adds to its base model to `path`, for `load_lora` to read.

    The file holds each adapter's two factors, `(inputs, rank)` and `(rank, outputs)`, along with
    its layer's path, its `alpha` and its dropout rate. It also holds any other array that differs
    from what `lora` was given, such as a trained head, and `state` if that differs. Without
    `state`, it raises if a layer with statistics has been trained.
    """
    adapters = _adapters_of(model)
    pairs = [Sequential(*(layer._children[n] for n in _FACTORS)) for layer in adapters.values()]
    container, factors = Sequential(*pairs), []
    for layer_path, layer in adapters.items():
        layer._begin(own := subtree(params, layer_path), None, None)  # validates the parameters
        factors.append({str(i): own[name] for i, name in enumerate(_FACTORS)})
    arrays = base_arrays(params, state)
    changed = changed_arrays(model, arrays)
    trained = {p: array for p, array in by_path(params).items() if f"params/{p}" in changed}
    if not state:
        _check_statistics(model, params, trained)
    if not base_checksums(model):
        notice(
            f"{path} holds the base's arrays too, since the model has no record of what they were "
            "before training."
        )
    others = {"params": trained, "state": state if len(changed) > len(trained) else {}}
    settings = [{"path": p, "alpha": a.alpha, "dropout": a.dropout} for p, a in adapters.items()]
    metadata = {"lora": settings, "base": sample_values(arrays, changed)}
    container_params = dict(zip(container._listed, factors, strict=True))
    save(path, container, container_params, others, metadata=metadata)


def _check_statistics(model: Layer, params: Params, trained: Iterable[str]) -> None:
    """Raises if the training that changed these arrays and the adapters moved statistics too."""
    state = {}
    with contextlib.suppress(TypeError):  # a Flax module may be unable to make its state
        state = jax.eval_shape(model.init_state)
    unfrozen = {"", *(outer for p in (*trained, *_adapters_of(model)) for outer in lineage(p))}
    for path in layers_with_statistics(model, state):
        if path in unfrozen or (trained and not by_path(subtree(params, path))):
            raise InputError(
                f"save_lora: training may have moved the statistics of {path or repr(model)}, "
                "which would be lost; pass the state that training returned as state="
            )


def load_own_lora(path: PathLike, base: Checkpoint, check_base: bool) -> Checkpoint:
    """Does the work of `jn.load_lora` for a file that `save_lora` wrote."""
    model = base.model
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

    def adapt(layer_path: str, base: Any, params: Params, *numbers: int) -> tuple[Layer, Params]:
        index = layer_paths.index(layer_path)
        (a, b), settings = saved.model[index].layers, saved.metadata["lora"][index]
        if (a.inputs, b.outputs) != (base.inputs, base.outputs):
            raise InputError(
                f"{path} has an adapter from {a.inputs} to {b.outputs} features for {layer_path}, "
                f"which is {base!r}; give the model that the adapters were trained on"
            )
        factors = saved.params[saved.model._listed[index]]
        if (stack := factors["0"]["weight"].shape[:-2]) != stack_sizes(model, layer_path):
            raise InputError(
                f"{path} has adapters for a Scan of {stack} layers at {layer_path}; give the model "
                "that the adapters were trained on"
            )
        factors = functools.reduce(layer_of, numbers, factors)
        layer = LoRA(base, a.outputs, settings["alpha"], dropout=settings["dropout"])
        return layer, with_factors(params, [factors["0"], factors["1"]])

    new = adapted(base, layer_paths, adapt)
    trained = with_arrays(new.params, saved.state.get("params", {}), path)
    new = dataclasses.replace(new, params=trained, state=saved.state.get("state") or new.state)
    given = sample_values(base_arrays(new.params, new.state))
    if check_base and (odd := first_mismatch(saved.metadata.get("base", {}), given)):
        raise InputError(
            f"{path} was trained on another base, whose {odd} differs; give that base, or pass "
            "check_base=False"
        )
    return new


def with_arrays(params: Params, arrays: dict[str, Any], file: PathLike) -> Params:
    """Returns `params` with `arrays` at their paths."""
    shapes = {path: np.shape(array) for path, array in by_path(params).items()}
    for path, array in arrays.items():
        if shapes.get(path) != np.shape(array):
            raise InputError(
                f"{file} has a trained {path} of shape {np.shape(array)}, which the model lacks; "
                "give the model that was trained, with int8 weights only where it had them"
            )
    return jax.tree.map_with_path(lambda keys, old: arrays.get(name_of(keys, "/"), old), params)


def with_factors(base: Params, factors: list[Params]) -> Params:
    """Returns the parameters of a `LoRA`, given those of its base layer and its two factors."""
    return {"base": base, "dropout": {}, **dict(zip(_FACTORS, factors, strict=True))}


def adapted(base: Checkpoint, paths: Iterable[str], adapt: Callable[..., Any]) -> Checkpoint:
    """Like `_replace_at`, and records the checksums of the base's arrays in the new model."""
    new = _replace_at(base, paths, adapt)
    arrays = base_arrays(new.params, new.state)
    return dataclasses.replace(new, model=with_base_checksums(new.model, arrays))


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
    """Applies `change(path, layer, params, *its numbers in any Scans)` at each path."""
    chosen = set(paths)

    def at_path(path: str, old: Checkpoint, sizes: tuple[int, ...]) -> Checkpoint:
        def of_one(own: Checkpoint, numbers: tuple[int, ...]) -> Checkpoint:
            layer, params = change(path, own.model, own.params, *numbers)
            return Checkpoint(layer, params, own.state)

        return for_each_layer(of_one, old, sizes) if path in chosen else old

    return transform(checkpoint, at_path, in_blocks=True)
