"""Convolutions in one and two dimensions, and their transposes."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxnets.layers._arrays import Initializer, check_initializer, initial_weights, to_common_dtype
from jaxnets.layers._base import OPTIONAL, Params, State
from jaxnets.layers._checks import check_choice, check_sizes, unpack
from jaxnets.layers._registry import built_in
from jaxnets.layers._windows import Padding, Sizes, Windowed, strided, transposed
from jaxnets_kernels import Epilogue, Windows, convolve

# For each padding mode, the index that position `i` copies from, along an axis of length `n`.
_MODES: dict[str, Any] = {
    "circular": lambda i, n: i % n,
    "reflect": lambda i, n: n - 1 - abs(i % jnp.maximum(2 * n - 2, 1) - (n - 1)),
    "replicate": lambda i, n: jnp.clip(i, 0, n - 1),
}


@dataclasses.dataclass(frozen=True)
class _Conv(Windowed):
    _transposed: ClassVar[bool] = False

    inputs: int
    outputs: int
    kernel_size: Sizes
    _: dataclasses.KW_ONLY
    stride: Sizes = 1
    padding: Padding = "same"
    dilation: Sizes = 1
    groups: int = 1
    bias: bool = True
    padding_mode: str = dataclasses.field(default="zeros", metadata=OPTIONAL)
    initializer: Initializer = dataclasses.field(default="lecun_uniform", metadata=OPTIONAL)

    def __post_init__(self) -> None:
        if isinstance(self.padding, str) and self.padding in _MODES:  # as Flax spells it
            vars(self).update(padding="same", padding_mode=self.padding)
        check_choice(self, "padding_mode", ["zeros"] if self._transposed else ["zeros", *_MODES])
        check_initializer(self)
        super().__post_init__()
        check_sizes(self, "inputs", "outputs", "groups")
        if self.inputs % self.groups or self.outputs % self.groups:
            raise ValueError(
                f"{type(self).__name__}: expected groups to divide inputs and outputs, "
                f"{self.inputs} and {self.outputs}, got {self.groups}"
            )

    def _windows(self) -> Windows:
        place = transposed if self._transposed else strided
        taps, strides, dilations = map(self._sizes, ("kernel_size", "stride", "dilation"))
        return tuple(map(place, taps, strides, self._paddings(self.padding), dilations))

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        weight = (*self._sizes("kernel_size"), self.inputs // self.groups, self.outputs)
        return {"weight": weight, "bias": (self.outputs,)} if self.bias else {"weight": weight}

    def init(self, key: Array) -> Params:
        shape = self._shapes["weight"]
        bias = {"bias": jnp.zeros(self.outputs, jnp.float32)} if self.bias else {}
        return {"weight": initial_weights(key, shape, self.initializer)} | bias

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x, arrays = self._check_input(x, mask, self.inputs), self._unpack(params)
        x, weight, *bias = to_common_dtype(x, *arrays)
        windows = self._windows()
        if self.padding_mode != "zeros":
            x = self._padded(x, mask, [window.padding for window in windows])
            windows = tuple(window._replace(padding=(0, 0)) for window in windows)
        epilogue = Epilogue(shift=bias[0] if bias else None)
        return convolve(x, weight, epilogue, windows=windows, groups=self.groups)

    def _unpack(self, params: Params) -> list[Array]:
        return unpack(self, params, "params", **self._shapes)

    def _padded(self, x: Array, mask: Any, padding: Any) -> Array:
        """Pads `x` in `padding_mode`. An example with a masked end is padded from its real end."""
        axes = range(x.ndim - 1 - self._rank, x.ndim - 1)
        for axis, (before, after) in zip(axes, padding, strict=True):
            size = x.shape[axis]
            places = jnp.arange(before + size + after, dtype=jnp.int32) - before
            if mask is None:
                x = jnp.take(
                    x, _MODES[self.padding_mode](places, jnp.int32(size)), axis, mode="clip"
                )
                continue
            ends = lax.broadcasted_iota(jnp.int32, jnp.shape(mask), axis) + 1
            length = jnp.where(mask, ends, 1).max(tuple(axes), keepdims=True)[..., None]
            places = jnp.expand_dims(places, [d for d in range(x.ndim) if d != axis])
            x = jnp.take_along_axis(x, _MODES[self.padding_mode](places, length), axis, mode="clip")
        return x


@built_in
@dataclasses.dataclass(frozen=True)
class Conv1D(_Conv):
    """Convolves a sequence over time: `(..., time, inputs) -> (..., new time, outputs)`.

    - `inputs` and `outputs` are the numbers of features.
    - `kernel_size` is the number of taps, and `dilation` is the distance between them.
    - `stride` is the distance between windows.
    - `padding` is `"valid"` for none, a count for both ends, `(before, after)`, `"same"` or
      `"causal"`. The last two give `ceil(time / stride)` outputs. Under `"causal"`, output `t`
      reads nothing after step `t * stride`. `"same"` equals Flax's where the stride divides the
      length, and keeps its windows in those places at every other length.
    - `groups` splits the features into this many separate convolutions.
    - `bias` adds a learned vector to the output.
    - `padding_mode` says what the padding holds: `"zeros"`, or a copy of the input by `"circular"`,
      `"reflect"` or `"replicate"`. Passing one of those three as `padding` means `"same"` in that
      mode.
    - `initializer` is as for `Dense`.

    The weight is `(kernel_size, inputs // groups, outputs)`. A sequence that is masked at its end
    gives the same outputs as the shorter sequence alone, and `output_mask` keeps just those.

    >>> import jax
    >>> layer = Conv1D(4, 8, 3, stride=2)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((32, 9, 4))).shape
    (32, 5, 8)
    """

    _rank = 1


@built_in
@dataclasses.dataclass(frozen=True)
class Conv2D(_Conv):
    """Convolves an image: `(..., height, width, inputs) -> (..., new height, new width, outputs)`.

    The settings are those of `Conv1D`, without `"causal"` padding. Give a size or an explicit
    padding once, or for each axis. The weight is `(*kernel_size, inputs // groups, outputs)`.
    """

    _rank = 2


@built_in
@dataclasses.dataclass(frozen=True)
class ConvTranspose1D(_Conv):
    """Lengthens a sequence by transposed convolution.

    The shapes are `(..., time, inputs) -> (..., new time, outputs)`. The settings and the weight
    are those of `Conv1D`, but the padding is always zeros. The kernel is not flipped, as in Flax
    and unlike in PyTorch.

    With `span = (kernel_size - 1) * dilation + 1`, the new time is `time * stride` for `"same"` and
    `"causal"`, and `max(span - stride, 0)` more for `"valid"`. A padding given as counts is cropped
    from the ends of `(time - 1) * stride + span` outputs, as in PyTorch.
    """

    _rank, _transposed = 1, True


@built_in
@dataclasses.dataclass(frozen=True)
class ConvTranspose2D(_Conv):
    """Enlarges an image by transposed convolution.

    The shapes are `(..., height, width, inputs) -> (..., new height, new width, outputs)`. The
    settings and the weight are those of `Conv2D`, and each axis grows as in `ConvTranspose1D`.
    """

    _rank, _transposed = 2, True
