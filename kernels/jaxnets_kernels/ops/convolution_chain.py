"""Several convolutions in one kernel, which takes a few images at a time through all of them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels._maths import typed, widen
from jaxnets_kernels.ops.activations import code_of
from jaxnets_kernels.ops.convolution import FORWARD, Epilogue, PackedFilters, kernel_pools
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.ops.windows import (
    Windows,
    as_images,
    as_operand,
    image_shape,
    last_axes,
    output_shape,
)
from jaxnets_kernels.precision import is_marked

MOST_LAYERS = 7  # a call has up to 24 operands
_FEWEST_PIXELS = 192  # two of the kernel's blocks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """The arguments of one `convolve`. Its epilogue has no residual."""

    weight: Any
    epilogue: Epilogue
    windows: Windows = dataclasses.field(metadata={"static": True})
    groups: int = dataclasses.field(metadata={"static": True})

    def unpooled(self, x: Any) -> Any:
        """Returns the type of the result before any pooling."""
        return typed(output_shape(x, self.windows, self.weight.shape[-1]))

    def result(self, x: Any) -> Any:
        y, pooling = self.unpooled(x), self.epilogue.pooling
        return typed(output_shape(y, pooling, y.shape[-1])) if pooling else y

    def fewest_images(self, x: Any) -> int:
        """Returns how many images have enough pixels to be worth a pass over the weights."""
        pixels = math.prod(self.unpooled(x).shape[-len(self.windows) - 1 : -1])
        phases = math.prod(window.spread for window in self.windows)
        return 1 if self.groups == x.shape[-1] else -(-_FEWEST_PIXELS * phases // pixels)

    def fits_kernel(self, x: Any) -> bool:
        """Whether one call of the C++ convolution does the whole epilogue."""
        if self.epilogue.pooling:
            return kernel_pools(self.unpooled(x), self.epilogue, self.windows, self.groups)
        return self.epilogue.residual is None


@jax.jit(static_argnames=("sums", "backend"), inline=True)
def convolve_chain(
    x: Array, layers: Sequence[Layer], *, sums: bool = False, backend: str | None = None
) -> Array:
    """Applies up to `MOST_LAYERS` layers to float32 `x`, each with as many windows as the first.

    With `sums`, the result is then summed over its spatial axes, which are kept with size 1.
    """

    def with_matrix(layer: Layer) -> Layer:
        if isinstance(weight := layer.weight, PackedFilters):
            return layer
        return dataclasses.replace(layer, weight=weight.reshape(-1, weight.shape[-1]))

    arrays, form = jax.tree.flatten(tuple(map(with_matrix, layers)))
    arrays = [jnp.expand_dims(a, range(x.ndim - a.ndim)) for a in arrays]
    axes = last_axes(x, layers[0].windows)
    return CHAIN(x, *arrays, form=form, axes=axes, sums=sums, backend=backend)


def _reference(x: Array, *arrays: Array, form: Any, axes: Any, sums: bool) -> Array:
    for layer in jax.tree.unflatten(form, arrays):
        own, parts = jax.tree.flatten((layer.weight, layer.epilogue))
        settings = {"windows": layer.windows, "groups": layer.groups}
        x = FORWARD.reference(x, *own, form=parts, axes=axes, **settings)
    return x.sum(axes[:-1], keepdims=True) if sums else x


def _types(x: Any, layers: Sequence[Layer]) -> list[Any]:
    """Returns the types of the input and of each layer's result."""
    types = [x]
    for layer in layers:
        types.append(layer.result(types[-1]))
    return types


def _row(layer: Layer, x: Any) -> list[int]:
    """Encodes a layer as the `Layer` of `csrc/convolution_chain.cc`."""
    epilogue = layer.epilogue
    return [
        *as_operand(layer.windows, epilogue.pooling).flat,
        *image_shape(layer.result(x).shape, layer.windows)[1:],
        isinstance(layer.weight, PackedFilters),
        layer.groups,
        code_of(epilogue.activation),
        epilogue.takes_max,
        layer.fewest_images(x),
        int(np.float32(epilogue.slope).view(np.int32)),
    ]


def _native(x: Array, *arrays: Array, form: Any, axes: Any, sums: bool) -> Array:
    layers = jax.tree.unflatten(form, arrays)
    windows, types = layers[0].windows, _types(x, layers)
    operands: list[Any] = [
        as_images(x, windows),
        np.array(list(map(_row, layers, types)), np.int32),
    ]
    for layer in layers:
        weight = (
            layer.weight.matrix.data if isinstance(layer.weight, PackedFilters) else layer.weight
        )
        own = weight, layer.epilogue.scale, layer.epilogue.shift
        operands += [native.ABSENT if a is None else widen(a) for a in own]
    (shape,) = _shapes(x, *arrays, form=form, axes=axes, sums=sums)
    like = typed(image_shape(shape, windows))
    y = native.call("convolution_chain", operands, like, rounds=is_marked(), sums=sums)
    return y.reshape(shape).astype(x.dtype)


def _has_kernel(x: Any, *arrays: Any, form: Any, axes: Any, sums: bool) -> bool:
    """The kernel takes one set of weights, and not a batch of them from `vmap`."""
    layers = jax.tree.unflatten(form, arrays)
    is_shared = all(math.prod(a.shape[: -len(axes)]) == 1 for a in arrays)
    return is_shared and all(map(Layer.fits_kernel, layers, _types(x, layers)))


def _shapes(x: Any, *arrays: Any, form: Any, axes: Any, sums: bool) -> Any:
    shape = _types(x, jax.tree.unflatten(form, arrays))[-1].shape
    return [tuple(1 if sums and d in axes[:-1] else size for d, size in enumerate(shape))]


CHAIN = Op(
    "convolution_chain",
    _reference,
    [native.implementation(_native, _has_kernel)],
    broadcasts=range(1, 1 + 3 * MOST_LAYERS),
    core_ndim=None,
    result_shapes=_shapes,
)
