"""A model's jaxpr for any size of its dynamic axes, and errors that name the layer at fault."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxnets._errors import InputError
from jaxnets.interop._onnx.sizes import Condition, condition_in
from jaxnets.interop._onnx.spec import ExportSpec
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite, path_of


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
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return refusal(model, path_of(error), reason + remedy)


def jaxpr_at(spec: ExportSpec, sizes: Mapping[str, Any]) -> tuple[Any, list[str]]:
    types = [
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.inputs[name].dtype))
        for name, shape in spec.shapes_at(sizes).items()
    ]
    jaxpr, y = jax.make_jaxpr(lambda *a: spec.apply(*a), return_shape=True)(spec.weights, *types)
    return jaxpr, list(y)


def trace(spec: ExportSpec) -> tuple[Any, list[str], list[Condition]]:
    """A jaxpr that takes the weights and the inputs, and the names of its outputs.

    It is right where the conditions hold, unless a layer singles out a size: JAX answers False to
    a test such as `length == 16`. The check looks for those.
    """
    conditions: list[Condition] = []
    while True:
        scope = jax.export.SymbolicScope(list(map(str, conditions)))
        sizes = {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in spec.sizes}
        try:
            return *jaxpr_at(spec, sizes), conditions
        except Exception as error:  # a user's layer may raise anything
            condition = condition_in(error, spec.sizes)
            if condition and condition not in conditions:
                conditions.append(condition)
                continue
            try:
                jaxpr_at(spec, spec.sizes)
            except Exception as plain:
                raise blame(spec.model, plain) from plain
            remedy = "; it needs a fixed size, so leave that axis out of dynamic_axes"
            raise blame(spec.model, error, remedy) from error
