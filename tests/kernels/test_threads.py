"""The limit on threads."""

import os
import sys

import pytest

from jaxnets_kernels.native import threads
from tests.support import needs_native, run

V2 = "30 24 0:26 {root} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "35 24 0:31 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "36 24 0:32 {root} {top}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct"
)


def v2(quotas):
    return {f"{group}/cpu.max": f"{quota} 100000\n" for group, quota in quotas.items()}


def v1(quotas):
    return {
        f"cpu,cpuacct/{group}/cpu.cfs_{name}_us": f"{number}\n"
        for group, quota in quotas.items()
        for name, number in (("quota", quota), ("period", 100000))
    }


@pytest.fixture
def cores(tmp_path, monkeypatch):
    """The usable cores of eight, with these cgroup files, for a process with these memberships."""

    def count(mounts, root, memberships, files):
        top = tmp_path / "all groups"
        for name, content in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(content)
        escaped = str(top).replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(mounts.format(root=root, top=escaped) + "\n")
        (tmp_path / "cgroup").write_text(memberships + "\n")
        return threads.usable_cores.__wrapped__()

    monkeypatch.setattr(threads, "_PROCESS", tmp_path, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("NPROC", False)
    return count


@pytest.mark.parametrize(
    ("mounts", "root", "memberships", "files", "expected"),
    [
        (V2, "/", "0::/", v2({".": 150000}), 2),
        (V2, "/", "0::/a.slice/b:c.scope", v2({"a.slice/b:c.scope": 50000}), 1),
        (V2, "/", "0::/a/b/c", v2({"a": 300000, "a/b": "max", "a/b/c": 500000, "d": 100000}), 3),
        (V2, "/", "0::/a", v2({"a": "max"}), 8),
        (V2, "/..", "0::/", v2({"a": 100000}), 8),
        (V1, "/", "5:cpuset:/d\n4:cpu,cpuacct:/a/b", v1({"a": 400000, "a/b": -1, "d": 100000}), 4),
        (V1, "/docker/1", "4:cpu,cpuacct:/docker/1", v1({".": 200000}), 2),
        (V1, r"/a\134x2db", r"4:cpu,cpuacct:/a\x2db/c", v1({".": 600000, "c": 300000}), 3),
    ],
)
def test_the_least_quota_of_a_cgroup_and_its_ancestors_counts(
    cores, mounts, root, memberships, files, expected
):
    assert cores(mounts, root, memberships, files) == expected


@pytest.mark.parametrize(("variable", "expected"), [("3", 3), ("many", 4), ("0", 4), ("99", 4)])
def test_nproc_can_only_lower_the_limit(cores, variable, expected, monkeypatch):
    monkeypatch.setenv("NPROC", variable)
    assert cores(V2, "/", "0::/", v2({".": 400000})) == expected


def test_a_system_without_cgroups_has_no_quota(cores):
    assert threads.usable_cores.__wrapped__() == 8


COUNT = """
import pathlib, jax, numpy as np, jaxnets as jn
def names():
    return [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
model = jn.MLP([64, 256, 8])
predict = jn.Predictor(model, model.init(jax.random.key(0)))
before = len(names())
predict(np.ones((50_000, 64), np.float32))
print(len(names()) - before, sum("XLAEigen" in name for name in names()))
"""


@pytest.mark.slow
@needs_native
@pytest.mark.skipif(sys.platform != "linux" or threads.usable_cores() < 2, reason="counts threads")
def test_our_pool_and_xlas_obey_nproc(tmp_path):
    for cores in (1, 2):
        done = run([sys.executable, "-c", COUNT], tmp_path, NPROC=str(cores))
        assert done.stdout.split() == [str(cores - 1), str(cores)], done.stderr
