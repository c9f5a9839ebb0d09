"""Fetches a pretrained model's files from the Hugging Face hub, its cache, or a folder."""

from jaxnets._pretrained.hub.files import (
    ON_THE_HUB,
    NoSuchFile,
    Source,
    at_revision,
    copy,
    fetch,
    fetch_optional,
    name_and_revision,
    one_line,
)
from jaxnets._pretrained.hub.settings import (
    Known,
    damaged,
    read_json,
    read_optional,
    unsupported,
    write_json,
)

__all__ = [
    "ON_THE_HUB",
    "Known",
    "NoSuchFile",
    "Source",
    "at_revision",
    "copy",
    "damaged",
    "fetch",
    "fetch_optional",
    "name_and_revision",
    "one_line",
    "read_json",
    "read_optional",
    "unsupported",
    "write_json",
]
