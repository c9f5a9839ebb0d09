"""What a command line and a run folder say of how to read a file of texts."""

import argparse
import json
from pathlib import Path

from jaxnets._runs import METRICS
from jaxnets.text._reading import Columns, Reading


def reading(options: argparse.Namespace) -> Reading:
    columns = Columns(options.text, options.label)
    return Reading(columns, options.encoding, options.header, options.lines)


def columns_of_run(folder: Path) -> Columns:
    """Those that it was trained on, if it says. They are only a hint."""
    try:
        saved = json.loads((folder / METRICS).read_bytes())["columns"]
        return Columns(list(saved["text"]), saved["label"], saved["width"])
    except (OSError, ValueError, LookupError, TypeError):
        return Columns()
