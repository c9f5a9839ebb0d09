"""The kernels and the models compiled for a card, with none here: `make test-cuda-compile`."""

import json
import math
import os
import subprocess
import sys

import jax
import pytest

from tests.support import ROOT, lacking

from .models import TRAININGS

pytestmark = pytest.mark.cubin
TARGETS = ["sm_90"] + ["sm_80"] * (jax.__version_info__ >= (0, 11, 2))

OVERSIZED = """
import json, jax, jaxnets_kernels as kernels
from experiments.bench import cuda_compile
cuda_compile.tiling.ROW_WIDTH = 1 << 15
job = "softmax_backward", kernels.softmax_backward, 2, (64, 1 << 15), 1
with cuda_compile.compiling_for("sm_90") as sharding:
    print(json.dumps(cuda_compile.measure(job, "float32", sharding)))
"""
DECODING = """
import json
from experiments.bench.cuda_memory import decoding
forms = ("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("int8", "float32")
print(json.dumps([decoding(*form, layers=2) for form in forms]))
"""


def run(*arguments):
    plugin = os.environ.get("JAXNETS_TEST_CUDA_PLUGIN") or lacking("JAX's CUDA plugin")
    path = os.pathsep.join(filter(None, [plugin, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "XLA_FLAGS": ""}
    output = subprocess.check_output([sys.executable, *arguments], cwd=ROOT, env=environment)
    return json.loads(output)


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
def test_kernels_compile_cleanly(target, dtype):
    results = run("-m", "experiments.bench.cuda_compile", target, "--dtype", dtype, "--json")
    assert {result["regime"] for result in results} == {"packed", "row", "split", "columns"}
    assert all(result["kernels"] for result in results)
    assert [fault for result in results for fault in faults(result, target)] == []


def test_an_oversized_tile_is_caught():
    assert "softmax_backward [64, 32768] spills" in faults(run("-c", OVERSIZED), "sm_90")


def compile_programs(cards, name):
    return run("-m", "tests.kernels.pallas.models", str(cards), name)


def test_two_cards_run_the_kernels_on_their_own_rows():
    assert compile_programs(2, "ops") == {
        "ops softmax": {"kernels": 1, "collectives": []},
        "ops column sum": {"kernels": 1, "collectives": ["all-reduce"]},
        "ops cross-entropy": {"kernels": 2, "collectives": []},
    }


def memory(name):
    return run("-m", "experiments.bench.cuda_memory", "--json", "--only", name).values()


def test_attention_is_linear_in_memory_and_skips_what_a_window_hides():
    short, long, windowed = memory("Attention")
    assert short["temporaries"] < 400e6
    assert long["temporaries"] <= 2 * short["temporaries"]
    assert windowed["arithmetic"] < 0.1 * short["arithmetic"]


def test_one_long_text_does_not_lengthen_the_short_ones():
    [found] = memory("ModernBERT")
    assert found["kept"] + found["temporaries"] < 3e9


def test_the_fused_loss_takes_three_products_in_bfloat16():
    [found] = memory("gradients, bfloat16")
    assert found["kept"] + found["temporaries"] < 2e9
    assert found["arithmetic"] <= 1.1


def test_decoding_reads_each_weight_in_place():
    found = run("-c", DECODING)
    assert [own["copies"] for own in found] == [0, 0, 0]
    assert max(own["over weights and cache"] for own in found) < 1.2


def test_a_llama_of_8_billion_parameters_trains_on_8_cards():
    [found] = memory("Scan")
    assert found["kept"] < 1.01 * 12 * 8.03e9 / 8  # the weights and Adam's two moments
    assert found["temporaries"] < 20e9


@pytest.mark.once
@pytest.mark.parametrize("name", TRAININGS)
def test_every_model_compiles(name):
    """One is shared between two cards, which exchange nothing but sums."""
    cards = 2 if name == "transformer" else 1
    found = compile_programs(cards, name)
    train, predict = found[f"{name} train"], found[f"{name} predict"]
    assert (train["collectives"], predict["collectives"]) == (["all-reduce"] * (cards - 1), [])
    assert bool(train["kernels"]) == (name not in ("bag", "lstm", "mnist"))
