"""Fetches a pretrained model's files from the Hugging Face hub, its cache, or a folder."""

from jaxnets._hub.files import (
    NoSuchFile,
    NotInSnapshot,
    Source,
    at_revision,
    damaged,
    fetch,
    fetch_optional,
    one_line,
    read_json,
)
from jaxnets._hub.tokenizer import load_tokenizer, tokenizer_settings

__all__ = [
    "NoSuchFile",
    "NotInSnapshot",
    "Source",
    "at_revision",
    "damaged",
    "fetch",
    "fetch_optional",
    "load_tokenizer",
    "one_line",
    "read_json",
    "tokenizer_settings",
]
