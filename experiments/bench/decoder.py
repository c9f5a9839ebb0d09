"""Language models: generating text, a training step, and the memory that the fused ops save."""

import argparse
import dataclasses
import functools
import importlib.util
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
import transformers
from torch.nn import functional

import jaxnets as jn
from experiments.bench import charts, llama_cpp, report
from experiments.bench.race import Contestant, in_jax, normal, race
from experiments.bench.report import OURS
from experiments.bench.text import run_command
from jaxnets.predictor import usable_cores

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# Each value is (vocabulary, features, heads, layers, batch). A sequence has 256 tokens.
TRAINED = {"width 128": (256, 128, 4, 4, 12), "width 384": (50_257, 384, 6, 2, 4)}
NEW_TOKENS, ROUNDS = 64, 5
KINDS, DEFAULTS = ("float32", "int8"), "its defaults"
PROMPT = "The best way to learn a language is"
_OUR_START = """import jaxnets as jn
for text in jn.text.Generator.load({name!r}, int8={int8}).stream({prompt!r}, {tokens}):
    print(text, end="", flush=True)"""
_TRANSFORMERS_START = """import transformers
write = transformers.pipeline("text-generation", {name!r}, dtype="float32")
streamer = transformers.TextStreamer(write.tokenizer, skip_prompt=True)
write({prompt!r}, max_new_tokens={tokens}, do_sample=False, streamer=streamer)"""
Write = Callable[[list[str]], list[str]]  # maps prompts to continuations of `NEW_TOKENS` tokens


def _transformers(name: str, dtype: str) -> Write:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.generation_config.eos_token_id = None

    def write(prompts: list[str]) -> list[str]:
        given = tokenizer(prompts, padding=True, return_tensors="pt")
        settings = {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.pad_token_id}
        ids = model.generate(**given, do_sample=False, **settings)[:, -NEW_TOKENS:]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return write


def _ctranslate2(generator: Any, tokenizer: Any, prompts: list[str]) -> list[str]:
    """Leaves the prompt out of the result, since only then does CTranslate2 read it in one pass."""
    results = generator.generate_batch(
        [each.tokens for each in tokenizer.encode_batch(prompts)],
        max_length=NEW_TOKENS,
        end_token=[],
        include_prompt_in_result=False,
    )
    if {len(result.sequences_ids[0]) for result in results} != {NEW_TOKENS}:
        raise AssertionError(f"CTranslate2 did not write {NEW_TOKENS} tokens")
    return tokenizer.decode_batch([result.sequences_ids[0] for result in results])


def _perplexity(generator: jn.text.Generator, rows: np.ndarray) -> float:
    @jax.jit
    def loss(params: Any, ids: Any) -> Any:
        return jn.kernels.cross_entropy(generator.model.apply(params, ids[:-1]), ids[1:]).mean()

    return math.exp(np.mean([loss(generator.params, row) for row in rows]))


def _writers(name: str, text: str, scratch: Path) -> tuple[dict[str, Write], dict[str, float], Any]:
    """Returns the contestants in this process, their perplexities on `text`, and our generator."""
    writers, perplexities = dict[str, Any](), dict[str, float]()
    if has_ctranslate2 := importlib.util.find_spec("ctranslate2"):
        import ctranslate2

        folder = ctranslate2.converters.TransformersConverter(name).convert(f"{scratch}/model")
    for kind in reversed(KINDS):
        ours = dataclasses.replace(jn.text.Generator.load(name, int8=kind == "int8"), end=())
        writers[f"{OURS}, {kind}"] = functools.partial(ours.generate, max_tokens=NEW_TOKENS)
        scored = ours.tokenizer.encode(text)
        rows, tokens = (np.reshape(a[:4096], (16, 256)) for a in (scored.ids, scored.tokens))
        perplexities[f"{OURS}, {kind}"] = _perplexity(ours, rows)
        if has_ctranslate2:
            peer = ctranslate2.Generator(folder, compute_type=kind, intra_threads=usable_cores())
            writers[f"CTranslate2, {kind}"] = functools.partial(_ctranslate2, peer, ours.tokenizer)
            scores = [own.log_probs for own in peer.score_batch(tokens.tolist(), max_batch_size=1)]
            perplexities[f"CTranslate2, {kind}"] = math.exp(-np.mean(scores))
    writers["transformers, float32"] = _transformers(name, "float32")
    writers[f"transformers, {DEFAULTS}"] = _transformers(name, "auto")  # as the model is stored
    return writers, perplexities, ours


def _generation(label: str, texts: Sequence[str], rounds: int, gguf: Path | None) -> charts.Ratios:
    text = "\n".join(texts[:200])
    with tempfile.TemporaryDirectory() as scratch:
        writers, perplexities, ours = _writers(MODELS[label], text, Path(scratch))
    if gguf:
        built_for = llama_cpp.check(gguf, PROMPT, 12, ours.generate(PROMPT, 12))
        print(f"\nllama.cpp is built with {built_for}.")

    openings = [" ".join(text.split()[: 6 + i]) for i, text in enumerate(texts[:8])]
    article = ours.tokenizer.decode(ours.tokenizer.encode(text).ids[:400])
    jobs = {"one short prompt": openings[:1], "400 tokens": [article], "8 prompts": openings}
    cells, ratios = dict[str, list[str]](), charts.Ratios()
    for job, prompts in jobs.items():
        print(f"{label}: {job}", file=sys.stderr)
        written = {who: write(prompts) for who, write in writers.items()}
        if written[f"{OURS}, float32"] != written["transformers, float32"]:
            raise AssertionError(f"{label}'s greedy text is not that of transformers, for {job}")
        entries: dict[str, Any] = {who: Contestant(f, [(prompts,)]) for who, f in writers.items()}
        lengths = [len(encoding.ids) for encoding in ours.tokenizer.encode_batch(prompts)]
        for kind in KINDS:
            if gguf:
                form, peer = llama_cpp.in_best_form(gguf, kind, lengths, NEW_TOKENS)
                entries[f"llama.cpp, {kind}"] = peer
                print(f"llama.cpp's best form for {job}, beside {kind}: {form}")
        times = race(entries, rounds)
        for who in sorted(times, key=lambda who: (who.endswith("int8"), OURS not in who)):
            (library, kind), rate = who.split(", "), len(prompts) * NEW_TOKENS / times[who]
            kind = "float32" if kind == DEFAULTS else kind
            ratio = times[who] / times[f"{OURS}, {kind}"]
            cells.setdefault(who, [who]).append(
                f"{rate:.1f}" + f" ({ratio:.2f}x)" * (library != OURS)
            )
            if library != OURS:
                ratios.setdefault(f"{job}, {kind}: {label}", {})[who.removesuffix(f", {kind}")] = (
                    ratio
                )
    for who, row in cells.items():
        exact, own = perplexities[f"{OURS}, float32"], perplexities.get(who)
        row.append("" if own is None else f"{own:.2f} ({own / exact - 1:+.1%})")
    print(f"\n{label}: new tokens a second. Greedy text is identical to that of transformers.")
    report.print_table(["", *jobs, "Perplexity"], list(cells.values()))
    return ratios


def _whole_process(command: Sequence[str], cache: str = "0") -> list[float]:
    """Returns the seconds until a command first prints and until it ends, and its peak GB."""
    as_users_run = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
    _, figures = run_command(command, as_users_run | {"JAXNETS_CACHE": cache})
    return [figures["first_output"], figures["seconds"], figures["memory"] / 1e9]


def _starts(label: str, rounds: int, gguf: Path | None) -> charts.Ratios:
    """Times fresh processes in turns. Ours run with an empty compile cache, and then again."""
    settings = {"name": MODELS[label], "prompt": PROMPT, "tokens": NEW_TOKENS}
    jn.text.Generator.load(MODELS[label])  # downloads it
    peers = {"transformers": [sys.executable, "-c", _TRANSFORMERS_START.format(**settings)]}
    if gguf:
        for form in "F16", "Q8_0":
            peers[f"llama.cpp, {form}"] = llama_cpp.completion(gguf, form, PROMPT, NEW_TOKENS)
    runs: dict[str, list[list[float]]] = {}
    for _ in range(rounds):
        for kind in KINDS:
            command = [sys.executable, "-c", _OUR_START.format(int8=kind == "int8", **settings)]
            with tempfile.TemporaryDirectory() as cache:
                for when in "first time", "after that":
                    runs.setdefault(f"{OURS}, {kind}, {when}", []).append(
                        _whole_process(command, cache)
                    )
        for who, command in peers.items():
            runs.setdefault(who, []).append(_whole_process(command))
    found = {who: list(map(statistics.median, zip(*own, strict=True))) for who, own in runs.items()}
    rows = [[who, *(f"{figure:.2f}" for figure in own)] for who, own in found.items()]
    columns = "First token, s", f"{NEW_TOKENS} tokens, s", "Peak memory, GB"
    report.print_table([f"{label}, a whole process", *columns], rows)
    ours = found[f"{OURS}, float32, first time"]
    unquantized = [who for who in peers if "Q8_0" not in who]
    return {
        f"{job}: {label}": {who: found[who][i] / ours[i] for who in unquantized}
        for job, i in {"start": 0, "memory": 2}.items()
    }


def converted(label: str, folder: Path) -> Path | None:
    """Writes llama.cpp's files to `folder` and returns it, or says why that peer is left out."""
    if reason := llama_cpp.why_unavailable(MODELS[label]):
        print(f"{label} is not run in llama.cpp: {reason}.", file=sys.stderr)
        return None
    llama_cpp.convert(MODELS[label], folder)
    return folder


def _torch_loss(params: Any, heads: int, x: Any, y: Any) -> Any:
    """Computes the loss of the model in `_training`, in PyTorch and in the style of nanoGPT."""

    def dense(own: Any, h: Any) -> Any:
        return functional.linear(h, own["weight"], own["bias"])

    def norm(own: Any, h: Any) -> Any:
        return functional.layer_norm(h, h.shape[-1:], own["scale"], own["bias"])

    table, (positions, (*blocks, last)) = params["table"], params["body"]
    h = functional.embedding(x, table) + positions["table"]
    for block in blocks:
        joined = dense(block["qkv"], norm(block["0_norm"], h))
        q, k, v = joined.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + dense(block["1_attention"]["4_output"], mixed.transpose(1, 2).flatten(2))
        inner = dense(block["4_mlp"]["0"], norm(block["3_norm"], h))
        h = h + dense(block["4_mlp"]["3"], functional.gelu(inner))
    logits = functional.linear(norm(last, h), table)
    return functional.cross_entropy(logits.flatten(0, 1), y.flatten())


def _torch_step(params: Any, heads: int, autocast: bool) -> Callable[[Any, Any], float]:
    """Builds PyTorch's training step, with one query-key-value matmul and a fused optimiser."""
    params = jax.tree.map(np.asarray, params)
    *blocks, last = params["body"]["1"].values()
    for block in blocks:
        three = (block["1_attention"].pop(name) for name in ("0_query", "1_key", "2_value"))
        block["qkv"] = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *three)
    own = jax.tree.map_with_path(
        lambda path, a: torch.tensor(
            (a.T if path[-1].key == "weight" else a).copy()
        ).requires_grad_(),
        params["embedding"] | {"body": (params["body"]["0"], (*blocks, last))},
    )
    optimizer = torch.optim.AdamW(jax.tree.leaves(own), 1e-3, weight_decay=1e-4, fused=True)

    def step(x: Any, y: Any) -> float:
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss = _torch_loss(own, heads, torch.from_numpy(x), torch.from_numpy(y))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def training_steps(label: str, precision: str) -> dict[str, Contestant]:
    """Returns our step and PyTorch's, from the same parameters and on the same batch."""
    vocabulary, features, heads, layers, batch = TRAINED[label]
    blocks = jn.TransformerEncoder(jn.TransformerBlock(features, heads, causal=True), layers)
    body = jn.Sequential(jn.LearnedPositions(256, features, init_scale=0.02), blocks)
    model = jn.LanguageModel(jn.Embedding(vocabulary, features, init_scale=0.02), body)
    options: Any = {"optimizer": optax.adamw(1e-3), "precision": precision}
    trainer = jn.Trainer(model, loss=jn.kernels.linear_cross_entropy, **options)
    key, advance = jax.random.key(0), jax.jit(trainer.step, donate_argnums=0)
    train_state = jax.jit(trainer.init)(key)

    def ours(x: Any, y: Any) -> float:
        nonlocal train_state
        train_state, scores = advance(train_state, (x, y), key)
        return float(scores["loss"])

    steps = {OURS: ours, "PyTorch": _torch_step(train_state.params, heads, precision == "bfloat16")}
    x, y = np.random.default_rng(0).integers(0, vocabulary, (2, batch, 256))
    return {who: Contestant(step, [(x, y)]) for who, step in steps.items()}


def check_losses(steps: dict[str, Any], tolerance: float) -> None:
    losses = [[step.function(*step.inputs[0]) for _ in range(3)] for step in steps.values()]
    if not np.allclose(losses, losses[0], rtol=tolerance):
        raise AssertionError(f"the losses of the first steps differ: {losses}")


def _temporaries(function: Any, *arrays: Any) -> str:
    memory: Any = jax.jit(function).lower(*arrays).compile().memory_analysis()
    return f"{memory.temp_size_in_bytes / 1e6:,.0f}"


def _memory(rounds: int) -> None:
    x, weight = normal((4096, 256)), normal((256, 50_000), 1) / 16
    labels, kernels = np.random.default_rng(2).integers(0, 50_000, 4096), jn.kernels
    losses = {
        "linear_cross_entropy": lambda x, w: kernels.linear_cross_entropy(x, w, labels).mean(),
        "cross_entropy(x @ weight)": lambda x, w: kernels.cross_entropy(x @ w, labels).mean(),
    }
    both = {name: jax.value_and_grad(loss, (0, 1)) for name, loss in losses.items()}
    times = race({name: in_jax(f, x, weight) for name, f in both.items()}, rounds)
    rows = [
        [name, f"{times[name] * 1e3:,.0f}", _temporaries(f, x, weight)] for name, f in both.items()
    ]
    report.print_table(["4,096 x 256 x 50,000, with gradients", "ms", "Temporaries, MB"], rows)

    layer = jn.MultiHeadAttention(256, 4, causal=True, rotary=True, kv_heads=2)
    gradient = jax.grad(lambda params, x: layer.apply(params, x).sum())
    params = layer.init(jax.random.key(0))
    rows = [
        [f"{n:,}", _temporaries(gradient, params, normal((n, 256)))] for n in (4096, 8192, 16_384)
    ]
    report.print_table(["Tokens in attention's gradient, at width 256", "Temporaries, MB"], rows)


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "torch", "transformers", "ctranslate2")
    of_models = [f"{label} {job}" for label in MODELS for job in ("start", "generation")]
    parts = [part for part in (*of_models, *TRAINED, "memory") if options.only in part]
    if not parts:
        sys.exit(f"No part's name contains {options.only!r}.")
    rounds, ratios = options.rounds or ROUNDS, charts.Ratios()
    for label in (label for label in MODELS if any(label in part for part in parts)):
        with tempfile.TemporaryDirectory() as scratch:
            gguf = converted(label, Path(scratch))
            if f"{label} start" in parts:
                ratios |= _starts(label, options.rounds or 3, gguf)
            if f"{label} generation" in parts:
                texts = jn.datasets.ag_news(options.data).test.texts
                ratios |= _generation(label, texts, rounds, gguf)
    rows = []
    for label in (part for part in parts if part in TRAINED):
        steps: Any = training_steps(label, "float32")
        check_losses(steps, 1e-3)
        ours, peer = race(steps, 2 * rounds).values()
        ratios[f"training: {label}"] = {"PyTorch": peer / ours}
        rows.append([label, f"{ours * 1e3:.0f}", f"{peer * 1e3:.0f} ({peer / ours:.2f}x)"])
    if rows:
        report.print_table(["A training step with AdamW, ms", OURS, "PyTorch"], rows)
    if "memory" in parts:
        _memory(rounds)
    if ratios:
        charts.record(options.out / "decoder.svg", "Language models", ratios)
