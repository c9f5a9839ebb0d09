"""Fetches a pretrained model's files from the Hugging Face hub, its cache, or a folder."""

from jaxnets._hub.files import NoSuchFile, Source, at_revision, fetch, fetch_optional, one_line
from jaxnets._hub.settings import (
    Known,
    damaged,
    read_json,
    read_optional,
    unsupported,
)
from jaxnets._hub.tokenizer import load_tokenizer, tokenizer_and_settings

__all__ = [
    "Known",
    "NoSuchFile",
    "Source",
    "at_revision",
    "damaged",
    "fetch",
    "fetch_optional",
    "load_tokenizer",
    "one_line",
    "read_json",
    "read_optional",
    "tokenizer_and_settings",
    "unsupported",
]
