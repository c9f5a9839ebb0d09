"""Packs weights for the C++ products, in the layout of `formats.Layout`, and reads packed ones."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels._backends import Implementation, always
from jaxnets_kernels._maths import typed, widen
from jaxnets_kernels.formats import FORMATS, STRIP, Layout, Packed
from jaxnets_kernels.native.direct import run_on_matrix
from jaxnets_kernels.native.memory import aligned_empty
from jaxnets_kernels.ops.op import Op


def pack(weight: Any, *, narrow: bool = False, rounds: bool = False) -> Packed:
    """Packs a weight `(inputs, outputs)` whose dtype is one of `FORMATS`.

    A tracer is packed when its program runs. Any other array is packed at once, on the host, with
    no call to JAX. It may be a transposed or sliced view of a file, which is read in place.

    With `narrow`, a known float32 weight is stored in bfloat16 if that is exact, as it is for a
    checkpoint that was widened. The result's type then depends on the values.

    With `rounds`, a weight of floats is always stored in bfloat16. If that may have changed it, the
    layout's dtype is bfloat16 too.
    """
    if weight.dtype not in (row.dtype for row in FORMATS.values()):
        raise TypeError(f"expected a weight in one of {', '.join(FORMATS)}, got {weight.dtype}")
    is_traced, rounds = isinstance(weight, jax.core.Tracer), rounds and weight.dtype != np.int8
    if rounds and (is_traced or weight.dtype not in (np.float32, jnp.bfloat16)):
        weight = weight.astype(jnp.bfloat16)  # the kernel rounds only float32
    name = weight.dtype.name
    if is_traced:
        layout = Layout(weight.shape, name, name)
        return Packed(PACK(weight, axes=(0, 1), layout=layout, backend=None), layout)
    weight = np.asarray(weight)
    if narrow and _is_widened(weight):
        layout = Layout(weight.shape, "bfloat16", name)
    else:
        layout = Layout(weight.shape, *["bfloat16" if rounds else name] * 2)
    data = aligned_empty((1, *layout.packed_shape), np.uint32)
    run_on_matrix("pack", weight, [], [data], format=FORMATS[layout.format].number)
    return Packed(data[0], layout)


def _is_widened(weight: np.ndarray) -> bool:
    """Whether it is float32 with nothing in its low 16 bits. The first row nearly always tells."""
    parts = (part.view(np.uint32) for part in (weight[:1], weight))
    low_bits = (np.bitwise_or.reduce(part, None) & 0xFFFF for part in parts)
    return weight.dtype == np.float32 and not any(low_bits)


def pack_groups(weights: Array) -> Array:
    """Emits the kernel that packs `(groups, inputs, outputs)` into `(groups, strips, words)`."""
    (groups, depth, width), name = weights.shape, weights.dtype.name
    result = typed((groups, *Layout((depth, width), name, name).packed_shape), np.uint32)
    matrix: Any = {"depth": depth, "width": width, "stride": width, "transposed": False}
    return native.call("pack", [weights], result, format=FORMATS[name].number, **matrix)


def _native_pack(weight: Array, *, axes: Any, layout: Layout) -> Array:
    leading = weight.shape[:-2]
    words = pack_groups(weight.reshape(math.prod(leading), *layout.shape))
    return words.reshape(*leading, *layout.packed_shape)


PACK = Op(
    "pack",
    lambda weight, axes, layout: layout.pack(weight),
    [Implementation(native.BACKEND, _native_pack, lambda *types, **settings: None, always)],
    core_ndim=2,
)


@jax.jit(inline=True)
def take_columns(packed: Packed, ids: Array) -> Array:
    """Returns `weight.T[ids]`, `(*ids.shape, inputs)`, in float32 or int8. The ids are clipped.

    So an embedding table that is tied to a model's head is needed only as the head's packed weight.
    """
    layout = packed.layout
    last = min(layout.shape[1] - 1, jnp.iinfo(ids.dtype).max)
    ids = jnp.clip(ids, 0, last).astype(jnp.int32)[..., None]
    lines = jnp.expand_dims(jnp.arange(1, 1 + layout.lines, dtype=jnp.int32), range(ids.ndim - 1))
    # With one index for each word, XLA reads the words where they are, and does not transpose them.
    places = jnp.broadcast_arrays(ids // STRIP, lines * STRIP + ids % STRIP)
    sharding = jax.typeof(places[1]).sharding
    words = packed.data.at[*places].get(
        mode="clip",
        wrap_negative_indices=False,
        out_sharding=sharding if any(sharding.spec) else None,
    )
    return widen(words.view(packed.dtype)[..., : layout.shape[0]])
