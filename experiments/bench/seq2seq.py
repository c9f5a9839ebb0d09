"""Greedy decoding with Flan-T5, from prompts to texts, in float32 and int8."""

import argparse
import dataclasses
import functools
import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import jaxnets as jn
from experiments.bench import charts, encoder_peers, report
from experiments.bench.race import Contestant, race
from experiments.bench.report import OURS
from jaxnets.predictor import usable_cores

NAME, ROUNDS = "google/flan-t5-small", 7
Write = Callable[[list[str], int], list[str]]  # takes the prompts and the number of new tokens


class _Encode(torch.nn.Module):  # type: ignore[misc]
    """Returns each decoder block's keys and values for cross attention."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any) -> list[Any]:
        states = self.model.encoder(input_ids=ids, attention_mask=mask)[0]
        layers = (block.layer[1].EncDecAttention for block in self.model.decoder.block)
        return [_by_head(a, project(states)) for a in layers for project in (a.k, a.v)]


class _Step(_Encode):
    """One step of the decoder, with its cache as plain inputs and outputs, which ONNX needs."""

    def forward(self, last: Any, bias: Any, hidden: Any, *cache: Any) -> list[Any]:  # type: ignore[override]
        x, new, past = self.model.shared(last), [], cache[len(cache) // 2 :]
        for i, block in enumerate(self.model.decoder.block):
            first, second, mlp = block.layer
            own, h = first.SelfAttention, first.layer_norm(x)
            new += [
                torch.cat([past[2 * i + j], _by_head(own, f(h))], 2)
                for j, f in enumerate((own.k, own.v))
            ]
            x = x + _attend(own, h, new[-2], new[-1], bias)
            keys, values = cache[2 * i : 2 * i + 2]
            x = mlp(x + _attend(second.EncDecAttention, second.layer_norm(x), keys, values, hidden))
        return [self.model.lm_head(self.model.decoder.final_layer_norm(x)).argmax(-1), *new]


def _by_head(layer: Any, x: Any) -> Any:
    return x.reshape(x.shape[0], -1, layer.n_heads, layer.key_value_proj_dim).transpose(1, 2)


def _attend(layer: Any, x: Any, keys: Any, values: Any, bias: Any) -> Any:
    weights = (_by_head(layer, layer.q(x)) @ keys.transpose(2, 3) + bias).softmax(-1)
    return layer.o((weights @ values).reshape(-1, 1, layer.inner_dim))


def _exported(model: Any, scratch: Path) -> list[str]:
    """Writes the two ONNX files, and returns their paths."""
    ids, paths = torch.ones((2, 5), dtype=torch.int64), [str(scratch / f"{i}.onnx") for i in "ab"]
    cache, step = (
        _Encode(model)(ids, ids),
        (ids[:, :1], torch.ones(1, model.config.num_heads, 1, 6)),
    )
    step += torch.ones(2, 1, 1, 5), *cache, *(a.clone() for a in cache)
    axes = [{0: "rows", 1: "source"}] * 2
    later = [{0: "rows"}, {3: "steps"}, {0: "rows", 3: "source"}]
    later += [{0: "rows", 2: name} for name in ("source", "past") for _ in cache]
    jobs = (_Encode, (ids, ids.tril(3)), axes), (_Step, step, later)
    for path, (kind, arguments, own) in zip(paths, jobs, strict=True):
        named = {f"x{i}": each for i, each in enumerate(own)}
        with warnings.catch_warnings(action="ignore"):
            options = {"input_names": list(named), "dynamic_axes": named, "dynamo": False}
            torch.onnx.export(kind(model).eval(), arguments, path, **options)
    return paths


def _stepping(model: Any, tokenizer: Any, encode: Any, step: Any) -> Write:
    table = model.decoder.block[0].layer[0].SelfAttention.compute_bias(512, 512).numpy()

    def write(prompts: list[str], count: int) -> list[str]:
        ids, mask = tokenizer(prompts, padding=True, return_tensors="np").values()
        context, hidden = encode(ids, mask), np.float32(-1e9 * (1 - mask[:, None, None]))
        tokens, past = [np.zeros((len(ids), 1), np.int64)], [a[:, :, :0] for a in context]
        for i in range(count):
            bias = table[:, :, i : i + 1, : i + 1].copy()
            last, *past = step(tokens[-1], bias, hidden, *context, *past)
            tokens.append(last)
        return tokenizer.batch_decode(np.hstack(tokens), skip_special_tokens=True)

    return write


def _peers(scratch: Path) -> Iterator[tuple[str, Write]]:
    tokenizer, cores = transformers.AutoTokenizer.from_pretrained(NAME), usable_cores()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME).requires_grad_(False)
    model.generation_config.eos_token_id = None

    def pytorch(prompts: list[str], count: int) -> list[str]:
        given = tokenizer(prompts, padding=True, return_tensors="pt")
        ids = model.generate(**given, max_new_tokens=count, eos_token_id=model.config.vocab_size)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    def translate(translator: Any, prompts: list[str], count: int) -> list[str]:
        rows = list(map(tokenizer.convert_ids_to_tokens, tokenizer(prompts)["input_ids"]))
        found = translator.translate_batch(
            rows, beam_size=1, end_token=[], max_decoding_length=count, min_decoding_length=0
        )
        if {len(own.hypotheses[0]) for own in found} != {count}:
            raise AssertionError(f"CTranslate2 did not write {count} tokens")
        ids = [tokenizer.convert_tokens_to_ids(own.hypotheses[0]) for own in found]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    yield "PyTorch, float32", pytorch
    eager = type(model).from_pretrained(NAME, attn_implementation="eager").requires_grad_(False)
    paths = _exported(eager, scratch)
    programs = (encoder_peers.in_onnx_runtime(a, cores, 1, every_output=True) for a in paths)
    yield "ONNX Runtime, float32", _stepping(model, tokenizer, *programs)
    if importlib.util.find_spec("openvino"):
        programs = (encoder_peers.in_openvino(a, "f32", cores, 1, every_output=True) for a in paths)
        yield "OpenVINO, float32", _stepping(model, tokenizer, *programs)
    if importlib.util.find_spec("ctranslate2"):
        import ctranslate2

        folder = ctranslate2.converters.TransformersConverter(NAME).convert(f"{scratch}/converted")
        for kind in "float32", "int8":
            translator = ctranslate2.Translator(folder, compute_type=kind, intra_threads=cores)
            yield f"CTranslate2, {kind}", functools.partial(translate, translator)


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "torch", "transformers", "onnxruntime", "openvino", "ctranslate2")
    writers = dict[str, Write]()
    for kind in "float32", "int8":
        generator = jn.text.Generator.load(NAME, int8=kind == "int8")
        writers[f"{OURS}, {kind}"] = dataclasses.replace(generator, end=()).generate
    with tempfile.TemporaryDirectory() as scratch:
        writers |= _peers(Path(scratch))
    texts = jn.datasets.ag_news(options.data).test.texts
    short = [
        f"Translate to German: {' '.join(text.split()[: 10 + i])}"
        for i, text in enumerate(texts[:8])
    ]
    jobs = {
        "a short prompt, 64 tokens": (short[:1], 64),
        "the same, 8 tokens": (short[:1], 8),
        "an article, 64 tokens": (
            [f"Summarize: {' '.join(' '.join(texts[:20]).split()[:250])}"],
            64,
        ),
        "8 prompts, 64 tokens": (short, 64),
    }
    cells, ratios = (
        {who: [who] for who in sorted(writers, key=lambda a: "int8" in a)},
        charts.Ratios(),
    )
    for job, arguments in jobs.items():
        written = {who: write(*arguments) for who, write in writers.items()}
        for who in writers:
            if who.endswith("float32") and written[who] != written["PyTorch, float32"]:
                raise AssertionError(f"{who} wrote another text than transformers, for {job}")
        entries: Any = {who: Contestant(write, [arguments]) for who, write in writers.items()}
        times = race(entries, options.rounds or ROUNDS)
        for who, row in cells.items():
            library, kind = who.split(", ")
            ratio = times[who] / times[f"{OURS}, {kind}"]
            row.append(f"{len(arguments[0]) * arguments[1] / times[who]:.0f}")
            if library != OURS:
                row[-1] += f" ({ratio:.2f}x)"
                ratios.setdefault(f"{job}, {kind}: Flan-T5-small", {})[library] = ratio
    print(
        "New tokens a second. In float32, every greedy text is identical to that of transformers."
    )
    report.print_table(["", *jobs], list(cells.values()))
    charts.record(options.out / "seq2seq.svg", "Flan-T5", ratios)
