"""Every kernel compiled to a cubin, with no GPU. `make test-cuda-compile` runs these."""

import json
import math
import os
import subprocess

import jax
import pytest

PYTHON = os.environ.get("JAXNETS_CUDA_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs the CUDA plugin: make test-cuda-compile")
TARGETS = ["sm_90"] + ["sm_80"] * (jax.__version_info__ >= (0, 11, 2))

OVERSIZED = """
import json, jax, jaxnets_kernels as kernels
from experiments.bench import cuda_compile
cuda_compile.tiling.ROW_WIDTH = 1 << 15
job = "softmax_backward", kernels.softmax_backward, 2, (64, 1 << 15), 1
with cuda_compile.compiling_for("sm_90") as sharding:
    print(json.dumps(cuda_compile.measure(job, "float32", sharding)))
"""


def run(pytestconfig, *arguments):
    root = pytestconfig.rootpath
    environment = os.environ | {"PYTHONPATH": str(root / "kernels")}
    return json.loads(subprocess.check_output([PYTHON, *arguments], cwd=root, env=environment))


def faults(result, target):
    bits = 32 if result["dtype"] == "float32" else 16
    width = math.gcd(result["shape"][-1] * bits, 128)
    if result["regime"] == "columns" and result["shape"][-1] < 256:
        width = min(width, 4 * bits)  # Mosaic adds at most four columns between warps
    for kernel in result["kernels"]:
        checks = {
            "is for another target": not kernel["target"].startswith(target),
            "spills": kernel["spilled"],
            "has narrow loads": kernel["load_bits"] < width,
            "uses atomics": kernel["atomics"],
            "has a maximum that loses NaN": kernel["loses_nan"],
        }
        yield from (
            f"{result['op']} {result['shape']} {fault}" for fault, found in checks.items() if found
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("target", TARGETS)
def test_kernels_compile_cleanly(pytestconfig, target, dtype):
    results = run(
        pytestconfig, "-m", "experiments.bench.cuda_compile", target, "--dtype", dtype, "--json"
    )
    assert {result["regime"] for result in results} == {"packed", "row", "split", "columns"}
    assert all(result["kernels"] for result in results)
    assert [fault for result in results for fault in faults(result, target)] == []


def test_an_oversized_tile_is_caught(pytestconfig):
    assert "softmax_backward [64, 32768] spills" in faults(
        run(pytestconfig, "-c", OVERSIZED), "sm_90"
    )
