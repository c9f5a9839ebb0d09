"""Compiles large jobs for H100s, with no GPU, and reports the compiler's own counts of memory.

`python -m experiments.bench.cuda_memory` needs JAX's CUDA plugin, as `cuda_compile` does.
"""

import argparse
import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import optax

import jaxnets as jn
from experiments.bench import report
from experiments.bench.cuda_compile import compiling_for


def llama_8b(stack: Callable[..., jn.Layer] = jn.TransformerEncoder) -> jn.Layer:
    """The sizes of Llama 3 8B."""
    block = jn.TransformerBlock(
        4096,
        32,
        14336,
        activation="silu",
        causal=True,
        rms_norm=True,
        gated=True,
        bias=False,
        kv_heads=8,
        rotary=True,
    )
    body = jn.Sequential(stack(block, 32), *[jn.RMSNorm(4096)] * (stack is jn.Scan))
    return jn.LanguageModel(jn.Embedding(128256, 4096), body, jn.Dense(4096, 128256, bias=False))


def counts(program: Any) -> dict[str, float]:
    """Returns the bytes of one device."""
    memory = program.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {"kept": kept, "temporaries": memory.temp_size_in_bytes}


def sharded_training(stack: Callable[..., jn.Layer]) -> dict[str, float]:
    """FSDP, remat, bfloat16 and AdamW, with one row of 4,096 tokens for each of 8 cards."""
    model, key = jn.remat(llama_8b(stack)), jax.eval_shape(jax.random.key, 0)
    options: Any = {"loss": jn.kernels.linear_cross_entropy, "optimizer": optax.adamw(1e-5)}
    with compiling_for("sm_90", 8) as whole:
        mesh = jax.sharding.Mesh(whole.mesh.devices, ("data",), (jax.sharding.AxisType.Explicit,))
        trainer = jn.Trainer(model, precision="bfloat16", mesh=mesh, sharding="fsdp", **options)

        def on_cards(array: Any, spec: Any = None) -> Any:
            return array.update(sharding=jax.NamedSharding(mesh, spec or array.sharding.spec))

        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            train_state = jax.tree.map(on_cards, jax.eval_shape(trainer.init, key))
            ids = on_cards(jax.ShapeDtypeStruct((8, 4096), "int32"), jax.P("data"))
            step = jax.jit(trainer.step, donate_argnums=0)
            traced = step.trace(train_state, (ids, ids), key)
            return counts(traced.lower(lowering_platforms=("cuda",)).compile())


JOBS = {
    "Training Llama 8B on 8 cards": functools.partial(sharded_training, jn.TransformerEncoder),
    "Training Llama 8B in a Scan on 8 cards": functools.partial(sharded_training, jn.Scan),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.bench.cuda_memory", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="only rows that contain TEXT")
    parser.add_argument("--json", action="store_true", help="bytes, and not a table")
    options = parser.parse_args()
    found = {name: job() for name, job in JOBS.items() if options.only in name}
    if options.json:
        print(json.dumps(found))
        return
    rows = [[name, *(f"{size / 1e9:.2f}" for size in own.values())] for name, own in found.items()]
    report.print_table(["GB on a card", "Arguments and results", "Temporaries"], rows)


if __name__ == "__main__":
    main()
