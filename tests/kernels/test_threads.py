"""The limit on threads."""

import os
import sys

import pytest

from jaxnets_kernels import _threads
from tests.support import needs_native, run


@pytest.mark.parametrize(
    ("variable", "files", "expected"),
    [
        (None, {}, 8),
        ("3", {"cpu.max": "max 100000"}, 3),
        ("many", {"cpu.max": "150000 100000\n"}, 2),
        ("0", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("99", {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_the_least_limit_counts(variable, files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(_threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("NPROC", variable) if variable else monkeypatch.delenv("NPROC", False)
    assert _threads.usable_cores.__wrapped__() == expected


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
@pytest.mark.skipif(sys.platform != "linux" or _threads.usable_cores() < 2, reason="counts threads")
def test_our_pool_and_xlas_obey_nproc(tmp_path):
    for cores in (1, 2):
        done = run([sys.executable, "-c", COUNT], tmp_path, NPROC=str(cores))
        assert done.stdout.split() == [str(cores - 1), str(cores)], done.stderr
