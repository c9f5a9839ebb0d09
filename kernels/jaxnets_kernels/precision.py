"""`precision="bfloat16"`: products round both operands to bfloat16, and sum them in float32.

A function is traced with JAX's name for that algorithm as its default precision, which marks each
product that has no precision of its own. Our ops act on the mark. JAX ignores it on a CPU and in
convolutions, and applies it to integers too. So each marked `dot_general` and convolution then
becomes a primitive that does round, or loses its mark.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxnets_kernels.tracing import through_jaxpr

BFLOAT16 = "BF16_BF16_F32"  # the mark, as a value of `jax.default_matmul_precision`
ROUNDED_PREFIX = "jaxnets_rounded_"  # of the names of the primitives that round
_MARK = lax.DotAlgorithmPreset[BFLOAT16]
_EXACT = lax.Precision.HIGHEST, lax.Precision.HIGHEST
_DTYPES = jnp.float32, jnp.bfloat16
T = TypeVar("T")


def with_precision(precision: str | None, function: Callable[[], T]) -> T:
    """Returns `function()`, with its products in this precision. None changes nothing."""
    if precision is None:
        return function()
    if precision != "bfloat16":
        with jax.default_matmul_precision(precision):
            return function()
    return through_jaxpr(_marked(function), _OF_MODELS.evaluate, otherwise=function)


def is_marked() -> bool:
    return jax.default_matmul_precision.value == BFLOAT16


def rounds(x: Any) -> bool:
    """Whether the op that is being traced multiplies in bfloat16, if `x` is its first operand."""
    return is_marked() or x.dtype == jnp.bfloat16


def as_marked(function: Callable[..., T], *arguments: Any) -> T:
    """Calls the plain JAX form of an op, so that its products round if the op `rounds`.

    Arrays of bfloat16 need that too, since XLA on a CPU may sum their products in 16 bits.
    """
    bound = functools.partial(function, *arguments)
    return _rounding(_marked(bound)) if rounds(arguments[0]) else bound()


def round_to_bfloat16(x: Array) -> Array:
    """Keeps the dtype. A pair of conversions would do the same, if the compiler left them in."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _marked(function: Callable[[], T]) -> Callable[[], T]:
    return jax.default_matmul_precision(BFLOAT16)(function)


def _rounding(function: Callable[[], T]) -> T:
    return through_jaxpr(function, _OF_RULES.evaluate, otherwise=function)


class _Editor:
    """Makes each marked product of `_DTYPES` round, if `is_chosen(equation)`."""

    def __init__(self, is_chosen: Callable[[Any], bool]) -> None:
        self._is_chosen = is_chosen
        # So that a block that is called many times stays one program. None is for no change.
        self._edits = weakref.WeakKeyDictionary[Any, Any]()

    def evaluate(self, closed: Any) -> Any:
        return core.jaxpr_as_fun(self._edited(closed))()

    def _edited(self, value: Any) -> Any:
        """Edits a jaxpr, or an equation's setting that may hold some."""
        if isinstance(value, tuple):
            parts = tuple(map(self._edited, value))
            return value if all(map(operator.is_, parts, value)) else parts
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return value
        if value not in self._edits:
            if isinstance(value, core.Jaxpr):
                equations = list(map(self._equation, value.eqns))
                is_same = all(map(operator.is_, equations, value.eqns))
                self._edits[value] = None if is_same else value.replace(eqns=equations)
            else:
                inner = self._edited(value.jaxpr)
                self._edits[value] = None if inner is value.jaxpr else value.replace(jaxpr=inner)
        return self._edits[value] or value

    def _equation(self, equation: Any) -> Any:
        params = equation.params
        if equation.primitive in _ROUNDED and params["precision"] is _MARK:
            if equation.outvars[0].aval.dtype in _DTYPES and self._is_chosen(equation):
                return equation.replace(primitive=_ROUNDED[equation.primitive])
            return equation.replace(params=params | {"precision": _EXACT})
        edited = {name: self._edited(value) for name, value in params.items()}
        is_same = all(map(operator.is_, edited.values(), params.values()))
        return equation if is_same else equation.replace(params=edited)


def _sums_over_features(equation: Any) -> bool:
    """An outer product or a depthwise convolution does not, and gains nothing from rounding.

    The first is how rotary embeddings multiply positions, which bfloat16 cannot count past 256.
    """
    numbers, shape = equation.params["dimension_numbers"], equation.invars[1].aval.shape
    if equation.primitive is lax.dot_general_p:
        return math.prod(shape[axis] for axis in numbers[0][1]) != 1
    outputs, inputs = (shape[axis] for axis in numbers.rhs_spec[:2])
    return (inputs, outputs) != (1, equation.params["feature_group_count"])


def _rounded_form(plain: core.Primitive) -> core.Primitive:
    """Returns a product like `plain` that rounds its operands, as all its derivatives do."""
    primitive = core.Primitive(ROUNDED_PREFIX + plain.name)

    def dtype_of(operands: Any, params: Any) -> Any:
        return plain.abstract_eval(*map(jax.typeof, operands), **params)[0].dtype

    def in_16_bits(*operands: Array, **params: Any) -> Array:
        settings = {"precision": None, "preferred_element_type": dtype_of(operands, params)}
        return plain.bind(*(a.astype(jnp.bfloat16) for a in operands), **params | settings)

    def in_32_bits(*operands: Array, **params: Any) -> Array:
        """For a CPU, where XLA would widen bfloat16 again."""
        wide = (round_to_bfloat16(a.astype(jnp.float32)) for a in operands)
        settings = {"precision": None, "preferred_element_type": None}
        return plain.bind(*wide, **params | settings).astype(dtype_of(operands, params))

    def differentiate(operands: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
        pairs = (tangents[0], operands[1]), (operands[0], tangents[1])
        terms = [primitive.bind(*two, **params) for two in pairs if ad.Zero not in map(type, two)]
        return primitive.bind(*operands, **params), functools.reduce(lax.add, terms)

    def pull_back(g: Any, left: Any, right: Any, **params: Any) -> list[Any]:
        is_left = ad.is_undefined_primal(left)

        def linear(x: Array) -> Array:
            return plain.bind(*((x, right) if is_left else (left, x)), **params)

        transpose = jax.linear_transpose(linear, (left if is_left else right).aval)
        (pulled,) = _rounding(lambda: transpose(ad.instantiate_zeros(g)))
        return [pulled, None] if is_left else [None, pulled]

    def batch(_: Any, operands: Any, dims: Any, **params: Any) -> tuple[Array, int | None]:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, **params), None
        mapped = jax.vmap(functools.partial(plain.bind, **params), tuple(dims))
        return _rounding(lambda: mapped(*operands)), 0

    primitive.def_impl(in_32_bits)
    primitive.def_effectful_abstract_eval(plain.abstract_eval)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = differentiate, pull_back
    batching.fancy_primitive_batchers[primitive] = batch
    for platform, lowered in (None, in_16_bits), ("cpu", in_32_bits):
        mlir.register_lowering(primitive, mlir.lower_fun(lowered, False), platform=platform)
    return primitive


_ROUNDED = {
    plain: _rounded_form(plain) for plain in (lax.dot_general_p, lax.conv_general_dilated_p)
}
_OF_MODELS = _Editor(_sums_over_features)
# Within an op or a derivative, the choice has been made: a batch of one rounds like any other.
_OF_RULES = _Editor(lambda equation: True)
