"""Generates tokens from a language model, in one program. See docs/generation.md."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets._trees import whole
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_mask, check_model, is_count
from jaxnets.layers._pass import one_program
from jaxnets.layers._paths import first_layer
from jaxnets.predictor._decoding import Decoder, Rules, repeat
from jaxnets.predictor._inputs import context_of, encoder_of, prompt_context_of
from jaxnets.predictor._sampling import NO_TOKEN, Sampling
from jaxnets_kernels import (
    Staged,
    Weights,
    is_traced,
    like_rows_of,
    partitioned_automatically,
    to_number,
)

MOST_TOKENS = 2**24  # in a prompt and its continuation, if no layer limits the context


def generate(
    model: Layer,
    params: Params,
    ids: Any,
    *,
    max_tokens: int,
    key: Array | None = None,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    repetition_penalty: float = 1.0,
    end: int | Sequence[int] | None = None,
    mask: Any = None,
    state: State | None = None,
    cache: bool = True,
) -> Array:
    """Returns the tokens that follow each prompt, as int32 `(..., max_tokens)`.

    The result does not include the prompts. The function is pure, so it works under `jit` and
    `vmap`. It also compiles itself, once for each shape.

    `model` maps ids `(..., time)` to next-token logits `(..., time, vocabulary)`. `ids` holds the
    prompts, as integers `(..., time)` or as a list of lists of different lengths. `mask` has the
    shape of `ids` and is False for padding, which may be on either side. For a `LanguageModel`
    with an encoder, the prompts are its sources.

    Without a `key`, decoding is greedy. With one, tokens are sampled, and these arguments apply:

    - `temperature` divides the logits. None means 1, and 0 means greedy decoding.
    - `top_k` keeps only that many of the likeliest tokens.
    - `top_p` then keeps the fewest likeliest tokens whose probabilities sum to at least `top_p`.

    `repetition_penalty` divides the positive logits of the tokens that a row already has, and
    multiplies their negative ones.

    `end` is the id of an end token, or several. A row that produces one repeats it from then on,
    and computation stops once every row has ended.

    With `cache=True`, a composite model is run one step at a time through `model.run`. Otherwise
    the whole sequence is recomputed for each token, which works for any causal model.

    >>> import jaxnets as jn
    >>> model = jn.LanguageModel(jn.Embedding(50, 8), jn.TransformerBlock(8, 2, causal=True))
    >>> generate(model, model.init(jax.random.key(0)), [[1, 2, 3], [4]], max_tokens=5).shape
    (2, 5)
    """
    check_model(model)
    sampling = Sampling.checked(key, temperature, top_k, top_p)
    given, (ids, mask) = ids, _pad_prompts(model, ids, mask)
    lengths = np.full(1, ids.shape[-1]) if mask is None or is_traced(mask) else np.sum(mask, -1)
    check_lengths(model, lengths, max_tokens)
    ends = to_ends(end)
    if not (max_tokens and ids.size):
        return jnp.zeros((*ids.shape[:-1], max_tokens), jnp.int32)
    decoder = Decoder.of(model, cache)
    cache_agrees = decoder.check_cache(lambda: (params, state))
    mask = np.ones(ids.shape, bool) if mask is None else mask
    rules = Rules(sampling, ends, np.int32(max_tokens - 1), to_penalty(repetition_penalty))
    tokens = partitioned_automatically(
        functools.partial(_generate, decoder, max_tokens),
        ((params, state), rules, ids, mask),
        lambda tokens: jax.P(*like_rows_of(given, tokens)[:-1]),
        every_axis=True,
    )
    if not is_traced(tokens):
        check_tokens(whole(tokens))
    return tokens if cache_agrees is True else jnp.where(cache_agrees, tokens, NO_TOKEN)


def to_ends(end: Any) -> Any:
    """Converts None, an id or a list of ids to an int32 vector of end tokens."""
    ends = (jnp if is_traced(end) else np).asarray(() if end is None else end).ravel()
    if ends.size and ends.dtype.kind not in "iu":
        raise TypeError(f"end: expected an id or a list of ids, got {end!r}")
    return ends.astype(np.int32)


def to_penalty(given: Any) -> Any:
    """Converts a repetition penalty to a float32, or to None if it changes nothing."""
    if is_traced(given):
        return jnp.float32(given)
    number = to_number("repetition_penalty", given, 1e-6, math.inf)
    return None if number == 1 else np.float32(number)


def _pad_prompts(model: Layer, ids: Any, mask: Any) -> tuple[Any, Any]:
    """Validates the prompts, and returns ids and a mask. Ragged lists are padded on the right."""
    xp: Any = jnp if is_traced(ids) else np
    is_list = isinstance(ids, list | tuple) and all(xp.asarray(row).ndim == 1 for row in ids)
    if is_list and mask is None and len({len(row) for row in ids}) > 1:
        lengths = np.array([len(row) for row in ids])
        mask, flat = np.arange(lengths.max()) < lengths[:, None], [i for row in ids for i in row]
        ids = xp.asarray(flat)[np.maximum(mask.cumsum() - 1, 0).reshape(mask.shape)]
    ids = xp.asarray(ids)
    if not ids.ndim or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise TypeError(f"ids: expected integers (..., time), got {ids.dtype}{list(ids.shape)}")
    mask = check_mask(model, mask, ids.shape)
    if ids.size:
        check_vocabulary(model, ids, mask)
    return ids, mask


def check_vocabulary(model: Layer, ids: Any, mask: Any = None) -> None:
    if not is_traced((ids, mask)):
        first_layer(model)._lookups(ids, mask)  # raises for an id outside a built-in table


def check_lengths(model: Layer, lengths: Any, max_tokens: int) -> None:
    """Checks that prompts of these lengths and `max_tokens` new tokens fit in the context."""
    if not is_count(max_tokens, 0):
        raise InputError(f"max_tokens: expected a whole number, at least 0, got {max_tokens!r}")
    if not np.all(lengths):
        raise InputError("a prompt has no tokens; begin it with the model's start token")
    longest, context = int(np.max(lengths, initial=0)), prompt_context_of(model) or MOST_TOKENS
    if longest > context:
        raise InputError(
            f"a prompt has {longest} tokens, and the model's context is {context}; shorten it"
        )
    if max_tokens > (room := room_after(model, longest)):
        raise InputError(
            f"a prompt of {longest} tokens and max_tokens={max_tokens} go beyond the model's "
            f"context of {context_of(model) or MOST_TOKENS}; shorten it, or ask for at most {room}"
        )


def steps_of_prompt(model: Layer, length: int) -> int:
    """The steps that a prompt takes in a carry. Of an encoder-decoder's, only its start does."""
    return 1 if encoder_of(model) else length


def room_after(model: Layer, length: int) -> int:
    """The most tokens that can follow a prompt. The last is never fed back, so it takes no room."""
    return (context_of(model) or MOST_TOKENS) - steps_of_prompt(model, length) + 1


def check_tokens(tokens: Any) -> None:
    if NO_TOKEN in tokens:
        raise FloatingPointError(
            "the model gave logits that are not finite; check its weights for NaN, and that it "
            "has an embedding for each of its logits"
        )


@jax.jit(static_argnums=(0, 1))
def _generate(
    decoder: Decoder, max_tokens: int, arrays: Any, rules: Rules, ids: Array, mask: Array
) -> Array:
    batch_shape, time = ids.shape[:-1], ids.shape[-1]
    ids, mask = ids.reshape(-1, time).astype(jnp.int32), mask.reshape(-1, time)
    order = jnp.argsort(mask, axis=-1, stable=True)  # padding first
    ids, mask = (jnp.take_along_axis(array, order, -1) for array in (ids, mask))
    weights, length = Weights(arrays), steps_of_prompt(decoder.model, time) + max_tokens - 1
    carry = decoder.start(arrays, len(ids), length, rules.penalty is not None)

    def staged(*arguments: Any) -> Staged:
        """Packs the weights here, outside the loop, and only once for both programs."""
        with one_program():
            traced = weights.trace(decoder.step, *arguments)
        return traced.stage(None)

    prompt = staged(rules, ids, mask, carry)
    tokens, carry = prompt.run(prompt.arrays, rules, ids, mask, carry)
    if max_tokens > 1:
        later = staged(rules, tokens, None, carry)
        step = functools.partial(later.run, later.arrays)
        rest, _ = repeat(max_tokens - 1, step, rules, tokens, None, carry)
        tokens = jnp.concatenate([tokens, rest], -1)
    return tokens.reshape(*batch_shape, max_tokens)
