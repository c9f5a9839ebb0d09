"""Compares an export, in ONNX Runtime, with the model in JAX."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from jaxnets._errors import InputError
from jaxnets.interop._onnx.sizes import Condition, all_hold, bounds
from jaxnets.interop._onnx.spec import ExportSpec
from jaxnets.interop._onnx.special_sizes import special_cased_sizes
from jaxnets.interop._onnx.tracing import blame
from jaxnets.layers._inner_ids import InnerIds
from jaxnets.layers._paths import has_users_code

TOLERANCE = 1e-4


def _other_sizes(spec: ExportSpec, conditions: Sequence[Condition]) -> Iterator[dict[str, int]]:
    """Yields the dynamic sizes to test besides the example's.

    They are the sizes just outside each bound, the smallest sizes, one arbitrary set of sizes, and
    any that a user's layer treats as a special case.
    """
    least, other = spec.sizes, spec.sizes
    for i, (name, size) in enumerate(spec.sizes.items()):
        least[name] = bounds(name, conditions, least)[0]
        low, high = bounds(name, conditions, other)
        larger = size + 3 + 2 * i
        other[name] = larger if larger <= (high or np.inf) else max(size - 1, low)
        low, high = bounds(name, conditions, spec.sizes)
        yield from ({**spec.sizes, name: n} for n in (low - 1, high and high + 1) if n)
    yield from (least, other)
    if has_users_code(spec.model):
        yield from special_cased_sizes(spec, conditions, other)


def _random_inputs(
    spec: ExportSpec, sizes: Mapping[str, int], vocabularies: Sequence[int]
) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)

    def like(name: str, shape: tuple[int, ...]) -> np.ndarray:
        x = spec.inputs[name]
        if x.dtype.kind == "f":  # each feature keeps its sign and scale, which a model may rely on
            x = x[np.ix_(*(np.arange(new) % old for new, old in zip(shape, x.shape, strict=True)))]
            varied = x * random.uniform(0.5, 1.5, shape)
            return np.where(np.isfinite(x) & (x != 0), varied, random.standard_normal(shape))
        if x.dtype.kind == "b":
            mask = np.asarray(random.random(shape) < 0.7)
            if mask.ndim > 1:  # include a full row, an empty row and a left-padded row
                mask[:1], mask[2:3], mask[3:4, :1] = True, False, False
            return mask
        are_ids = vocabularies and name == next(iter(spec.inputs))
        low, high = (0, min(vocabularies) - 1) if are_ids else (int(x.min()), max(int(x.max()), 1))
        return random.integers(low, min(high, np.iinfo(np.int64).max), shape, endpoint=True)

    shapes = spec.shapes_at(sizes).items()
    return {n: np.asarray(like(n, shape)).astype(spec.inputs[n].dtype) for n, shape in shapes}


def _root_mean_square(values: np.ndarray, count: int) -> float:
    return float(np.linalg.norm(values.astype(float)) / max(count, 1) ** 0.5)


def _perturb(array: Any) -> Any:
    """Perturbs a float32 array in its last digits, as a different order of summation would."""
    if getattr(array, "dtype", None) != np.float32:
        return array
    return array * np.random.default_rng(0).uniform(1 - 1e-5, 1 + 1e-5, array.shape).astype("f4")


def _int8_slack(y: np.ndarray, perturbed: np.ndarray) -> float:
    """Returns the RMS error to allow in an int8 model, given its output with perturbed weights.

    An int8 layer rounds its input, so a tiny change can move a value by a whole quantization step.
    """
    kept = np.isfinite(y) & np.isfinite(perturbed)
    y, moved = y[kept].astype(float), perturbed[kept].astype(float) - y[kept]
    return max(0.01 * _root_mean_square(y, y.size), 3 * _root_mean_square(moved, y.size))


def _compare(actual: np.ndarray, expected: np.ndarray, slack: float) -> str:
    """Describes a mismatch, or returns an empty string. An RMS error below `slack` is allowed."""
    if actual.shape != expected.shape:
        return f"gives the shape {actual.shape} where JAX gives {expected.shape}"
    actual, expected = actual.astype(float), expected.astype(float)
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    # A small output beside large ones carries their rounding errors.
    allowed = TOLERANCE * np.maximum(size, max(1, size.max(initial=0) / 10))
    with np.errstate(invalid="ignore"):
        # Random inputs may lie outside the model's domain; nothing is promised there.
        right = (actual == expected) | (np.abs(actual - expected) <= allowed) | np.isnan(expected)
    if right.all() or _root_mean_square((actual - expected)[~right], right.size) < slack:
        return ""
    return f"gives {actual[~right][0]:.7g} where JAX gives {expected[~right][0]:.7g}"


def check(
    data: bytes, unguarded: Callable[[], bytes], spec: ExportSpec, conditions: Sequence[Condition]
) -> None:
    """Raises unless ONNX Runtime matches JAX on the example and on random inputs of other sizes.

    `unguarded()` gives the file without its checks of the inputs, for the trials that it refuses.
    """

    def failure(reason: Any) -> InputError:
        line = " ".join(str(reason).split())
        return InputError(f"the export of {spec.model!r} failed its check and is not kept: {line}")

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # silences its log, which repeats the errors that it raises
    start = functools.partial(
        onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"]
    )
    lenient = functools.cache(lambda: start(unguarded()))

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return session.run(None, inputs)
        except Exception:
            return lenient().run(None, inputs)

    try:  # neither library has a common base class for its errors
        onnx.checker.check_model(data, full_check=True)
        session = start(data)
    except Exception as error:
        lacks_float64 = "NOT_IMPLEMENTED" in str(error) and jax.config.read("jax_enable_x64")
        remedy = "; convert the weights to float32" if lacks_float64 else ""
        raise failure(f"{error}{remedy}") from error
    try:
        x, mask, keywords = spec.arguments(spec.inputs.values())
        vocabularies = [size for _, size in spec.model._lookups(x, mask).values()]
        if ids := InnerIds(spec.model):
            ids.check(jax.jit(ids.find)(*spec.weights, x, mask, keywords))
    except IndexError as error:
        raise InputError(f"example: {error}") from None

    apply, weights = jax.jit(lambda *a: spec.apply(*a)), jax.device_put(spec.weights)

    def outputs(weights: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        with jax.default_matmul_precision("highest"):
            return list(map(np.asarray, apply(weights, *inputs.values()).values()))

    others = _other_sizes(spec, conditions)
    trials = [(spec.sizes, spec.inputs), *((sizes, None) for sizes in (spec.sizes, *others))]
    doubled = {name: 2 * size for name, size in spec.sizes.items()}, None
    is_int8 = any(getattr(a, "dtype", None) == np.int8 for a in jax.tree.leaves(spec.weights))
    perturbed = jax.device_put(jax.tree.map(_perturb, spec.weights)) if is_int8 else None
    slack = np.zeros(len(session.get_outputs()))
    for sizes, given in trials:
        inputs = given or _random_inputs(spec, sizes, vocabularies)
        try:
            expected = outputs(weights, inputs)
        except Exception as error:  # a user's layer may raise anything
            if sizes == spec.sizes:
                raise blame(spec.model, error) from error
            if all_hold(conditions, sizes) and doubled not in trials[2:]:
                trials.append(doubled)  # the model may need multiples, of a patch size for example
            continue  # JAX rejects this size, so there is nothing to compare
        if given and any(np.isnan(y).any() for y in expected):
            raise failure("the model gives NaN for the example; see if it or the weights hold NaN")
        if is_int8:
            slack = np.maximum(slack, list(map(_int8_slack, expected, outputs(perturbed, inputs))))
        try:
            actual = run(inputs)
        except Exception as error:
            actual, fault = expected, f"fails ({error})"
        else:
            fault = next(filter(None, map(_compare, actual, expected, slack)), "")
        if fault:
            shapes = ", ".join(dict.fromkeys(str(x.shape) for x in inputs.values()))
            where = "the example" if given else f"random input of shape {shapes}"
            shapes_differ = list(map(np.shape, actual)) != list(map(np.shape, expected))
            if sizes != spec.sizes or shapes_differ:
                fault += (
                    "; if a layer treats some sizes differently, "
                    "leave that axis out of dynamic_axes"
                )
            raise failure(f"for {where}, ONNX Runtime {fault}")
