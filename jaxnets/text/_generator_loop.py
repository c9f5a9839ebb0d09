"""The programs with which a `Generator` decodes, and the sizes that it compiles them for."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxnets._devices import Shardings, check_not_forked, choose_devices
from jaxnets.checkpoint import Checkpoint
from jaxnets.predictor._decoding import Decoder, Rules, repeat
from jaxnets.predictor._generation import steps_of_prompt
from jaxnets.predictor._inputs import encoder_of, is_built_in, prompt_context_of
from jaxnets.predictor._program import Program
from jaxnets.text._batching.buckets import grow_capacity
from jaxnets_kernels import Weights

# So that few programs are compiled, a prompt is read in chunks of one size, and the cache's length
# and the number of rows are powers of two. The cache's empty part is not read.
PROMPT_CHUNK, SHORTEST_CACHE, MOST_ROWS = 64, 512, 16
_SHORTEST_OUTPUT = 128  # an encoder-decoder's cache holds no prompt
_MOST_STEPS = 64  # passing a model's arrays to a program takes milliseconds, so a call takes many


class Loop:
    """A model's programs: for an empty carry, for a part of a prompt, and for some more tokens.

    An encoder reads its prompt whole, in the program that makes the carry.
    """

    def __init__(self, checkpoint: Checkpoint, cache: bool, precision: str) -> None:
        model, *arrays = checkpoint
        decoder, weights = Decoder.of(model, cache), Weights(tuple(arrays))
        check_not_forked()
        decoder.check_cache(weights.restore)
        program = functools.partial(
            Program, weights=weights, precision=precision, is_built_in=is_built_in(model)
        )

        def encode(arrays: Any, size: _Size, rules: Rules, ids: Any, mask: Any) -> Any:
            return decoder.step(arrays, rules, ids, mask, decoder.start(arrays, *size))

        self._start = program(lambda arrays, size: decoder.start(arrays, *size))
        self._read, self._encode = program(decoder.step, donates=True), program(encode)
        self._write = program(
            decoder.step, donates=True, around=functools.partial(repeat, _MOST_STEPS)
        )
        self._model, self._shardings = model, Shardings.on(choose_devices(None, local=True)[:1])

    def __call__(
        self, prompts: list[list[int]], count: int, rules: Rules, seconds: float
    ) -> Iterator[list[int]]:
        """Yields each prompt's next token, `count` times. A program runs for about `seconds`."""
        first, carry = self._read_prompts(prompts, count, rules)
        rows, tokens, left, steps = len(prompts), np.array(first), count - 1, 2
        yield tokens[:rows, 0].tolist()
        if len(rules.ends):
            tokens[rows:] = rules.ends[0]  # so that the rows of padding keep no loop going
        while left:
            steps = min(steps, left)
            arguments = rules._replace(steps=np.int32(steps)), tokens[:, -1:], None, carry
            write = self._write.compiled(self._shardings, *arguments)
            start = time.perf_counter()
            new, carry = write(*arguments)
            tokens = np.asarray(new)[:, :steps]
            fitting = steps * seconds / (time.perf_counter() - start)
            yield from tokens[:rows].T.tolist()
            left, steps = left - steps, min(max(1, round(fitting)), _MOST_STEPS)

    def _read_prompts(self, prompts: list[list[int]], count: int, rules: Rules) -> tuple[Any, Any]:
        """Returns the first new tokens, and a carry with room for `count`."""
        longest, model, place = max(map(len, prompts)), self._model, self._shardings
        width, shortest = -(-longest // PROMPT_CHUNK) * PROMPT_CHUNK, SHORTEST_CACHE
        if encoder_of(model):
            width, shortest = grow_capacity(PROMPT_CHUNK, longest), _SHORTEST_OUTPUT
            width = min(width, prompt_context_of(model) or width)
        ids = np.full((grow_capacity(1, len(prompts)), width), -1, np.int32)
        ids[len(prompts) :, -1] = 0
        for row, prompt in zip(ids, prompts, strict=False):
            row[-len(prompt) :] = prompt
        length = grow_capacity(shortest, steps_of_prompt(model, width) + count)
        size = _Size((len(ids), length, rules.penalty is not None))
        if encoder_of(model):
            return self._encode(place, size, rules, np.maximum(ids, 0), ids >= 0)
        carry = self._start(place, size)
        for part in np.split(ids, width // PROMPT_CHUNK, 1):
            first, carry = self._read(place, rules, np.maximum(part, 0), part >= 0, carry)
        return first, carry


@jax.tree_util.register_static
class _Size(tuple[int, int, bool]):
    """The arguments of `Decoder.start`, each value of which has its own program."""
