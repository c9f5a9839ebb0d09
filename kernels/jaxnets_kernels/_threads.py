"""The one limit on the threads that jaxnets computes with."""

import functools
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


@functools.cache
def usable_cores() -> int:
    """The cores that this process may run on and its container may use, and at most `NPROC`.

    XLA sizes its own pool by that variable too.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("NPROC", "").strip()
    limits = allowed, _quota(), int(asked) if asked.isdecimal() else None
    return min(filter(None, limits), default=1)


def _quota() -> int | None:
    """A container's share of time, in cores, as either version of cgroups gives it."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = (int(n) for name in names for n in (_CGROUP / name).read_text().split())
        except (OSError, ValueError):  # "max" stands for no limit
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None
