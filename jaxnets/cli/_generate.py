"""`jaxnets generate`: prints a language model's text as it is written."""

import argparse
import sys
from typing import Any

from jaxnets._errors import InputError, notice, printable
from jaxnets._io.decoding import open_text
from jaxnets._io.source import open_source
from jaxnets.text._generator import Generator
from jaxnets.text._tokenizers.prompts import MOST_CHARACTERS

_LOADING = "int8", "revision", "precision", "adapters"
_DECODING = "max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "repetition_penalty"


def generate(options: argparse.Namespace) -> None:
    if options.system is not None and not options.chat:
        raise InputError("--system is for a chat; add --chat")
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


def _read_input() -> str:
    with open_source("-") as source, open_text(source, None, "text") as (stream, _):
        return stream.read(MOST_CHARACTERS + 2).removesuffix("\n")
