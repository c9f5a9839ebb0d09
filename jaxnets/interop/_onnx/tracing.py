"""A model's jaxpr for any size of its dynamic axes, and errors that name the layer at fault."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxnets._errors import InputError
from jaxnets.interop._onnx.equalities import noting_equalities
from jaxnets.interop._onnx.sizes import Condition, Equality, condition_in
from jaxnets.interop._onnx.subject import Subject
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite, Pass
from jaxnets.layers._pooling import WHOLE_WINDOWS


def refusal(model: Layer, path: Sequence[str], reason: str) -> InputError:
    """Names the innermost layer that `path` leads to."""
    layer, names = model, []
    for name in path:
        if not isinstance(layer, Composite) or name not in layer._children:
            break
        layer = layer._children[name]
        names.append(name)
    place = f" (layer {'/'.join(names)} of the model)" if names else ""
    return InputError(f"cannot export {layer!r}{place}: {reason.removeprefix(f'{layer!r}: ')}")


def blame(model: Layer, error: Exception, remedy: str = "") -> InputError:
    frames = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__))
    path = [own["name"] for own in frames if isinstance(own.get("self"), Pass) and "name" in own]
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return refusal(model, path, reason + remedy)


@contextlib.contextmanager
def _whole_windows() -> Iterator[None]:
    token = WHOLE_WINDOWS.set(True)
    try:
        yield
    finally:
        WHOLE_WINDOWS.reset(token)


def _jaxpr(subject: Subject, shape: tuple[Any, ...]) -> Any:
    types = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(subject.x.dtype))]
    if subject.mask is not None:
        types.append(jax.ShapeDtypeStruct(shape[: subject.mask.ndim], np.bool_))
    with _whole_windows():
        jaxpr, y = jax.make_jaxpr(lambda *a: subject.apply(*a), return_shape=True)(
            subject.weights, *types
        )
    if not hasattr(y, "shape"):
        raise TypeError(f"expected it to give one array, got a {type(y).__name__}")
    return jaxpr


def trace(subject: Subject) -> tuple[Any, list[Condition], list[Equality]]:
    """The jaxpr takes the weights, `x` and any mask.

    It is right where the conditions hold and the equalities do not.
    """
    conditions: list[Condition] = []
    while True:
        scope = jax.export.SymbolicScope(list(map(str, conditions)))
        sizes = {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in subject.sizes}
        try:
            with noting_equalities(scope) as equalities:
                return _jaxpr(subject, subject.shape_at(sizes)), conditions, equalities
        except Exception as error:  # a user's layer may raise anything
            condition = condition_in(error, subject.sizes)
            if condition and condition not in conditions:
                conditions.append(condition)
                continue
            try:
                _jaxpr(subject, subject.x.shape)
            except Exception as plain:
                raise blame(subject.model, plain) from plain
            remedy = "; it needs a fixed size, so leave that axis out of dynamic_axes"
            raise blame(subject.model, error, remedy) from error
