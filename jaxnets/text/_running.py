"""Runs a trained model on tokenised texts, for `Classifier` and `Encoder`."""

import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._devices import Shardings, choose_devices
from jaxnets._errors import InputError
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._paths import first_layer
from jaxnets.predictor._chunks import prefetch
from jaxnets.predictor._inputs import is_built_in
from jaxnets.predictor._program import Program
from jaxnets.text._batching import unpadded
from jaxnets.text._batching.bags import Corpus
from jaxnets.text._batching.buckets import Sequences, split_types, takes_types
from jaxnets_kernels import Weights, memory_of

_IN_FLIGHT = 2  # batches that are computed while the next is laid out
_CPU_TOKENS, _CPU_ROWS, _ACCELERATOR_ROWS = 1 << 14, 32, 256  # in a padded batch
_BYTES_A_TOKEN = 2 << 20  # of a card's memory. A token of an encoder takes a tenth of that or less


class Runner:
    """Applies a model to tokenised texts in batches, giving `(width,)` outputs for each text."""

    def __init__(self, checkpoint: Checkpoint, precision: str, width: int) -> None:
        model, *arrays = checkpoint
        self._has_types = takes_types(model)

        def outputs(arrays: Any, x: Any, mask: Any, keywords: Any) -> jax.Array:
            x, mask, own = x.arguments() if isinstance(x, unpadded.Row) else (x, mask, {})
            if self._has_types:
                x, own["types"] = split_types(x)
            y = model.apply(arrays[0], x, mask=mask, state=arrays[1], **own, **keywords)
            return y.astype(jnp.float32)

        self._program = Program(outputs, Weights(arrays), precision, is_built_in=is_built_in(model))
        devices = choose_devices(None, local=True)[:1]
        self._shardings, self._width = Shardings.on(devices), width
        self._device = devices[0]
        self._is_unpadded = unpadded.supports_sequence_packing(model, devices)
        self._vocabulary = getattr(first_layer(model), "vocabulary", 0)

    def __call__(
        self, ids: Corpus | Sequences, many: bool = False, **keywords: Any
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the indices of each batch's texts, and their outputs.

        `many` says that these texts are part of a larger job, so that they reuse its compiled batch
        shapes.
        """
        calls = (
            (rows, self._program(self._shardings, x, mask, keywords))
            for rows, x, mask in self._batches(ids, many)
        )
        for rows, outputs in prefetch(calls, _IN_FLIGHT):
            yield rows, np.asarray(outputs)[: len(rows)]

    def _batches(self, ids: Corpus | Sequences, many: bool) -> Iterator[tuple[Any, ...]]:
        """Yields each batch's text indices, input and mask."""
        if isinstance(ids, Corpus):
            return ids.batches(self._width, self._device.platform == "cpu")
        largest = split_types(ids.ids)[0].max(initial=0)
        if self._vocabulary and largest >= self._vocabulary:
            raise InputError(
                f"the tokenizer gave the id {largest}, and the model has only {self._vocabulary}; "
                "give the tokenizer that belongs to it"
            )
        if not self._has_types:
            ids = ids.without_types()
        if self._is_unpadded:
            return ((rows, row, None) for rows, row in unpadded.batches(ids, many))
        return ids.batches(*budget(self._device), many)


def budget(device: Any) -> tuple[int, int]:
    """Returns the most tokens, and the most rows, of a padded batch on a device."""
    if getattr(device, "platform", None) == "cpu":
        tokens, rows = _CPU_TOKENS, _CPU_ROWS
    else:
        tokens, rows = memory_of(device) // _BYTES_A_TOKEN, _ACCELERATOR_ROWS
    given = os.environ.get("JAXNETS_BATCH_TOKENS") or str(tokens)
    if not (given.isdecimal() and int(given)):
        raise InputError(f"JAXNETS_BATCH_TOKENS: expected a positive integer, got {given!r}")
    return int(given), rows
