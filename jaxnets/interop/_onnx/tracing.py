"""Traces a model with symbolic sizes, and builds errors that name the layer at fault."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.extend

from jaxnets._errors import InputError
from jaxnets.interop._onnx.sizes import Condition, condition_in
from jaxnets.interop._onnx.spec import ExportSpec
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite
from jaxnets.layers._pass import one_program
from jaxnets.layers._run import path_of


def refusal(model: Layer, path: Sequence[str], reason: str) -> InputError:
    """Builds an export error that names the innermost layer on `path`."""
    layer, names = model, []
    for name in path:
        if not isinstance(layer, Composite) or name not in layer._children:
            break
        layer = layer._children[name]
        names.append(name)
    place = f" (layer {'/'.join(names)} of the model)" if names else ""
    return InputError(f"cannot export {layer!r}{place}: {reason.removeprefix(f'{layer!r}: ')}")


def blame(model: Layer, error: Exception, remedy: str = "") -> InputError:
    """Builds an export error from an exception that a layer raised."""
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return refusal(model, path_of(error), reason + remedy)


def jaxpr_at(spec: ExportSpec, sizes: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Traces the model at these sizes, which may be symbolic. Also names its outputs."""
    types = [
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.inputs[name].dtype))
        for name, shape in spec.shapes_at(sizes).items()
    ]
    with one_program():  # and no rewrite: a runtime does its own fusing
        jaxpr, y = jax.make_jaxpr(lambda *a: spec.apply(*a), return_shape=True)(
            spec.weights, *types
        )
    return jaxpr, list(y)


def symbols(names: Iterable[str], conditions: Sequence[Condition]) -> dict[str, Any]:
    scope = jax.export.SymbolicScope(list(map(str, conditions)))
    return {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in names}


def trace(spec: ExportSpec) -> tuple[Any, list[str], list[Condition]]:
    """Returns a jaxpr of the weights and inputs, its outputs' names, and the conditions assumed.

    The jaxpr is valid for all sizes that meet the conditions, unless a layer tests for an exact
    size: JAX evaluates a symbolic `length == 16` as False. `special_cased_sizes` looks for such
    tests.
    """
    conditions: list[Condition] = []
    while True:
        try:
            return *jaxpr_at(spec, symbols(spec.sizes, conditions)), conditions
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
