"""Layers that arrange other layers, and a layer of a plain function."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import OPTIONAL, Layer, Lookups, Params, State, keywords_of
from jaxnets.layers._checks import check_choice, check_input, check_mask, unpack
from jaxnets.layers._composite import Composite, numbered
from jaxnets.layers._registry import built_in, from_json, to_json
from jaxnets.layers._run import Run


@built_in
@dataclasses.dataclass(frozen=True)
class Lambda(Layer):
    """Applies `function(x)` as a layer with no parameters, for any shapes.

    Containers wrap a plain function in this layer. The function also gets `mask` and other keywords
    if its signature names them. The output's mask is the input's. For the layer to be saved, the
    function must come from `jax.nn` or be registered with `jn.register`.

    >>> Lambda(jnp.square).apply({}, jnp.array([3.0]))
    Array([9.], dtype=float32)
    """

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not _is_function(self.function):
            raise TypeError(f"Lambda: expected a function, got {self.function!r}")

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        **keywords: Any,
    ) -> Any:
        unpack(self, params)
        if mask is not None and hasattr(x, "shape"):
            check_mask(self, mask, x.shape[: mask.ndim])
            if x.ndim == mask.ndim + 1:  # padding may hold NaN
                x = jnp.where(mask[..., None], x, jnp.zeros((), x.dtype))
        return self.function(x, **keywords, **({"mask": mask} if "mask" in self._named else {}))

    def __reduce__(self) -> Any:
        """Pickles a function of `jax.nn` by name, because `pickle` refuses the jitted ones."""
        name = getattr(self.function, "__name__", "")
        if type(self) is Lambda and getattr(jax.nn, name, None) is self.function:
            return from_json, (to_json(self),)
        return super().__reduce__()

    @property
    def _named(self) -> frozenset[str]:
        """The keywords that the function names. A `**` is ignored, since wrappers have one."""
        return frozenset(filter(str.isidentifier, keywords_of(self.function, 1)))

    @property
    def _keywords(self) -> frozenset[str]:
        return self._named - {"mask"}


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, Layer) and not inspect.isclass(value)


def _as_layer(container: Layer, given: Any) -> Layer:
    if not (isinstance(given, Layer) or _is_function(given)):
        kind = type(container).__name__
        raise TypeError(
            f"{kind}: expected layers or functions as separate arguments, got {given!r}"
        )
    return given if isinstance(given, Layer) else Lambda(given)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class _Container(Composite):
    """A composite that is given its children as arguments, by position or by keyword."""

    layers: tuple[Layer, ...]
    _names: tuple[str, ...] = dataclasses.field(default=(), repr=False, metadata=OPTIONAL)

    def __init__(self, /, *layers: Any, **named: Any) -> None:
        self._set_layers(dict(zip(numbered(layers), layers, strict=True)) | named)

    def _set_layers(self, children: Mapping[str, Any]) -> None:
        layers = tuple(_as_layer(self, child) for child in children.values())
        by_position = list(children) == list(numbered(layers))
        vars(self).update(layers=layers, _names=() if by_position else tuple(children))

    @property
    def _listed(self) -> list[str]:
        """The name of each of `layers`, in order."""
        return list(self._names or numbered(self.layers))

    def children(self) -> dict[str, Layer]:
        return dict(zip(self._listed, self.layers, strict=True))

    def _with_child(self, name: str, layer: Layer) -> Self:
        if name not in self._listed:
            return super()._with_child(name, layer)
        pairs = zip(self._listed, self.layers, strict=True)
        return self._with(layers=tuple(layer if own == name else old for own, old in pairs))


@built_in
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Sequential(_Container):
    """Applies layers one after another, handing each its own key, state and mask.

    It takes the shape that the first layer takes, and gives the one that the last gives. Parameters
    and state are keyed by position, padded with zeros so that they sort in order, or by name for
    layers given as keywords. Each layer gets the keywords of `apply` that it takes.

    `model[i]` and `model["name"]` give a layer. A slice keeps its layers' names, so it accepts
    either the whole model's parameters and state or only its own part of them.

    >>> import jaxnets as jn
    >>> model = Sequential(body=jn.MLP([3, 8, 4]), squash=jnp.tanh, head=jn.Dense(4, 2))
    >>> model[:-1].apply(model.init(jax.random.key(0)), jnp.ones((5, 3))).shape
    (5, 4)
    """

    # The names of the layers that slicing cut off.
    _cut: tuple[str, ...] = dataclasses.field(
        default=(), repr=False, compare=False, metadata=OPTIONAL
    )

    def __len__(self) -> int:
        """Returns the number of layers."""
        return len(self.layers)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, which: int | str | slice) -> Any:
        """Returns a layer by position or name, or a `Sequential` for a slice of positions."""
        if isinstance(which, str):
            if which not in self._children:
                raise KeyError(f"expected one of {self._listed}, got {which!r}")
            return self._children[which]
        if not isinstance(which, slice):
            return self.layers[which]
        part, kept = Sequential(), self._listed[which]
        part._set_layers({name: self._children[name] for name in kept})
        cut = *self._cut, *(name for name in self._listed if name not in kept)
        return part._with(_cut=cut, _recomputed=tuple(n for n in self._recomputed if n in kept))

    def _allows_extra_params(self, names: set[str]) -> bool:
        return names <= set(self._cut) or super()._allows_extra_params(names)

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        if not (self._children and self._is_built_in):
            return {}
        name, first = next(iter(self._children.items()))  # later inputs are not known yet
        return {(name, *path): read for path, read in first._lookups(x, mask).items()}


@built_in
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Residual(_Container):
    """Adds its input to the output of its layers: `x + Sequential(*layers)(x)`.

    The layers must keep the shape of `x`. With a `shortcut` layer, such as a projection, the output
    is `shortcut(x) + Sequential(*layers)(x)`, and the two terms must have the same shape. The
    shortcut's parameters are under `"shortcut"`.
    """

    shortcut: Layer | None = dataclasses.field(default=None, metadata=OPTIONAL)

    def __init__(self, /, *layers: Any, shortcut: Any = None, **named: Any) -> None:
        super().__init__(*layers, **named)
        vars(self)["shortcut"] = None if shortcut is None else _as_layer(self, shortcut)

    def children(self) -> dict[str, Layer]:
        return super().children() | ({} if self.shortcut is None else {"shortcut": self.shortcut})

    def forward(self, run: Run, x: Any, mask: Any, **keywords: Any) -> Any:
        if self.shortcut is None and not isinstance(x, tuple | Mapping):
            x = check_input(self, x, mask)
        y = run.chain(self._listed, x, mask, **keywords)
        skipped = x if self.shortcut is None else run("shortcut", x, mask, **keywords)
        return jax.tree.map(self._add, y, skipped)

    def _add(self, y: Array, skipped: Any) -> Array:
        skipped = check_input(self, skipped, None)
        if jnp.shape(y) == skipped.shape:
            return skipped.astype(y.dtype) + y
        if self.shortcut is None:
            wanted, remedy = "keep the shape", ". To change it, pass a projection as shortcut=."
        else:
            wanted, remedy = "give the shortcut's shape", ""
        raise ValueError(
            f"{self!r}: expected its layers to {wanted} {skipped.shape}, got {jnp.shape(y)}{remedy}"
        )

    def output_mask(self, mask: Array | None) -> Array | None:
        return mask if self.shortcut is None else self.shortcut.output_mask(mask)

    @property
    def _shares_input_type(self) -> bool:
        return self._is_built_in and self.shortcut is None

    def _with_child(self, name: str, layer: Layer) -> Self:
        return (
            self._with(shortcut=layer) if name == "shortcut" else super()._with_child(name, layer)
        )


_MERGES: dict[str, Callable[..., Array]] = {
    "concat": lambda *arrays: jnp.concatenate(arrays, -1),
    "add": lambda *arrays: functools.reduce(operator.add, arrays),
    "multiply": lambda *arrays: functools.reduce(operator.mul, arrays),
}


@built_in
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Parallel(_Container):
    """Gives every layer the same input, and merges their outputs, each `(..., features)`.

    The layers are named as in `Sequential`, and the output's mask is that of the first layer.

    `merge="concat"` joins the outputs along the last axis. `"add"` and `"multiply"` take outputs of
    the same rank, and broadcast axes of size 1. None gives a tuple of the outputs.

    >>> import jaxnets as jn
    >>> model = Parallel(jn.Dense(3, 2), jn.Dense(3, 4))
    >>> model.apply(model.init(jax.random.key(0)), jnp.ones((5, 3))).shape
    (5, 6)
    """

    merge: str | None = "concat"

    def __init__(self, /, *layers: Any, merge: str | None = "concat", **named: Any) -> None:
        super().__init__(*layers, **named)
        vars(self)["merge"] = merge
        check_choice(self, "merge", (*_MERGES, None))
        if not self.layers:
            raise ValueError("Parallel: expected at least one layer, got none")

    def forward(self, run: Run, x: Any, mask: Any, **keywords: Any) -> Any:
        outputs = tuple(run(name, x, mask, **keywords) for name in run.children)
        return outputs if self.merge is None else jax.tree.map(self._merge, *outputs)

    def _merge(self, *outputs: Any) -> Array:
        shapes = list(map(jnp.shape, outputs))
        if self.merge == "concat":
            fit = len({shape[:-1] for shape in shapes}) == 1
        else:
            fit = all(len(set(sizes) - {1}) < 2 for sizes in zip(*shapes, strict=False))
        if not fit or len(set(map(len, shapes))) > 1:
            raise ValueError(
                f"{self!r}: expected outputs that can {self.merge}, got shapes {shapes}"
            )
        with jax.numpy_dtype_promotion("standard"):
            return _MERGES[self.merge or ""](*map(jnp.asarray, outputs))

    def output_mask(self, mask: Array | None) -> Array | None:
        return self.layers[0].output_mask(mask)

    @property
    def _shares_input_type(self) -> bool:
        return False
