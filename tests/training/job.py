"""A small run that uses every part of the trainer, in this process or in one of its own.

python -m tests.training.job FOLDER [FAULT NUMBER]
"""

import contextlib
import dataclasses
import json
import os
import resource
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets._trees import whole
from jaxnets.training import distributed, schedules
from jaxnets.training._data import Arrays

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(0, 30, (47, 5))
MASK = np.arange(5) < RANDOM.integers(1, 6, (47, 1))
LABELS = (IDS[:, 0] % 3).astype(np.int32)
# Neither ends on a full batch of 8, nor on one that divides between devices.
TRAIN, HELD_OUT = ((IDS[rows], LABELS[rows], MASK[rows]) for rows in (np.s_[:29], np.s_[29:46]))
MODEL = jn.Sequential(
    jn.Embedding(30, 4), jn.GlobalAvgPool1D(), jn.BatchNorm(4), jn.Dropout(0.2), jn.Dense(4, 3)
)


@dataclasses.dataclass
class Watched:
    """Examples that call `hook` with the number of each batch they hand out."""

    arrays: tuple
    hook: object = None
    batches: int = 0
    fingerprints: int = 0

    def __len__(self):
        return len(self.arrays[0])

    def order(self, random, size):
        return Arrays.of(self.arrays).order(random, size)

    def batch(self, rows, size):
        self.batches += 1
        if self.hook:
            self.hook(self.batches)
        return Arrays.of(self.arrays).batch(rows, size)

    def fingerprint(self):
        self.fingerprints += 1
        return Arrays.of(self.arrays).fingerprint()


def signalling(arrays, at, *signals):
    return Watched(arrays, lambda n: n == at and [signal.raise_signal(s) for s in signals])


def fit(data=TRAIN, **options):
    """120 steps, with a record for every two, and a best epoch long before the end."""
    rate = schedules.warmup_cosine(0.1, 120, 5)
    usual = {
        "loss": jn.kernels.cross_entropy,
        "optimizer": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, eps=1e-3)),
        "learning_rate": rate,
        "key": jax.random.key(0),
        "epochs": 30,
        "batch_size": 8,
        "validation": HELD_OUT,
        "monitor": "loss",
        "progress": False,
        "sparse": True,
    }
    return jn.fit(MODEL, data, **usual | options)


def assert_same(result, expected, tolerance=None):
    """Bit for bit, unless there is a tolerance."""
    trees = [(r.params, r.state, r.history, r.step) for r in (result, expected)]
    if tolerance is None:
        jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), *trees)
    else:
        jax.tree.map(lambda a, b: assert_allclose(a, b, tolerance, tolerance), *trees)


def logged(folder):
    """The records of the log, less their timings."""
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seconds = [line.pop("seconds") for line in lines]
    assert seconds == sorted(seconds)
    assert all(line.pop("examples_per_second") >= 0 for line in lines)
    return lines


def result_of(folder, process=0):
    saved = jn.load(f"{folder}.{process}.safetensors")
    return jn.training._loop.Result(saved.params, saved.state, **saved.metadata)


def _die_while_saving(number):
    """Leaves half a draft."""
    calls, sync = [], os.fsync

    def fsync(file):
        calls.append(file)
        if len(calls) == number:
            with contextlib.suppress(OSError):  # a shard is open only for reading
                os.ftruncate(file, os.fstat(file).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        sync(file)

    os.fsync = fsync


def main(folder, fault="", number="0"):
    distributed.initialize()
    data = TRAIN
    if fault == "saving":
        _die_while_saving(int(number))
    elif fault == "no room":  # in a file, as on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))  # noqa: E731
        data = Watched(TRAIN, lambda n: n == int(number) and limit())
    elif fault:
        data = signalling(TRAIN, int(number), signal.Signals[fault])
    options = {"folder": folder, "resume": True, "checkpoint_seconds": 0, "progress": True}
    if sharding := os.environ.get("SHARDING"):
        mesh = jax.make_mesh((2, jax.device_count() // 2), ("data", "model"))
        options |= {"mesh": mesh, "sharding": sharding.split(), "checkpoint_seconds": 0.3}
    result = fit(data, **options)
    arrays = jax.tree.map(whole, (result.params, result.state))
    path = Path(f"{folder}.{jax.process_index()}.safetensors")
    extra = {"history": result.history, "step": result.step}
    jn.save(path, MODEL, *arrays, metadata=extra)
    print(f"devices={jax.device_count()} writer={distributed.is_writer()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
