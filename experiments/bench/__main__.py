"""Times jaxnets beside its peers. Run nothing else meanwhile."""

if __name__ == "__main__":
    import experiments.startup  # noqa: F401 - Ctrl-C during the imports gives no traceback

import argparse
import importlib
import os
import sys
from pathlib import Path

BENCHMARKS = {
    "softmax": "the softmax family, cross-entropy and layer norm, beside XLA and PyTorch",
    "reduce": "sums and other reductions, beside XLA, PyTorch and NumPy",
    "attention": "attention with and without a causal mask, beside XLA and PyTorch",
    "rnn": "LSTM and GRU, beside PyTorch and Flax",
    "convolution": "whole convolutional networks, beside PyTorch and ONNX Runtime",
    "inference": "Predictor on small dense networks, beside ONNX Runtime and others",
    "accelerate": "plain jnp and Flax, with and without jn.accelerate, beside the built-in layers",
    "fortran": "an exported Fortran module, beside loops that go row by row",
    "training": "the steps of a transformer on AG News, beside PyTorch and Flax",
    "encoders": "texts to embeddings, beside PyTorch, ONNX Runtime, OpenVINO and CTranslate2",
    "decoder": "generating text and training language models, beside CTranslate2 and PyTorch",
    "seq2seq": "decoding with Flan-T5, beside CTranslate2, ONNX Runtime, OpenVINO and PyTorch",
    "vision": "pretrained ViT and ResNet-50, beside PyTorch, ONNX Runtime and OpenVINO",
    "bfloat16": "embedding, training and prompts in bfloat16, beside float32 and the peers in it",
    "short_runs": "fine-tuning MiniLM, and 140 steps of a transformer, beside PyTorch",
    "text": "the bag classifier on AG News, beside fastText and scikit-learn",
    "classifiers": "bag, embed and bert on real tasks, beside fastText, an SVM and others",
    "pairs": "bag, embed and bert on pairs and scores, beside linear baselines",
    "standalone": "a bag model exported as C, beside fastText's C++",
    "defaults": "the bag classifier on made-up tasks of shapes that those lack, beside an SVM",
    "scale": "training on a file and predicting from it, at 60,000 and 600,000 rows",
    "sharding": "FSDP and tensor parallelism on 8 host devices, beside plain JAX",
    "depth": "the compiling, the step and the memory of Scan and remat, beside unrolled blocks",
    "charts": "times nothing: makes the summary table and chart of the results in --out",
}
# glibc hands a large freed block back to the system, and the next call then pays milliseconds of
# page faults, whatever the library. Benchmarks of single ops turn that off, for every contestant.
KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}
# These time whole jobs, where allocation is part of the cost, so they keep malloc's defaults.
AS_USERS_RUN = (
    "convolution",
    "inference",
    "encoders",
    "decoder",
    "seq2seq",
    "vision",
    "bfloat16",
    "short_runs",
    "text",
    "classifiers",
    "pairs",
    "standalone",
    "defaults",
    "scale",
    "sharding",
    "depth",
    "fortran",
)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m experiments.bench",
        description=__doc__,
        epilog="\n".join(f"{name:11} {about}" for name, about in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="folder for results")
    parser.add_argument("--rounds", type=int, help="turns that each contestant takes")
    parser.add_argument("--only", default="", metavar="TEXT", help="only rows that contain TEXT")
    parser.add_argument(
        "--data",
        type=Path,
        help="AG News: a folder with train.csv and test.csv; for short_runs, any labelled file; "
        "for classifiers and pairs, the folder of the tasks",
    )
    options = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if options.name not in AS_USERS_RUN and not KEEP_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)
    from jaxnets import cli  # only now, so that a restart does not import JAX twice

    cli.command(importlib.import_module(f"experiments.bench.{options.name}").main)(options)


if __name__ == "__main__":
    main()
