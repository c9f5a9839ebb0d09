"""The protocol that every layer obeys."""

import abc
from typing import Any

import numpy as np
from jax import Array

from jaxnets.layers._naming import short_repr

Params = dict[str, Any]
State = dict[str, Any]
TablePath = tuple[str, ...]
Lookups = dict[TablePath, tuple[np.ndarray, int]]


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

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # `dataclass` would write a long `__repr__` for a class that merely inherits one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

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

    def apply_train(
        self,
        params: Params,
        x: Any,
        *,
        key: Array,
        mask: Array | None = None,
        state: State | None = None,
    ) -> tuple[Any, State]:
        """The output in training, shaped as `apply`'s, and the new state. `key` is one PRNG key."""
        return self.apply(params, x, mask=mask, state=state), state or {}

    def output_mask(self, mask: Array | None) -> Array | None:
        """Booleans `(...)` for the output's vectors, given those for the input's; or None."""
        return mask

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        """For each table, the rows that this NumPy input reads (-1 for none), and its size.

        The trainer updates only those, and passes such a table as `_embedding.Rows`.
        """
        return {}

    def __repr__(self) -> str:
        return short_repr(self)

    def _repr_html_(self) -> str | None:
        """What a notebook shows."""
        from jaxnets.layers._summary import as_html  # it imports this module

        return as_html(self)
