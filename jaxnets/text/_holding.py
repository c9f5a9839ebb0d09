"""The base of `Classifier`, `Encoder` and `Generator`, which hold their model's arrays once."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import jax
import numpy as np

from jaxnets._devices import check_precision, is_forked
from jaxnets._errors import InputError
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params, State
from jaxnets_kernels import Weights

T = TypeVar("T")
Init = TypeVar("Init", bound=Callable[..., None])


if TYPE_CHECKING:
    from builtins import classmethod as constructor
else:

    class constructor(classmethod):
        """A class method that makes a new object, and so refuses to be called on an existing one.

        Other libraries' `model.fit(...)` changes `model`. Ours would leave it as it was.
        """

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return super().__get__(instance, owner)
            kind, method = type(instance).__name__, self.__name__

            def refuse(*_: Any, **__: Any) -> NoReturn:
                raise InputError(
                    f"{method} makes a new {kind}, and neither uses nor changes an existing one; "
                    f"call {kind}.{method}(...) and keep what it returns"
                )

            return refuse


class Held:
    """The pair `(params, state)`, as `Stored` arrays that prepared programs may pack.

    A user who asks for the pair gets a plain copy, which is made once. An array that they replace
    in it takes the place of the stored one.
    """

    def __init__(self, arrays: tuple[Any, Any]) -> None:
        self._stored = _own(arrays)
        self._copy: Any = None
        self._copied: tuple[list[Any], Any] = [], None  # its leaves and structure, when last seen
        self.prepared: tuple[tuple[Any, ...], Any] = (), None  # what `Holder._prepared` keeps

    def stored(self) -> tuple[Any, Any]:
        if self._copy is not None:
            (leaves, tree), (before, old) = jax.tree.flatten(self._copy), self._copied
            if tree != old or not all(map(operator.is_, leaves, before)):
                self._stored, self._copied = _own(self.sharing(self._copy)), (leaves, tree)
        return self._stored

    def copy(self) -> tuple[Any, Any]:
        stored, arrays = self.stored(), self._copied[0]
        is_donated = any(isinstance(a, jax.Array) and a.is_deleted() for a in arrays)
        if self._copy is None or is_donated:
            copy = jax.tree.map(_unchangeable, Weights(stored).restore())
            self._copied = jax.tree.flatten(copy)
            self._copy = copy
        return self._copy

    def sharing(self, arrays: Any) -> Any:
        """Returns `arrays` with the stored array in place of each that is from the user's copy."""
        known = dict(zip(map(id, self._copied[0]), jax.tree.leaves(self._stored), strict=False))
        return jax.tree.map(lambda array: known.get(id(array), array), arrays)


def _own(arrays: Any) -> Any:
    return Weights(arrays).map(lambda stored: stored)


def _unchangeable(array: Any) -> Any:
    """Moves an array to JAX if that loses nothing, and otherwise makes it read-only."""
    if not isinstance(array, np.ndarray):
        return array
    array.flags.writeable = False
    if is_forked() or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    with jax.core.eval_context():  # the copy outlives a caller's `jit`
        return jax.device_put(array)


def replaceable(init: Init) -> Init:
    """Lets `dataclasses.replace` call a `Holder`'s `__init__`, with or without new arrays.

    `params` and `state` are no fields, since it would read them, and so unpack every array.
    """

    @functools.wraps(init)
    def wrapper(self: Any, *values: Any, _held: Held | None = None, **named: Any) -> None:
        if _held is None:
            return init(self, *values, **named)
        stored = dict(zip(("params", "state"), _held.stored(), strict=True))
        changed = {name: _held.sharing(named[name]) for name in stored.keys() & named}
        init(self, *values, **named | stored | changed)
        if not changed:
            self._held._stored, self._held.prepared = _held.stored(), _held.prepared
        return None

    return wrapper  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Holder:
    """A model with its own copy of its arrays. A subclass adds fields, with `init=False`."""

    model: Layer = dataclasses.field(repr=False)
    precision: str = dataclasses.field(repr=False)
    _held: Held = dataclasses.field(repr=False)

    @replaceable
    def __init__(
        self, model: Layer, params: Params, state: State, precision: str = "float32", **_fields: Any
    ) -> None:
        if unknown := _fields.keys() - {field.name for field in dataclasses.fields(self)}:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        vars(self).update(_fields, model=model, precision=check_precision(precision))
        vars(self)["_held"] = Held((params, state))

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "_held"}
        return fields | dict(zip(("params", "state"), self._held.stored(), strict=True))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved, _held=Held((saved["params"], saved["state"])))
        del vars(self)["params"], vars(self)["state"]

    @property
    def params(self) -> Params:
        """The model's parameters, as a nested dict. The first use unpacks a copy of them."""
        return self._held.copy()[0]

    @property
    def state(self) -> State:
        """The model's fixed arrays, as a nested dict."""
        return self._held.copy()[1]

    def _checkpoint(self) -> Checkpoint:
        """Returns the model with a copy of its arrays, which it does not keep."""
        return Checkpoint(self.model, *Weights(self._held.stored()).restore())

    def _prepared(self, make: Callable[[Checkpoint], T], *settings: Any) -> T:
        """Returns `make(checkpoint)`, where the checkpoint's arrays are `Stored`.

        The result is kept until an array, the default device or one of `settings` is replaced.
        """
        arrays = self._held.stored()
        now = arrays, self.model, self.precision, jax.default_device.value, *settings
        basis, prepared = self._held.prepared
        if not (basis and all(map(operator.is_, now, basis))):
            _, prepared = self._held.prepared = now, make(Checkpoint(self.model, *arrays))
        return prepared
