"""Compiles the CUDA kernels to cubins, with no GPU, and reports what the compiler made of them.

`python -m experiments.bench.cuda_compile sm_90` needs JAX's CUDA plugin and ptxas; `make
test-cuda-compile` installs those. One process serves one target, since Mosaic caches its choice.
"""

import argparse
import contextlib
import ctypes
import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from experiments.bench import report
from jaxnets import kernels
from jaxnets_kernels.pallas import tiling

# Name, multiprocessors, and bytes of shared memory for a block.
CARDS = {"sm_90": ("NVIDIA H100 80GB HBM3", 132, 232448), "sm_80": ("NVIDIA A100", 108, 166912)}
ROWS = [(50000, 80), (1000, 1000), (16384, 8192), (80, 50000), (256, 28996), (256, 50257)]
COLUMNS = [(4096, 4096), (50000, 80), (4194304, 4), (1021, 1531)]
NORMS = [(4096, 1024), (2048, 4096), (512, 8192), (37, 1531)]
SMALL = [(3, 5), (2, 100), (7, 1030)]
Job = tuple[str, Callable[..., Any], int, tuple[int, int], int | None]


def _target(name: str, count: int) -> Any:
    from jax._src import xla_bridge
    from jax.experimental import topologies

    card, processors, shared = CARDS[name]
    major = int(name[3])
    facts = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 65536,
        "registers_per_core_limit": 65536,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "core_count": processors,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 40 << 20,
        "device_memory_size": 80 << 30,
    }
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    config = (
        f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in facts.items())} "
        f"cuda_compute_capability {{ major: {major} minor: 0 {extension} }} }} "
        f'platform_name: "CUDA" device_description_str: "{card}" dnn_version_info {{ major: 9 }}'
    )
    xla_bridge._discover_and_register_pjrt_plugins()
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )


@contextlib.contextmanager
def compiling_for(name: str, cards: int = 1) -> Iterator[jax.NamedSharding]:
    """Yields the sharding that puts an abstract array on the target, whose mesh axis is "card"."""
    from jax.experimental.mosaic.gpu import core, utils

    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    mesh = jax.sharding.Mesh(np.array(_target(name, cards).devices), ("card",))
    # With no GPU to query, Mosaic would assume the Hopper architecture.
    owner = utils if hasattr(utils, "_infer_arch") else core
    with (
        mock.patch.object(owner, "_infer_arch", return_value=(int(name[3]), 0)),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        yield jax.NamedSharding(mesh, jax.P())


def _printed_while(action: Callable[[], Any]) -> str:
    """Runs `action` and returns what was written to standard output, including by C++ code."""
    with tempfile.TemporaryFile("w+") as file, os.fdopen(os.dup(1), "w") as original:
        os.dup2(file.fileno(), 1)
        try:
            action()
            ctypes.CDLL(None).fflush(None)
        finally:
            os.dup2(original.fileno(), 1)
        file.seek(0)
        return file.read()


def inspect(function: Callable[..., Any], *arrays: jax.ShapeDtypeStruct) -> list[dict[str, Any]]:
    """Compiles `function`, and describes each of our kernels in it."""
    lowered = jax.jit(function).lower(*arrays)
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1"):
        dump = _printed_while(lowered.compile)
    usage = r"properties for (\w+)\s.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    assembled = {name: rest for name, *rest in re.findall(usage, dump, re.S)}
    found = []
    for ptx in re.split(r"^\.version ", dump, flags=re.M)[1:]:
        [name], [target] = re.findall(r"\.entry (\w+)", ptx), re.findall(r"\.target (\w+)", ptx)
        loads = re.findall(r"\bld\.(?!param|shared|local)\S*?(?:v(\d)\.)?[bfsu](\d+)\s", ptx)
        found.append(
            {
                "kernel": name,
                "target": target,
                "registers": int(assembled[name][1]),
                "spilled": int(assembled[name][0]),
                "load_bits": max(int(count or 1) * int(bits) for count, bits in loads),
                "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
                "loses_nan": len(re.findall(r"\bmax\.(?!NaN)\S*f32", ptx)),
            }
        )
    return found


def _loss(x: jax.Array, axis: None, backend: str) -> Any:
    labels, mask = x[:, 0].astype(int), x[:, -1] > 0

    def loss(x: jax.Array) -> jax.Array:
        return kernels.cross_entropy(x, labels, label_smoothing=0.1, mask=mask, backend=backend)

    losses, pull = jax.vjp(loss, x)
    return losses, pull(x[:, 0])


def _masked(x: jax.Array, axis: int, backend: str) -> Any:
    """Returns quiet softmax and its gradient, with one mask for all rows, as in attention."""
    where = x[:1] > 0
    y, pull = jax.vjp(
        lambda x: kernels.softmax(x, axis, where=where, quiet=True, backend=backend), x
    )
    return y, pull(x)


def _norm(centre: bool, x: jax.Array, axis: None, backend: str) -> Any:
    def norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        if centre:
            return kernels.layer_norm(x, scale, bias, backend=backend)
        return kernels.rms_norm(x, scale, backend=backend)

    y, pull = jax.vjp(norm, x, x[0], x[1])
    return y, pull(x)


def jobs() -> Iterator[Job]:
    """Yields each job as (op name, function, number of input arrays, their shape, axis)."""
    # Order matters: a kernel is dumped only when first compiled, and log_softmax_backward
    # reuses the kernel of sum.
    for name in (
        "sum",
        "max",
        "logsumexp",
        "softmax",
        "log_softmax",
        "softmax_backward",
        "log_softmax_backward",
    ):
        function, count = getattr(kernels, name), 2 if name.endswith("backward") else 1
        yield from ((name, function, count, shape, 1) for shape in ROWS)
        yield from ((name, function, count, shape, 0) for shape in COLUMNS)
    yield from (("cross_entropy", _loss, 1, shape, None) for shape in ROWS + SMALL)
    yield from (("softmax", kernels.softmax, 1, s, axis) for s in SMALL for axis in (0, 1))
    yield "sum", kernels.sum, 1, (1, 1 << 26), 1
    yield from (("masked softmax", _masked, 1, shape, 1) for shape in [(4096, 57), *NORMS[:3]])
    yield "masked softmax", _masked, 1, COLUMNS[0], 0
    yield from (("layer_norm", functools.partial(_norm, True), 1, s, None) for s in NORMS)
    yield from (("rms_norm", functools.partial(_norm, False), 1, s, None) for s in NORMS[:3])


def measure(job: Job, dtype: str, sharding: Any) -> dict[str, Any]:
    name, function, count, shape, axis = job
    x = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    found = inspect(lambda *arrays: function(*arrays, axis, backend="pallas"), *[x] * count)
    crowded = name.endswith("norm") or name.startswith("masked")
    regime = tiling.choose(*shape, int(axis != 0), x.dtype.itemsize, crowded).regime
    return {"op": name, "shape": shape, "dtype": dtype, "regime": regime, "kernels": found}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m experiments.bench.cuda_compile", description=__doc__
    )
    parser.add_argument("target", choices=CARDS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--json", action="store_true", help="every kernel, not a table")
    options = parser.parse_args()
    with compiling_for(options.target) as sharding:
        results = [measure(job, options.dtype, sharding) for job in jobs()]
    if options.json:
        print(json.dumps(results))
        return
    regimes, rows = ["packed", "row", "split", "columns"], []
    for op in dict.fromkeys(result["op"] for result in results):
        cells = []
        for regime in regimes:
            own = [
                k for r in results if (r["op"], r["regime"]) == (op, regime) for k in r["kernels"]
            ]
            cells.append(str(max((kernel["registers"] for kernel in own), default="")))
        rows.append([op, *cells])
    report.print_table(["Most registers", *regimes], rows)
    print("Bytes spilled:", sum(k["spilled"] for result in results for k in result["kernels"]))


if __name__ == "__main__":
    main()
