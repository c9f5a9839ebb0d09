"""Generates tokens from a causal language model: decoding and sampling. See docs/generation.md."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets._errors import InputError
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_mask, check_model, is_count
from jaxnets.layers._composite import Composite
from jaxnets.layers._embedding import Embedding, check_ids
from jaxnets.layers._language import LanguageModel, split_head
from jaxnets.layers._paths import first_layer, has_users_code, layers_of
from jaxnets.layers._positions import LearnedPositions, _Positions
from jaxnets.layers._run import carries_for_children
from jaxnets_kernels._arguments import is_traced, to_number
from jaxnets_kernels._maths import widen

NO_TOKEN = -1  # what `Sampling.choose` returns when the largest logit is NaN or infinite
MOST_TOKENS = 2**24  # in a prompt and its continuation, if no layer limits the context
_TRIAL_TOKENS = 32  # the length of the sequence on which `check_cache` tests a model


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
    shape of `ids` and is False for padding, which may be on either side.

    Without a `key`, decoding is greedy. With one, tokens are sampled, and these arguments apply:

    - `temperature` divides the logits. None means 1, and 0 means greedy decoding.
    - `top_k` keeps only that many of the likeliest tokens.
    - `top_p` then keeps the fewest likeliest tokens whose probabilities sum to at least `top_p`.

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
    ids, mask = _pad_prompts(model, ids, mask)
    lengths = np.full(1, ids.shape[-1]) if mask is None or is_traced(mask) else np.sum(mask, -1)
    check_lengths(model, lengths, max_tokens)
    ends = to_ends(end)
    if not (max_tokens and ids.size):
        return jnp.zeros((*ids.shape[:-1], max_tokens), jnp.int32)
    decoder = Decoder.of(model, cache)
    cache_agrees = decoder.check_cache(params, state)
    mask = np.ones(ids.shape, bool) if mask is None else mask
    tokens = _generate(decoder, max_tokens, params, state, ids, mask, sampling, ends)
    if not is_traced(tokens):
        check_tokens(tokens)
    return tokens if cache_agrees is True else jnp.where(cache_agrees, tokens, NO_TOKEN)


def to_ends(end: Any) -> Any:
    """Converts None, an id or a list of ids to an int32 vector of end tokens."""
    ends = (jnp if is_traced(end) else np).asarray(() if end is None else end).ravel()
    if ends.size and ends.dtype.kind not in "iu":
        raise TypeError(f"end: expected an id or a list of ids, got {end!r}")
    return ends.astype(np.int32)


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
    if isinstance(first := first_layer(model), Embedding):
        check_ids(first, ids, mask, first.vocabulary)


def context_of(model: Layer) -> int | None:
    """Returns the model's context length in tokens, or None if no layer limits it."""
    layers = layers_of(model).values()
    limits = (a.max_length for a in layers if isinstance(a, LanguageModel | LearnedPositions))
    return min(filter(None, limits), default=None)


def check_lengths(model: Layer, lengths: Any, max_tokens: int) -> None:
    """Checks that prompts of these lengths and `max_tokens` new tokens fit in the context.

    The last new token is never fed back to the model, so it does not count.
    """
    if not is_count(max_tokens, 0):
        raise InputError(f"max_tokens: expected a whole number, at least 0, got {max_tokens!r}")
    if not np.all(lengths):
        raise InputError("a prompt has no tokens; begin it with the model's start token")
    longest, context = int(np.max(lengths, initial=0)), context_of(model) or MOST_TOKENS
    if longest > context:
        raise InputError(
            f"a prompt has {longest} tokens, and the model's context is {context}; shorten it"
        )
    if longest + max_tokens - 1 > context:
        raise InputError(
            f"a prompt of {longest} tokens and max_tokens={max_tokens} go beyond the model's "
            f"context of {context}; shorten it, or ask for at most {context - longest + 1}"
        )


def check_tokens(tokens: Any) -> None:
    if (np.asarray(tokens) == NO_TOKEN).any():
        raise FloatingPointError(
            "the model gave logits that are not finite; check its weights for NaN, and that it "
            "has an embedding for each of its logits"
        )


class Sampling(NamedTuple):
    """The sampling settings. They are traced, so changing a value causes no recompilation."""

    key: Any
    temperature: Any
    top_k: Any
    top_p: Any

    @classmethod
    def checked(cls, key: Any, temperature: Any, top_k: Any, top_p: Any) -> "Sampling":
        if not (key is None or hasattr(key, "dtype")):
            raise TypeError(f"key: expected jax.random.key(...) or None, got {key!r}")
        if temperature is not None and not is_traced(temperature):
            temperature = to_number("temperature", np.asarray(temperature)[()], 0, math.inf)
            if not temperature:
                return cls(None, None, None, None)
        if not (top_k is None or is_traced(top_k) or is_count(np.asarray(top_k)[()], 1)):
            raise InputError(f"top_k: expected a positive integer or None, got {top_k!r}")
        if top_p is not None and not is_traced(top_p):
            top_p = to_number("top_p", np.asarray(top_p)[()], 0, 1)
        if key is None and any(given is not None for given in (temperature, top_k, top_p)):
            raise InputError(
                "temperature, top_k and top_p are for sampling; also pass key=jax.random.key(0)"
            )
        return cls(key, temperature, top_k, top_p)

    def choose(self, logits: Array, step: Any) -> Array:
        """Picks int32 tokens `(...)` from logits `(..., vocabulary)`."""
        logits = widen(logits)
        tokens = jnp.argmax(logits, -1, keepdims=True)
        top = jnp.take_along_axis(logits, tokens, -1)  # NaN if any logit is NaN
        if self.key is not None:
            temperature = jnp.asarray(
                1 if self.temperature is None else self.temperature, top.dtype
            )
            weights = jnp.exp(jnp.where(logits == top, 0, (logits - top) / temperature))
            weights = weights.astype(jnp.float32)
            if self.top_k is not None:
                weights = _keep_likeliest(weights, jnp.ones_like(weights), jnp.float32(self.top_k))
            if self.top_p is not None:
                share = jnp.float32(self.top_p) * weights.sum(-1, keepdims=True)
                weights = _keep_likeliest(weights, weights, share)
            tokens = jax.random.categorical(jax.random.fold_in(self.key, step), jnp.log(weights))
        return jnp.where(
            jnp.isfinite(top[..., 0]), tokens.reshape(top.shape[:-1]), NO_TOKEN
        ).astype(jnp.int32)


def _keep_likeliest(weights: Array, mass: Array, needed: Array) -> Array:
    """Keeps the fewest largest weights whose `mass` sums to at least `needed`, and zeroes the rest.

    Ties with the smallest kept weight are kept too. A `mass` of ones gives top-k, and a `mass`
    equal to the weights gives top-p.

    Floats from 0 to 1 sort like their bit patterns, so the threshold is found by a binary search,
    one bit at a time. On a CPU that is several times faster than sorting.
    """
    bits = lax.bitcast_convert_type(weights, jnp.int32)

    def refine(i: Array, threshold: Array) -> Array:
        trial = threshold | (jnp.int32(1 << 29) >> i.astype(jnp.int32))
        found = jnp.where(bits >= trial, mass, 0).sum(-1, keepdims=True)
        return jnp.where((found >= needed) & (found > 0), trial, threshold)

    threshold = lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[..., :1]))
    return jnp.where(bits >= threshold, weights, 0)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Feeds a model some more tokens, and returns the logits after the last of them.

    The carry has each row's count of tokens so far, as `"lengths"`. With `cache` it also has the
    model's own carry, and without it the ids and mask of the whole sequence so far.
    """

    model: Any
    cache: bool

    @classmethod
    def of(cls, model: Layer, cache: bool) -> "Decoder":
        return cls(model, bool(cache) and isinstance(model, Composite))

    def start(self, params: Params, batch_shape: tuple[int, ...], length: int) -> dict[str, Any]:
        """Returns an empty carry with room for `length` steps, including padding."""
        lengths = jnp.zeros(batch_shape, jnp.int32)
        if not self.cache:
            ids, mask = (jnp.zeros((*batch_shape, length), dtype) for dtype in (jnp.int32, bool))
            return {"lengths": lengths, "ids": ids, "mask": mask}
        is_float64 = any(jnp.result_type(leaf) == jnp.float64 for leaf in jax.tree.leaves(params))
        dtype = jnp.float64 if is_float64 else jnp.float32
        return {"lengths": lengths, "model": self.model.init_carry(batch_shape, length, dtype)}

    def advance(
        self, weights: tuple[Params, Any], carry: dict[str, Any], ids: Array, mask: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        """Feeds `ids` to the model, and returns the last step's logits and the new carry.

        `weights` is `(params, state)`. Any padding must be on the left.
        """
        params, state = weights
        kept = jnp.ones(ids.shape, bool) if mask is None else mask
        positions = carry["lengths"][..., None] + jnp.cumsum(kept, -1, jnp.int32) - 1
        carry = carry | {"lengths": positions[..., -1] + 1}
        body, head = split_head(self.model) or (self.model, None)
        positions = jnp.maximum(positions, 0)
        extra: Any = {"positions": positions} if "positions" in body._keywords else {}
        if self.cache:
            before = carry["model"] if mask is None else _uncounting(body, carry["model"], mask)
            y, carry["model"] = body.run(params, ids, carry=before, mask=mask, state=state, **extra)
            y = y[..., -1, :]
        else:
            y, carry = self._recompute(body, params, state, carry, ids, kept)
        return y if head is None else head.apply(params, y, state=state), carry

    def _recompute(
        self, body: Layer, params: Params, state: Any, carry: Any, ids: Array, mask: Array
    ) -> tuple[Array, Any]:
        """Appends `ids` to the stored sequence, and runs the model on all of it.

        Padding is moved to the end of each row, because the model may number positions from the
        start of the array without regard to the mask.
        """
        joined = (
            jnp.concatenate([carry["ids"], ids], -1),
            jnp.concatenate([carry["mask"], mask], -1),
        )
        order = jnp.argsort(~joined[1], axis=-1, stable=True)[..., : carry["ids"].shape[-1]]
        ids, mask = (jnp.take_along_axis(array, order, -1) for array in joined)
        count = min(ids.shape[-1], context_of(body) or ids.shape[-1])
        y = body.apply(params, ids[..., :count], mask=mask[..., :count], state=state)
        last = jnp.take_along_axis(y, carry["lengths"][..., None, None] - 1, -2)[..., 0, :]
        return last, carry | {"ids": ids, "mask": mask}

    def check_cache(self, params: Params, state: Any) -> Any:
        """Raises if a model with user code gives different logits with and without the cache.

        That happens when a user's layer reads or counts earlier steps but has no carry. Under
        `jit`, where it cannot raise, this returns whether they agree. Otherwise it returns True.
        """
        if not self.cache or not has_users_code(self.model):
            return True
        try:
            cached, uncached = _cached_and_uncached_logits(self, params, state)
        except (TypeError, ValueError) as error:
            error.add_note("This was a trial of the model step by step; cache=False avoids that.")
            raise
        # With 8-bit or 16-bit numbers the two runs may round differently, so allow more error.
        is_low_precision = any(a.dtype.itemsize < 4 for a in (uncached, *jax.tree.leaves(params)))
        cached, uncached = widen(cached), widen(uncached)
        tolerance = 0.05 if is_low_precision else 5e-4
        differs = jnp.abs(cached - uncached).max() > tolerance * jnp.abs(uncached).max()
        if is_traced(differs):
            return ~differs
        if differs:
            raise InputError(
                f"{self.model!r} gives other logits step by step than for a whole sequence. A "
                "layer of yours reads or counts earlier steps without a carry, or does not pass "
                "its mask on; mend that, or pass cache=False"
            )
        return True


def _uncounting(layer: Any, carry: Any, mask: Array) -> Any:
    """Returns the carry with each count of positions set back by the padding that comes first.

    A user's composite need not pass `positions=` on, so they cannot be given that way alone.
    """
    if isinstance(layer, _Positions) and not layer._counts_kept:
        return carry - (~mask).sum(-1, jnp.int32)
    if not carries_for_children(layer):
        return carry
    children = layer._children
    return {
        n: _uncounting(children[n], own, mask) if n in children else own for n, own in carry.items()
    }


@jax.jit(static_argnums=0)
def _cached_and_uncached_logits(
    decoder: Decoder, params: Params, state: Any
) -> tuple[Array, Array]:
    """Returns the last logits of a left-padded test sequence, with the cache and without."""
    padding, count = 3, min(_TRIAL_TOKENS, context_of(decoder.model) or _TRIAL_TOKENS)
    steps = np.arange(padding + count, dtype=np.int32)[None]
    ids, mask = jnp.asarray(steps**2 % 7 % 2), steps >= padding
    weights: Any = params, state
    with jax.default_matmul_precision("float32"):
        start = decoder.start(params, (1,), steps.size)
        _, carry = decoder.advance(weights, start, ids[:, :-1], mask[:, :-1])
        uncached = decoder.model.apply(params, ids[:, padding:], state=state)[:, -1]
        return decoder.advance(weights, carry, ids[:, -1:])[0], uncached


@jax.jit(static_argnums=(0, 1))
def _generate(
    decoder: Decoder, max_tokens: int, params: Params, state: Any, ids: Array, mask: Array,
    sampling: Sampling, ends: Array,
) -> Array:  # fmt: skip
    batch_shape, time = ids.shape[:-1], ids.shape[-1]
    ids, mask = ids.reshape(-1, time).astype(jnp.int32), mask.reshape(-1, time)
    order = jnp.argsort(mask, axis=-1, stable=True)  # padding first
    ids, mask = (jnp.take_along_axis(array, order, -1) for array in (ids, mask))
    weights = params, state
    stops = jnp.append(ends, jnp.int32(NO_TOKEN))[None]

    def has_ended(tokens: Array) -> Array:
        return (tokens[:, None] == stops).any(-1)

    def should_continue(loop: Any) -> Array:
        step, last, _, _ = loop
        return (step < max_tokens) & ~has_ended(last).all()

    def extend(loop: Any) -> Any:
        step, last, tokens, carry = loop
        logits, carry = decoder.advance(weights, carry, last[:, None])
        last = jnp.where(has_ended(last), last, sampling.choose(logits, step))
        return step + 1, last, tokens.at[:, step].set(last), carry

    start = decoder.start(params, (len(ids),), time + max_tokens - 1)
    logits, carry = decoder.advance(weights, start, ids, mask)
    if logits.ndim != 2:
        raise ValueError(f"{decoder.model!r}: expected it to give logits (..., time, vocabulary)")
    first = sampling.choose(logits, 0)
    loop = jnp.int32(1), first, jnp.repeat(first[:, None], max_tokens, 1), carry
    if max_tokens > 1:
        loop = lax.while_loop(should_continue, extend, loop)
    count, last, tokens, _ = loop
    is_computed = jnp.arange(max_tokens, dtype=jnp.int32)[None] < count
    return jnp.where(is_computed, tokens, last[:, None]).reshape(*batch_shape, max_tokens)
