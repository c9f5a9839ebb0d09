"""Continues prompts with a language model. See docs/generation.md."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._devices import check_not_forked, check_precision
from jaxnets._errors import InputError
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets._pretrained import hub
from jaxnets._pretrained.tokenizer.build import read_tokenizer
from jaxnets._transforms.quantize import quantize
from jaxnets.layers._base import Layer, Params, State
from jaxnets.predictor._generation import (
    Decoder,
    Sampling,
    check_lengths,
    check_tokens,
    check_vocabulary,
    context_of,
    to_ends,
)
from jaxnets.text._batching.bags import grow_capacity
from jaxnets.text._running import Runnable, as_texts, constructor
from jaxnets.text._tokenizers.prompts import decode, encode_prompt
from jaxnets_kernels._arguments import to_number

# So that few programs are compiled, a prompt is read in chunks of one size, and the cache's length
# and the number of rows are powers of two. A CPU spends nothing on the cache's empty part.
PROMPT_CHUNK, SHORTEST_CACHE, MOST_ROWS = 64, 512, 16


@dataclasses.dataclass(frozen=True, eq=False)
class Generator(Runnable):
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
    - `precision` is that of the float32 matrix products, as for `Predictor`.
    """

    model: Layer = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    tokenizer: Any = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    end: tuple[int, ...] = ()
    start: int | None = None
    repetition_penalty: float = 1.0
    cache: bool = dataclasses.field(default=True, repr=False)
    precision: str = dataclasses.field(default="float32", repr=False)

    def __post_init__(self) -> None:
        check_precision(self.precision)
        to_number("repetition_penalty", self.repetition_penalty, 1e-6, math.inf)
        object.__setattr__(self, "end", tuple(to_ends(self.end).tolist()))
        if self.tokenizer.padding or self.tokenizer.truncation:
            raise InputError(
                "tokenizer: it would pad or cut prompts; call its no_padding() and no_truncation()"
            )

    @constructor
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
        - `precision` is that of the float32 matrix products, as for `Predictor`.
        """
        from jaxnets._pretrained.load import (
            config_of,
            generation_settings,
            load_with_head,
            token_id,
        )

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
        model, params, state = quantize(*loaded) if int8 else loaded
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
            steps = list(self._steps([prompts[row] for row in rows], max_tokens, sampling))
            for i, row in enumerate(rows):
                new = [token for step in steps if (token := step[i]) is not None]
                texts[row] = self._new_text(prompts[row], new)
        return texts

    def stream(self, prompt: str, max_tokens: int = 40, **options: Any) -> Iterator[str]:
        """Returns an iterator over the continuation of one prompt, as it is generated.

        The pieces are strings of whole characters. The arguments are those of `generate`.
        """
        (ids,), sampling = self._encoded([prompt], max_tokens), _sampling(**options)

        def pieces() -> Iterator[str]:
            new, shown = list[int](), 0
            step = interruptible(functools.partial(next, self._steps([ids], max_tokens, sampling)))
            for (token,) in iter(step, None):
                new += [] if token is None else [token]
                if piece := self._new_text(ids, new).rstrip("\N{REPLACEMENT CHARACTER}")[shown:]:
                    shown += len(piece)
                    yield piece
            if rest := self._new_text(ids, new)[shown:]:
                yield rest

        return pieces()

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
        self, prompts: list[list[int]], max_tokens: int, sampling: Sampling
    ) -> Iterator[list[int | None]]:
        """Yields, at each step, the next token of each prompt, or None for one that has ended."""
        if not max_tokens:
            return
        (arrays, advance), count = self._cached(self._prepare), len(prompts)
        time = -(-max(map(len, prompts)) // PROMPT_CHUNK) * PROMPT_CHUNK
        ids = np.full((grow_capacity(1, count), time), -1, np.int32)
        ids[count:, -1] = 0
        for row, prompt in zip(ids, prompts, strict=False):
            row[-len(prompt) :] = prompt
        length = grow_capacity(SHORTEST_CACHE, time + max_tokens)
        carry = _start(Decoder.of(self.model, self.cache), self.params, (len(ids),), length)
        for chunk in np.split(ids, time // PROMPT_CHUNK, 1):
            logits, carry = advance(arrays, carry, np.maximum(chunk, 0), chunk >= 0)
        has_ended = np.zeros(count, bool)
        chosen, seen = ids, np.zeros(logits.shape, bool)
        for step in range(max_tokens):
            if self.repetition_penalty != 1:
                logits, seen = _penalize(logits, seen, chosen, self.repetition_penalty)
            chosen = _choose(sampling, logits, step)
            if step + 1 < max_tokens:  # the next step runs while the caller handles this token
                logits, carry = advance(arrays, carry, chosen, None)
            tokens = np.asarray(chosen)[:count, 0]
            check_tokens(tokens[~has_ended])
            has_ended |= np.isin(tokens, self.end)
            if has_ended.all():
                return
            yield [None if over else int(t) for t, over in zip(tokens, has_ended, strict=True)]

    def _prepare(self) -> tuple[list[Any], Any]:
        decoder = Decoder.of(self.model, self.cache)
        decoder.check_cache(self.params, self.state)
        arrays, tree = jax.tree.flatten(jax.device_put((self.params, self.state)))
        return arrays, _advance(decoder, self.precision, tree)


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


@functools.lru_cache(16)
def _advance(decoder: Decoder, precision: str, tree: Any) -> Any:
    """Returns the jitted decoding step, which takes a flat list as dicts dispatch slower."""

    @jax.jit(donate_argnums=1)
    def advance(arrays: list[Any], carry: Any, ids: jax.Array, mask: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return decoder.advance(tree.unflatten(arrays), carry, ids, mask)

    return advance


@jax.jit
def _penalize(logits: jax.Array, seen: Any, ids: Any, penalty: float) -> tuple[Any, Any]:
    """Marks `ids` as seen, apart from the padding -1, and penalises the logits of all seen ids."""
    rows = jnp.arange(len(ids))[:, None]
    seen = seen.at[rows, ids].set(True, mode="drop", wrap_negative_indices=False)
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits), seen


@jax.jit
def _choose(sampling: Sampling, logits: jax.Array, step: Any) -> jax.Array:
    return sampling.choose(logits, step)[:, None]


_start = jax.jit(Decoder.start, static_argnums=(0, 2, 3))
