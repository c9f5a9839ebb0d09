"""Watches the outputs of a model's inner layers, and `jn.capture`, which returns them."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend

from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model
from jaxnets.layers._pass import Watch, in_pass
from jaxnets.layers._paths import Globs, Patterns, stack_sizes
from jaxnets.layers._run import check_keywords
from jaxnets.layers._scan import stacked
from jaxnets_kernels import like_rows_of, partitioned_automatically


def apply_watched(model: Layer, watch: Watch, *arguments: Any, **keywords: Any) -> Any:
    """Runs `model.apply`, and reports each inner layer's output to `watch`.

    Values inside a layer's own `scan` or `jit` belong to another trace, and are not reported.
    """
    outside = jax.extend.core.get_opaque_trace_state()

    def if_reachable(path: str, value: Callable[[], Any], inputs: Any) -> None:
        if jax.extend.core.get_opaque_trace_state() == outside:
            watch(path, value, inputs)

    with in_pass(layer=model, watch=if_reachable):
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
    """Returns the output of `model.apply`, and `{path: output}` for the inner layers that match.

    `patterns` is a glob over the paths that `jn.summary` shows, or several. `*` also matches "/",
    and a pattern that begins with "!" excludes. The other arguments go to `model.apply`.

    The function is pure, so it works under `jit`, `vmap` and `grad`. A layer that is called several
    times gives a list of outputs, and one in a `Scan` gives them along a leading axis. An attention
    layer's weights, `(..., heads, time, length)`, are at its path followed by `/weights`.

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

    def captured(params: Params, x: Any, mask: Any, state: Any, keywords: Any) -> Any:
        y = apply_watched(model, watch, params, x, mask=mask, state=state, **keywords)
        globs.check(sorted(seen))
        return y, {path: _joined(model, path, found) for path, found in seen.items() if found}

    def specs_of(results: Any) -> Any:
        return jax.tree.map(functools.partial(like_rows_of, x), results)

    return partitioned_automatically(captured, (params, x, mask, state, keywords), specs_of)


def _joined(model: Layer, path: str, outputs: list[Any]) -> Any:
    """Returns the outputs that were found at a path, as `capture` gives them."""
    sizes = stack_sizes(model, path.rpartition("/")[0])
    if len(outputs) == math.prod(sizes):
        for size in reversed(sizes):
            outputs = [stacked(outputs[i : i + size]) for i in range(0, len(outputs), size)]
    return outputs[0] if len(outputs) == 1 else outputs
