"""Chooses a language model's next token from its logits."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets._errors import InputError
from jaxnets.layers._checks import is_count
from jaxnets_kernels import is_traced, to_number, widen

NO_TOKEN = -1  # what `Sampling.choose` returns when the largest logit is NaN or infinite


class Sampling(NamedTuple):
    """The sampling settings. They are traced, so changing a value causes no recompilation.

    Without a key, decoding is greedy, and the others are None too.
    """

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
        if key is None:
            return cls(None, None, None, None)
        given = zip((temperature, top_k, top_p), (1, math.inf, 1), strict=True)
        numbers = (neutral if value is None else value for value, neutral in given)
        with np.errstate(over="ignore"):
            return cls(key, *((jnp if is_traced(a) else np).float32(a) for a in numbers))

    def choose(self, logits: Array, step: Any) -> Array:
        """Picks int32 tokens `(...)` from logits `(..., vocabulary)`."""
        logits = widen(logits)
        tokens = jnp.argmax(logits, -1, keepdims=True)
        top = jnp.take_along_axis(logits, tokens, -1)  # NaN if any logit is NaN
        if self.key is not None:
            temperature = self.temperature.astype(top.dtype)
            weights = jnp.exp(jnp.where(logits == top, 0, (logits - top) / temperature))
            weights = weights.astype(jnp.float32)
            weights = lax.cond(self.top_k < logits.shape[-1], self._top_k, lambda a: a, weights)
            weights = lax.cond(self.top_p < 1, self._top_p, lambda a: a, weights)
            tokens = jax.random.categorical(jax.random.fold_in(self.key, step), jnp.log(weights))
        return jnp.where(
            jnp.isfinite(top[..., 0]), tokens.reshape(top.shape[:-1]), NO_TOKEN
        ).astype(jnp.int32)

    def _top_k(self, weights: Array) -> Array:
        return _keep_likeliest(weights, jnp.ones_like(weights), self.top_k)

    def _top_p(self, weights: Array) -> Array:
        return _keep_likeliest(weights, weights, self.top_p * weights.sum(-1, keepdims=True))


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


def penalize(logits: Array, ids: Array, penalty: Any) -> Array:
    """Makes the tokens `ids`, `(rows, count)`, less likely, apart from the padding -1."""
    rows, logits = jnp.arange(len(ids))[:, None], widen(logits)
    seen = logits.at[rows, ids].get(mode="clip")
    penalty = jnp.asarray(penalty, logits.dtype)
    lower = jnp.where(seen < 0, seen * penalty, seen / penalty)
    return logits.at[rows, ids].set(lower, mode="drop", wrap_negative_indices=False)
