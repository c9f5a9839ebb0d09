"""The one limit on the threads that jaxnets computes with."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


@functools.cache
def usable_cores() -> int:
    """Returns the number of cores to use: the least of CPU affinity, cgroup quotas and `NPROC`.

    XLA also sizes its own thread pool by the environment variable `NPROC`.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("NPROC", "").strip()
    limits = allowed, *map(_quota, _cpu_groups()), int(asked) if asked.isdecimal() else None
    return min(filter(None, limits), default=1)


def _quota(group: Path) -> int | None:
    """Returns a cgroup's own CPU quota in cores, from version 2 or 1; None if it has none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (int(n) for name in names for n in (group / name).read_text().split())
        except (OSError, ValueError):  # "max" stands for no limit
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None


def _cpu_groups() -> Iterator[Path]:
    """Yields the folders of this process's CPU cgroup and of its ancestors, which all limit it."""
    memberships = [line.split(":", 2) for line in _lines("cgroup")]
    for mount in _lines("mountinfo"):
        fields, _, system = mount.partition(" - ")
        kind, options = system.split(" ")[0], system.split(" ")[-1].split(",")
        if kind != "cgroup2" and not (kind == "cgroup" and "cpu" in options):
            continue
        # A container may see only the part of the tree below `root`.
        root, top = (Path(_unescape(field)) for field in fields.split(" ")[3:5])
        yield top
        for _, controllers, path in memberships:
            is_mounted = "cpu" in controllers.split(",") if kind == "cgroup" else not controllers
            if is_mounted and Path(path).is_relative_to(root):
                own = Path(path).relative_to(root)
                yield from (top / group for group in (own, *own.parents))


def _lines(name: str) -> list[str]:
    try:
        return [os.fsdecode(line) for line in (_PROCESS / name).read_bytes().splitlines()]
    except OSError:  # not Linux
        return []


def _unescape(field: str) -> str:
    """`mountinfo` writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
