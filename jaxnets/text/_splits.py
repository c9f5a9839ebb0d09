"""Splits rows for testing, validation and calibration, and never separates a group.

A grouping is an array that has, for each row, the index of the first row of its group.
"""

from typing import Any

import numpy as np

from jaxnets.text._copies import group_by

_LARGEST_MERGED = 0.1  # of the rows; a larger group cannot be held out without skewing a split


def _by_stratum(strata: np.ndarray, groups: np.ndarray, seed: int) -> tuple[Any, np.ndarray]:
    """Returns the first row of each group, ordered by stratum and shuffled within each.

    The second result says, for each row, whether its stratum has more than one group.
    """
    firsts = np.flatnonzero(groups == np.arange(len(groups)))
    order = np.lexsort([np.random.default_rng(seed).random(len(firsts)), strata[firsts]])
    return firsts[order], np.bincount(strata[firsts], minlength=strata.max() + 1)[strata] > 1


def hold_out(strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns a mask of about `count` rows, at most half of all, with a like share of each stratum.

    It suits groups that are small, and mostly within a stratum.
    """
    order, can_hold_out = _by_stratum(strata, groups, seed)
    chosen, wanted = np.zeros(len(groups), bool), count * len(order) // len(groups)
    chosen[order[np.arange(wanted) * len(order) // max(wanted, 1)]] = True
    return (chosen & can_hold_out & (np.bincount(groups, minlength=len(groups)) <= count))[groups]


def hold_out_groups(strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Acts as `hold_out` for groups of any size and content, which it takes in random order.

    Every stratum keeps a row. If no group is small enough, the smallest is taken.
    """
    members = np.split(
        order := groups.argsort(kind="stable"), np.flatnonzero(np.diff(groups[order])) + 1
    )
    chosen, left = np.zeros(len(groups), bool), np.bincount(strata)
    room = count and max(count, min(map(len, members)))
    for i in np.random.default_rng(seed).permutation(len(members)):
        if len(rows := members[i]) <= room:
            own, counts = np.unique(strata[rows], return_counts=True)
            if (counts < left[own]).all():
                left[own] -= counts
                chosen[rows], room = True, room - len(rows)
    return chosen


def folds(strata: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Returns each row's fold, from 0 to `count - 1`, or -1 if it must stay in training."""
    order, can_hold_out = _by_stratum(strata, groups, 0)
    numbers = np.zeros(len(groups), int)
    numbers[order] = np.arange(len(order)) % count
    return np.where(can_hold_out, numbers, -1)[groups]


def merged(given: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Returns the grouping that keeps both together, unless that chains too many of the `given`.

    It would, if many customers have written the same "Thank you".
    """
    from scipy.sparse import coo_array, csgraph

    rows = np.arange(len(given))
    edges = np.tile(rows, 2), np.concatenate([given, copies])
    graph = coo_array((np.ones(2 * len(rows), bool), edges), (len(rows), len(rows)))
    both = group_by(csgraph.connected_components(graph, directed=False)[1])
    most = max(_LARGEST_MERGED * len(rows), np.bincount(given).max())
    return both if np.bincount(both).max() <= most else given
