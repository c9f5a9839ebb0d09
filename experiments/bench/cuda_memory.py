"""Compiles large jobs for H100s, with no GPU, and reports the compiler's own counts of memory.

`python -m experiments.bench.cuda_memory` needs JAX's CUDA plugin, as `cuda_compile` does.
"""

import argparse
import collections
import dataclasses
import functools
import json
import math
import operator
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

import jaxnets as jn
from experiments.bench import report
from experiments.bench.cuda_compile import compiling_for
from jaxnets.layers._int8 import Int8Dense, Int8Embedding
from jaxnets.predictor._decoding import Decoder, Rules, repeat
from jaxnets.predictor._program import Program
from jaxnets.predictor._sampling import Sampling
from jaxnets.text import _running
from jaxnets.text._batching.buckets import Sequences
from jaxnets_kernels import Stored, Weights, with_precision
from jaxnets_kernels.rewrite.known import Known


def llama_8b(stack: Callable[..., jn.Layer] = jn.TransformerEncoder, layers: int = 32) -> jn.Layer:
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
    body = jn.Sequential(stack(block, layers), *[jn.RMSNorm(4096)] * (stack is jn.Scan))
    return jn.LanguageModel(jn.Embedding(128256, 4096), body, jn.Dense(4096, 128256, bias=False))


def modernbert_base(width: int = 768, layers: int = 22) -> jn.Layer:
    block = jn.TransformerBlock(width, 12, width * 3 // 2, gated=True, bias=False, rotary=True)
    local = dataclasses.replace(block, window=65)
    encoder = jn.TransformerEncoder((block, local, local), layers)
    return jn.Sequential(
        jn.Embedding(50368, width), jn.LayerNorm(width), encoder, jn.GlobalAvgPool1D()
    )


def counts(program: Any) -> dict[str, float]:
    """Returns the bytes of one device."""
    memory = program.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {"kept": kept, "temporaries": memory.temp_size_in_bytes}


def for_a_card(function: Any, *types: Any, donated: Any = ()) -> Any:
    """Returns a function of arrays like `types`, lowered for one H100."""
    with compiling_for("sm_90") as card:
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=card), types)
        return (
            jax.jit(function, donate_argnums=donated)
            .trace(*types)
            .lower(lowering_platforms=("cuda",))
        )


def products(lowered: Any) -> dict[str, float]:
    """Counts the operations of a program's products, by their dtype and times their loops' lengths.

    XLA's own count takes a loop's body once. What a condition may skip is counted as `"if needed"`.
    """
    module, found = lowered.compiler_ir(), collections.Counter[str]()
    functions = {own.name.value: own for own in module.body if hasattr(own, "arguments")}

    def visit(operation: Any, times: int, kind: str) -> None:
        if (name := operation.name) == "stablehlo.dot_general":
            left, axes = (
                operation.operands[0].type,
                str(operation.attributes["dot_dimension_numbers"]),
            )
            summed = json.loads(re.findall(r"lhs_contracting_dimensions = (\[.*?\])", axes)[0])
            depth = math.prod(left.shape[axis] for axis in summed)
            found[kind or str(left.element_type)] += (
                2 * times * depth * math.prod(operation.result.type.shape)
            )
        elif name == "func.call":
            visit(functions[operation.attributes["callee"].value].operation, times, kind)
        elif name == "stablehlo.while":  # a scan's condition holds only its length
            condition = "".join(map(str, operation.regions[0].blocks[0]))
            times *= int(re.findall(r"constant dense<(\d+)>", condition)[0])
        for region in operation.regions:
            for inner in region.blocks[0]:
                visit(inner.operation, times, "if needed" if name == "stablehlo.case" else kind)

    visit(functions["main"].operation, 1, "")
    return dict(found)


def attention(steps: int, window: int | None = None) -> dict[str, float]:
    """The gradient for 8 heads of 64 in float32. Arithmetic is over that with no window."""

    def loss(*three: Any) -> Any:
        return (jn.kernels.attention(*three, window=window) ** 2).sum()

    lowered = for_a_card(
        jax.grad(loss, (0, 1, 2)), *[jax.ShapeDtypeStruct((1, steps, 8, 64), "f")] * 3
    )
    full = 7 * 2 * steps**2 * 8 * 64  # two products forward, and five backward
    return counts(lowered.compile()) | {"arithmetic": sum(products(lowered).values()) / full}


def fused_loss(weight: str) -> dict[str, float]:
    """16,384 x 1,024 x 151,936, with `x` in bfloat16. Arithmetic is over that of three products."""
    rows, features, classes = 16384, 1024, 151936
    types = ((rows, features), "bfloat16"), ((features, classes), weight), ((rows,), "int32")
    mean = jax.value_and_grad(lambda *given: jn.kernels.linear_cross_entropy(*given).mean(), (0, 1))
    lowered = for_a_card(mean, *(jax.ShapeDtypeStruct(*own) for own in types))
    program, found = lowered.compile(), products(lowered)
    assert found.keys() == {"bf16", "if needed"}, found
    assert "mosaic_gpu" in program.as_text()
    return counts(program) | {"arithmetic": found["bf16"] / (6 * rows * features * classes)}


def prepared(
    function: Any, params: Any, precision: str, *types: Any, around: Any = operator.call
) -> Any:
    """Compiles `function(params, *arguments)` as `Encoder` and `Generator` do, with no arrays.

    Like theirs, its parameters keep their own dtypes, and the model sees floats as float32.
    """

    def stage(params: Any) -> Any:
        stored = jax.tree.map(
            lambda a: Stored.copy_of(a, a.dtype if a.dtype == "int8" else "f"), params
        )
        traced = Program(function, Weights(stored), precision).trace(*types)
        with mock.patch.object(Known, "is_traced", False):  # the weights stand for known ones
            staged.append(traced.stage(None))
        return staged[0].arrays

    staged: list[Any] = []
    with compiling_for("sm_90"):
        arrays = jax.eval_shape(stage, params)

    def run(arrays: Any, *arguments: Any) -> Any:
        return around(functools.partial(staged[0].run, arrays), *arguments)

    return for_a_card(
        run, arrays, *types, donated=() if around is operator.call else len(types)
    ).compile()


def long_text() -> dict[str, float]:
    """255 texts of 10 to 60 tokens and one of 8,192, in float32: the batch that needs the most."""
    model, lengths = modernbert_base(), np.array([8192, *(10 + np.arange(255) % 51)])
    texts = Sequences(np.zeros(lengths.sum(), np.int32), np.append(0, lengths.cumsum()), 8192)
    params = jax.eval_shape(lambda: model.init(jax.random.key(0)))

    def embed(params: Any, batch: Any) -> Any:
        return model.apply(params, batch[0], mask=batch[1])

    batches = texts.batches(*_running.budget(None))
    found = [counts(prepared(embed, params, "float32", batch[1:])) for batch in batches]
    return max(found, key=lambda own: sum(own.values()))


def _in_int8(layer: jn.Layer, *arrays: Any) -> Any:
    """Gives the layers that `jn.quantize` would, which needs real arrays."""
    if isinstance(layer, jn.Dense):
        layer = Int8Dense(layer.inputs, layer.outputs, input_bits=16)
    elif isinstance(layer, jn.Embedding):
        layer = Int8Embedding(layer.vocabulary, layer.features, standardized=True)
    return layer, *arrays


def decoding(weights: str, precision: str, layers: int = 32) -> dict[str, float]:
    """`Generator`'s loop, for one text with room for 8,192 tokens."""
    model = llama_8b(layers=layers)
    params = jax.eval_shape(lambda: jn.astype(model.init(jax.random.key(0)), "bfloat16"))
    if weights == "int8":
        model = jn.replace(model, params, at="*", by=_in_int8).model
        params = jax.eval_shape(lambda: model.init(jax.random.key(0)))
    decoder, tokens = Decoder(model, True), jax.ShapeDtypeStruct((1, 1), "int32")
    rules = Rules(Sampling.checked(None, None, None, None), np.zeros(1, np.int32), np.int32(1))
    with compiling_for("sm_90"):
        carry = jax.eval_shape(
            lambda params: with_precision(precision, lambda: decoder.start((params, {}), 1, 8192)),
            params,
        )

    def step(params: Any, *arguments: Any) -> Any:
        return decoder.step((params, {}), *arguments)

    program = prepared(
        step, params, precision, rules, tokens, None, carry, around=functools.partial(repeat, 64)
    )
    held = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves((params, carry)))
    found = counts(program)
    return found | {
        "over weights and cache": sum(found.values()) / held,
        "copies": len(weight_copies(program, params)),
    }


def weight_copies(program: Any, params: Any) -> list[str]:
    """Returns the instructions, outside fusions, that write an array of a matrix's size."""
    sizes = {a.size for a in jax.tree.leaves(params) if a.ndim == 2}
    bodies = [
        body
        for body in program.as_text().split("\n\n")
        if not re.match(r"%(fused|gemm|wrapped|triton)", body)
    ]
    written = re.findall(
        r"%(\S+) = \(?\w+\[([\d,]+)\]\S* (?:fusion|copy|transpose|convert)\(", "".join(bodies)
    )
    return [name for name, shape in written if math.prod(json.loads(f"[{shape}]")) in sizes]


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


JOBS: dict[str, Callable[[], dict[str, float]]] = {
    "Attention's gradient, 16,384 steps": functools.partial(attention, 16384),
    "Attention's gradient, 32,768 steps": functools.partial(attention, 32768),
    "Attention's gradient, 16,384 steps, window of 128": functools.partial(attention, 16384, 128),
    "ModernBERT-base on one long text among short ones": long_text,
    "The fused loss and its gradients, bfloat16 weight": functools.partial(fused_loss, "bfloat16"),
    "The fused loss and its gradients, float32 weight": functools.partial(fused_loss, "float32"),
    "Decoding Llama 8B, bfloat16": functools.partial(decoding, "bfloat16", "bfloat16"),
    "Decoding Llama 8B, bfloat16 weights in float32 products": functools.partial(
        decoding, "bfloat16", "float32"
    ),
    "Decoding Llama 8B, int8": functools.partial(decoding, "int8", "float32"),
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
    rows = []
    for name, own in found.items():
        sizes = [f"{own.pop(part) / 1e9:.2f}" for part in ("kept", "temporaries")]
        rows.append([name, *sizes, ", ".join(f"{what} {n:.3g}" for what, n in own.items())])
    report.print_table(["GB on a card", "Arguments and results", "Temporaries", "Also"], rows)


if __name__ == "__main__":
    main()
