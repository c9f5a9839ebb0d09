"""Operations on each element. ONNX's broadcast, so they take their operands unspread."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnets.interop._onnx.graph import Graph, Value
from jaxnets.interop._onnx.rules.shapes import spread
from jaxnets.interop._onnx.translate import Unsupported, call, rule


def _log1p(x: Any) -> Any:
    """Near 0, Kahan's quotient cancels the error of rounding `1 + x`."""
    rounded = 1 + x
    near = jnp.where(rounded == 1, x, lax.log(rounded) * x / (rounded - 1))
    return jnp.where(abs(x) < 0.5, near, lax.log(rounded))


def _expm1(x: Any) -> Any:
    """Near 0, `exp(x) - 1` would lose its digits."""
    half = lax.tanh(x / 2)
    return jnp.where(abs(x) < 0.5, 2 * half / (1 - half), lax.exp(x) - 1)


def _polynomial(x: Any, *coefficients: Any) -> Any:
    """From the constant term up."""
    return functools.reduce(lambda higher, own: higher * x + own, coefficients[::-1])


def _erfc(x: Any) -> Any:
    """`1 - erf(x)` would lose the tail. This is `t * exp(p(t) - x**2)`, with a smooth p fitted."""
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
_IN_OTHER_TERMS: dict[str, Callable[..., Any]] = {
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


def each(g: Graph, out: Any, kind: str, *values: Value, **attributes: Any) -> Value:
    small = [value.small for value in values]
    shape = [
        size if any(value.shape and value.shape[axis] != 1 for value in small) else 1
        for axis, size in enumerate(out.shape)
    ]
    name = g.op(kind, *small, **attributes)
    held = tuple(shape) if any(value.shape for value in small) else ()
    return spread(g, Value(name, held, out.dtype), out.shape)


def _direct(kind: str, g: Graph, out: Any, *values: Value, **_: Any) -> Value:
    return each(g, out, kind, *values)


def _rewritten(function: Any, g: Graph, out: Any, *values: Value, **_: Any) -> list[Value]:
    return call(g, function, *values)


def _logical(name: str, g: Graph, out: Any, *values: Value) -> Value:
    if out.dtype != bool:
        raise Unsupported(f"it uses a bitwise {name} of integers, which has no translation to ONNX")
    return each(g, out, name.capitalize(), *values)


for _name, _kind in _DIRECT.items():
    rule(_name)(functools.partial(_direct, _kind))
for _name, _function in _IN_OTHER_TERMS.items():
    rule(_name)(functools.partial(_rewritten, _function))
for _name in ("and", "or", "xor", "not"):
    rule(_name)(functools.partial(_logical, _name))


@rule("sub")
def _subtract(g: Graph, out: Any, a: Value, b: Value) -> Value:
    if b.known is not None and out.dtype.kind == "f":  # runtimes fold an Add into a convolution
        return each(g, out, "Add", a, b.small.like(-b.known))
    return each(g, out, "Sub", a, b)


@rule("logistic")
def _logistic(g: Graph, out: Any, x: Value, **_: Any) -> Value:
    """ONNX Runtime's Sigmoid is exact only to 1e-7 or so, and its logarithm would show that."""
    (y,) = call(g, lambda x: 1 / (1 + lax.exp(-x)), x)
    return dataclasses.replace(y, logit=x)


@rule("mul")
def _multiply(g: Graph, out: Any, a: Value, b: Value, **_: Any) -> Value:
    if b.logit is a:  # SiLU, in the form that runtimes fuse
        b = each(g, out, "Sigmoid", a)
    return each(g, out, "Mul", a, b)


@rule("max")
def _maximum(g: Graph, out: Any, a: Value, b: Value) -> Value:
    if b.known is not None and not b.known.any() and out.dtype.kind == "f":
        return each(g, out, "Relu", a)
    return each(g, out, "Max", a, b)


@rule("rem")
def _remainder(g: Graph, out: Any, a: Value, b: Value) -> Value:
    return each(g, out, "Mod", a, b, fmod=1)


@rule("integer_pow")
def _power(g: Graph, out: Any, x: Value, *, y: int) -> Value:
    if y in (2, 3):
        return call(g, lambda x: x * x * x if y == 3 else x * x, x)[0]
    return each(g, out, "Pow", x, x.like(np.array(y, x.dtype), ()))


@rule("round")
def _round(g: Graph, out: Any, x: Value, *, rounding_method: Any) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return each(g, out, "Round", x)

    def away_from_zero(x: Any) -> Any:
        whole = lax.floor(abs(x))  # adding a half first could round up by itself
        return lax.sign(x) * jnp.where(abs(x) - whole >= 0.5, whole + 1, whole)

    return call(g, away_from_zero, x)


@rule("select_n")
def select(g: Graph, out: Any, which: Value, *cases: Value) -> Any:
    if which.known is not None and len(chosen := np.unique(which.known)) == 1:
        return cases[int(chosen[0])]
    if which.dtype != bool:
        return call(g, _by_number, which, *cases)
    if out.dtype == bool:  # ONNX Runtime has no Where for booleans
        return call(g, lambda which, no, yes: which & yes | ~which & no, which, *cases)
    return each(g, out, "Where", which, *cases[::-1])


def _by_number(which: Any, chosen: Any, *others: Any) -> Any:
    for number, case in enumerate(others, 1):
        chosen = jnp.where(which == number, case, chosen)
    return chosen
