"""The parts of the report that run large models with random weights, and give their peak memory.

A process's peak cannot be reset, so each part has its rows from the smallest to the largest.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers

import jaxnets as jn
from experiments.bench.cuda_memory import modernbert_base
from experiments.gpu_report.checks import ON_GPU
from experiments.gpu_report.rows import Row, print_rows
from jaxnets.text._batching.buckets import Sequences
from jaxnets.text._running import Runner

WIDTH, LAYERS, WORDS, STEPS = (2048, 4, 32000, 4096) if ON_GPU else (128, 1, 600, 520)
BLOCK = jn.TransformerBlock(
    WIDTH, WIDTH // 64, 4 * WIDTH, causal=True, rms_norm=True, gated=True, bias=False, rotary=True
)
LANGUAGE_MODEL = jn.LanguageModel(
    jn.Embedding(WORDS, WIDTH, init_scale=0.02), jn.TransformerEncoder(BLOCK, LAYERS)
)


def _params(model: jn.Layer, dtype: str) -> Any:
    """Fills the weights from one array on the host, so that they are no part of the card's peak."""
    noise = (0.02 * np.random.default_rng(0).standard_normal(1_000_003)).astype(dtype)
    types = jax.eval_shape(model.init, jax.random.key(0))
    return jax.tree.map(lambda a: np.resize(noise if a.ndim > 1 else noise + 1, a.shape), types)


def _measured(run: Callable[[], Any], tokens: int) -> tuple[Any, list[str]]:
    """Returns the result of a second call, and a row's cells."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)
    peak = max((a.memory_stats() or {}).get("peak_bytes_in_use", 0) for a in jax.local_devices())
    cells = f"{seconds[0]:.1f}", f"{tokens / seconds[1]:,.0f}", f"{peak / 1e9:.2f}" * bool(peak)
    return result, list(cells)


def _print(*rows: Row) -> None:
    print_rows(["", "Seconds, with compiling", "Tokens a second", "Peak GB on a card"], rows)


def _encode(longest: int) -> list[str]:
    """The texts run as `Encoder` runs them, and the last is compared with the CPU's result."""
    model = modernbert_base(*() if ON_GPU else (48, 3))
    params, lengths = _params(model, "float32"), np.array([longest, *(10 + np.arange(255) % 51)])
    ids = np.random.default_rng(0).integers(0, WORDS, lengths.sum(), np.int32)
    runner = Runner(jn.Checkpoint(model, params), "float32", 0)
    texts = Sequences(ids, np.append(0, lengths.cumsum()), longest)
    batches, cells = _measured(lambda: list(runner(texts)), lengths.sum())
    found = {row: vector for batch in batches for row, vector in zip(*batch, strict=True)}
    with jax.default_device(jax.devices("cpu")[0]):
        alone = jax.jit(model.apply)(params, ids[-lengths[-1] :])
    np.testing.assert_allclose(found[255], alone, atol=1e-3)
    np.testing.assert_array_equal(np.isfinite(found[0]), True)
    return cells


def long_text() -> None:
    _print(("ModernBERT-base, 255 short texts and a long one", lambda: _encode(2 * STEPS)))


def _decode(form: str) -> list[str]:
    checkpoint = jn.Checkpoint(LANGUAGE_MODEL, _params(LANGUAGE_MODEL, "bfloat16"))
    with jax.default_device(jax.devices("cpu")[0]):
        model, params, state = jn.quantize(*checkpoint) if form == "int8" else checkpoint
    words = tokenizers.models.WordLevel({str(i): i for i in range(WORDS)}, "0")
    precision = "float32" if form == "int8" else form
    generator = jn.text.Generator(
        model, params, state, tokenizers.Tokenizer(words), precision=precision
    )
    text, cells = _measured(lambda: generator.generate("1", max_tokens=256), 256)
    if (count := len(text.split())) != 256:
        raise AssertionError(f"it wrote {count} tokens of 256")
    return cells


def decoding() -> None:
    _print(*((form, functools.partial(_decode, form)) for form in ("int8", "bfloat16")))


def _train(cards: int) -> list[str]:
    """Takes steps on one batch, which must lower the loss."""
    trainer = jn.Trainer(
        jn.remat(LANGUAGE_MODEL),
        loss=jn.kernels.linear_cross_entropy,
        optimizer=optax.adamw(1e-4),
        precision="bfloat16",
        sharding="fsdp" if cards > 1 else None,
    )
    key, step = jax.random.key(0), jax.jit(trainer.step, donate_argnums=0)
    ids = np.random.default_rng(0).integers(0, WORDS, (2 * cards, STEPS + 1), np.int32)
    train_state, losses = jax.jit(trainer.init)(key), []

    def run() -> Any:
        nonlocal train_state
        train_state, scores = step(train_state, (ids[:, :-1], ids[:, 1:]), key)
        losses.append(scores["loss"])
        return train_state

    _, cells = _measured(run, len(ids) * STEPS)
    if not jnp.less(*losses[::-1]):
        raise AssertionError(f"the loss went from {losses[0]} to {losses[1]}")
    return cells


def training() -> None:
    """A sharded step comes first, since each card then holds less."""
    count = jax.local_device_count()
    rows = ({f"FSDP on {count} cards": count} if count > 1 else {}) | {"One card": 1}
    _print(*((name, functools.partial(_train, own)) for name, own in rows.items()))
