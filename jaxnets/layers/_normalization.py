"""Layers that rescale their input by its own statistics."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets import kernels
from jaxnets.layers._arrays import as_row, to_common_dtype
from jaxnets.layers._base import OPTIONAL, FrozenState, Layer, Params, State, warn_if_training
from jaxnets.layers._checks import check_input, check_number, check_sizes, unpack
from jaxnets.layers._registry import built_in
from jaxnets_kernels import batch_norm, keep, widen

# Masked vectors are zeros. With a smaller eps their gradient overflows, and 0 * inf is NaN.
_LEAST_EPS = 1e-24


@dataclasses.dataclass(frozen=True)
class _Norm(Layer):
    features: int
    eps: float = dataclasses.field(default=1e-5, kw_only=True)

    def __post_init__(self) -> None:
        check_sizes(self, "features")
        check_number(self, "eps", _LEAST_EPS, math.inf)

    def init(self, key: Array) -> Params:
        ones = jnp.ones(self.features, jnp.float32)
        return {"scale": ones, "bias": jnp.zeros_like(ones)}

    def _vectors(self, tree: Any, kind: str, *names: str) -> list[Array]:
        return unpack(self, tree, kind, **dict.fromkeys(names, (self.features,)))


@built_in
@dataclasses.dataclass(frozen=True)
class LayerNorm(_Norm):
    """Normalises each vector to mean 0 and variance 1, then applies a learned scale and bias.

    The shapes are `(..., features) -> (..., features)`. `eps` is added to the variance. With
    `bias=False` there is only the scale.
    """

    bias: bool = dataclasses.field(default=True, kw_only=True, metadata=OPTIONAL)

    def init(self, key: Array) -> Params:
        return {name: row for name, row in super().init(key).items() if self.bias or name != "bias"}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features)
        names = ("scale", "bias") if self.bias else ("scale",)
        scale, *bias = self._vectors(params, "params", *names)
        return kernels.layer_norm(x, scale, bias[0] if bias else None, eps=self.eps)


@built_in
@dataclasses.dataclass(frozen=True)
class RMSNorm(_Norm):
    """Divides each vector by its root mean square, then applies a learned scale.

    The output is `x / sqrt(mean(x**2) + eps) * scale`: `(..., features) -> (..., features)`.
    """

    def init(self, key: Array) -> Params:
        return {"scale": jnp.ones(self.features, jnp.float32)}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features)
        (scale,) = self._vectors(params, "params", "scale")
        return kernels.rms_norm(x, scale, eps=self.eps)


@built_in
@dataclasses.dataclass(frozen=True)
class UnitNorm(Layer):
    """Gives each vector length 1, but leaves zeros as they are: `(..., features)` in and out."""

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        unpack(self, params)
        x = check_input(self, x, mask)
        squares = jnp.sum(widen(x) ** 2, -1, keepdims=True)
        return (widen(x) * lax.rsqrt(jnp.maximum(squares, _LEAST_EPS))).astype(x.dtype)


@built_in
@dataclasses.dataclass(frozen=True)
class GroupNorm(_Norm):
    """Normalises each group of an example's features, then applies a learned scale and bias.

    The shapes are `(..., features) -> (..., features)`. Each group gets mean 0 and variance 1, and
    masked vectors are left out of the statistics.

    - `groups` is the number of groups. Each has `features // groups` consecutive features.
    - `axes` is how many trailing axes make one example, as in `Flatten`: 3 for an image, 2 for a
      sequence and 1 for a vector.
    - `eps` is added to the variance.

    >>> import jax
    >>> layer = GroupNorm(8, 2, axes=3)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((32, 5, 5, 8))).shape
    (32, 5, 5, 8)
    """

    groups: int
    axes: int = dataclasses.field(kw_only=True)

    @property
    def _mixes_steps(self) -> bool:
        return self.axes > 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "groups", "axes")
        if self.features % self.groups:
            raise ValueError(
                f"GroupNorm: expected features to be a multiple of groups, got {self.features} "
                f"features and {self.groups} groups"
            )

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features, ("_",) * (self.axes - 1))
        wide, scale, bias = to_common_dtype(
            widen(x), *self._vectors(params, "params", "scale", "bias")
        )
        grouped = wide.reshape(*x.shape[:-1], self.groups, self.features // self.groups)
        axes = *range(x.ndim - self.axes, x.ndim - 1), x.ndim
        kept = None if mask is None else jnp.asarray(mask)[..., None, None]
        count = keep(jnp.ones_like(grouped), kept).sum(axes, keepdims=True)

        def average(values: Array) -> Array:
            return values.sum(axes, keepdims=True) / jnp.maximum(count, 1)

        centred = keep(grouped - average(lax.stop_gradient(grouped)), kept)
        centred = keep(centred - average(centred), kept)  # corrects the first mean's rounding error
        y = (centred * lax.rsqrt(average(centred * centred) + float(self.eps))).reshape(x.shape)
        return (y * as_row(scale, y) + as_row(bias, y)).astype(x.dtype)


@built_in
@dataclasses.dataclass(frozen=True)
class BatchNorm(_Norm):
    """Normalises each feature to mean 0 and variance 1, then applies a learned scale and bias.

    The shapes are `(..., features) -> (..., features)`. Training uses the statistics of the
    unmasked vectors, over all leading axes, and moves the state's `"mean"` and `"variance"` towards
    them. Inference uses the state, and so does training where the layer is frozen. Variances are
    biased (divided by the count), as in Flax.

    - `eps` is added to the variance.
    - `momentum` is the share of the running statistics that a step keeps, so it is 1 minus
      PyTorch's momentum.
    - `axis_name` names the axes of `vmap` or `shard_map` over which training also takes the
      statistics.
    """

    _: dataclasses.KW_ONLY
    momentum: float = 0.9
    axis_name: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "momentum", 0, 1)
        if isinstance(self.axis_name, list):
            object.__setattr__(self, "axis_name", tuple(self.axis_name))

    def init_state(self) -> State:
        ones = jnp.ones(self.features, jnp.float32)
        return {"mean": jnp.zeros_like(ones), "variance": ones}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features)
        warn_if_training(self)
        running = self._vectors(state, "state", "mean", "variance")
        wide, mean, variance = to_common_dtype(widen(x), *running)
        learned = self._vectors(params, "params", "scale", "bias")
        centred, variance, scale, bias = to_common_dtype(wide - as_row(mean, x), variance, *learned)
        factor = scale * lax.rsqrt(variance + float(self.eps))
        return (centred * as_row(factor, x) + as_row(bias, x)).astype(x.dtype)

    def apply_train(
        self,
        params: Params,
        x: Any,
        *,
        key: Array,
        mask: Array | None = None,
        state: State | None = None,
    ) -> tuple[Array, State]:
        if isinstance(state, FrozenState):
            return BatchNorm.apply(self, params, x, mask=mask, state=state), state
        kind = type(self)
        if kind.apply is not BatchNorm.apply and kind.apply_train is BatchNorm.apply_train:
            warnings.warn(
                f"{kind.__name__} changes apply but not apply_train, so it trains another function "
                "than it predicts with. Write both, or hold the BatchNorm in a jn.Composite.",
                stacklevel=2,
            )
        x = check_input(self, x, mask, self.features)
        running = self._vectors(state, "state", "mean", "variance")
        scale, bias = map(jnp.asarray, self._vectors(params, "params", "scale", "bias"))
        mask = None if mask is None else jnp.asarray(mask)
        names = tuple(jax.tree.leaves(self.axis_name))
        y, mean, variance = batch_norm(x, scale, bias, mask, eps=float(self.eps), axis_names=names)
        if mask is not None:
            y = jnp.where(mask[..., None], y, as_row(bias, y).astype(y.dtype))
        count = lax.psum(math.prod(x.shape[:-1]) if mask is None else mask.sum(), names)

        def blend(old: Array, new: Array) -> Array:
            share = float(self.momentum)
            moved = share * old + (1 - share) * new.astype(old.dtype)
            return jnp.where(count > 0, moved, old)

        return y, {"mean": blend(running[0], mean), "variance": blend(running[1], variance)}
