"""Mosaic GPU's interface, with its differences between JAX versions and under the interpreter."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.mosaic.gpu import TiledLayout
from jax.experimental.pallas import mosaic_gpu

from jaxnets_kernels._compat import mosaic_interpreter_params
from jaxnets_kernels.pallas.tiling import LANES, WARPS, Tiling

plgpu: Any = mosaic_gpu
_OLD = jax.__version_info__ < (0, 11)
# Before 0.11.1, layout inference can search for minutes; lane semantics takes our layouts as given.
_BY_LANE = jax.__version_info__ < (0, 11, 1)
_interpret: contextvars.ContextVar[Any] = contextvars.ContextVar("interpret", default=None)


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Kernels traced in here run on the CPU, with checks of bounds and races. For tests."""
    params = mosaic_interpreter_params() if _OLD else plgpu.InterpretGPUParams
    token = _interpret.set(params(detect_races=True))
    try:
        yield
    finally:
        _interpret.reset(token)


def layout(tiling: Tiling) -> Any:
    """Returns which thread holds which element of a tile; None for the old interpreter."""
    if _OLD and _interpret.get():
        return None
    (warps_down, warps_across), (down, across) = tiling.warps, tiling.lanes

    def spare(count: int) -> tuple[Any, ...]:
        return (plgpu.Replicated(count),) if count > 1 else ()

    tiled = TiledLayout(
        plgpu.Tiling((tiling.unit, (down, across * tiling.vector), (tiling.vector,))),
        warp_dims=(*spare(WARPS // (warps_down * warps_across)), -5, -4),
        lane_dims=(*spare(LANES // (down * across)), -3, -2),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(
        tiled.tiling,
        warp_dims=tiled.warp_dims,
        lane_dims=tiled.lane_dims,
        vector_dim=tiled.vector_dim,
    )


def without(layout: Any, axis: int) -> Any:
    """Returns the layout of a tile after it is reduced along `axis`."""
    return None if layout is None else layout.reduce(axis)


def in_layout(value: Array, layout: Any) -> Array:
    return value if layout is None else plgpu.layout_cast(value, layout)


def load(ref: Any, layout: Any) -> Array:
    if layout is None:
        return ref[...]
    return plgpu.load(ref, *((...,) if _OLD else ()), layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    if hasattr(plgpu, "store"):  # from JAX 0.12
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    elif _BY_LANE and value.shape == (1,):  # it stores a lone element only as a scalar
        ref[0] = value.sum().astype(ref.dtype)
    else:
        ref[...] = value.astype(ref.dtype)


def _as_vector(window: Any, layout: Any) -> bool:
    """Lane semantics cannot address one row of a wider array as a matrix."""
    return _BY_LANE and layout is not None and window[0].size == 1


def load_window(ref: Any, window: Any, layout: Any) -> Array:
    if not _as_vector(window, layout):
        return load(ref.at[window], layout)
    row = load(ref.at[window[0].start, window[1]], layout.reduce(0))
    return in_layout(lax.broadcast_in_dim(row, (1, len(row)), (1,)), layout)


def store_window(ref: Any, window: Any, layout: Any, value: Array) -> None:
    if _as_vector(window, layout):
        store(ref.at[window[0].start, window[1]], value.sum(0))
    else:
        store(ref.at[window], value)


def launch(
    body: Callable[..., None], name: str, blocks: int, results: Any, *operands: Array
) -> Any:
    """Runs `body(*operand_refs, *result_refs)` in each block of the grid axis "block"."""
    body.__name__ = f"jaxnets_{name}"
    semantics = plgpu.LoweringSemantics.Lane if _BY_LANE else plgpu.LoweringSemantics.Warpgroup
    return plgpu.kernel(
        body,
        out_type=results,
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=semantics, reduction_scratch_bytes=4096
        ),
        interpret=_interpret.get(),
    )(*operands)
