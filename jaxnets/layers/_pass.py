"""The context of a pass through a model, and the rewrite that a pass under `jit` goes through.

A subclass may wrap `apply`, and will pass on only the documented arguments. Whatever else an inner
call of `apply` must know reaches it through the one context variable here.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from jaxnets_kernels import is_staging, run_rewritten, shared_trace

# A callback that observes a pass. It gets a path, a function that returns the value at that path,
# and the layer's (input, mask), or None for an inner value from `Run.offer`.
Watch = Callable[[str, Callable[[], Any], tuple[Any, Any] | None], None]
T = TypeVar("T")


class Pass(NamedTuple):
    """A pass through a model. The fields from `layer` on are meant for that one layer.

    Attributes:
        traces: The jitted form of each repeated block. It is None outside `one_program`.
        is_stepwise: Whether this is within `Composite.run`.
        trained_by_apply: The layer whose `apply` is standing in for its `apply_train`.
        layer: The layer whose `apply` is being called.
        watch: Gets the output of each of its inner layers.
        prefix: What the paths of its children begin with.
        training: The `Run` of its `apply_train`.
        carry: Its carry, which the pass updates.
    """

    traces: dict[Hashable, Any] | None = None
    is_stepwise: bool = False
    trained_by_apply: Any = None
    layer: Any = None
    watch: Watch | None = None
    prefix: str = ""
    training: Any = None
    carry: dict[str, Any] | None = None


_PASS = ContextVar("pass", default=Pass())  # noqa: B039 - a tuple cannot be changed


def current_pass() -> Pass:
    return _PASS.get()


@contextlib.contextmanager
def in_pass(**fields: Any) -> Iterator[None]:
    """Sets these fields of the pass in a block. What was meant for one layer is not inherited."""
    outer = _PASS.get()
    token = _PASS.set(Pass(outer.traces, outer.is_stepwise)._replace(**fields))
    try:
        yield
    finally:
        _PASS.reset(token)


def one_program() -> contextlib.AbstractContextManager[None]:
    """Returns a context for tracing a whole program, whose rewriting is left to the caller."""
    return in_pass(traces={})


def rewritten(function: Callable[[], T], keywords: dict[str, Any] | None = None) -> T:
    """Returns `function()`, through the rewrite if it is the outermost pass under `jit`."""
    if _PASS.get().traces is not None or not is_staging() or _may_collect(keywords or {}):
        return function()
    return call_rewritten(function)


def call_rewritten(function: Callable[[], T]) -> T:
    """Returns `function()`, through the rewrite. It is for use under `jit`."""
    with one_program():
        return run_rewritten(function)


def traced_once(
    key: Hashable, function: Callable[..., T], /, *arguments: Any, **keywords: Any
) -> T:
    """Calls `function` under `jit`. Within one program, calls with equal keys share a trace."""
    traces = _PASS.get().traces
    if traces is None or _may_collect(keywords):
        return function(*arguments, **keywords)
    if key not in traces:
        traces[key] = shared_trace(function)
    return traces[key](*arguments, **keywords)


def _may_collect(keywords: dict[str, Any]) -> bool:
    """Whether a layer could store values in a keyword. They would not outlive an inner trace."""
    values = (value for name, value in keywords.items() if name not in ("state", "carry"))
    return any(isinstance(value, list | dict) or callable(value) for value in values)
