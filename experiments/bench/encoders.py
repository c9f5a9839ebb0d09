"""Texts to embeddings with pretrained encoders: many texts, one short text, and a cold start."""

import argparse
import functools
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxnets as jn
from experiments.bench import charts, encoder_peers, report
from experiments.bench.encoder_peers import Form
from experiments.bench.race import Contestant, race, wait_until_idle
from experiments.bench.report import OURS
from experiments.bench.text import run_process
from jaxnets.predictor import usable_cores

# Each value is the model's Hugging Face name and the number of texts that it embeds per turn.
MODELS = {
    "MiniLM-L6": ("sentence-transformers/all-MiniLM-L6-v2", 768),
    "DistilBERT": ("distilbert/distilbert-base-uncased", 256),
    "MPNet": ("sentence-transformers/all-mpnet-base-v2", 64),
}
ONE_TEXT = "The striker scored twice to win the cup final on a rainy night."  # 16 tokens
BATCH_SIZES, ROUNDS = (4, 12, 32), 3
DEFAULTS = Form(32, usable_cores(), 1)  # the batches of sentence-transformers
_OUR_START = "import jaxnets as jn; jn.text.Encoder.load({name!r}, int8=%s).embed({texts})"
COLD_STARTS = {
    OURS: _OUR_START % False,
    f"{OURS}, int8": _OUR_START % True,
    "sentence-transformers": "from sentence_transformers import SentenceTransformer as S; "
    "S({name!r}, local_files_only=True).encode({texts})",
    "ONNX Runtime": """import numpy as np, onnxruntime, tokenizers
session = onnxruntime.InferenceSession({export!r} + ".onnx")
tokenizer = tokenizers.Tokenizer.from_file({export!r} + ".tokenizer.json")
texts = sorted({texts}, key=len)
for i in range(0, len(texts), 4):
    batch = tokenizer.encode_batch(texts[i : i + 4])
    ids, mask = zip(*((own.ids, own.attention_mask) for own in batch))
    session.run(None, dict(x=np.array(ids, np.int32), mask=np.array(mask, bool)))""",
}
Embed = Callable[[Sequence[str]], np.ndarray]


def _mixed(splits: Sequence[Any], count: int) -> list[str]:
    """Returns `count` texts, half news and half article openings, evenly spaced in each set."""
    halves = (split.texts[:: 2 * len(split.texts) // count] for split in splits)
    return [text for pair in zip(*halves, strict=False) for text in pair][:count]


def data_sets(options: argparse.Namespace) -> Any:
    return jn.datasets.ag_news(options.data), jn.datasets.db_pedia()


def texts_for(sets: Any, count: int) -> tuple[list[str], list[str]]:
    """Returns the test texts to time, and training texts on which to find a peer's best form."""
    return _mixed([a.test for a in sets], count), _mixed([a.train for a in sets], count // 2)


def tokenizer_for(name: str, encoder: jn.text.Encoder) -> Any:
    tokenizer = jn.interop.load_tokenizer(name, max_length=encoder.max_length)
    tokenizer.no_padding()
    return tokenizer


def _seconds(embed: Embed, texts: Sequence[str]) -> float:
    wait_until_idle()
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def in_best_form(make: Any, tokenizer: Any, texts: Sequence[str]) -> tuple[str, Embed, Embed]:
    """Finds the batch size and thread layout at which the peer is fastest on these texts.

    Returns a description of them, a function that embeds with them, and one for a single text.
    """
    cores = usable_cores()
    forwards = {split: make(*split) for split in {(cores, 1), (1, cores)}}

    def bound(form: Form) -> Embed:
        forward = forwards[form.threads, form.workers]
        return functools.partial(encoder_peers.embed, forward, tokenizer, form)

    forms = [Form(size, *split) for size in BATCH_SIZES for split in forwards]
    for form in forms[-len(forwards) :]:
        bound(form)(texts[: 2 * form.batch_size])  # warms it up
    seconds = {form: _seconds(bound(form), texts) for form in forms}
    best = min(forms, key=seconds.__getitem__)
    gain = seconds[Form(32, cores, 1)] / seconds[best]
    return f"{best} ({gain:.2f}x)", bound(best), bound(Form(1, cores, 1))


def _race(label: str, options: argparse.Namespace, sets: Any) -> charts.Ratios:
    name, count = MODELS[label]
    texts, trial = texts_for(sets, count)
    entries: dict[str, tuple[bool, Any, Embed, Embed]] = {}
    for int8 in False, True:
        encoder = jn.text.Encoder.load(name, int8=int8)
        embed = functools.partial(encoder.embed, normalize=True, progress=False)
        entries[OURS + ", int8" * int8] = int8, "", embed, embed
    tokenizer = tokenizer_for(name, encoder)
    with tempfile.TemporaryDirectory() as scratch:
        for peer, int8, make in encoder_peers.makers(name, Path(scratch)):
            print(f"{label}: finding the best form of {peer}", file=sys.stderr)
            entries[peer] = int8, *in_best_form(make, tokenizer, trial)
            if not int8:  # in the precision and on the threads that it chooses for itself
                plain = functools.partial(encoder_peers.embed, make(None, 1), tokenizer, DEFAULTS)
                entries[f"{peer.partition(',')[0]}, its defaults"] = False, "", plain, plain

    exact, cosines = entries[OURS][2](texts), {}
    for who, (int8, _, many, one) in entries.items():
        cosines[who] = (many(texts) * exact).sum(-1).mean()
        one([ONE_TEXT])
        if not cosines[who] > (0.8 if int8 else 0.999 if who.endswith("defaults") else 0.9999):
            raise AssertionError(f"{who} disagrees with jaxnets: cosine {cosines[who]:.4f}")
    rounds = options.rounds or ROUNDS
    turns = [{who: _seconds(e[2], texts) for who, e in entries.items()} for _ in range(rounds)]
    bulk = {who: statistics.median(turn[who] for turn in turns) for who in entries}
    single = race(
        {who: Contestant(e[3], [([ONE_TEXT],)]) for who, e in entries.items()}, 5 * rounds
    )

    lengths = [len(encoding) for encoding in tokenizer.encode_batch(texts)]
    print(f"\n{label}: {len(texts)} texts of {min(lengths)} to {max(lengths)} tokens,", end=" ")
    print(f"{sum(lengths):,} in all. In brackets, the time over ours at the same precision.")
    rows, ratios = [], charts.Ratios()
    for who, (int8, form, *_) in sorted(entries.items(), key=lambda entry: entry[1][0]):
        ours, precision = OURS + ", int8" * int8, "int8" if int8 else "float32"
        cells = [f"{len(texts) / bulk[who]:.1f}", f"{single[who] * 1e3:.2f}"]
        for i, (job, times) in enumerate({"many texts": bulk, "one text": single}.items()):
            if who != ours:
                cells[i] += f" ({times[who] / times[ours]:.2f}x)"
                ratios.setdefault(f"{job}, {precision}: {label}", {})[who] = (
                    times[who] / times[ours]
                )
        rows.append([who, *cells, f"{cosines[who]:.4f}", form])
    report.print_table(
        ["", "Texts a second", "One text, ms", "Cosine", "Best form (gain over batches of 32)"],
        rows,
    )
    return ratios


def _cold_starts(labels: list[str], texts: list[str]) -> charts.Ratios:
    """Times fresh processes. ONNX Runtime runs our export of the model."""
    rows, ratios = [], charts.Ratios()
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "texts")).write_text("\0".join(texts), encoding="utf-8")
        inputs = repr([ONE_TEXT]), f"open({str(path)!r}, encoding='utf-8').read().split(chr(0))"
        for label in labels:
            name, export = MODELS[label][0], f"{scratch}/{label}"
            run_process("-m", "jaxnets", "export", name, "--onnx", f"{export}.onnx")  # downloads it
            costs = {}
            for who, code in COLD_STARTS.items():
                if who != "sentence-transformers" or importlib.util.find_spec(
                    "sentence_transformers"
                ):
                    programs = (code.format(name=name, export=export, texts=t) for t in inputs)
                    one, many = (run_process("-c", program)[1] for program in programs)
                    costs[who] = one["seconds"], many["seconds"], many["memory"] / 1e9
                    rows.append([f"{label}, {who}", *(f"{cost:.2f}" for cost in costs[who])])
            for job, i in {"start": 0, "memory": 2}.items():
                ratios[f"{job}: {label}"] = {
                    who: own[i] / costs[OURS][i] for who, own in costs.items() if OURS not in who
                }
    header = ["A whole process", "One text, s", f"{len(texts)} texts, s", "Its peak memory, GB"]
    report.print_table(header, rows)
    return ratios


def main(options: argparse.Namespace) -> None:
    peers = "torch", "transformers", "onnxruntime", "openvino", "ctranslate2"
    report.print_setting("jax", *peers, "sentence-transformers")
    sets = data_sets(options)
    if not (labels := [label for label in MODELS if options.only in label]):
        sys.exit(f"No model's name contains {options.only!r}.")
    starts = _cold_starts(labels, _mixed([data.test for data in sets], 256))
    ratios = {job: row for label in labels for job, row in _race(label, options, sets).items()}
    if ratios:
        rows = [
            [job, min(row, key=row.__getitem__), f"{min(row.values()):.2f}x"]
            for job, row in ratios.items()
        ]
        report.print_table(["", "Fastest peer", "Its time over ours"], rows)
        charts.record(options.out / "encoders.svg", "Texts to embeddings", ratios | starts)
