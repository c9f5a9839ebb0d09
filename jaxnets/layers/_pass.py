"""The context of a pass through a model, and the rewrite that a pass under `jit` goes through.

A subclass may wrap `apply`, and will pass on only the documented arguments. Whatever else an inner
call of `apply` must know reaches it through the one context variable here.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend

from jaxnets_kernels import is_staging, is_tracing, on_tracers, run_rewritten

# A callback that observes a pass. It gets a path, a function that returns the value at that path,
# and the layer's (input, mask), or None for an inner value from `Run.offer`.
Watch = Callable[[str, Callable[[], Any], tuple[Any, Any] | None], None]
T = TypeVar("T")


class Losses(NamedTuple):
    """What layers have added to the loss, and the state of the trace that the values belong to."""

    values: list[jax.Array]
    trace: Any


class Pass(NamedTuple):
    """A pass through a model. Inner layers inherit the fields up to `trains`.

    Attributes:
        traces: The jitted form of each repeated block. It is None outside `one_program`.
        is_stepwise: Whether this is within `Composite.run`.
        unrolls: Whether a `Scan` is to be unrolled, so that its weights can be packed.
        losses: Where `Run.add_loss` puts its values, if anything collects them.
        place: Is applied to each layer's output, to say how it is split among devices.
        trains: Says which layers run as in training, if not all do.
        trained_by_apply: The layer whose `apply` is standing in for its `apply_train`.
        layer: The layer whose `apply` is being called.
        watch: Gets the output of each of its inner layers.
        prefix: What the paths of its children begin with.
        training: The `Run` of its `apply_train`.
        carry: Its carry, which the pass updates.
    """

    traces: dict[Hashable, Any] | None = None
    is_stepwise: bool = False
    unrolls: bool = False
    losses: Losses | None = None
    place: Callable[[Any], Any] | None = None
    trains: Callable[[Any], bool] | None = None
    trained_by_apply: Any = None
    layer: Any = None
    watch: Watch | None = None
    prefix: str = ""
    training: Any = None
    carry: dict[str, Any] | None = None


_PASS = ContextVar("pass", default=Pass())  # noqa: B039 - a tuple cannot be changed


def current_pass() -> Pass:
    return _PASS.get()


_INHERITED = Pass._fields.index("trains") + 1


@contextlib.contextmanager
def _set_pass(context: Pass) -> Iterator[None]:
    token = _PASS.set(context)
    try:
        yield
    finally:
        _PASS.reset(token)


def in_pass(**fields: Any) -> contextlib.AbstractContextManager[None]:
    """Sets these fields of the pass in a block. What was meant for one layer is not inherited."""
    inherited: Any = _PASS.get()[:_INHERITED]
    return _set_pass(Pass(*inherited)._replace(**fields))


def one_program(unrolls: bool = False) -> contextlib.AbstractContextManager[None]:
    """Returns a context for tracing a whole program, whose rewriting is left to the caller."""
    return in_pass(traces={}, unrolls=unrolls)


def collect_losses(function: Callable[..., T]) -> Callable[..., tuple[T, list[jax.Array]]]:
    """Returns a function that gives the result of `function`, and the losses that layers added.

    `function` is one such as `model.apply_train`. The losses are a list of the scalars that were
    given to `run.add_loss`. `fit` and `Trainer` collect them by themselves.

    >>> import jaxnets as jn
    >>> collect_losses(jn.Dropout(0.5).apply)({}, jax.numpy.ones(2))
    (Array([1., 1.], dtype=float32), [])
    """

    def collecting(*arguments: Any, **keywords: Any) -> tuple[T, list[jax.Array]]:
        losses = Losses([], jax.extend.core.get_opaque_trace_state())
        with _set_pass(_PASS.get()._replace(losses=losses)):
            return function(*arguments, **keywords), losses.values

    return collecting


def add_losses(values: list[jax.Array]) -> None:
    if values and (losses := _PASS.get().losses):
        if losses.trace != jax.extend.core.get_opaque_trace_state():
            raise ValueError(
                "add_loss: its value cannot leave the JAX transformation that forward has entered. "
                "Add it outside that, or use jn.remat or jn.Scan."
            )
        losses.values.extend(values)


def _lift_losses(transform: Callable[..., Any], function: Callable[..., T]) -> Callable[..., T]:
    """Returns `transform(function)`, with the losses that it adds brought out of its trace."""
    inner = transform(collect_losses(function))

    def outer(*arguments: Any, **keywords: Any) -> T:
        result, losses = inner(*arguments, **keywords)
        add_losses(losses)
        return result

    return outer


def rewritten(function: Callable[[], T], keywords: dict[str, Any] | None = None) -> T:
    """Returns `function()`, through the rewrite if it is the outermost pass under `jit`."""
    if _PASS.get().traces is not None or not is_staging() or _may_collect(keywords or {}):
        return function()
    return call_rewritten(function)


def call_rewritten(function: Callable[[], T]) -> T:
    """Returns `function()`, through the rewrite. It is for use under `jit`."""
    with one_program():
        return _lift_losses(lambda own: lambda: run_rewritten(own), function)()


def traced_once(
    key: Hashable, function: Callable[..., T], /, *arguments: Any, **keywords: Any
) -> T:
    """Calls `function` under `jit`. Within one program, calls with equal keys share a trace."""
    traces = _PASS.get().traces
    if traces is None or _may_collect(keywords):
        return function(*arguments, **keywords)
    if key not in traces:
        traces[key] = _lift_losses(functools.partial(on_tracers, jax.jit), function)
    return traces[key](*arguments, **keywords)


def recomputed(
    checkpoint: Callable[..., Any], function: Callable[..., T], /, *arguments: Any, **keywords: Any
) -> T:
    """Calls `function` under `checkpoint`, which is `jax.checkpoint` with any settings."""
    if not is_tracing() or _may_collect(keywords):
        return function(*arguments, **keywords)
    return _lift_losses(functools.partial(on_tracers, checkpoint), function)(*arguments, **keywords)


def _may_collect(keywords: dict[str, Any]) -> bool:
    """Whether a layer could store values in a keyword. They would not outlive an inner trace."""
    values = (value for name, value in keywords.items() if name not in ("state", "carry"))
    return any(isinstance(value, list | dict) or callable(value) for value in values)
