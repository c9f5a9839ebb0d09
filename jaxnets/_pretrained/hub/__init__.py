"""Fetches a pretrained model's files from the Hugging Face hub, its cache, or a folder."""

from jaxnets._pretrained.hub.files import (
    NoSuchFile,
    Source,
    at_revision,
    fetch,
    fetch_optional,
    one_line,
)
from jaxnets._pretrained.hub.settings import (
    Known,
    damaged,
    read_json,
    read_optional,
    unsupported,
)

__all__ = [
    "Known",
    "NoSuchFile",
    "Source",
    "at_revision",
    "damaged",
    "fetch",
    "fetch_optional",
    "one_line",
    "read_json",
    "read_optional",
    "unsupported",
]
