"""Traces a model with symbolic sizes, and builds errors that name the layer at fault."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend
from jax.extend.core import Literal

from jaxnets._errors import InputError
from jaxnets.interop._onnx.sizes import Condition, all_hold, condition_in
from jaxnets.interop._onnx.spec import ExportSpec
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite
from jaxnets.layers._run import path_of

# Sizes that a user's layer might treat as a special case, the likeliest first.
_SPECIAL = [2**n for n in range(1, 13)] + [*range(3, 65)] + [96, 100, 200, 224, 256, 384, 500, 1000]
_SPECIAL = list(dict.fromkeys(_SPECIAL))
# The budget for each axis: how many operations are traced, and how many special cases are run.
_MOST_TRACED, _MOST_RUN = 20_000, 8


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


def _jaxpr(spec: ExportSpec, sizes: Mapping[str, Any]) -> tuple[Any, list[str]]:
    types = [
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.inputs[name].dtype))
        for name, shape in spec.shapes_at(sizes).items()
    ]
    jaxpr, y = jax.make_jaxpr(lambda *a: spec.apply(*a), return_shape=True)(spec.weights, *types)
    return jaxpr, list(y)


def trace(spec: ExportSpec) -> tuple[Any, list[str], list[Condition]]:
    """Returns a jaxpr of the weights and inputs, its outputs' names, and the conditions assumed.

    The jaxpr is valid for all sizes that meet the conditions, unless a layer tests for an exact
    size: JAX evaluates a symbolic `length == 16` as False. `special_cased_sizes` looks for such
    tests.
    """
    conditions: list[Condition] = []
    while True:
        scope = jax.export.SymbolicScope(list(map(str, conditions)))
        sizes = {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in spec.sizes}
        try:
            return *_jaxpr(spec, sizes), conditions
        except Exception as error:  # a user's layer may raise anything
            condition = condition_in(error, spec.sizes)
            if condition and condition not in conditions:
                conditions.append(condition)
                continue
            try:
                _jaxpr(spec, spec.sizes)
            except Exception as plain:
                raise blame(spec.model, plain) from plain
            remedy = "; it needs a fixed size, so leave that axis out of dynamic_axes"
            raise blame(spec.model, error, remedy) from error


def special_cased_sizes(
    spec: ExportSpec, conditions: Sequence[Condition], other: dict[str, int]
) -> Iterator[dict[str, int]]:
    """Yields the sizes at which the model traces to a different program.

    Tracing is far quicker than running, so many sizes are traced and only these few are run.
    """

    def program(sizes: dict[str, int]) -> list[str]:
        with contextlib.suppress(Exception):  # the model rejects these sizes
            return (
                list(_tokens(_jaxpr(spec, sizes)[0].jaxpr)) if all_hold(conditions, sizes) else []
            )
        return []

    usual, second = program(spec.sizes), program(other)
    # Some tokens, such as shapes, change with any change of size. Those are ignored.
    pairs = enumerate(zip(usual, second, strict=True)) if len(second) == len(usual) else ()
    size_dependent = {i for i, (a, b) in pairs if a != b}

    def fingerprint(tokens: list[str]) -> tuple[str, ...]:
        return tuple(
            w for i, w in enumerate(tokens) if i not in size_dependent or len(tokens) != len(usual)
        )

    tried = _SPECIAL[: max(_MOST_TRACED // max(usual.count("="), 1), 12)]
    for name, size in spec.sizes.items():
        seen, alike = {(), fingerprint(usual)}, [n for n in spec.sizes.values() if n != size]
        for sizes in ({**spec.sizes, name: n} for n in (*alike, *tried)):
            if len(seen) < 2 + _MOST_RUN and (tokens := fingerprint(program(sizes))) not in seen:
                seen.add(tokens)
                yield sizes


def _tokens(jaxpr: Any) -> Iterator[str]:
    """Yields a jaxpr's operations, operands and settings, with `=` before each operation."""
    numbers: dict[Any, int] = {}

    def operand(var: Any) -> str:
        return str(var.val if isinstance(var, Literal) else numbers.setdefault(var, len(numbers)))

    yield from map(operand, [*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield from ("=", equation.primitive.name, *map(operand, equation.invars + equation.outvars))
        yield from (str(v) for v in equation.params.values() if isinstance(v, int | float | tuple))
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _tokens(inner)
    yield from map(operand, jaxpr.outvars)
