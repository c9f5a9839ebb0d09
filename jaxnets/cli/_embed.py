"""`jaxnets embed`: a file of texts in, and an array of their embeddings out."""

import argparse
from pathlib import Path

import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets.cli._arrays import writing_npy
from jaxnets.cli._reading import reading
from jaxnets.text._encoder import Encoder, counter
from jaxnets.text._reading import Columns, feed_texts
from jaxnets.text._saving import ON_THE_HUB
from jaxnets.training._progress import show_progress

_TEXTS_AT_ONCE = 2048


def embed(options: argparse.Namespace) -> None:
    output = Path(options.output)
    if output.suffix.lower() != ".npy" or output.is_dir():
        raise InputError(f"--output takes a .npy file, got {output}")
    if options.input != "-" and Path(options.input).resolve(strict=True) == output.resolve():
        raise InputError(f"--output would replace the input, {output}; choose another name")
    settings = {
        name: vars(options)[name] for name in ("int8", "revision", "max_length", "precision")
    }
    encoder = Encoder.load(options.name.removeprefix(ON_THE_HUB), **settings)
    prompt = encoder._prompt(options.prompt, options.prompt_name)

    with writing_npy(output) as write, show_progress(0, 0, True, "Embedding") as display:
        count, total = counter(display), 0

        def consume(texts: list[str]) -> None:
            nonlocal total
            write(encoder._embed(texts, prompt, options.normalize, count))
            total += len(texts)

        write(np.empty((0, encoder.width), np.float32))  # the shape, should there be no text
        feed_texts(options.input, consume, _TEXTS_AT_ONCE, reading(options), Columns(), "embedded")
    notice(f"Wrote {total:,} embeddings of width {encoder.width} to {output}.")
