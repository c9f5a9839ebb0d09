"""Finding layers and arrays by their paths: the keys that lead to them, joined with "/"."""

import collections
import fnmatch
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.extend

from jaxnets._errors import InputError
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model
from jaxnets.layers._composite import Composite
from jaxnets.layers._run import Watch, check_keywords, watching

Patterns = str | Iterable[str]
_MOST_LISTED = 60


def walk(model: Layer, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Every layer inside `model` with its path, each before its own children."""
    for name, child in (model._children if isinstance(model, Composite) else {}).items():
        yield prefix + name, child
        yield from walk(child, f"{prefix}{name}/")


def layers_of(model: Layer) -> dict[str, Layer]:
    """`model`, under the empty path, and then every layer inside it."""
    return {"": model, **dict(walk(model))}


def has_users_code(model: Layer) -> bool:
    """Whether any of its layers, or any function that one wraps, is not ours."""
    layers = layers_of(model).values()
    codes = (code for a in layers for code in (type(a), getattr(a, "function", type(a))))
    return not all(str(getattr(c, "__module__", "")).startswith("jaxnets.") for c in codes)


def first_layer(model: Layer) -> Layer:
    """The innermost layer that shows what kind of input the model takes."""
    while isinstance(model, Composite) and model._shares_input_type and model._children:
        model = next(iter(model._children.values()))
    return model


class Globs:
    """Patterns over paths. `*` crosses "/", and one that begins with "!" excludes."""

    def __init__(self, argument: str, patterns: Patterns) -> None:
        self._argument = argument
        listed = [patterns] if isinstance(patterns, str) else patterns
        self._patterns = list(listed) if isinstance(listed, Iterable) else []
        if not self._patterns or not all(isinstance(p, str) for p in self._patterns):
            raise TypeError(
                f"{argument}: expected a pattern such as '0/*', or several, got {patterns!r}"
            )

    def match(self, *paths: str) -> bool:
        """Whether a thing known by these paths is chosen. The last pattern that fits decides."""
        fitting = [p for p in self._patterns if _fits(p, paths)]
        return not fitting[-1].startswith("!") if fitting else self._patterns[0].startswith("!")

    def check(self, paths: Sequence[str], listed: Sequence[str] | None = None) -> None:
        """Raises if a pattern fits none of `paths`. The message lists those, or `listed`."""
        for pattern in self._patterns:
            if not _fits(pattern, paths):
                listed = paths if listed is None else listed
                there = ", ".join(listed[:_MOST_LISTED]) or "none"
                if len(listed) > _MOST_LISTED:
                    there += f" and {len(listed) - _MOST_LISTED} more, which jn.summary shows"
                raise InputError(
                    f"{self._argument}: {pattern!r} matches nothing; the paths are {there}"
                )


def _fits(pattern: str, paths: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern.removeprefix("!")) for path in paths)


def apply_watched(model: Layer, watch: Watch, *arguments: Any, **keywords: Any) -> Any:
    """`model.apply`, unfused. What is inside a layer's own `scan` or `jit` cannot be seen."""
    outside = jax.extend.core.get_opaque_trace_state()

    def if_reachable(path: str, value: Callable[[], Any], inputs: Any) -> None:
        if jax.extend.core.get_opaque_trace_state() == outside:
            watch(path, value, inputs)

    with watching(model, if_reachable):
        return model.apply(*arguments, **keywords)


def capture(
    model: Layer,
    params: Params,
    x: Any,
    patterns: Patterns,
    *,
    mask: Any = None,
    state: State | None = None,
    **keywords: Any,
) -> tuple[Any, dict[str, Any]]:
    """`model.apply`'s output, and `{path: output}` for each inner layer that a pattern matches.

    It is pure, so it works under `jit`, `vmap` and `grad`. A layer that is called several times
    gives a list of outputs. An attention layer's weights, `(..., heads, time, length)`, have its
    path followed by `/weights`.

    >>> import jaxnets as jn
    >>> model, x = jn.Sequential(jn.TransformerBlock(8, 2)), jax.numpy.ones((5, 8))
    >>> y, found = capture(model, model.init(jax.random.key(0)), x, "*/weights")
    >>> found["0/1_attention/weights"].shape
    (2, 5, 5)
    """
    check_model(model)
    check_keywords(model, keywords)
    globs, seen = Globs("capture", patterns), collections.defaultdict[str, list[Any]](list)

    def watch(path: str, value: Callable[[], Any], inputs: Any) -> None:
        seen[path] += [value()] if globs.match(path) else []

    y = apply_watched(model, watch, params, x, mask=mask, state=state, **keywords)
    globs.check(sorted(seen))
    return y, {path: found if found[1:] else found[0] for path, found in seen.items() if found}
