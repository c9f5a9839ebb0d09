"""Finding layers and arrays by their paths: the keys that lead to them, joined with "/"."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxnets._errors import InputError
from jaxnets.layers._base import BUILT_IN, Layer, State
from jaxnets.layers._composite import Composite
from jaxnets.layers._run import own_state
from jaxnets.layers._scan import Scan, block_of

Patterns = str | Iterable[str]
_MOST_LISTED = 60


def walk(model: Layer, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Yields the path and the layer of everything inside `model`, parents before their children.

    A `Scan` has the paths of its block, which is yielded in its place.
    """
    for name, child in (model._children if isinstance(model, Composite) else {}).items():
        yield prefix + name, block_of(child)
        yield from walk(child, f"{prefix}{name}/")


def layers_of(model: Layer) -> dict[str, Layer]:
    """Returns `model`, under the empty path, and then every layer inside it by path."""
    return {"": block_of(model), **dict(walk(model))}


def stack_sizes(model: Layer, path: str) -> tuple[int, ...]:
    """Returns the leading axes that `Scan`s give to the layer or the array at `path`."""
    layer: Any = model
    sizes = []
    for name in [*filter(None, path.split("/")), None]:
        while isinstance(layer, Scan):
            sizes.append(layer.layers)
            layer = layer.block
        layer = getattr(layer, "_children", {}).get(name)
    return tuple(sizes)


def lineage(path: str) -> list[str]:
    """Returns `path` and the paths of all that contain it, innermost first."""
    names = path.split("/")
    return ["/".join(names[:end]) for end in range(len(names), 0, -1)]


def subtree(tree: Any, path: str) -> Any:
    """Returns the parameters or the state of the layer at `path`, or `{}` if there are none."""
    for name in filter(None, path.split("/")):
        tree = tree.get(name, {})
    return tree


def layers_with_statistics(model: Layer, state: State) -> list[str]:
    """Returns the paths of the layers that have state of their own which training may change."""
    return [
        path
        for path, layer in layers_of(model).items()
        if own_state(layer, subtree(state, path))
        and (layer._has_training_mode or layer._is_composite)
    ]


def has_users_code(model: Layer) -> bool:
    """Whether any layer of `model`, or any function that one wraps, comes from outside jaxnets."""
    return any(type(a) not in BUILT_IN or hasattr(a, "function") for a in layers_of(model).values())


def first_layer(model: Layer) -> Layer:
    """Returns the innermost layer that determines what kind of input the model takes."""
    while isinstance(model, Composite) and model._shares_input_type and model._children:
        model = next(iter(model._children.values()))
    return model


class Globs:
    """Glob patterns over paths. `*` also matches "/", and a leading "!" excludes."""

    def __init__(self, argument: str, patterns: Patterns) -> None:
        self._argument = argument
        listed = [patterns] if isinstance(patterns, str) else patterns
        self._patterns = list(listed) if isinstance(listed, Iterable) else []
        if not self._patterns or not all(isinstance(p, str) for p in self._patterns):
            raise TypeError(
                f"{argument}: expected a pattern such as '0/*', or several, got {patterns!r}"
            )

    def match(self, *paths: str) -> bool:
        """Whether the patterns select the layer or array that goes by any of these paths.

        The last pattern that matches decides. If none matches, it is selected only if the first
        pattern is an exclusion.
        """
        matching = [p for p in self._patterns if _matches(p, paths)]
        return not matching[-1].startswith("!") if matching else self._patterns[0].startswith("!")

    def names(self, path: str) -> bool:
        """Whether a pattern that selects `path` spells out its last key, with no wildcard."""
        last = path.rpartition("/")[2]
        return any(p[0] != "!" and _matches(p, [path]) for p in self._patterns if p.endswith(last))

    def check(self, paths: Sequence[str], listed: Sequence[str] | None = None) -> None:
        """Raises if a pattern matches none of `paths`. The message lists those, or `listed`."""
        for pattern in self._patterns:
            if not _matches(pattern, paths):
                listed = paths if listed is None else listed
                there = ", ".join(listed[:_MOST_LISTED]) or "none"
                if len(listed) > _MOST_LISTED:
                    there += f" and {len(listed) - _MOST_LISTED} more, which jn.summary shows"
                raise InputError(
                    f"{self._argument}: {pattern!r} matches nothing; the paths are {there}"
                )


def _matches(pattern: str, paths: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern.removeprefix("!")) for path in paths)
