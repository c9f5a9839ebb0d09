"""Validates the arguments of `export_onnx`, and names the file's inputs and dynamic axes."""

import collections
import copy
import dataclasses
import itertools
import keyword
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._errors import InputError
from jaxnets._rows import convert, is_table, jax_dtype, to_array
from jaxnets._trees import is_key, name_of
from jaxnets.interop._onnx.sizes import FUNCTIONS
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite
from jaxnets.layers._containers import Lambda
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._patches import Patches
from jaxnets.layers._paths import first_layer
from jaxnets.layers._run import check_keywords


@dataclasses.dataclass(frozen=True)
class ExportSpec:
    """What is exported: a model in float32 or float64, with an example and its dynamic axes."""

    model: Layer
    weights: Any  # the parameters and the state
    inputs: dict[str, np.ndarray]  # the example's arrays, by their names in the file
    structure: Any  # the treedef that rebuilds `(x, mask, keywords)` from `inputs`
    axes: dict[str, dict[int, str]]  # for each input, the name of each dynamic axis

    @property
    def size_sources(self) -> dict[str, tuple[str, int]]:
        """For each dynamic size, an input and an axis that have it."""
        return {n: (name, axis) for name, own in self.axes.items() for axis, n in own.items()}

    @property
    def sizes(self) -> dict[str, int]:
        return {n: self.inputs[name].shape[axis] for n, (name, axis) in self.size_sources.items()}

    def shapes_at(self, sizes: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
        return {
            name: tuple(sizes.get(self.axes[name].get(i, ""), n) for i, n in enumerate(array.shape))
            for name, array in self.inputs.items()
        }

    def arguments(self, arrays: Iterable[Any]) -> tuple[Any, Any, dict[str, Any]]:
        return jax.tree.unflatten(self.structure, arrays)

    def apply(self, weights: Any, *arrays: Any) -> dict[str, Any]:
        """Runs the model, and returns its outputs by their names in the file."""
        x, mask, keywords = self.arguments(arrays)
        y = self.model.apply(weights[0], x, mask=mask, state=weights[1], **keywords)
        if not (outputs := _by_name("y", y, self.inputs)):
            raise TypeError(f"expected it to give arrays, got {y!r}")
        return collections.OrderedDict(outputs)  # JAX would sort a plain dict


def _by_name(root: str, tree: Any, taken: Collection[str] = ()) -> dict[str, Any]:
    """Names the leaves of a pytree, avoiding the names in `taken`.

    A lone array is named `root`. Under the roots `x` and `y`, a dict's leaves are named by their
    keys. Other leaves get names such as `root.0`.
    """
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        key = name_of(path)
        is_free = root in ("x", "y") and key.partition(".")[0].isidentifier() and key not in taken
        name = key if is_free else f"{root}.{key}".removesuffix(".")
        while name in named or name in taken:
            name += "_"
        named[name] = leaf
    return named


def prepare(
    model: Layer, weights: Any, example: Any, mask: Any, keywords: Any, dynamic_axes: Any
) -> ExportSpec:
    """Validates the arguments. JAX's 64-bit mode must be on if and only if the model is float64."""
    check_keywords(model, keywords)
    if "x" in keywords or "y" in keywords:
        raise InputError("keywords: x and y name the file's input and output; rename that keyword")

    def arrays(name: str, tree: Any) -> Any:
        # If the model takes a single array, a list or tuple of rows is that array, not a pytree.
        is_one_array = _takes_one_array(model) and name in ("example", "mask") and tree is not None
        return jax.tree.map(
            lambda a: _array(name, a), tree, is_leaf=lambda a: is_one_array or is_table(a)
        )

    x = arrays("example", example)
    mask = arrays("mask", mask)
    keywords = arrays("keywords", keywords)
    others = _by_name("mask", mask)
    for name in sorted(keywords):
        others |= _by_name(name, keywords[name])
    if not (inputs := _by_name("x", x, others)):
        raise InputError(f"example: expected some real numbers, got {example!r}")
    for flags in jax.tree.leaves(mask):
        if flags.dtype != bool or all(
            flags.shape != a.shape[: flags.ndim] for a in jax.tree.leaves(x)
        ):
            raise InputError(
                "mask: expected booleans whose shape begins that of the example, "
                f"{jax.tree.map(np.shape, x)}, got {flags.dtype} of shape {flags.shape}"
            )
    structure = jax.tree.structure((x, mask, keywords))
    axes = _resolve_axes(dynamic_axes, inputs, others)
    return ExportSpec(
        _without_output_dtypes(model),
        jax.tree.map(_at_least_float32, weights),
        inputs | others,
        structure,
        axes,
    )


def _takes_one_array(model: Layer) -> bool:
    """Whether the model is known to take one array, so that a list can only be a list of rows."""
    first = first_layer(model)
    takes_trees = isinstance(first, Lambda) or (isinstance(first, Composite) and first._children)
    return first._is_built_in and not takes_trees


def _resolve_axes(
    given: Any, main: dict[str, Any], others: dict[str, Any]
) -> dict[str, dict[int, str]]:
    """Resolves `dynamic_axes` to the name of each dynamic axis of each input.

    `main` has the arrays of `x`, and `others` has the masks and keywords. An input that is not
    listed takes each axis's name from the first listed input with the same size on that axis.
    """
    inputs = main | others
    if not (isinstance(given, Mapping) and any(isinstance(key, str) for key in given)):
        given = {max(main, key=lambda name: main[name].ndim): given}
    if unknown := [name for name in given if name not in inputs]:
        raise InputError(f"dynamic_axes: expected inputs among {list(inputs)}, got {unknown[0]!r}")
    axes = {name: _name_axes(own, inputs[name]) for name, own in given.items()}
    for name in given:
        # Of the axes that the user did not name, inputs share only the batch axis.
        if len(given) > 1 and not isinstance(given[name], Mapping):
            suffix = list(inputs).index(name)
            axes[name] = {a: f"{n}_{suffix}" if a else n for a, n in axes[name].items()}
    found = [(a, inputs[name].shape[a], n) for name, own in axes.items() for a, n in own.items()]
    for (_, size, n), (_, other, m) in itertools.combinations(found, 2):
        if n == m and size != other:
            raise InputError(f"dynamic_axes: {n} is both {size} and {other} in the example")
    shared = {(axis, size): n for axis, size, n in reversed(found)}
    # Pair a pytree of masks with the inputs by position, since sizes may be equal by coincidence.
    masks = [name for name in others if name.startswith("mask.")]
    if len(masks) == len(main):
        for mask, masked in zip(masks, main, strict=True):
            if masked in axes and mask not in axes:
                axes[mask] = {a: n for a, n in axes[masked].items() if a < inputs[mask].ndim}
    for name in [name for name in inputs if name not in axes]:
        axes[name] = {a: shared[a, n] for a, n in enumerate(inputs[name].shape) if (a, n) in shared}
    return axes


def _array(name: str, given: Any) -> np.ndarray:
    try:
        x = np.asarray(to_array(given))
        x = x.astype(float if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype.newbyteorder("="))
        held = convert(x, jax_dtype(x))
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{name}: {error}") from None
    if not x.size or x.dtype.kind == "c":
        raise InputError(f"{name}: expected some real numbers, got {x.dtype} of shape {x.shape}")
    return held if x.dtype.kind == "f" else x


def _at_least_float32(leaf: Any) -> Any:
    if not hasattr(leaf, "dtype") or is_key(leaf):
        return leaf
    narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
    return np.asarray(leaf, np.float32 if narrow else None)


def _without_output_dtypes(setting: Any) -> Any:
    """Copies a layer, or one of its fields, so that no layer casts its output to 16 bits."""
    if type(setting) in (tuple, list):
        return type(setting)(map(_without_output_dtypes, setting))
    if not (isinstance(setting, Layer) and dataclasses.is_dataclass(setting)):
        return setting
    layer = copy.copy(setting)
    for field in dataclasses.fields(layer):
        rounds = isinstance(layer, Embedding | Patches) and field.name == "dtype"
        value = None if rounds else _without_output_dtypes(getattr(layer, field.name))
        object.__setattr__(layer, field.name, value)
    return layer


def _name_axes(given: Any, x: np.ndarray) -> dict[int, str]:
    """Validates one input's dynamic axes, and gives them default names if they have none."""
    listed: list[Any] = list(given) if np.iterable(given) else [None]
    fits = all(isinstance(a, numbers.Integral) and -x.ndim <= int(a) < x.ndim for a in listed)
    if not fits or len(axes := [int(a) % x.ndim for a in listed]) > len(set(axes)):
        raise InputError(
            f"dynamic_axes: expected distinct axes of the example's shape {x.shape}, "
            f"such as (0,), got {given!r}"
        )
    if not isinstance(given, Mapping):
        later = sorted(set(axes) - {0})
        usual = {1: ["length"], 2: ["height", "width"]}.get(len(later), [f"axis{a}" for a in later])
        return {axis: usual[later.index(axis)] if axis else "batch" for axis in sorted(axes)}
    names = list(given.values())
    if not all(map(_is_name, names)) or len(set(names)) < len(names):
        raise InputError(f"dynamic_axes: expected distinct names such as 'batch', got {names}")
    return dict(sorted(zip(axes, names, strict=True)))


def _is_name(name: Any) -> bool:
    plain = isinstance(name, str) and name.isascii() and name.isidentifier()
    return plain and not keyword.iskeyword(name) and name not in FUNCTIONS
