"""The protocol that every layer obeys."""

import abc
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxnets.layers._display import html_table, short_repr
from jaxnets.layers._pass import current_pass, in_pass

Params = dict[str, Any]
State = dict[str, Any]
TablePath = tuple[str, ...]
# For each embedding table: the ids that an input reads (-1 where masked), and the table's size.
Lookups = dict[TablePath, tuple[np.ndarray, int]]
# A dataclass field with this metadata is saved only where it differs from its default.
OPTIONAL = {"optional": True}
# One with this metadata changes no result, so a resumed run need not match it.
NO_EFFECT = {"no_effect": True}
ANY_KEYWORD = "**"  # in a set of keyword names, this stands for a `**keywords` parameter
BUILT_IN: set[type] = set()  # the layer classes of jaxnets itself
_COMPUTING = "apply", "forward"
T = TypeVar("T")


class FrozenState(dict[str, Any]):
    """The state of a layer that is not being trained, as `apply_train` gets it from a trainer.

    The mark is on the data so that it reaches the layer through any wiring, a user's too.
    """


jax.tree_util.register_pytree_with_keys(
    FrozenState,
    lambda state: (
        [(jax.tree_util.DictKey(k), state[k]) for k in sorted(state)],
        (*sorted(state),),
    ),
    lambda names, values: FrozenState(zip(names, values, strict=True)),
)


def untyped_signature(method: Callable[..., T]) -> Callable[..., T]:
    """Returns `method` with its signature hidden from type checkers.

    An override may then name its own keywords in place of the `**` parameter.
    """
    return method


class Layer(abc.ABC):
    """A layer is a frozen dataclass of settings, with pure functions of parameters and input.

    It holds no arrays and no keys. To write your own, define `init` and `apply`, and inherit the
    rest:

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
    _config = ""  # the config.json of a model that the pretrained loader returned
    _is_composite = False  # replaces `isinstance` in the modules that `_composite` imports

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # `dataclass` would write a long `__repr__` for a class that merely inherits one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    @property
    def _is_built_in(self) -> bool:
        """Whether it computes what one of our classes does, so that facts about that class hold.

        A subclass that overrides `apply` or `forward` may compute anything.
        """
        kind = type(self)
        base = next((base for base in kind.__mro__ if base in BUILT_IN), None)
        same = (getattr(kind, name, None) is getattr(base, name, None) for name in _COMPUTING)
        return base is not None and all(same)

    @property
    def _is_all_built_in(self) -> bool:
        """Whether the layers inside it are built in too, and none wraps a user's function."""
        return self._is_built_in and not hasattr(self, "function")

    @property
    def _guesses_mask(self) -> bool:
        """Whether `output_mask` may be wrong, which happens only with a user's composite."""
        return False

    @property
    def _input_metadata(self) -> dict[str, Any]:
        """The checkpoint metadata that a saved file or a modified copy of this model must keep."""
        return {"input_names": list(self._input_names)} if self._input_names else {}

    @abc.abstractmethod
    def init(self, key: Array) -> Params:
        """Returns new parameters, drawn from one PRNG key, as a nested dict of arrays.

        The layer's settings determine the shapes.
        """

    @abc.abstractmethod
    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Any:
        """Returns the output at inference. Each class says which shapes go in and come out.

        - `params` is shaped like the result of `init`.
        - `x` is the input, usually `(..., features)`, with any number of leading axes.
        - `mask` has one boolean for each vector or id of `x`, so it is `(...)`. True means keep.
        - `state` is shaped like the result of `init_state`, and may be None where that is empty.
        """

    def init_state(self) -> State:
        """Returns the initial state: a nested dict of running statistics and fixed arrays.

        The optimiser never sees the state. By default it is empty.
        """
        return {}

    @untyped_signature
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
        """Returns the output in training, shaped like that of `apply`, and the new state.

        `key` is one PRNG key, and the other arguments are those of `apply`. By default this calls
        `apply` and leaves the state unchanged.
        """
        with in_pass(trained_by_apply=self):
            for held in getattr(self, "__dict__", {}).values():
                if isinstance(held, Layer):
                    warn_if_training(held)
            return self.apply(params, x, mask=mask, state=state, **extra), state or {}

    def output_mask(self, mask: Array | None) -> Array | None:
        """Returns the mask of the output's vectors, given the mask of the input's.

        Each is booleans `(...)`, or None for no mask. By default the mask is unchanged.
        """
        return mask

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        """Returns, for each table, the rows that this NumPy input reads (-1 for none) and its size.

        Row-sparse training updates only those rows, and passes such a table as `_embedding.Rows`.
        """
        return {}

    @property
    def _input_rule(self) -> str | None:
        """What an exported file must demand of its input beyond its type, as a message."""
        return None

    def _obeys_input_rule(self, x: Any, mask: Any) -> Any:
        """Returns whether each row does. Only a layer that has such a rule is asked."""
        raise NotImplementedError

    @property
    def _keywords(self) -> frozenset[str]:
        """The keywords that `apply` takes besides `mask` and `state`."""
        return keywords_of(type(self).apply, 3) - {"mask", "state"}

    @property
    def _has_training_mode(self) -> bool:
        """Whether `apply_train` is known to differ from `apply`."""
        return type(self).apply_train is not Layer.apply_train

    @property
    def _mixes_steps(self) -> bool:
        """Whether an output is known to depend on other time steps that no carry remembers."""
        return False

    def __repr__(self) -> str:
        return short_repr(self)

    def _repr_html_(self) -> str | None:
        """Returns the table of `jn.summary` as HTML, which a notebook displays."""
        return html_table(self)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns a function's parameters, or none if it is written in C and has no signature."""
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []


@functools.lru_cache(1024)
def keywords_of(function: Callable[..., Any], skipped: int) -> frozenset[str]:
    """Returns the keywords that `function` takes, after its first `skipped` positional parameters.

    A `**` parameter is listed as `ANY_KEYWORD`.
    """
    parameters = parameters_of(function)
    later = (p for i, p in enumerate(parameters) if i >= skipped or p.kind >= p.KEYWORD_ONLY)
    named = (p for p in later if p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL))
    return frozenset(ANY_KEYWORD if p.kind is p.VAR_KEYWORD else p.name for p in named)


def warn_if_training(layer: Layer) -> None:
    """Warns if `layer`, which is about to run as at inference, is inside a layer that trains."""
    outer = current_pass().trained_by_apply
    if outer is not None and outer is not layer and layer._has_training_mode:
        warnings.warn(
            f"{type(outer).__name__} trains with its apply, so the {type(layer).__name__} in it "
            "gets no dropout and updates no statistics. Subclass jn.Composite and write forward, "
            "or write apply_train.",
            stacklevel=3,
        )
