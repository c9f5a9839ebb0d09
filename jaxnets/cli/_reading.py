"""Turns command-line options, and the columns that a run recorded, into the reader's settings."""

import argparse
from pathlib import Path
from typing import Any

from jaxnets._errors import DAMAGE, InputError
from jaxnets._runs import read_metrics
from jaxnets.text._reading import Columns, Reading


def reading(options: argparse.Namespace, **known: Any) -> Reading:
    """`known` has the fields that the model or the command decides, such as `multi_label`."""
    if options.pair and options.text:
        raise InputError("--pair takes the place of --text; give one of them")
    if options.pair and known.get("pairs") is False:
        raise InputError("this model reads single texts; leave out --pair")
    if (flags := options.label_columns) and (options.label is not None or len(flags) < 2):
        raise InputError("--label-columns takes two or more, in place of --label")
    columns = Columns(
        text=options.pair or options.text,
        label=options.label,
        flags=flags,
        separator=options.label_separator,
        pair=bool(options.pair),
    )
    files = {"label_file": options.label_file, "rejected": options.rejected}
    return Reading(columns, options.encoding, options.header, options.lines, **files | known)


def columns_to_json(columns: Columns) -> dict[str, Any]:
    """The columns in the form that `metrics.json` records."""
    usual = "text", "label", "width"
    return {key: value for key, value in vars(columns).items() if value or key in usual}


def columns_of_run(folder: Path) -> Columns:
    """The columns that a run was trained on, if it recorded them. They are only a hint."""
    try:
        saved = read_metrics(folder)["columns"]
        flags, separator = list(saved.get("flags", ())), saved.get("separator")
        return Columns(list(saved["text"]), saved["label"], saved["width"], flags, separator)
    except DAMAGE:
        return Columns()
