"""What `jn.Scan` and `jn.remat` save and cost in a transformer's training step."""

import argparse
import statistics
import time
from typing import Any

import jax
import optax

import jaxnets as jn
from experiments.bench import race, report

SIZES = {"small": (128, 4, (8, 64)), "wide": (384, 6, (8, 128))}  # features, heads, batch and time


def step_of(model: jn.Layer, shape: tuple[int, ...]) -> tuple[Any, Any, float]:
    """Returns a compiled step, its arguments, and the seconds to trace and compile it."""
    trainer = jn.Trainer(model, loss=optax.squared_error, optimizer=optax.adamw(1e-3))
    key, x = jax.random.key(0), jax.numpy.asarray(race.normal(shape))
    arguments = jax.block_until_ready((jax.jit(trainer.init)(key), (x, x), key))
    jax.clear_caches()
    start = time.perf_counter()
    step = jax.jit(trainer.step, donate_argnums=0).lower(*arguments).compile()
    return step, arguments, time.perf_counter() - start


def stepping(step: Any, arguments: Any) -> race.Contestant:
    """Each call goes on from the state that the one before gave, as in training."""
    latest = [arguments[0]]

    def advance() -> Any:
        latest[0], scores = step(latest[0], *arguments[1:])
        return scores

    return race.Contestant(advance, [()], jax.block_until_ready)


def gradient_bytes(model: jn.Layer, shape: tuple[int, ...]) -> int:
    def loss(params: Any, x: Any) -> Any:
        return (model.apply(params, x) ** 2).mean()

    types = jax.eval_shape(model.init, jax.random.key(0)), jax.ShapeDtypeStruct(shape, "float32")
    program: Any = jax.jit(jax.grad(loss)).lower(*types).compile()
    return program.memory_analysis().temp_size_in_bytes


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax")
    rounds, rows = options.rounds or 3, dict[str, list[str]]()
    for features, heads, leading in SIZES.values():
        block, shape = jn.TransformerBlock(features, heads, causal=True), (*leading, features)
        stacks = {"unrolled": jn.Sequential(*[block] * 48), "scan": jn.Scan(block, 48)}
        steps = {name: step_of(model, shape) for name, model in stacks.items()}
        steps["remat"] = step_of(jn.remat(stacks["scan"]), shape)
        turns = [[step_of(jn.Scan(block, n), shape)[2] for n in (4, 48)] for _ in range(rounds)]
        shallow, deep = map(statistics.median, zip(*turns, strict=True))
        seconds = race.race({name: stepping(*own[:2]) for name, own in steps.items()}, rounds)
        found = {
            "Compiling 4 layers in a Scan": f"{shallow:.2f} s",
            "Compiling 48 layers in a Scan": f"{deep:.2f} s",
            "Compiling 48 layers unrolled": f"{steps['unrolled'][2]:.2f} s",
            "Step of 48 layers: Scan over unrolled": f"{seconds['scan'] / seconds['unrolled']:.2f}",
            "The same: with remat over without": f"{seconds['remat'] / seconds['scan']:.2f}",
        }
        for name, model in ("unrolled", jn.Sequential(*[block] * 12)), ("Scan", jn.Scan(block, 12)):
            share = gradient_bytes(jn.remat(model), shape) / gradient_bytes(model, shape)
            found[f"Temporaries of 12 layers, {name}: with remat over without"] = f"{share:.2f}"
        for title, figure in found.items():
            rows.setdefault(title, [title]).append(figure)
    header = [
        f"{leading[0]} x {leading[1]} x {features}" for features, _, leading in SIZES.values()
    ]
    report.print_table(["Input", *header], list(rows.values()))
