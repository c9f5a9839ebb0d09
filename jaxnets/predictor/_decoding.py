"""The step of decoding and the loop over it, which `jn.generate` and `Generator` both run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets._errors import InputError
from jaxnets.layers._base import Layer, Params
from jaxnets.layers._composite import Composite
from jaxnets.layers._language import split_head
from jaxnets.layers._paths import has_users_code
from jaxnets.layers._positions import _Positions
from jaxnets.layers._run import carries_for_children
from jaxnets.predictor._inputs import context_of, encoder_of
from jaxnets.predictor._sampling import NO_TOKEN, Sampling, penalize
from jaxnets_kernels import (
    is_for_our_kernels,
    is_marked,
    is_traced,
    partitioned_automatically,
    widen,
)

_TRIAL_TOKENS = 32  # the length of the sequence on which `check_cache` tests a model


class Rules(NamedTuple):
    """How tokens are chosen, and when `repeat` stops. All the numbers may be traced.

    Attributes:
        sampling: How a token is drawn.
        ends: The end tokens, int32 `(count,)`.
        steps: The most steps in one call of `repeat`, an int32.
        penalty: The repetition penalty, or None.
    """

    sampling: Sampling
    ends: Any
    steps: Any
    penalty: Any = None

    def has_ended(self, tokens: Array) -> Array:
        """Returns whether each of `tokens`, `(rows, 1)`, is a row's last."""
        return (tokens == self.ends[None]).any(-1, keepdims=True) | (tokens == NO_TOKEN)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Feeds a model some more tokens, and chooses the one that follows them.

    The carry has each row's count of tokens so far, as `"lengths"`, and the number of tokens that
    have been chosen, as `"count"`. With `cache` it also has the model's own carry, and without it
    the ids and mask of the whole sequence so far. For a penalty, it has those ids as `"seen"`.

    For an encoder-decoder, the prompt is the source, and the sequence begins with its start token.
    """

    model: Any
    cache: bool

    @classmethod
    def of(cls, model: Layer, cache: bool) -> "Decoder":
        return cls(model, bool(cache) and isinstance(model, Composite))

    def start(
        self, weights: tuple[Params, Any], rows: int, length: int, has_penalty: bool = False
    ) -> Any:
        """Returns an empty carry with room for `length` steps, including padding."""
        carry = {"lengths": jnp.zeros(rows, jnp.int32), "count": jnp.zeros((), jnp.int32)}
        carry |= {"seen": jnp.full((rows, length), -1, jnp.int32)} if has_penalty else {}
        if not self.cache:
            ids, mask = (jnp.zeros((rows, length), dtype) for dtype in (jnp.int32, bool))
            return carry | {"ids": ids, "mask": mask}
        return carry | {"model": self.model.init_carry((rows,), length, self._dtype(*weights))}

    def _dtype(self, params: Params, state: Any) -> Any:
        """That of the cache: the model's own, except that the CPU's kernel takes float32."""
        if any(jnp.result_type(leaf) == jnp.float64 for leaf in jax.tree.leaves(params)):
            return jnp.float64
        if is_for_our_kernels():
            return jnp.float32
        if is_marked():  # the products would round the keys and the values anyway
            return jnp.bfloat16
        body, _ = split_head(self.model) or (self.model, None)
        ids = jnp.zeros((1, 1), jnp.int32)
        source: Any = {"source": ids} if encoder_of(self.model) else {}
        return jax.eval_shape(lambda: body.apply(params, ids, state=state, **source)).dtype

    def step(
        self, weights: tuple[Params, Any], rules: Rules, ids: Array, mask: Any, carry: Any
    ) -> tuple[Array, Any]:
        """Returns each row's next token, `(rows, 1)`, and the new carry.

        With a `mask`, `ids` is a prompt or its next part, `(rows, time)`, with any padding on the
        left. Without one, it is the last step's tokens, and a row that has ended repeats its token.
        A source must come whole, and changes the shapes of the carry.
        """
        source = {}
        if mask is not None and encoder_of(self.model):
            source["source"], source["source_mask"] = _padding_last(ids, mask)
            ids = jnp.full((len(ids), 1), self.model.start, jnp.int32)
            mask = jnp.ones(ids.shape, bool)
        logits, carry = self.advance(weights, carry, ids, mask, **source)
        if logits.ndim != 2:
            raise ValueError(f"{self.model!r}: expected it to give logits (..., time, vocabulary)")
        if rules.penalty is not None:
            new = ids if mask is None else jnp.where(mask, ids, -1)
            carry["seen"] = jnp.concatenate([carry["seen"], new], -1)[:, ids.shape[-1] :]
            logits = penalize(logits, carry["seen"], rules.penalty)
        count = carry["count"] if mask is None else jnp.int32(0)
        tokens = rules.sampling.choose(logits, count)[:, None]
        tokens = jnp.where(rules.has_ended(ids), ids, tokens) if mask is None else tokens
        return tokens, carry | {"count": count + 1}

    def advance(
        self,
        weights: tuple[Params, Any],
        carry: dict[str, Any],
        ids: Array,
        mask: Any = None,
        **source: Any,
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
            before = (
                carry["model"] if mask is None else _rewind_positions(body, carry["model"], mask)
            )
            y, carry["model"] = body.run(
                params, ids, carry=before, mask=mask, state=state, **extra, **source
            )
            y = y[..., -1, :]
        else:
            carry |= {"source": source} if source else {}
            y, carry = self._recompute(body, params, state, carry, ids, kept)
        return y if head is None else head.apply(params, y, state=state), carry

    def _recompute(
        self, body: Layer, params: Params, state: Any, carry: Any, ids: Array, mask: Array
    ) -> tuple[Array, Any]:
        """Appends `ids` to the stored sequence, and runs the model on all of it."""
        joined = (
            jnp.concatenate([carry["ids"], ids], -1),
            jnp.concatenate([carry["mask"], mask], -1),
        )
        ids, mask = (array[..., : carry["ids"].shape[-1]] for array in _padding_last(*joined))
        count = min(ids.shape[-1], context_of(body) or ids.shape[-1])
        source = carry.get("source", {})
        y = body.apply(params, ids[..., :count], mask=mask[..., :count], state=state, **source)
        last = jnp.take_along_axis(y, carry["lengths"][..., None, None] - 1, -2)[..., 0, :]
        return last, carry | {"ids": ids, "mask": mask}

    def check_cache(self, arrays: Callable[[], tuple[Params, Any]]) -> Any:
        """Raises if a model with user code gives different logits with and without the cache.

        That happens when a user's layer reads or counts earlier steps but has no carry. Under
        `jit`, where it cannot raise, this returns whether they agree. Otherwise it returns True.
        `arrays()` gives the parameters and the state.
        """
        if not self.cache or not has_users_code(self.model):
            return True
        params, state = arrays()
        try:
            trial = functools.partial(_cached_and_uncached_logits, self)
            cached, uncached = partitioned_automatically(
                trial, (params, state), lambda _: (jax.P(), jax.P()), every_axis=True
            )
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


def repeat(
    size: int, step: Callable[..., Any], rules: Rules, last: Array, mask: None, carry: Any
) -> tuple[Array, Any]:
    """Repeats `Decoder.step`, which has its weights, until `rules.steps` or until all rows end.

    Returns the tokens and the carry. The tokens are `(rows, size)`, filled up with each row's last.
    """

    def should_continue(loop: Any) -> Array:
        done, _, last, _ = loop
        return (done < rules.steps) & ~rules.has_ended(last).all()

    def extend(loop: Any) -> Any:
        done, tokens, last, carry = loop
        last, carry = step(rules, last, mask, carry)
        return done + 1, lax.dynamic_update_slice_in_dim(tokens, last, done, 1), last, carry

    start = jnp.int32(0), jnp.zeros((len(last), size), jnp.int32), last, carry
    done, tokens, last, carry = lax.while_loop(should_continue, extend, start)
    return jnp.where(jnp.arange(size, dtype=jnp.int32)[None] < done, tokens, last), carry


def _padding_last(ids: Array, mask: Array) -> tuple[Array, Array]:
    """A model may number positions from the start of a row, without regard to the mask."""
    order = jnp.argsort(~mask, axis=-1, stable=True)
    return jnp.take_along_axis(ids, order, -1), jnp.take_along_axis(mask, order, -1)


def _rewind_positions(layer: Any, carry: Any, mask: Array) -> Any:
    """Returns the carry with each count of positions set back by the padding that comes first.

    A user's composite need not pass `positions=` on, so they cannot be given that way alone.
    """
    if isinstance(layer, _Positions) and not layer._counts_kept:
        return carry - (~mask).sum(-1, jnp.int32)
    if not carries_for_children(layer):
        return carry
    children = getattr(layer, "_unrolled", layer)._children
    return {
        n: _rewind_positions(children[n], own, mask) if n in children else own
        for n, own in carry.items()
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
    source: Any = {"source": ids[:, 1:2]} if encoder_of(decoder.model) else {}
    with jax.default_matmul_precision("float32"):
        start = decoder.start(weights, 1, steps.size)
        _, carry = decoder.advance(weights, start, ids[:, :-1], mask[:, :-1], **source)
        uncached = decoder.model.apply(params, ids[:, padding:], state=state, **source)[:, -1]
        return decoder.advance(weights, carry, ids[:, -1:])[0], uncached
