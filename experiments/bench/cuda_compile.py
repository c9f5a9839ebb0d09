"""Compiles the CUDA kernels to cubins, with no GPU, and reports what the compiler made of them.

`python -m experiments.bench.cuda_compile sm_90` needs JAX's CUDA plugin and ptxas; `make
test-cuda-compile` installs those. One process serves one target, since Mosaic caches its choice.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxnets_kernels as kernels
from experiments.bench import report
from jaxnets_kernels.pallas import tiling

# Name, multiprocessors, and bytes of shared memory for a block.
CARDS = {"sm_90": ("NVIDIA H100 80GB HBM3", 132, 232448), "sm_80": ("NVIDIA A100", 108, 166912)}
ROWS = [(50000, 80), (1000, 1000), (16384, 8192), (80, 50000), (256, 28996), (256, 50257)]
COLUMNS = [(4096, 4096), (50000, 80), (4194304, 4), (1021, 1531)]
SMALL = [(3, 5), (2, 100), (7, 1030)]
Job = tuple[str, Callable[..., Any], int, tuple[int, int], int | None]


def _target(name: str) -> Any:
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
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")


@contextlib.contextmanager
def compiling_for(name: str) -> Iterator[jax.NamedSharding]:
    """Yields the sharding that puts an abstract array on the target."""
    from jax.experimental.mosaic.gpu import core, utils

    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    mesh = jax.sharding.Mesh(np.array(_target(name).devices), ("card",))
    # With no card to ask, Mosaic would assume Hopper.
    owner = utils if hasattr(utils, "_infer_arch") else core
    with (
        mock.patch.object(owner, "_infer_arch", return_value=(int(name[3]), 0)),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        yield jax.NamedSharding(mesh, jax.P())


def inspect(function: Callable[..., Any], *arrays: jax.ShapeDtypeStruct) -> list[dict[str, Any]]:
    """Compiles `function`, and describes each of our kernels in it."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
            jax.jit(function).lower(*arrays).compile()
        for path in sorted(Path(folder).glob("*.ptx")):
            ptx = path.read_text()
            [name], [target] = re.findall(r"\.entry (\w+)", ptx), re.findall(r"\.target (\w+)", ptx)
            command = [_ptxas(), "-v", "-arch", target, path, "-o", path.with_suffix(".cubin")]
            log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            loads = re.findall(r"\bld\.(?!param|shared|local)\S*?(?:v(\d)\.)?[bfsu](\d+)\s", ptx)
            found.append({
                "kernel": name,
                "target": target,
                "registers": int(re.findall(r"Used (\d+) registers", log)[0]),
                "spilled": int(re.findall(r"(\d+) bytes spill stores", log)[0]),
                "load_bits": max(int(count or 1) * int(bits) for count, bits in loads),
                "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
                "loses_nan": len(re.findall(r"\bmax\.(?!NaN)\S*f32", ptx)),
            })  # fmt: skip
    return found


def _ptxas() -> str:
    bundled = (path for root in sys.path for path in Path(root).glob("nvidia/*/bin/ptxas"))
    return str(next(bundled, None) or shutil.which("ptxas") or sys.exit("ptxas is not installed"))


def _loss(x: jax.Array, axis: None, backend: str) -> Any:
    labels, mask = x[:, 0].astype(int), x[:, -1] > 0

    def loss(x: jax.Array) -> jax.Array:
        return kernels.cross_entropy(x, labels, label_smoothing=0.1, mask=mask, backend=backend)

    losses, pull = jax.vjp(loss, x)
    return losses, pull(x[:, 0])


def jobs() -> Iterator[Job]:
    """The op, its function, its number of arrays, their shape, and the axis."""
    # A kernel is dumped only the first time that it is compiled, and the last op reuses the first.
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


def measure(job: Job, dtype: str, sharding: Any) -> dict[str, Any]:
    name, function, count, shape, axis = job
    x = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    found = inspect(lambda *arrays: function(*arrays, axis, backend="pallas"), *[x] * count)
    regime = tiling.choose(*shape, int(axis != 0), x.dtype.itemsize).regime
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
