"""A sharded training step on 8 host devices, beside the same step in plain JAX.

Both are the step of `jn.Trainer`. The second is traced with `JAXNETS_BACKEND=xla`.
"""

import argparse
import os
import re
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

import jaxnets as jn

DEVICES = 8
LAYOUTS: dict[str, tuple[Any, tuple[int, int]]] = {
    "FSDP": ("fsdp", (8, 1)),
    "tensor": ("tensor", (1, 8)),
    "both": (["fsdp", "tensor"], (2, 4)),
}
COLLECTIVE = r" (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def jobs() -> dict[str, tuple[jn.Layer, Any, Any]]:
    """Returns each job's model, loss and batch."""
    random = np.random.default_rng(0)
    ids, labels = random.integers(0, 4096, (16, 65), np.int32), np.arange(256, dtype=np.int32) % 8
    llama = jn.TransformerBlock(
        256,
        8,
        768,
        activation="silu",
        causal=True,
        rms_norm=True,
        gated=True,
        rotary=True,
        kv_heads=4,
    )
    embedding, blocks = jn.Embedding(4096, 256, init_scale=0.02), jn.TransformerEncoder(llama, 2)
    encoder = jn.TransformerEncoder(jn.TransformerBlock(256, 8, dropout=0.1), 2)
    stages = (
        jn.Sequential(jn.Conv2D(a, b, 3), jn.BatchNorm(b), jn.Activation("relu"), jn.MaxPool2D(2))
        for a, b in ((8, 32), (32, 64))
    )
    loss, fused, text = (
        jn.kernels.cross_entropy,
        jn.kernels.linear_cross_entropy,
        (ids[:, :-1], ids[:, 1:]),
    )
    return {
        "Llama": (jn.LanguageModel(embedding, blocks), loss, text),
        "Llama, Scan, remat, fused loss": (
            jn.remat(jn.LanguageModel(embedding, jn.Scan(llama, 2))),
            fused,
            text,
        ),
        "Encoder with a mask": (
            jn.Sequential(embedding, encoder, jn.GlobalAvgPool1D(), jn.Dense(256, 8)),
            loss,
            (ids, labels[:16], np.arange(65) <= ids[:, :1] % 65),
        ),
        "MLP": (
            jn.MLP([512, 1024, 1024, 8]),
            loss,
            (random.standard_normal((256, 512), "f"), labels),
        ),
        "CNN": (
            jn.Sequential(*stages, jn.Flatten(3), jn.Dense(4096, 8)),
            loss,
            (random.standard_normal((64, 32, 32, 8), "f"), labels[:64]),
        ),
    }


def compiled_step(model: jn.Layer, loss: Any, batch: Any, backend: str, **layout: Any) -> Any:
    """Returns the compiled step and its arguments."""
    jax.clear_caches()
    with mock.patch.dict(os.environ, JAXNETS_BACKEND=backend):
        trainer = jn.Trainer(model, loss=loss, optimizer=optax.adamw(1e-3, eps=1e-3), **layout)
        key = jax.random.key(0)
        if layout:
            batch = jax.device_put(batch, jax.NamedSharding(layout["mesh"], jax.P("data")))
        arguments = trainer.init(key), batch, key
        return jax.jit(trainer.step).lower(*arguments).compile(), arguments


def main(options: argparse.Namespace) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    from experiments.bench import race, report  # `race` starts JAX

    report.print_setting("jax")
    table = []
    for name, job in jobs().items():
        if options.only not in name:
            continue
        step, arguments = compiled_step(*job, "")
        expected = jax.device_get(step(*arguments)[0].params)
        for title, (sharding, sizes) in LAYOUTS.items():
            layout = {"sharding": sharding, "mesh": jax.make_mesh(sizes, ("data", "model"))}
            steps = {backend: compiled_step(*job, backend, **layout) for backend in ("", "xla")}
            after = steps[""][0](*steps[""][1])[0]
            errors = jax.tree.map(
                lambda a, b: np.abs(np.asarray(a) - b).max(), after.params, expected
            )
            arrays = jax.tree.leaves((after.params, after.opt_state))
            held = sum(a.addressable_shards[0].data.nbytes for a in arrays)
            contestants: Any = {
                backend: race.Contestant(step, [arguments], jax.block_until_ready)
                for backend, (step, arguments) in steps.items()
            }
            seconds = race.race(contestants, options.rounds or 5)
            programs = [step for step, _ in steps.values()]
            table.append(
                [
                    f"{name}: {title}",
                    f"{max(jax.tree.leaves(errors)):.0e}",
                    f"{DEVICES * held / sum(a.nbytes for a in arrays):.2f}",
                    " / ".join(str(len(re.findall(COLLECTIVE, p.as_text()))) for p in programs),
                    " / ".join(
                        f"{p.memory_analysis().temp_size_in_bytes / 1e6:.1f}" for p in programs
                    ),
                    f"{seconds['xla'] / seconds['']:.2f}",
                ]
            )
    header = "Step", "Error", "Eighths held", "Collectives", "Temporaries, MB", "Speed"
    report.print_table(header, table)
