"""What is frozen in training: which arrays get no update, and which statistics stay as they are."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from jaxnets._errors import InputError, notice
from jaxnets._transforms.lora_base import base_arrays, base_checksums, changed_arrays
from jaxnets._trees import by_path, is_float, name_of
from jaxnets.layers._base import FrozenState, Layer, Params, State
from jaxnets.layers._int8 import scale_paths
from jaxnets.layers._lora import factor_paths
from jaxnets.layers._paths import (
    Globs,
    Patterns,
    layers_of,
    layers_with_statistics,
    lineage,
    subtree,
)


class Freezer:
    """Applies `trainable`, whose default is the adapters if there are any, and otherwise all.

    A layer is frozen if none of its parameters is chosen. One that has none goes by its path.
    """

    def __init__(self, model: Layer, patterns: Patterns | None) -> None:
        self._model, self._globs = model, None if patterns is None else Globs("trainable", patterns)

    def check(self, params: Params, state: State, is_random: bool) -> None:
        """Raises if the choice is a mistake. `is_random` says that `params` are newly drawn."""
        paths, trained = list(by_path(params)), by_path(self.trained(params))
        if self._globs:
            known = [outer for path in paths for outer in lineage(path)]
            self._globs.check(known + layers_with_statistics(self._model, state), paths)
        if not trained and (self._globs or paths):
            raise InputError("trainable: it leaves no floating-point array to train")
        adapters = factor_paths(paths)
        if is_random and (scale_paths(paths) or (adapters and _base_is_frozen(adapters, trained))):
            source = "jn.lora" if adapters else "jn.quantize"
            raise InputError(
                f"params: without them, the frozen weights of {self._model!r} would be random; "
                f"pass the params that {source} returned"
            )

    def trained(self, params: Params) -> Params:
        """`params` with None for each frozen array."""
        chosen = self._chosen(params)

        def keep(path: Any, leaf: Any) -> Any:
            return leaf if chosen[name_of(path, "/")] and is_float(leaf) else None

        return jax.tree.map_with_path(keep, params)

    def frozen_by_default(self, paths: Collection[str]) -> set[str]:
        """The arrays that are frozen although no pattern leaves them out."""
        if self._globs:
            return {path for path in scale_paths(paths) if not self._globs.names(path)}
        adapters = factor_paths(paths)
        return set(paths) - adapters if adapters else scale_paths(paths)

    def mark(self, params: Params, state: State) -> State:
        """`state`, with each frozen layer's as a `FrozenState`."""
        chosen = self._chosen(params)
        if not state or (not self._globs and not factor_paths(chosen)):
            return state
        with_params = {outer for path in chosen for outer in lineage(path)}
        trained = {outer for path in chosen if chosen[path] for outer in lineage(path)}
        layers = layers_of(self._model)

        def visit(node: Any, path: str, is_frozen: bool) -> Any:
            if not isinstance(node, dict):
                return node
            if path in with_params:
                is_frozen = path not in trained
            elif path in layers:
                is_frozen = not (self._globs and self._globs.match(*lineage(path)))
            inner = {name: visit(own, f"{path}/{name}", is_frozen) for name, own in node.items()}
            return FrozenState(inner) if is_frozen else inner

        return {name: visit(own, name, False) for name, own in state.items()}

    def frozen_statistics(self, params: Params, state: State) -> list[str]:
        """The paths of the frozen layers whose state would otherwise change."""
        marked, paths = self.mark(params, state), layers_with_statistics(self._model, state)
        return [path for path in paths if isinstance(subtree(marked, path), FrozenState)]

    def check_initial_statistics(self, params: Params, state: State) -> None:
        """Speaks up if `state`, which is `init_state`'s, is frozen where it was not meant to be."""
        if not (frozen := self.frozen_statistics(params, state)):
            return
        had_state = any(" state/" in entry for entry in base_checksums(self._model))
        if had_state and changed_arrays(self._model, base_arrays({}, state)):
            raise InputError(
                f"state: without it, the frozen layer {frozen[0]} would lose its statistics; pass "
                "the state that jn.lora returned"
            )
        notice(
            f"The frozen layer {frozen[0]} keeps its initial statistics; to use trained ones, pass "
            "state=."
        )

    def _chosen(self, params: Params) -> dict[str, bool]:
        paths, globs = by_path(params), self._globs
        frozen = self.frozen_by_default(paths)
        return {p: p not in frozen and (not globs or globs.match(*lineage(p))) for p in paths}


def restore_frozen(marked: Any, new: Any) -> Any:
    """The state `new` in plain dicts, with the arrays of `marked` where that is frozen."""
    if not (isinstance(marked, dict) and isinstance(new, Mapping)):
        return new
    if isinstance(marked, FrozenState):
        new = {k: new.get(k, old) if isinstance(old, dict) else old for k, old in marked.items()}
    return {name: restore_frozen(marked.get(name), own) for name, own in new.items()}


def _base_is_frozen(adapters: set[str], trained: Collection[str]) -> bool:
    layers = (path.rpartition("lora_")[0] for path in adapters)
    return any(f"{layer}base/weight" not in trained for layer in layers)
