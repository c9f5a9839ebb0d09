"""Compares an export, in ONNX Runtime, with the model in JAX."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from jaxnets._errors import InputError
from jaxnets.interop._onnx.sizes import Condition, Equality, all_hold, bounds, where_equal
from jaxnets.interop._onnx.spec import ExportSpec
from jaxnets.interop._onnx.tracing import blame
from jaxnets.layers._embedding import InnerIds

TOLERANCE = 1e-4


def _other_sizes(
    spec: ExportSpec, conditions: Sequence[Condition], equalities: Sequence[Equality]
) -> Iterator[dict[str, int]]:
    """Those just beyond each bound, the least, some others, and those that a layer singles out."""
    least, other = spec.sizes, spec.sizes
    for i, (name, size) in enumerate(spec.sizes.items()):
        least[name] = bounds(name, conditions, least)[0]
        low, high = bounds(name, conditions, other)
        other[name] = (
            size + 3 + 2 * i if size + 3 + 2 * i <= (high or np.inf) else max(size - 1, low)
        )
        low, high = bounds(name, conditions, spec.sizes)
        yield from ({**spec.sizes, name: n} for n in (low - 1, high and high + 1) if n)
    yield from (least, other)
    for equality in dict.fromkeys(equalities):
        yield from where_equal(equality, conditions, spec.sizes)


def _random_inputs(
    spec: ExportSpec, sizes: Mapping[str, int], tables: Sequence[int]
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
            if mask.ndim > 1:  # a whole row, an empty one, and one that is padded at its start
                mask[:1], mask[2:3], mask[3:4, :1] = True, False, False
            return mask
        are_ids = tables and name == "x"
        low, high = (0, min(tables) - 1) if are_ids else (int(x.min()), max(int(x.max()), 1))
        return random.integers(low, min(high, np.iinfo(np.int64).max), shape, endpoint=True)

    shapes = spec.shapes_at(sizes).items()
    return {n: np.asarray(like(n, shape)).astype(spec.inputs[n].dtype) for n, shape in shapes}


def _compare(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        return f"gives the shape {actual.shape} where JAX gives {expected.shape}"
    actual, expected = actual.astype(float), expected.astype(float)
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    # A small output beside large ones carries their rounding errors.
    allowed = TOLERANCE * np.maximum(size, max(1, size.max(initial=0) / 10))
    with np.errstate(invalid="ignore"):
        # Random inputs may lie outside the model's domain; nothing is promised there.
        right = (actual == expected) | (np.abs(actual - expected) <= allowed) | np.isnan(expected)
    if right.all():
        return ""
    return f"gives {actual[~right][0]:.7g} where JAX gives {expected[~right][0]:.7g}"


def check(
    data: bytes, spec: ExportSpec, conditions: Sequence[Condition], equalities: Sequence[Equality]
) -> None:
    """Raises unless they agree, on the example and on random inputs of several sizes."""

    def failure(reason: Any) -> InputError:
        line = " ".join(str(reason).split())
        return InputError(f"the export of {spec.model!r} failed its check and is not kept: {line}")

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    try:  # neither library's errors have a base class of their own
        onnx.checker.check_model(data, full_check=True)
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:
        lacking = "NOT_IMPLEMENTED" in str(error) and jax.config.read("jax_enable_x64")
        raise failure(f"{error}{'; convert the weights to float32' * lacking}") from error
    try:
        x, mask, keywords = spec.arguments(spec.inputs.values())
        tables = [size for _, size in spec.model._lookups(x, mask).values()]
        if ids := InnerIds(spec.model):
            ids.check(jax.jit(ids.find)(*spec.weights, x, mask, keywords))
    except IndexError as error:
        raise InputError(f"example: {error}") from None

    apply, weights = jax.jit(lambda *a: spec.apply(*a)), jax.device_put(spec.weights)
    others = _other_sizes(spec, conditions, equalities)
    trials = [(spec.sizes, spec.inputs), *((sizes, None) for sizes in (spec.sizes, *others))]
    doubled = {name: 2 * size for name, size in spec.sizes.items()}, None
    for sizes, given in trials:
        inputs = given or _random_inputs(spec, sizes, tables)
        try:
            with jax.default_matmul_precision("highest"):
                expected = list(map(np.asarray, apply(weights, *inputs.values()).values()))
        except Exception as error:  # a user's layer may raise anything
            if sizes == spec.sizes:
                raise blame(spec.model, error) from error
            if all_hold(conditions, sizes) and doubled not in trials[2:]:
                trials.append(doubled)  # it may take only multiples, as of a patch's size
            continue  # the model refuses this size; it does not do something else
        if given and any(np.isnan(y).any() for y in expected):
            raise failure("the model gives NaN for the example; see if it or the weights hold NaN")
        try:
            actual = session.run(None, inputs)
        except Exception as error:
            actual, fault = expected, f"fails ({error})"
        else:
            fault = next(filter(None, map(_compare, actual, expected)), "")
        if fault:
            where = "the example" if given else f"random input of shape {inputs[spec.lead].shape}"
            remedy = (
                "; if a layer treats some sizes differently, leave that axis out of dynamic_axes"
            )
            by_size = sizes != spec.sizes or list(map(np.shape, actual)) != list(
                map(np.shape, expected)
            )
            raise failure(f"for {where}, ONNX Runtime {fault}{remedy * by_size}")
