"""Rules for elementwise operations. ONNX broadcasts operands, so broadcasts are deferred."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnets.interop._onnx.graph import Graph, Value
from jaxnets.interop._onnx.rules.shapes import broadcast_to
from jaxnets.interop._onnx.translate import Unsupported, call, rule


def _log1p(x: Any) -> Any:
    """Near 0, Kahan's quotient cancels the error of rounding `1 + x`."""
    rounded = 1 + x
    near = jnp.where(rounded == 1, x, lax.log(rounded) * x / (rounded - 1))
    return jnp.where(abs(x) < 0.5, near, lax.log(rounded))


def _expm1(x: Any) -> Any:
    """Uses tanh near 0, where `exp(x) - 1` would lose digits to cancellation."""
    half = lax.tanh(x / 2)
    return jnp.where(abs(x) < 0.5, 2 * half / (1 - half), lax.exp(x) - 1)


def _polynomial(x: Any, *coefficients: Any) -> Any:
    """Evaluates a polynomial whose coefficients are listed from the constant term up."""
    return functools.reduce(lambda higher, own: higher * x + own, coefficients[::-1])


def _erfc(x: Any) -> Any:
    """Uses `t * exp(p(t) - x**2)` with a fitted polynomial p. `1 - erf(x)` would lose the tail."""
    from scipy.special import erfcx

    degree = 11 if x.dtype == np.float32 else 27
    fitted = np.polynomial.Chebyshev.interpolate(
        lambda t: np.log(erfcx(2 / t - 2) / t), degree, domain=[0, 1]
    )
    t = 2 / (2 + abs(x))
    p = _polynomial(2 * t - 1, *np.polynomial.chebyshev.cheb2poly(fitted.coef).tolist())
    tail = t * lax.exp(p - x * x)
    return jnp.where(x < 0, 2 - tail, tail)


_SAME_NAME = "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log min"
_DIRECT = {name: name.capitalize() for name in _SAME_NAME.split()} | {
    **{name: name.capitalize() for name in ("neg", "sign", "sin", "sinh", "sqrt", "tan", "tanh")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"add_any": "Add", "pow": "Pow"},
}
_REWRITTEN: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erfc": _erfc,
    "exp2": lambda x: 2**x,
    "expm1": _expm1,
    "fmuladd": lambda a, b, c: a * b + c,
    "is_finite": lambda x: lax.abs(x) < np.inf,
    "log1p": _log1p,
    "ne": lambda a, b: ~lax.eq(a, b),
    "polynomial": _polynomial,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
}


def _elementwise(g: Graph, out: Any, kind: str, *values: Value, **attributes: Any) -> Value:
    """Applies the ONNX operator `kind` to the unbroadcast operands, and broadcasts the result."""
    unbroadcast = [value.unbroadcast for value in values]
    shape = [
        size if any(value.shape and value.shape[axis] != 1 for value in unbroadcast) else 1
        for axis, size in enumerate(out.shape)
    ]
    name = g.op(kind, *unbroadcast, **attributes)
    result_shape = tuple(shape) if any(value.shape for value in unbroadcast) else ()
    return broadcast_to(g, Value(name, result_shape, out.dtype), out.shape)


def _direct(kind: str, g: Graph, out: Any, *values: Value, **_: Any) -> Value:
    return _elementwise(g, out, kind, *values)


def _rewritten(function: Any, g: Graph, out: Any, *values: Value, **_: Any) -> list[Value]:
    return call(g, function, *values)


def _logical(name: str, g: Graph, out: Any, *values: Value) -> Value:
    if out.dtype != bool:
        raise Unsupported(f"it uses a bitwise {name} of integers, which has no translation to ONNX")
    return _elementwise(g, out, name.capitalize(), *values)


for _name, _kind in _DIRECT.items():
    rule(_name)(functools.partial(_direct, _kind))
for _name, _function in _REWRITTEN.items():
    rule(_name)(functools.partial(_rewritten, _function))
for _name in ("and", "or", "xor", "not"):
    rule(_name)(functools.partial(_logical, _name))


@rule("sub")
def _subtract(g: Graph, out: Any, a: Value, b: Value) -> Value:
    if b.known is not None and out.dtype.kind == "f":  # runtimes fold an Add into a convolution
        return _elementwise(g, out, "Add", a, b.unbroadcast.like(-b.known))
    return _elementwise(g, out, "Sub", a, b)


@rule("logistic")
def _logistic(g: Graph, out: Any, x: Value, **_: Any) -> Value:
    """Avoids ONNX Runtime's Sigmoid, whose error of about 1e-7 would be large after a logarithm."""
    (y,) = call(g, lambda x: 1 / (1 + lax.exp(-x)), x)
    return dataclasses.replace(y, logit=x)


@rule("mul")
def _multiply(g: Graph, out: Any, a: Value, b: Value, **_: Any) -> Value:
    if b.logit is a:  # SiLU, in the form that runtimes fuse
        b = _elementwise(g, out, "Sigmoid", a)
    return _elementwise(g, out, "Mul", a, b)


@rule("max")
def _maximum(g: Graph, out: Any, a: Value, b: Value) -> Value:
    if b.known is not None and not b.known.any() and out.dtype.kind == "f":
        return _elementwise(g, out, "Relu", a)
    return _elementwise(g, out, "Max", a, b)


@rule("rem")
def _remainder(g: Graph, out: Any, a: Value, b: Value) -> Value:
    return _elementwise(g, out, "Mod", a, b, fmod=1)


@rule("integer_pow")
def _power(g: Graph, out: Any, x: Value, *, y: int) -> Value:
    if y in (2, 3):
        return call(g, lambda x: x * x * x if y == 3 else x * x, x)[0]
    return _elementwise(g, out, "Pow", x, x.like(np.array(y, x.dtype), ()))


@rule("round")
def _round(g: Graph, out: Any, x: Value, *, rounding_method: Any) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _elementwise(g, out, "Round", x)

    def away_from_zero(x: Any) -> Any:
        floor = lax.floor(abs(x))  # adding a half first could round up by itself
        return lax.sign(x) * jnp.where(abs(x) - floor >= 0.5, floor + 1, floor)

    return call(g, away_from_zero, x)


@rule("select_n")
def select(g: Graph, out: Any, which: Value, *cases: Value) -> Any:
    if which.known is not None and len(chosen := np.unique(which.known)) == 1:
        return cases[int(chosen[0])]
    if which.dtype != bool:
        return call(g, _select_by_index, which, *cases)
    if out.dtype == bool:  # ONNX Runtime has no Where for booleans
        return call(g, lambda which, no, yes: which & yes | ~which & no, which, *cases)
    return _elementwise(g, out, "Where", which, *cases[::-1])


def _select_by_index(which: Any, chosen: Any, *others: Any) -> Any:
    for number, case in enumerate(others, 1):
        chosen = jnp.where(which == number, case, chosen)
    return chosen
