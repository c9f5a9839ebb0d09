"""The interface of `jaxnets.cli.images` for scripts that train and report in one call."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxnets.cli import images
from jaxnets.cli.images import options, parser

__all__ = ["options", "parser", "run"]


def run(train: Callable[..., Any], data: Any, options: Mapping[str, Any]) -> None:
    if scores := images.run(train, data, options):
        images.report(scores, options["folder"])
