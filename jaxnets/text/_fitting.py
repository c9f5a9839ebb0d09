"""Trains a model from `_networks` on texts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets import kernels
from jaxnets._devices import choose_devices
from jaxnets.layers._base import Layer, Params
from jaxnets.text import _unpadded
from jaxnets.text._bucketing import MOST_SHAPES, LabelledSequences, choose_lengths
from jaxnets.text._labels import stratified
from jaxnets.text._networks import RECIPES, Recipe
from jaxnets.text._options import Options
from jaxnets.text._subwords import Subwords
from jaxnets.training._data import Examples, count_steps
from jaxnets.training._loop import Result, fit

HELD_OUT, MOST_HELD_OUT = 0.05, 5000
FEWEST_HELD_OUT = 100  # fewer would pick the best epoch by chance, so all the rows then train
PATIENCE = 2
CLIP = 1.0
STEPS_A_SHAPE = 150  # about what compiling a shape costs


def hold_out(labels: np.ndarray) -> np.ndarray:
    """True for the validation rows: a like share of each class, whatever the seed and the order."""
    count = min(int(HELD_OUT * len(labels)), MOST_HELD_OUT)
    return stratified(labels, count if count >= FEWEST_HELD_OUT else 0)


def optimizer(recipe: Recipe, schedule: Any) -> Any:
    """AdamW on clipped gradients. Biases and norms' scales do not decay."""
    import optax

    def matrices(params: Params) -> Any:
        return jax.tree.map(lambda array: array.ndim > 1, params)

    adamw = optax.adamw(schedule, weight_decay=recipe.weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(CLIP), adamw)


def loss(smoothing: float) -> Any:
    def each(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return kernels.cross_entropy(logits.astype(jnp.float32), labels, label_smoothing=smoothing)

    return each


def _first_params(recipe: Recipe, key: jax.Array) -> Params | None:
    if not recipe.first_params:
        return None
    children = list(recipe.model._children.items())
    rest = enumerate(children[len(recipe.first_params) :])
    fresh = [layer.init(jax.random.fold_in(key, i)) for i, (_, layer) in rest]
    return dict(zip(dict(children), [*recipe.first_params, *fresh], strict=True))


def train(
    texts: Sequence[str], labels: np.ndarray, classes: int, options: Options, settings: Any
) -> tuple[Layer, Subwords, Result, int]:
    """The model, its tokenizer, what training gave, and how many rows were held out."""
    held = hold_out(labels)
    rows = np.flatnonzero(~held)
    recipe = RECIPES[options.preset or options.model](
        [texts[i] for i in rows.tolist()], classes, options
    )
    sequences, key = recipe.tokenizer(texts), jax.random.key(options.seed)

    size = min(options.batch_size or recipe.batch_size, len(rows))
    epochs = options.count_epochs(len(rows), size, recipe.epochs, recipe.fewest_steps)
    steps = count_steps(len(rows), epochs, size, options.max_steps)
    schedule = recipe.schedule(options.learning_rate or recipe.learning_rate, steps)

    devices = choose_devices(None, local=False)

    def examples(rows: np.ndarray, shapes: int) -> Examples:
        if len(devices) == 1 and _unpadded.suits(recipe.model, devices):
            return _unpadded.LabelledRows(sequences, labels, rows, size)
        lengths = choose_lengths(sequences.lengths[rows], size, shapes)
        return LabelledSequences(sequences, labels, rows, lengths)

    shapes = min(MOST_SHAPES, 1 + steps // STEPS_A_SHAPE)
    result = fit(
        recipe.model,
        examples(rows, shapes),
        loss=loss(recipe.smoothing),
        optimizer=optimizer(recipe, schedule),
        learning_rate=schedule,
        key=key,
        epochs=epochs,
        batch_size=size,
        params=_first_params(recipe, key),
        validation=examples(np.flatnonzero(held), min(shapes, 3)) if held.any() else None,
        patience=PATIENCE if held.any() else None,
        settings=settings,
        **options.for_fit(),
    )
    return recipe.model, recipe.tokenizer, result, int(held.sum())
