"""The one limit on the threads that jaxnets computes with."""

import functools
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


@functools.cache
def usable_cores() -> int:
    """Returns the number of cores to use: the least of CPU affinity, cgroup quota and `NPROC`.

    XLA also sizes its own thread pool by the environment variable `NPROC`.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("NPROC", "").strip()
    limits = allowed, _quota(), int(asked) if asked.isdecimal() else None
    return min(filter(None, limits), default=1)


def _quota() -> int | None:
    """Returns the container's CPU quota in cores, from cgroups v2 or v1; None if it has none."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = (int(n) for name in names for n in (_CGROUP / name).read_text().split())
        except (OSError, ValueError):  # "max" stands for no limit
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None
