"""The protocol that every layer obeys."""

import abc
import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from jax import Array

from jaxnets.layers._display import html_table, short_repr

Params = dict[str, Any]
State = dict[str, Any]
TablePath = tuple[str, ...]
Lookups = dict[TablePath, tuple[np.ndarray, int]]
# The metadata of a field that a file holds only where it is not at its default.
OPTIONAL = {"optional": True}
ANY_KEYWORD = "**"
_RUN_AT_INFERENCE: ContextVar["list[Layer] | None"] = ContextVar("inference", default=None)
T = TypeVar("T")


def open_ended(method: Callable[..., T]) -> Callable[..., T]:
    """Tells type checkers that a subclass may name its own keywords in place of the `**`."""
    return method


class Layer(abc.ABC):
    """A frozen dataclass of settings, with pure functions of parameters and input.

    A layer holds no arrays and no keys. Write `init` and `apply`, and inherit the rest:

    >>> import dataclasses, jax, jax.numpy as jnp
    >>> @dataclasses.dataclass(frozen=True)
    ... class Scale(Layer):
    ...     features: int
    ...     def init(self, key):
    ...         return {"scale": jnp.full(self.features, 2.0)}
    ...     def apply(self, params, x, *, mask=None, state=None):
    ...         return x * params["scale"]
    >>> Scale(2).apply(Scale(2).init(jax.random.key(0)), jnp.ones(2))
    Array([2., 2.], dtype=float32)
    """

    _input_names: tuple[str, ...] = ()  # set by a `Checkpoint` whose metadata has them
    _is_composite = False  # for `Run`, which `Composite` imports

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # `dataclass` would write a long `__repr__` for a class that merely inherits one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    @property
    def _guesses_mask(self) -> bool:
        """Whether `output_mask` may be wrong; only a user's composite guesses."""
        return False

    @property
    def _input_metadata(self) -> dict[str, Any]:
        """What a file or a changed copy has to keep of the metadata that it came with."""
        return {"input_names": list(self._input_names)} if self._input_names else {}

    @abc.abstractmethod
    def init(self, key: Array) -> Params:
        """New parameters, from one PRNG key: a nested dict of arrays, shaped by the settings."""

    @abc.abstractmethod
    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Any:
        """The output at inference. The class says which shapes go in and come out.

        Args:
            params: Shaped like `init`'s.
            x: The input, usually `(..., features)`, with any number of leading axes.
            mask: Booleans `(...)`, one for each vector or id of `x`. True means keep.
            state: Shaped like `init_state`'s; None where that is empty.
        """

    def init_state(self) -> State:
        """A nested dict of running statistics and fixed arrays, which the optimiser never sees."""
        return {}

    @open_ended
    def apply_train(
        self,
        params: Params,
        x: Any,
        *,
        key: Array,
        mask: Array | None = None,
        state: State | None = None,
        **extra: Any,
    ) -> tuple[Any, State]:
        """The output in training, shaped as `apply`'s, and the new state. `key` is one PRNG key."""
        with noting_inference(self):
            for held in getattr(self, "__dict__", {}).values():
                if isinstance(held, Layer):
                    note_inference(held)
            return self.apply(params, x, mask=mask, state=state, **extra), state or {}

    def output_mask(self, mask: Array | None) -> Array | None:
        """Booleans `(...)` for the output's vectors, given those for the input's; or None."""
        return mask

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        """For each table, the rows that this NumPy input reads (-1 for none), and its size.

        Row-sparse training updates only those, and passes such a table as `_embedding.Rows`.
        """
        return {}

    @property
    def _keywords(self) -> frozenset[str]:
        """Those that `apply` takes besides `mask` and `state`."""
        return keywords_of(type(self).apply, 3) - {"mask", "state"}

    @property
    def _has_training_mode(self) -> bool:
        """Whether `apply_train` is known to differ from `apply`."""
        return type(self).apply_train is not Layer.apply_train

    @property
    def _mixes_steps(self) -> bool:
        """Whether it is known to read other steps of a sequence, and has no carry for them."""
        return False

    def __repr__(self) -> str:
        return short_repr(self)

    def _repr_html_(self) -> str | None:
        """What a notebook shows."""
        return html_table(self)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Empty for a function that is written in C and shows no signature."""
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []


@functools.lru_cache(1024)
def keywords_of(function: Callable[..., Any], skipped: int) -> frozenset[str]:
    """The names of its parameters after the first `skipped`, and `ANY_KEYWORD` for a `**`."""
    parameters = parameters_of(function)
    later = (p for i, p in enumerate(parameters) if i >= skipped or p.kind >= p.KEYWORD_ONLY)
    named = (p for p in later if p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL))
    return frozenset(ANY_KEYWORD if p.kind is p.VAR_KEYWORD else p.name for p in named)


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def note_inference(layer: Layer) -> None:
    """Tells `noting_inference` that `layer` runs as at inference."""
    if (noted := _RUN_AT_INFERENCE.get()) is not None and layer._has_training_mode:
        noted.append(layer)


@contextlib.contextmanager
def noting_inference(outer: Layer | None) -> Iterator[None]:
    """Warns if `outer`, which trains through its `apply`, thereby leaves a layer untrained."""
    noted: list[Layer] = []
    with setting(_RUN_AT_INFERENCE, None if outer is None else noted):
        yield
    if noted:
        warnings.warn(
            f"{type(outer).__name__} trains with its apply, so the {type(noted[0]).__name__} in it "
            "gets no dropout and updates no statistics. Subclass jn.Composite and write forward, "
            "or write apply_train.",
            stacklevel=4,
        )
