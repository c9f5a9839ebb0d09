"""Layers to JSON and back. Only registered classes are built, so a file runs no code of its own."""

import copy
import dataclasses
import inspect
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxnets._errors import InputError
from jaxnets.layers._base import BUILT_IN, Layer
from jaxnets.layers._checks import MOST_DEPTH, MOST_LAYERS
from jaxnets.layers._meshes import on_any_mesh

L = TypeVar("L", bound=Callable[..., Any])
T = TypeVar("T")
_CLASSES: dict[str, Any] = {}
_FUNCTIONS: dict[str, Any] = {
    f"jax.nn.{name}": value
    for name, value in vars(jax.nn).items()
    if callable(value) and not name.startswith("_")
}


def _name(cls: type) -> str:
    # Built-in names have a prefix, so that a later release's layer cannot clash with a user's.
    return f"jaxnets.{cls.__name__}" if cls in BUILT_IN else cls.__name__


def register(cls: L) -> L:
    """Registers a layer class, or a function that a layer holds, so that it can be saved by name.

    Use it as a decorator, above `@dataclasses.dataclass(frozen=True)`. A layer's settings may be
    numbers, strings, None, layers, registered functions, and tuples of those. Registering a name
    again replaces the earlier entry, as when a notebook cell is run twice.
    """
    if callable(cls) and not isinstance(cls, type):
        if not (name := getattr(cls, "__name__", "")).isidentifier():
            raise TypeError(f"expected a function with a name, as from def, got {cls!r}")
        _FUNCTIONS[name] = cls
        return cls
    if not (isinstance(cls, type) and issubclass(cls, Layer) and dataclasses.is_dataclass(cls)):
        raise TypeError(
            f"expected a dataclass that subclasses jn.Layer, got {cls!r}. "
            "Put @jn.register above @dataclasses.dataclass(frozen=True)."
        )
    _CLASSES[_name(cls)] = cls
    return cls


def built_in(cls: type[T]) -> type[T]:
    """Registers a layer class of jaxnets itself."""
    BUILT_IN.add(cls)
    for name in "apply", "apply_train", "run":
        owner = next((base for base in cls.__mro__ if name in vars(base)), Layer)
        if owner is not Layer and not hasattr(method := vars(owner)[name], "takes_any_mesh"):
            setattr(owner, name, on_any_mesh(method))
    return register(cls)


def _unregistered(name: str) -> InputError:
    if name.startswith("jaxnets."):
        return InputError(f"this version of jaxnets has no layer {name}; upgrade jaxnets")
    return InputError(f"the layer {name} is not registered; define it with @jn.register first")


def describe(model: Layer) -> Any:
    """Returns `to_json(model)`, after checking that `from_json` rebuilds the same model from it."""
    saved = to_json(model)
    try:
        same = json.dumps(to_json(from_json(saved))) == json.dumps(saved)
    except TypeError:
        same = False
    if not same:
        raise TypeError(
            f"cannot save {model!r}: a layer in it, built again from its fields, is not the same. "
            "Declare one that has its own __init__ with dataclass(frozen=True, init=False)."
        )
    return saved


def to_json(value: Any, place: str = "the model") -> Any:
    """Converts a layer or a setting to JSON values. Errors call the value `place`."""
    if isinstance(value, Layer):
        if (name := _name(type(value))) not in _CLASSES:
            raise _unregistered(name)
        if (module := _CLASSES[name].__module__) != type(value).__module__:
            raise InputError(
                f"cannot save {type(value).__module__}.{name}: it would load as {module}.{name}, "
                "which is registered under that name; rename one of them"
            )
        settings = {key: to_json(own, f"{name}.{key}") for key, own in _settings(value).items()}
        return {"layer": name, "settings": settings}
    if isinstance(value, tuple | list):
        return [to_json(item, place) for item in value]
    if isinstance(value, np.number | np.bool):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if callable(value) and not isinstance(value, type):
        return {"function": _function_name(value, place)}
    raise TypeError(
        f"cannot save {place}: expected a number, string, None, layer or tuple, "
        f"got {type(value).__name__}"
    )


def _settings(layer: Any) -> dict[str, Any]:
    def is_saved(field: Any) -> bool:
        if field.metadata.get("optional"):
            return getattr(layer, field.name) != field.default
        return field.init

    return {f.name: getattr(layer, f.name) for f in dataclasses.fields(layer) if is_saved(f)}


def _function_name(function: Any, place: str) -> str:
    def origin(value: Any) -> tuple[Any, ...]:
        """Identifies a function, alike for each run of its definition unless it is a closure."""
        closure = getattr(value, "__closure__", None) or not inspect.isfunction(value)
        return (id(value),) if closure else (value.__module__, value.__qualname__)

    for name, known in _FUNCTIONS.items():
        if origin(known) == origin(function):
            return name
    raise TypeError(
        f"cannot save {place}: the function {getattr(function, '__name__', function)} is not "
        "registered; define it with def and @jn.register"
    )


def from_json(saved: Any) -> Any:
    """Builds the model that `to_json` described, unless it has too many layers or is too deep."""
    # The description is measured before any layer is built, and then the layers, since a stack
    # stands for many.
    _check_extent(saved, _described_layers)
    model = _build(saved)
    _check_extent(model, _layers_that_run)
    return model


def _layers_that_run(layer: Any) -> Iterable[Layer]:
    return getattr(getattr(layer, "_unrolled", layer), "_children", {}).values()


def _check_extent(root: Any, children: Callable[[Any], Iterable[Any]]) -> None:
    count, level = 0, [root]
    for _ in range(MOST_DEPTH):
        inner = itertools.chain.from_iterable(map(children, level))
        level = list(itertools.islice(inner, MOST_LAYERS + 1 - count))
        if (count := count + len(level)) > MOST_LAYERS:
            raise InputError(f"the model is over the limit of {MOST_LAYERS:,} layers in all")
    if level:
        raise InputError(f"the model's layers are nested deeper than the limit of {MOST_DEPTH}")


def _described_layers(value: Any) -> Iterator[Any]:
    """Yields the layers and functions directly inside a description, or inside a list."""
    for item in value.get("settings", {}).values() if isinstance(value, dict) else value or ():
        if isinstance(item, dict):
            yield item
        elif isinstance(item, list):
            yield from _described_layers(item)


def _build(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_build, value))
    if not isinstance(value, dict):
        return value
    if "function" in value:
        if (name := value["function"]) not in _FUNCTIONS:
            raise InputError(
                f"the function {name} is not registered; define it with @jn.register first"
            )
        return _FUNCTIONS[name]
    if (cls := _CLASSES.get(value["layer"])) is None:
        raise _unregistered(value["layer"])
    settings = {name: _build(setting) for name, setting in value["settings"].items()}
    if unknown := settings.keys() - {field.name for field in dataclasses.fields(cls)}:
        raise InputError(
            f"the layer {value['layer']} was saved with settings that it does not have here "
            f"({', '.join(sorted(unknown))}); use the version that saved it, or a later one"
        )
    if cls.__dataclass_params__.init:
        arguments = [field.name for field in dataclasses.fields(cls) if field.init]
        layer = cls(**{name: settings.pop(name) for name in arguments if name in settings})
        layer = copy.copy(layer) if settings else layer  # the copy has no cached children
    else:
        layer = object.__new__(cls)  # its own __init__ need not take the fields by name
    for name, setting in settings.items():
        object.__setattr__(layer, name, setting)
    return layer
