"""How an op's work divides among devices: the factors of its arrays' axes, as in `einsum`.

A factor that is split over a mesh axis is split in every array that has it. A result that lacks
the factor is then a partial one, which the op merges.
"""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnets_kernels._compat import tiling_of

Names = tuple[str, ...]
WHOLE = "_"  # begins the name of a factor that is never split


class Factors(NamedTuple):
    """The factors of the core axes of each operand and result, such as `"_ k"` and `"k n"`.

    A letter is a factor, and `_` is what stays whole. An axis with several, such as `"hd_"`, is
    their product, major first; `sizes` then gives each letter's size. An axis of size 1 broadcasts.

    `reduced` is a factor that the op's reference reduces over by itself, given its mesh axes.
    """

    operands: Sequence[str]
    results: Sequence[str]
    sizes: Mapping[str, int] = {}
    reduced: str = ""


Axis = dict[str, int]  # the size of each factor, major first


def along_last_axis(results: int) -> Callable[..., Factors]:
    """Returns the `factors` of an op that reduces over its arrays' one core axis."""
    return lambda *types, **settings: Factors(["c"] * len(types), ["c"] * results, reduced="c")


def of_arrays(
    factors: Factors | None, core_ndim: int, operands: Sequence[Any], results: Sequence[Any]
) -> list[list[Axis]]:
    """Returns the axes of the operands and then of the results.

    A leading axis is the factor `dN` wherever it has the first operand's size. Without `factors`,
    the core axes stay whole.
    """
    shape, found = operands[0].shape, []
    leading = len(shape) - core_ndim
    cores = [*factors.operands, *factors.results] if factors else None
    for i, array in enumerate([*operands, *results]):
        words = cores[i].split() if cores else [WHOLE] * core_ndim
        axes: list[Axis] = []
        for d, size in enumerate(array.shape):
            whole, word = f"{WHOLE}{i}_{d}", words[d - leading] if d >= leading else ""
            if d < leading:
                axis = {f"d{d}" if size == shape[d] else whole: size}
            elif size < 2 or len(word) == 1:
                axis = {whole if size < 2 or word == WHOLE else word: size}
            else:
                axis = {name: factors.sizes[name] for name in word if factors and name != WHOLE}
                axis[whole] = size // math.prod(axis.values())
                axis = {name: own for name, own in axis.items() if own > 1}
            axes.append(axis)
        found.append(axes)
    return found


def _runs(array: Any) -> list[list[range]]:
    """Returns the runs of device numbers, each with one stride, that XLA splits each axis over."""
    tiling, found = tiling_of(array), []
    if not tiling.is_tiled():
        return [[] for _ in array.shape]
    tiles = np.reshape(tiling.tile_assignment_devices(), tiling.tile_assignment_dimensions())
    for d in range(array.ndim):
        line, runs = np.moveaxis(tiles, d, -1).reshape(-1, tiles.shape[d])[0], list[range]()
        while len(line) > 1:
            stride = max(1, int(line[1]))
            size = max(2, int(np.cumprod(line == stride * np.arange(len(line))).sum()))
            runs.insert(0, range(0, stride * size, stride))
            line = line[::size]
        found.append(runs)
    return found


def recover_mesh(
    arrays: Sequence[Any], devices: Sequence[Any]
) -> tuple[jax.sharding.Mesh, list[list[Names]]]:
    """Returns a mesh for the tilings that XLA reports, and the mesh axes that split each axis.

    JAX does not pass the user's mesh on. This one has axes of prime size, so that a user's axis can
    be shared between two factors.
    """
    runs = list(map(_runs, arrays))
    ends = {n for axes in runs for axis in axes for run in axis for n in (run.step, run.stop)}
    strides = [1]
    for end in sorted({*ends, len(devices)}):
        while end > strides[-1] and end % strides[-1] == 0 == len(devices) % end:
            gap = end // strides[-1]
            strides.append(strides[-1] * next(n for n in range(2, gap + 1) if gap % n == 0))
    sizes = {stride: above // stride for stride, above in itertools.pairwise(strides)}
    order = sorted(sizes, reverse=True)

    def names(axis: list[range]) -> Names:
        return tuple(f"stride{n}" for run in axis for n in order if run.step <= n < run.stop)

    grid = np.reshape(devices, [sizes[stride] for stride in order])
    mesh = jax.sharding.Mesh(grid, [f"stride{stride}" for stride in order])
    return mesh, [list(map(names, axes)) for axes in runs]


def choose_split(
    arrays: list[list[Axis]], tilings: list[list[Names]], operands: int, mesh: Mapping[str, int]
) -> dict[str, Names]:
    """Returns the mesh axes of each factor that is split, given how the arrays are split now.

    The arrays may disagree: under FSDP, one mesh axis splits the rows of the input and also the
    weight. The first operand, the results and the other operands then have a vote each, and win a
    tie in that order. XLA moves the arrays that lose.
    """
    held = [_held(axes, tiling, mesh) for axes, tiling in zip(arrays, tilings, strict=True)]
    voters = held[:1], held[operands:], held[1:operands]
    votes = collections.Counter[tuple[str, str]]()
    for group in voters:
        votes.update(list(dict.fromkeys(pair for array in group for pair in array.items())))
    winners = {name: factor for (name, factor), _ in reversed(votes.most_common())}
    wanted = collections.defaultdict[str, list[str]](list)
    for name, factor in votes:
        wanted[factor] += [name] * (winners[name] == factor)

    split = {factor: tuple(names) for factor, names in wanted.items() if names}
    for axis in (axis for axes in arrays for axis in axes):
        is_contiguous = True  # a factor can be split only if those before it are used up
        for factor, size in axis.items():
            parts = math.prod(mesh[name] for name in split.get(factor, ()))
            if size % parts or not is_contiguous:
                parts = 1
                split.pop(factor, None)
            is_contiguous &= parts == size
    return split


def _held(axes: list[Axis], tiling: list[Names], mesh: Mapping[str, int]) -> dict[str, str]:
    """Returns the factor that each mesh axis splits in one array."""
    held = {}
    for axis, names in zip(axes, tiling, strict=True):
        left = dict(axis)
        for name in names:
            factor = next((factor for factor, size in left.items() if size > 1), WHOLE)
            if factor.startswith(WHOLE) or left[factor] % mesh[name]:
                break
            held[name], left[factor] = factor, left[factor] // mesh[name]
    return held
