"""`jaxnets generate`: prints a language model's text as it is written."""

import argparse
import sys
from typing import Any

from jaxnets._errors import InputError, notice, printable
from jaxnets._io.decoding import open_text
from jaxnets._io.source import open_source
from jaxnets.predictor._generation import to_penalty
from jaxnets.text._generator import Generator, to_sampling
from jaxnets.text._tokenizers.prompts import MOST_CHARACTERS
from jaxnets.training._run import check_seed

_LOADING = "int8", "revision", "precision", "adapters"
_DECODING = "max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "repetition_penalty"


def generate(options: argparse.Namespace) -> None:
    if options.system is not None and not options.chat:
        raise InputError("--system is for a chat; add --chat")
    _check_ranges(options)
    text, given = _read_input() if options.text == "-" else options.text, vars(options)
    generator = Generator.load(options.name, **{name: given[name] for name in _LOADING})
    settings: Any = {name: given[name] for name in _DECODING if given[name] is not None}
    if options.chat:
        turns = {"system": options.system, "user": text}
        messages = [
            {"role": role, "content": own} for role, own in turns.items() if own is not None
        ]
        pieces = generator.stream_chat(messages, **settings)
    else:
        pieces = generator.stream(text, **settings)
        if generator.chat_template:
            notice("This continues the text. To have the model answer it, add --chat.")
    for piece in pieces:
        if sys.stdout.isatty():  # a model can be led to write a terminal's control codes
            piece = "".join(a if a in "\n\t" else printable(a) for a in piece)
        print(piece, end="", flush=True)
    print()


def _check_ranges(options: argparse.Namespace) -> None:
    """Runs the library's checks before the model is fetched, and reports a failure as a mistake."""
    check_seed(options.seed or 0)
    try:
        to_sampling(temperature=options.temperature, top_k=options.top_k, top_p=options.top_p)
        if options.repetition_penalty is not None:
            to_penalty(options.repetition_penalty)
    except ValueError as error:
        raise InputError(str(error)) from None


def _read_input() -> str:
    with open_source("-") as source, open_text(source, None, "text") as (stream, _):
        return stream.read(MOST_CHARACTERS + 2).removesuffix("\n")
