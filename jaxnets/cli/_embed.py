"""`jaxnets embed`: a file of texts in, and an array of their embeddings out."""

import argparse
from pathlib import Path

import numpy as np

from jaxnets._errors import notice
from jaxnets._io.source import split_part
from jaxnets.cli._arrays import output_path, writing_npy
from jaxnets.cli._reading import reading
from jaxnets.text._encoder import TEXTS_AT_ONCE, Encoder, progress_counter
from jaxnets.text._reading import Columns, TextBatch, feed_texts
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.training._progress import show_progress


def embed(options: argparse.Namespace) -> None:
    output = output_path(options.output, options.input)
    if (file := split_part(options.input)[0]) != "-":
        Path(file).expanduser().stat()  # a missing file is named before the model is fetched
    settings = {
        name: vars(options)[name] for name in ("int8", "revision", "max_length", "precision")
    }
    encoder = Encoder.load(options.name, **settings)
    prompt = encoder._prompt(options.prompt, options.prompt_name)

    with (
        Cuts() as cuts,
        writing_npy(output) as write,
        show_progress(0, 0, True, "Embedding") as display,
    ):
        count, total = progress_counter(display), 0

        def consume(batch: TextBatch) -> None:
            nonlocal total
            many = total >= TEXTS_AT_ONCE
            write(encoder._embed(batch.texts, prompt, options.normalize, count, cuts, many))
            total += len(batch.texts)

        write(np.empty((0, encoder.width), np.float32))  # so that an empty input has a shape
        feed_texts(options.input, consume, TEXTS_AT_ONCE, reading(options), Columns(), "embedded")
    notice(f"Wrote {total:,} embeddings of width {encoder.width} to {output}.")
