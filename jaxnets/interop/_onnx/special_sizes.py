"""Finds the sizes that a user's layer treats as special cases, for the check to try."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.extend
import numpy as np
from jax.extend.core import Literal

from jaxnets._errors import InputError
from jaxnets.interop._onnx.sizes import Condition, all_hold, number
from jaxnets.interop._onnx.spec import ExportSpec
from jaxnets.interop._onnx.tracing import jaxpr_at, symbols

# Sizes that a user's layer might treat as a special case, the likeliest first.
_SPECIAL = [2**n for n in range(1, 13)] + [*range(3, 65)] + [96, 100, 200, 224, 256, 384, 500, 1000]
_SPECIAL = list(dict.fromkeys(_SPECIAL))
# The budget for each axis: how many operations are traced, and how many special cases are run.
_MOST_TRACED, _MOST_RUN = 20_000, 8
# The sizes among which a recorded test is solved, and how many of the solutions are traced.
_SEARCHED, _MOST_TESTED = np.arange(1, 2**17 + 1), 64
_MOST_NUMBERS = 2**26  # in any array that a run computes, unless the example's are about as large


def special_cased_sizes(
    spec: ExportSpec, conditions: Sequence[Condition], other: dict[str, int]
) -> Iterator[dict[str, int]]:
    """Yields the sizes at which the model traces to a different program.

    Tracing is far quicker than running, so many sizes are traced and only these few are run.
    It raises if the model singles out a size that is too large to run.
    """

    def program(sizes: dict[str, int]) -> tuple[list[str], bool]:
        """Returns the tokens, and whether the program has room to run."""
        with contextlib.suppress(Exception):  # the model rejects these sizes
            if all_hold(conditions, sizes):
                jaxpr = jaxpr_at(spec, sizes)[0].jaxpr
                return list(_tokens(jaxpr)), _largest_result(jaxpr) <= room
        return [], True

    room = _MOST_NUMBERS
    with contextlib.suppress(Exception):  # the check reports why it rejects the example
        room = max(room, 8 * _largest_result(jaxpr_at(spec, spec.sizes)[0].jaxpr))
    usual, second = program(spec.sizes)[0], program(other)[0]
    # Some tokens, such as shapes, change with any change of size. Those are ignored.
    pairs = enumerate(zip(usual, second, strict=True)) if len(second) == len(usual) else ()
    size_dependent = {i for i, (a, b) in pairs if a != b}

    def fingerprint(tokens: list[str]) -> tuple[str, ...]:
        return tuple(
            w for i, w in enumerate(tokens) if i not in size_dependent or len(tokens) != len(usual)
        )

    tried = _SPECIAL[: max(_MOST_TRACED // max(usual.count("="), 1), 12)]
    searches = [[{name: n} for n in tried] for name in spec.sizes]
    tested = list(itertools.islice(_tested(spec, conditions, {}), _MOST_TESTED))
    for changes in *searches, tested:
        seen, too_large = {(), fingerprint(usual)}, {}
        for change in changes:
            if len(seen) >= 2 + _MOST_RUN:
                break
            tokens, fits = program(spec.sizes | change)
            if not fits:
                too_large[fingerprint(tokens)] = change
            elif fingerprint(tokens) not in seen:
                seen.add(fingerprint(tokens))
                yield spec.sizes | change
        if changes is tested and (unchecked := [c for f, c in too_large.items() if f not in seen]):
            where = " and ".join(f"{name} is {size:,}" for name, size in unchecked[0].items())
            raise InputError(
                f"{spec.model!r} computes differently where {where}, which is too large for the "
                "export's check to run; leave that axis out of dynamic_axes"
            )


def _tested(
    spec: ExportSpec, conditions: Sequence[Condition], fixed: dict[str, int]
) -> Iterator[dict[str, int]]:
    """Yields the sizes that turn a model's tests for equality true, given those that are `fixed`.

    A test such as `batch == 3 and length == 16` shows its second half only once `batch` is fixed.
    """
    free = [name for name in spec.sizes if name not in fixed]
    if not free:
        return
    with _recording_tests() as tests, contextlib.suppress(Exception):  # it may reject `fixed`
        jaxpr_at(spec, symbols(free, conditions) | fixed)
    found: dict[tuple[str, int], dict[str, int]] = {}
    for (left, right), name in itertools.product(tests, free):
        trial = spec.sizes | fixed | {name: _SEARCHED}
        with np.errstate(divide="ignore"):
            is_equal = number(left, trial) == number(right, trial)
        for size in _SEARCHED[is_equal][:1].tolist() if np.ndim(is_equal) else ():
            found[name, size] = fixed | {name: size}
    yield from found.values()
    for sizes in found.values():
        yield from _tested(spec, conditions, sizes)


@contextlib.contextmanager
def _recording_tests() -> Iterator[dict[tuple[str, str], None]]:
    """Collects both sides of each test of a symbolic size for equality, which JAX does not report.

    A set or a dict compares only hashes, so a size that is looked up counts as tested against each
    integer that the calling function can see. Only users' code counts: JAX's caches also compare a
    size, with those of any earlier calls.
    """
    kind, tests = type(jax.export.symbolic_shape("n")[0]), dict[tuple[str, str], None]()
    equal, hashed = kind.__eq__, kind.__hash__

    def record(size: Any, other: Any) -> None:
        if isinstance(other, int | np.integer | kind):
            tests[str(size), str(other)] = None

    def is_users(frame: Any) -> bool:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        return package not in ("jax", "jaxnets", "jaxnets_kernels")

    def compare(size: Any, other: Any) -> Any:
        if not (result := equal(size, other)) and is_users(sys._getframe(1)):
            record(size, other)
        return result

    def truth(size: Any) -> bool:
        record(size, 0)
        return True

    def look_up(size: Any) -> int:
        if is_users(frame := sys._getframe(1)):
            names, own = frame.f_code.co_names, frame.f_locals
            values = [*frame.f_code.co_consts, *own.values(), *map(frame.f_globals.get, names)]
            values += [inspect.getattr_static(own.get("self"), name, None) for name in names]
            for value in values:
                for item in value if isinstance(value, set | frozenset | dict | tuple) else [value]:
                    record(size, item)
        return hashed(size)

    with mock.patch.multiple(kind, __eq__=compare, __bool__=truth, __hash__=look_up, create=True):
        yield tests


def _largest_result(jaxpr: Any) -> int:
    sizes = [getattr(var.aval, "size", 0) for equation in jaxpr.eqns for var in equation.outvars]
    return max([*sizes, *map(_largest_result, jax.extend.core.subjaxprs(jaxpr))], default=0)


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
