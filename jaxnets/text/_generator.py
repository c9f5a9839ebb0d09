"""Continues prompts with a language model. See docs/generation.md."""

import dataclasses
import functools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self, overload

import jax
import numpy as np

from jaxnets._devices import Shardings, check_not_forked, check_precision, choose_devices
from jaxnets._errors import InputError
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets._lazy import without_collecting
from jaxnets._pretrained import hub
from jaxnets._pretrained.tokenizer.build import read_tokenizer
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params, State
from jaxnets.predictor._decoding import Decoder, Rules, repeat
from jaxnets.predictor._generation import check_lengths, check_tokens, check_vocabulary, to_ends
from jaxnets.predictor._inputs import context_of, is_built_in
from jaxnets.predictor._program import Program
from jaxnets.predictor._sampling import Sampling
from jaxnets.text._batching.buckets import grow_capacity
from jaxnets.text._holding import Holder, replaceable
from jaxnets.text._running import as_texts, constructor
from jaxnets.text._tokenizers.prompts import decode, decode_stream, encode_prompt
from jaxnets_kernels import Weights, to_number

# So that few programs are compiled, a prompt is read in chunks of one size, and the cache's length
# and the number of rows are powers of two. The cache's empty part is not read.
PROMPT_CHUNK, SHORTEST_CACHE, MOST_ROWS = 64, 512, 16
# Passing a model's arrays to a program takes milliseconds, so one call takes many steps. It takes
# about as long as a reader of a stream, or someone who has pressed Ctrl-C, can wait.
_MOST_STEPS, _STREAM_SECONDS, _CALL_SECONDS = 64, 0.05, 0.5


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Generator(Holder):
    """A language model with its tokenizer, which continues texts.

    Get one from `load`, or construct one from your own model. The arguments are also attributes:

    - `model` is a layer that maps token ids `(..., time)` to logits, as for `jn.generate`.
    - `params` and `state` are the model's parameters and fixed arrays, as nested dicts.
    - `tokenizer` is a `tokenizers.Tokenizer` that neither pads nor truncates.
    - `end` has the ids of the tokens that end a text.
    - `start` is the id that stands for an empty prompt. With None, an empty prompt is refused.
    - `repetition_penalty` divides the positive logits of the tokens that a text already has, and
      multiplies their negative ones. `load` takes it from the model's `generation_config.json`.
    - `cache` says whether to decode with a cache, as for `jn.generate`.
    - `precision` is that of the matrix products, as for `Predictor`.
    """

    tokenizer: Any = dataclasses.field(repr=False)
    end: tuple[int, ...]
    start: int | None
    repetition_penalty: float
    cache: bool = dataclasses.field(repr=False)

    @replaceable
    def __init__(
        self,
        model: Layer,
        params: Params,
        state: State,
        tokenizer: Any,
        *,
        end: tuple[int, ...] = (),
        start: int | None = None,
        repetition_penalty: float = 1.0,
        cache: bool = True,
        precision: str = "float32",
    ) -> None:
        to_number("repetition_penalty", repetition_penalty, 1e-6, math.inf)
        if tokenizer.padding or tokenizer.truncation:
            raise InputError(
                "tokenizer: it would pad or cut prompts; call its no_padding() and no_truncation()"
            )
        super().__init__(
            model,
            params,
            state,
            precision,
            tokenizer=tokenizer,
            end=tuple(to_ends(end).tolist()),
            start=start,
            repetition_penalty=repetition_penalty,
            cache=cache,
        )

    @constructor
    @without_collecting()
    def load(
        cls,
        name: PathLike,
        *,
        int8: bool = False,
        revision: str | None = None,
        precision: str = "float32",
    ) -> Self:
        """Loads a pretrained GPT-2, Llama, Mistral, Qwen2 or Qwen3 model.

        - `name` is a name on the Hugging Face hub, or a folder.
        - `int8` rounds the weights as `jn.quantize` does, which is two or three times as fast on a
          CPU.
        - `revision` is a branch, tag or commit on the hub.
        - `precision` is that of the matrix products, as for `Predictor`.
        """
        from jaxnets._pretrained.load import (
            config_of,
            generation_settings,
            load_with_head,
            token_id,
        )
        from jaxnets._pretrained.weights import stored

        check_precision(precision)
        check_not_forked()
        source = hub.at_revision(name, revision)
        config = config_of(source, "Generator")
        if "causal" not in config.architecture.heads:
            raise InputError(
                f"{source} is a {config.given['model_type']}, which writes no text; choose a "
                "language model, such as distilbert/distilgpt2"
            )
        settings = generation_settings(source, config)
        start = token_id(settings, "bos_token_id")
        penalty = settings.read("repetition_penalty", "factor", 1.0)
        tokenizer = read_tokenizer(source)
        loaded = load_with_head(source, config, head="causal")
        model, params, state = stored(loaded, int8)
        return cls(
            model,
            params,
            state,
            tokenizer,
            end=tuple(loaded.metadata["end"]),
            start=start,
            repetition_penalty=penalty,
            precision=precision,
        )

    @overload
    def generate(self, prompt: str, max_tokens: int = ..., **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], max_tokens: int = ..., **options: Any) -> list[str]: ...
    @interruptible
    def generate(self, prompt: Any, max_tokens: int = 40, **options: Any) -> Any:
        """Returns the text that continues `prompt`, without the prompt itself.

        For a list of `n` prompts, it returns a list of `n` texts. Each stops at an end token, or
        after `max_tokens` tokens.

        `options` may have `temperature`, `top_k` and `top_p`, as for `jn.generate`, and a `seed` or
        a `key`. With no options, decoding is greedy. Sampling with neither a seed nor a key gives a
        different text on each call.
        """
        if isinstance(prompt, str):
            return self.generate([prompt], max_tokens, **options)[0]
        prompts, sampling = self._encoded(prompt, max_tokens), _sampling(**options)
        texts, order = [""] * len(prompts), np.argsort(list(map(len, prompts)), kind="stable")
        for first in range(0, len(order), MOST_ROWS):
            rows = order[first : first + MOST_ROWS]
            if first and sampling.key is not None:
                sampling = sampling._replace(key=jax.random.fold_in(sampling.key, max_tokens))
            some = [prompts[row] for row in rows]
            steps = list(self._steps(some, max_tokens, sampling, _CALL_SECONDS))
            for i, row in enumerate(rows):
                new = [token for step in steps if (token := step[i]) is not None]
                texts[row] = self._new_text(prompts[row], new)
        return texts

    def stream(self, prompt: str, max_tokens: int = 40, **options: Any) -> Iterator[str]:
        """Returns an iterator over the continuation of one prompt, as it is generated.

        The pieces are strings of whole characters. The arguments are those of `generate`.
        """
        (ids,), sampling = self._encoded([prompt], max_tokens), _sampling(**options)
        steps = self._steps([ids], max_tokens, sampling, _STREAM_SECONDS)
        step = interruptible(functools.partial(next, steps))
        return decode_stream(self.tokenizer, ids, (token for (token,) in iter(step, None)))

    def _encoded(self, prompts: Iterable[str], max_tokens: int) -> list[list[int]]:
        empty = [] if self.start is None else [self.start]
        context = context_of(self.model)
        rows = [encode_prompt(self.tokenizer, text, context) or empty for text in as_texts(prompts)]
        check_lengths(self.model, list(map(len, rows)), max_tokens)
        if rows:
            check_vocabulary(self.model, np.concatenate(rows))
        return rows

    def _new_text(self, prompt: list[int], new: list[int]) -> str:
        """Decodes `new` after the prompt, since some tokenizers drop a text's leading space."""
        return decode(self.tokenizer, prompt + new)[len(decode(self.tokenizer, prompt)) :]

    def _steps(
        self, prompts: list[list[int]], max_tokens: int, sampling: Sampling, seconds: float
    ) -> Iterator[list[Any]]:
        """Yields, at each step, the next token of each prompt, or None for one that has ended."""
        if not max_tokens:
            return
        penalty = None if self.repetition_penalty == 1 else np.float32(self.repetition_penalty)
        rules = Rules(sampling, np.array(self.end, np.int32), np.int32(0), penalty)
        loop = self._prepared(lambda model: _Loop(model, self.cache, self.precision), self.cache)
        for tokens in loop(prompts, max_tokens, rules, seconds):
            check_tokens(tokens)
            if all(token in self.end for token in tokens):
                return
            yield [None if token in self.end else token for token in tokens]


class _Loop:
    """A model's programs: for an empty carry, for a part of a prompt, and for some more tokens."""

    def __init__(self, checkpoint: Checkpoint, cache: bool, precision: str) -> None:
        model, *arrays = checkpoint
        decoder, weights = Decoder.of(model, cache), Weights(tuple(arrays))
        check_not_forked()
        decoder.check_cache(weights.restore)
        program = functools.partial(
            Program, weights=weights, precision=precision, is_built_in=is_built_in(model)
        )
        self._start = program(lambda arrays, size: decoder.start(arrays, *size))
        self._read = program(decoder.step, donates=True)
        self._write = program(
            decoder.step, donates=True, around=functools.partial(repeat, _MOST_STEPS)
        )
        self._shardings = Shardings.on(choose_devices(None, local=True)[:1])

    def __call__(
        self, prompts: list[list[int]], count: int, rules: Rules, seconds: float
    ) -> Iterator[list[int]]:
        """Yields each prompt's next token, `count` times. A program runs for about `seconds`."""
        rows, place = len(prompts), self._shardings
        width = -(-max(map(len, prompts)) // PROMPT_CHUNK) * PROMPT_CHUNK
        ids = np.full((grow_capacity(1, rows), width), -1, np.int32)
        ids[rows:, -1] = 0
        for row, prompt in zip(ids, prompts, strict=False):
            row[-len(prompt) :] = prompt
        length = grow_capacity(SHORTEST_CACHE, width + count)
        carry = self._start(place, _Size((len(ids), length, rules.penalty is not None)))
        for part in np.split(ids, width // PROMPT_CHUNK, 1):
            first, carry = self._read(place, rules, np.maximum(part, 0), part >= 0, carry)
        tokens, left, steps = np.array(first), count - 1, 2
        yield tokens[:rows, 0].tolist()
        if len(rules.ends):
            tokens[rows:] = rules.ends[0]  # so that the rows of padding keep no loop going
        while left:
            steps = min(steps, left)
            arguments = rules._replace(steps=np.int32(steps)), tokens[:, -1:], None, carry
            write = self._write.compiled(place, *arguments)
            start = time.perf_counter()
            new, carry = write(*arguments)
            tokens = np.asarray(new)[:, :steps]
            fitting = steps * seconds / (time.perf_counter() - start)
            yield from tokens[:rows].T.tolist()
            left, steps = left - steps, min(max(1, round(fitting)), _MOST_STEPS)


@jax.tree_util.register_static
class _Size(tuple[int, int, bool]):
    """The arguments of `Decoder.start`, each value of which has its own program."""


def _sampling(
    *,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    seed: int | None = None,
    key: Any = None,
    **others: Any,
) -> Sampling:
    if others:
        raise TypeError(
            "expected keywords among max_tokens, temperature, top_k, top_p, seed and key, got "
            + ", ".join(others)
        )
    if seed is not None and key is not None:
        raise InputError("give a seed or a key, not both")
    if key is None and any(given is not None for given in (temperature, top_k, top_p, seed)):
        key = jax.random.key(np.random.default_rng().integers(2**31) if seed is None else seed)
    return Sampling.checked(key, temperature, top_k, top_p)
