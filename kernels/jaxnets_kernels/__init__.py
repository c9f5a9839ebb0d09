"""All that `jaxnets` may import of the ops, the rewrite and the C++ library.

None of it is public here. `jaxnets.kernels` has the functions that are.
"""

from jaxnets_kernels import diagnosis, native
from jaxnets_kernels._arguments import aligned, is_traced, to_float, to_mask, to_number
from jaxnets_kernels._backends import memory_of
from jaxnets_kernels._compat import has_jax_started, is_used, repeating_transformation
from jaxnets_kernels._maths import keep, lowest, peak, widen
from jaxnets_kernels.formats import (
    MOST_INPUTS,
    column_moments,
    is_worth_packing,
    quantize_columns,
    quantize_rows,
)
from jaxnets_kernels.meshes import (
    is_on_mesh,
    is_split_explicitly,
    like_rows_of,
    partitioned_automatically,
    spec_of,
    specs_like,
)
from jaxnets_kernels.native import library
from jaxnets_kernels.native import text as native_text
from jaxnets_kernels.native.memory import aligned_empty, empty, trim_heap
from jaxnets_kernels.native.threads import usable_cores
from jaxnets_kernels.ops import lstm
from jaxnets_kernels.ops.activations import NAMES, PLAIN, SLOPED, slope_of
from jaxnets_kernels.ops.attention import attend, attention, attention_weights, to_distance_bias
from jaxnets_kernels.ops.attention_bias import Bias as AttentionBias
from jaxnets_kernels.ops.attention_cache import append, next_positions
from jaxnets_kernels.ops.attention_mask import Mask, all_of, narrow_segments
from jaxnets_kernels.ops.bag import Bags, Learnt, Settings, bag_step
from jaxnets_kernels.ops.batch_norm import batch_norm
from jaxnets_kernels.ops.convolution import Epilogue, convolve
from jaxnets_kernels.ops.cross_entropy import cross_entropy
from jaxnets_kernels.ops.dense import add_bias, project
from jaxnets_kernels.ops.dense_stack import MOST_DIRECT_WEIGHTS, DirectStack, PackedStack
from jaxnets_kernels.ops.dropout import dropped
from jaxnets_kernels.ops.gelu import activate_fastest
from jaxnets_kernels.ops.layer_norm import layer_norm, rms_norm
from jaxnets_kernels.ops.linear_cross_entropy import linear_cross_entropy
from jaxnets_kernels.ops.log_softmax import log_softmax, log_softmax_backward
from jaxnets_kernels.ops.pooling import in_whole_windows, masked_max_pool, pool
from jaxnets_kernels.ops.recurrence import CELLS, hidden_product, recur
from jaxnets_kernels.ops.reductions import (
    internal_max,
    internal_mean,
    internal_sum,
    logsumexp,
    max,
    mean,
    sum,
)
from jaxnets_kernels.ops.rotary import Rotation, rotate
from jaxnets_kernels.ops.softmax import softmax, softmax_backward
from jaxnets_kernels.ops.windows import Window, Windows
from jaxnets_kernels.precision import is_marked, with_precision
from jaxnets_kernels.rewrite import run_rewritten
from jaxnets_kernels.rewrite.passes import is_for_our_kernels
from jaxnets_kernels.rewrite.prepare import Staged, Traced, Weights
from jaxnets_kernels.rewrite.reading import PRODUCT_PRIMITIVES
from jaxnets_kernels.rewrite.stored import Stored
from jaxnets_kernels.tracing import Opaque, is_staging, is_tracing, on_tracers

__all__ = [
    "CELLS",
    "MOST_DIRECT_WEIGHTS",
    "MOST_INPUTS",
    "NAMES",
    "PLAIN",
    "PRODUCT_PRIMITIVES",
    "SLOPED",
    "AttentionBias",
    "Bags",
    "DirectStack",
    "Epilogue",
    "Learnt",
    "Mask",
    "Opaque",
    "PackedStack",
    "Rotation",
    "Settings",
    "Staged",
    "Stored",
    "Traced",
    "Weights",
    "Window",
    "Windows",
    "activate_fastest",
    "add_bias",
    "aligned",
    "aligned_empty",
    "all_of",
    "append",
    "attend",
    "attention",
    "attention_weights",
    "bag_step",
    "batch_norm",
    "column_moments",
    "convolve",
    "cross_entropy",
    "diagnosis",
    "dropped",
    "empty",
    "has_jax_started",
    "hidden_product",
    "in_whole_windows",
    "internal_max",
    "internal_mean",
    "internal_sum",
    "is_for_our_kernels",
    "is_marked",
    "is_on_mesh",
    "is_split_explicitly",
    "is_staging",
    "is_traced",
    "is_tracing",
    "is_used",
    "is_worth_packing",
    "keep",
    "layer_norm",
    "library",
    "like_rows_of",
    "linear_cross_entropy",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "lowest",
    "lstm",
    "masked_max_pool",
    "max",
    "mean",
    "memory_of",
    "narrow_segments",
    "native",
    "native_text",
    "next_positions",
    "on_tracers",
    "partitioned_automatically",
    "peak",
    "pool",
    "project",
    "quantize_columns",
    "quantize_rows",
    "recur",
    "repeating_transformation",
    "rms_norm",
    "rotate",
    "run_rewritten",
    "slope_of",
    "softmax",
    "softmax_backward",
    "spec_of",
    "specs_like",
    "sum",
    "to_distance_bias",
    "to_float",
    "to_mask",
    "to_number",
    "trim_heap",
    "usable_cores",
    "widen",
    "with_precision",
]
