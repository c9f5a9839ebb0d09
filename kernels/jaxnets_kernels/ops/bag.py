"""A training step of the `bag` classifier as one op: logits, loss, gradient and update.

A step is so cheap that compiling its parts with XLA would take longer than the whole training run.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels._backends import Implementation, always
from jaxnets_kernels._maths import typed
from jaxnets_kernels.ops.op import Op


class Learnt(NamedTuple):
    """The parameters and Adagrad state that a step updates.

    All arrays, here and in `Bags`, may have the same leading axes as well.
    """

    table: Array  # (rows, classes)
    accumulators: Array  # (rows, 1)
    bias: Array  # (1, classes)
    bias_accumulator: Array  # (1, 1)
    clock: Array  # the steps so far, int32 (1, 1)


class Bags(NamedTuple):
    """A batch, with each bag's ids cut into chunks of one width.

    An id, an owner or a label that is out of range, such as -1, is ignored.
    """

    idf: Array  # each row's weight, (rows, 1)
    ids: Array  # int32 (chunks, width)
    owners: Array  # the bag of each chunk, int32 (chunks, 1)
    labels: Array  # each bag's distinct classes, int32 (bags, most); or float targets (bags, 1)
    weights: Array  # (bags, 1)
    class_weights: Any = None  # scale the hinge loss of true classes, (1, classes)


class Settings(NamedTuple):
    """The settings of the squared hinge loss and of Adagrad."""

    above: float  # the logits of a bag's true classes should be above this
    below: float  # the other logits should be below this
    hinges: float  # the weight of the squared hinge terms
    exclusive: bool  # whether cross-entropy is added
    peak: float  # the first learning rate, which falls linearly to 0 over `steps`
    steps: int
    regression: bool = False  # the loss is instead half the squared error from the targets


def bag_step(
    before: Learnt, bags: Bags, settings: Settings, backend: str | None = None
) -> tuple[Learnt, Array]:
    """Takes one step, and returns the new state and the batch's scores.

    The step minimises the sum of the weighted losses, divided by the number of weights that are
    not 0. So the weights should have a mean of 1 over all the data, and need not in each batch.

    The scores, `(..., 1, 3)`, are the weighted mean loss, the sum of the bags' weights, and the
    number of those that are not 0.
    """
    axes = (before.table.ndim - 2,)
    *after, scores = STEP(*before, *bags, axes=axes, settings=settings, backend=backend)
    return Learnt(*after), scores


def _total_loss(table: Array, bias: Array, bags: Bags, settings: Settings) -> Array:
    def read(array: Array) -> Array:
        return array.at[bags.ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def pool(values: Array) -> Array:
        return jax.ops.segment_sum(values.sum(1), bags.owners[:, 0], len(bags.labels))

    length = jnp.sqrt(pool(read(bags.idf) ** 2))
    logits = pool(read(table) * read(bags.idf)) / jnp.where(length > 0, length, 1) + bias
    if settings.regression:
        return ((logits - bags.labels) ** 2 / 2 * bags.weights).sum()
    is_true = jax.nn.one_hot(bags.labels, bias.size, dtype=bool).any(1)
    shortfall = jnp.maximum(jnp.where(is_true, settings.above - logits, logits - settings.below), 0)
    losses = settings.hinges * shortfall**2
    if bags.class_weights is not None:
        losses *= jnp.where(is_true, bags.class_weights, 1)
    if settings.exclusive:
        losses -= jnp.where(is_true, jax.nn.log_softmax(logits), 0)
    return (losses * bags.weights).sum()


def _one_step(*operands: Array, settings: Settings) -> list[Array]:
    before, bags = Learnt(*operands[:5]), Bags(*operands[5:])
    loss, gradients = jax.value_and_grad(_total_loss, (0, 1))(
        before.table, before.bias, bags, settings
    )
    rate = settings.peak * (1 - before.clock.astype(loss.dtype) / settings.steps).clip(0)
    total, counted = bags.weights.sum(), (bags.weights != 0).sum(dtype=loss.dtype)
    after: list[Array] = []
    for (array, sums), gradient in zip((before[:2], before[2:4]), gradients, strict=True):
        gradient /= jnp.maximum(counted, 1)
        sums += (gradient**2).sum(1, keepdims=True)
        after += array - rate * gradient * jax.lax.rsqrt(sums), sums
    scores = jnp.stack([loss / jnp.where(total > 0, total, 1), total, counted])
    return [*after, before.clock + 1, scores[None]]


def _reference(*operands: Array, axes: Any, settings: Settings) -> list[Array]:
    step: Any = functools.partial(_one_step, settings=settings)
    for _ in operands[0].shape[2:]:
        step = jax.vmap(step)
    return step(*operands)


def _results_like(*operands: Array, **_: Any) -> list[Array]:
    return [*operands[:5], jnp.broadcast_to(operands[3], (*operands[3].shape[:-1], 3))]


def _run(*operands: Array, axes: Any, settings: Settings) -> list[Array]:
    results = [typed(a.shape, a.dtype) for a in _results_like(*operands)]
    aliases = {0: 0, 1: 1}  # the table and its accumulators
    return native.call("bag_step", operands, results, aliases=aliases, **settings._asdict())


def _why_unsupported(*operands: Any, settings: Settings, **_: Any) -> str | None:
    integers = (4, 6, 7) if settings.regression else (4, 6, 7, 8)
    dtypes = [jnp.int32 if i in integers else jnp.float32 for i in range(len(operands))]
    return None if [a.dtype for a in operands] == dtypes else "it takes float32 and int32"


_KERNEL = Implementation(native.BACKEND, _run, _why_unsupported, always)
STEP = Op("bag_step", _reference, [_KERNEL], core_ndim=2, results_like=_results_like)
