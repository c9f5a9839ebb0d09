"""Which mesh axes split each array of a model, and each batch. See docs/scale.md."""

import contextlib
import fnmatch
import functools
import glob
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxnets._devices import DATA, Shardings, automatic, choose_devices
from jaxnets._errors import InputError
from jaxnets._transforms import tensor_parallel
from jaxnets._trees import by_path, is_split, name_of
from jaxnets.layers._base import Layer
from jaxnets.layers._pass import in_pass
from jaxnets.layers._paths import Globs, stack_sizes
from jaxnets_kernels import is_tracing

MODEL = "model"  # the mesh axis of tensor parallelism
Rule = str | Mapping[str, jax.P]
Sharding = Rule | Sequence[Rule]
Axes = list[tuple[str, ...]]  # the mesh axes that split each axis of an array


class Layout:
    """The `mesh=` and `sharding=` of `fit`, for one model.

    Attributes:
        mesh: The user's mesh, on which results are given back.
        automatic: The same mesh with automatic axes, on which programs run.
        batch_axes: The mesh axes that split the rows of a batch.
        of_rows: The shardings for a batch.
    """

    def __init__(self, model: Layer, mesh: Mesh | None, sharding: Sharding | None) -> None:
        if not isinstance(mesh, Mesh | None):
            raise TypeError(f"mesh: expected one from jax.make_mesh, got {type(mesh).__name__}")
        self._model, (self._patterns, self._is_fsdp, self._is_tensor) = model, _rules(sharding)
        self.mesh = (
            mesh or current_mesh() or default_mesh(sharding, choose_devices(None, local=False))
        )
        self.automatic, axes = automatic(self.mesh), self.mesh.axis_names
        named = _axes_in(self._patterns)
        free = tuple(name for name in axes if name not in named | {MODEL})
        self.batch_axes: tuple[str, ...] = (DATA,) if DATA in axes else free
        lacking = [MODEL] * (self._is_tensor and MODEL not in axes)
        if lacking := lacking or [DATA] * (self._is_fsdp and not self.batch_axes):
            raise InputError(
                f"mesh: expected an axis named {lacking[0]!r} for sharding={sharding!r:.60}, got "
                f"{dict(self.mesh.shape)}"
            )
        self.of_rows = Shardings.on_mesh(self.automatic, self.batch_axes)
        self._splits_rows_and_weights = self._is_fsdp or not named.isdisjoint(self.batch_axes)

    @classmethod
    def of(cls, model: Layer, mesh: Mesh | None, sharding: Sharding | None) -> "Layout | None":
        return None if mesh is None and sharding is None else cls(model, mesh, sharding)

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def specs(self, params: Any, checks: bool = True) -> Any:
        """Returns a `jax.P` for each array. It raises if the layout does not fit them.

        Without `checks`, they may be only some of the parameters, so a pattern may match none.
        """
        arrays = by_path(params)
        if self._patterns and checks:
            Globs("sharding", list(self._patterns)).check(list(arrays))
        splits = tensor_parallel.splits(self._model, self.size([MODEL])) if self._is_tensor else {}

        def spec(keys: Any, array: Any) -> jax.P:
            path, shape = name_of(keys, "/"), np.shape(array)
            stacked = len(stack_sizes(self._model, path))
            matching = [own for p, own in self._patterns.items() if fnmatch.fnmatchcase(path, p)]
            if matching:
                return self._checked(path, shape, _as_axes(matching[-1], len(shape), stacked))
            axes: Axes = [()] * len(shape)
            if split := splits.get(path):
                axes[split.axis] = (MODEL,)
                self._checked(path, shape, axes, split.heads)
            return self._with_fsdp(shape, axes, stacked)

        return jax.tree.map_with_path(spec, params)

    def specs_like_params(self, params: Any, tree: Any) -> Any:
        """Returns a `jax.P` for each array of an optimiser's state, or of a moving average.

        One that has a parameter's shape, and a path that ends in that parameter's, is split alike.
        """
        shapes, specs = by_path(params), by_path(self.specs(params))

        def spec(keys: Any, array: Any) -> jax.P:
            names, shape = name_of(keys, "/").split("/"), np.shape(array)
            for path in ("/".join(names[i:]) for i in range(len(names))):
                if path in shapes and np.shape(shapes[path]) == shape:
                    return specs[path]
            return self._with_fsdp(shape, [()] * len(shape), 0)

        return jax.tree.map_with_path(spec, tree)

    def shardings(self, specs: Any, mesh: Any = None) -> Any:
        return jax.tree.map(lambda spec: jax.NamedSharding(mesh or self.automatic, spec), specs)

    def constrain(self, tree: Any, specs: Any) -> Any:
        """Within a program on the automatic mesh, says how these arrays are to be split."""
        shardings = self.shardings(specs, self.automatic.abstract_mesh)
        return jax.lax.with_sharding_constraint(tree, shardings)

    @contextlib.contextmanager
    def tracing(self, rows: int) -> Iterator[None]:
        """A context for tracing a pass over a batch of `rows`, on the automatic mesh.

        Where one mesh axis splits both rows and weights, XLA could make the outputs of a product
        follow either. They are told to follow the rows, so that the weights are gathered.
        """

        def by_rows(array: Any) -> Any:
            if not isinstance(array, jax.Array) or array.shape[:1] != (rows,):
                return array
            rest = [jax.P.UNCONSTRAINED] * (array.ndim - 1)
            return self.constrain(array, jax.P(self.batch_axes, *rest))

        is_needed = self._splits_rows_and_weights and not rows % self.of_rows.parts
        place = functools.partial(jax.tree.map, by_rows) if is_needed else None
        with jax.sharding.use_abstract_mesh(self.automatic.abstract_mesh), in_pass(place=place):
            yield

    def _with_fsdp(self, shape: tuple[int, ...], axes: Axes, stacked: int) -> jax.P:
        """Splits the longest axis that divides, but not one that a `Scan` steps through."""
        fitting = [
            d
            for d in range(stacked, len(shape))
            if self._is_fsdp and not shape[d] % self.size(axes[d] + self.batch_axes)
        ]
        if fitting:
            best = max(fitting, key=lambda d: (not axes[d], shape[d]))
            axes[best] += self.batch_axes
        return _as_spec(axes)

    def _checked(
        self, path: str, shape: tuple[int, ...], axes: Axes, heads: int | None = None
    ) -> jax.P:
        spec, used = _as_spec(axes), [name for names in axes for name in names]
        start = f"sharding: {path} of shape {shape}"
        if len(axes) > len(shape):
            raise InputError(f"{start} has fewer axes than the {len(axes)} of {spec}")
        if unknown := [name for name in used if name not in self.mesh.shape]:
            raise InputError(
                f"{start} is split over {unknown[0]!r}, and the mesh is {dict(self.mesh.shape)}"
            )
        if len(set(used)) < len(used):
            raise InputError(f"{start} is split twice over one mesh axis, by {spec}")
        for d, names in enumerate(axes):
            if (heads or shape[d]) % (devices := self.size(names)):
                held = f"{heads} heads" if heads else f"size {shape[d]}"
                raise InputError(
                    f"{start} cannot be split along axis {d}, of {held}, among the {devices} "
                    f"devices of {' and '.join(map(repr, names))}; change the mesh, or give this "
                    "array a pattern of its own"
                )
        return spec


def _rules(sharding: Sharding | None) -> tuple[dict[str, jax.P], bool, bool]:
    """Returns the patterns, and whether FSDP and tensor parallelism are asked for."""
    rules = sharding if isinstance(sharding, list | tuple) else [sharding]
    patterns: dict[str, jax.P] = {}
    for rule in rules:
        if isinstance(rule, Mapping) and all(isinstance(a, jax.P) for a in rule.values()):
            patterns |= rule
        elif rule not in ("fsdp", "tensor", None):
            raise InputError(
                'sharding: expected "fsdp", "tensor", a dict from patterns to jax.P(...), or a '
                f"list of those, got {rule!r:.80}"
            )
    if excluding := [pattern for pattern in patterns if str(pattern).startswith("!")]:
        raise InputError(
            f"sharding: {excluding[0]!r} cannot exclude here; to keep arrays whole, end with "
            f"{excluding[0][1:]!r}: jax.P()"
        )
    return patterns, "fsdp" in rules, "tensor" in rules


def _axes_in(patterns: Mapping[str, jax.P]) -> set[str]:
    return set(jax.tree.leaves([tuple(spec) for spec in patterns.values()]))


def default_mesh(sharding: Sharding | None, devices: Sequence[Any]) -> Mesh:
    """Returns the devices along the one mesh axis that `sharding` needs."""
    patterns, is_fsdp, is_tensor = _rules(sharding)
    names = tuple(sorted(_axes_in(patterns).union([DATA] * is_fsdp, [MODEL] * is_tensor)))
    if len(names) > 1:
        raise InputError(f"mesh: this sharding needs one; pass jax.make_mesh(sizes, {names})")
    return Mesh(np.array(devices), names or (DATA,), (AxisType.Auto,))


def current_mesh() -> Mesh | None:
    """Returns the mesh of an enclosing `jax.set_mesh`."""
    return None if is_tracing() or (mesh := jax.sharding.get_mesh()).empty else mesh


def existing_layout(
    params: Any, devices: Any = None
) -> tuple[Mesh | None, dict[str, jax.P] | None]:
    """Returns the `mesh` and the `sharding` that leave these arrays as they are split.

    Both are None if none is split, or if `devices` asks for other ones than theirs.
    """
    split = {path: array for path, array in by_path(params).items() if is_split(array)}
    if len(meshes := {array.sharding.mesh for array in split.values()}) > 1:
        raise InputError(f"params: expected them on one mesh, got {' and '.join(map(str, meshes))}")
    if not (mesh := next(iter(meshes), None)):
        return None, None
    if devices is not None and {*choose_devices(devices, local=False)} != {*mesh.devices.flat}:
        return None, None
    return mesh, {glob.escape(p): _in_full(a.sharding.spec, a.ndim) for p, a in split.items()}


def _in_full(spec: jax.P, ndim: int) -> jax.P:
    return jax.P(*spec, *[None] * (ndim - len(spec)))


def _as_axes(spec: jax.P, ndim: int, stacked: int) -> Axes:
    """A spec that is too short for a `Scan`'s array is that of one layer's."""
    entries = [None] * (stacked if len(spec) <= ndim - stacked else 0) + list(spec)
    return [tuple(jax.tree.leaves(names)) for names in _in_full(jax.P(*entries), ndim)]


def _as_spec(axes: Axes) -> jax.P:
    return jax.P(*(names[0] if len(names) == 1 else names or None for names in axes))
