"""Reads the files of `jaxnets train` as one set of examples."""

import argparse
import dataclasses
import itertools
from typing import Any

from jaxnets._errors import InputError, notice
from jaxnets.cli._reading import reading
from jaxnets.text._label_lists import warn_of_lists
from jaxnets.text._labels import check_classes, warn_of_scores
from jaxnets.text._reading import Examples, Reading, read_examples
from jaxnets.text._recipes.options import Defaults


def _how_to_read(options: argparse.Namespace, defaults: Defaults) -> Reading:
    """What the flags leave open is None, and is detected, unless the run began before that was."""
    multi_label = options.multi_label if defaults.several_labels else False
    if options.label_separator:
        if multi_label is False or options.regression:
            other = "--regression" if options.regression else "--single-label"
            raise InputError(f"--label-separator is for several labels; leave out {other}")
        multi_label = True
    if options.label_file and options.files[1:]:
        raise InputError("--label-file goes with one FILE of texts; join your files first")
    unknown = None if defaults.finds_pairs_and_scores else False
    how = reading(
        options,
        multi_label=False if options.regression else multi_label,
        scores=options.regression or (unknown if multi_label is None else False),
        pairs=bool(options.pair) or unknown,
        for_training=True,
    )
    columns = dataclasses.replace(how.columns, weight=options.weight, group=options.group)
    return dataclasses.replace(how, columns=columns)


def _read_each(files: list[str], how: Reading) -> list[Examples]:
    """A small file may not show its scores or its several labels, and then follows the others."""
    first = read_examples(files[0], how)
    later = dataclasses.replace(how, pairs=first.columns.pair)
    parts = [first, *(read_examples(file, later, first.columns) for file in files[1:])]
    lead = max(parts, key=lambda part: (part.multi_label, part.are_scores))
    kind: Any = {"multi_label": lead.multi_label, "scores": lead.are_scores}
    for i, (file, part) in enumerate(zip(files, parts, strict=True)):
        if (part.multi_label, part.are_scores) != (lead.multi_label, lead.are_scores):
            earlier = dataclasses.replace(part.columns, separator=lead.columns.separator)
            parts[i] = read_examples(file, dataclasses.replace(later, **kind), earlier)
    return parts


def _joined(parts: list[Examples]) -> Examples:
    lists: Any = {
        name: list(itertools.chain.from_iterable(vars(part)[name] or () for part in parts)) or None
        for name in Examples.ROW_FIELDS
    }
    places = {label: own for part in parts[::-1] for label, own in part.first_places.items()}
    name = " + ".join(part.name for part in parts[:3]) + " + ..." * (len(parts) > 3)
    return dataclasses.replace(parts[0], name=name, first_places=places, **lists)


def read_training(options: argparse.Namespace, defaults: Defaults) -> tuple[Examples, list[str]]:
    """Returns the examples, and if they are from several files, the name of each one's."""
    parts = _read_each(options.files, how := _how_to_read(options, defaults))
    data = _joined(parts) if parts[1:] else parts[0]
    files = [part.name for part in parts for _ in part.rows] if parts[1:] else []
    if data.columns.pair and not how.pairs:
        notice("To read only one of the two columns, or to join them, choose with --text.")
    if data.are_scores:
        if options._class_weights:
            raise InputError("--class-weights is for classes; weigh rows with --weight COLUMN")
        if not how.scores:
            notice(
                "The model will predict a number; if the labels are classes, pass --single-label."
            )
        return data, files
    if data.multi_label and how.multi_label is None:
        notice("If each text has just one label, pass --single-label.")
    if not data.multi_label and options.multi_label is None:
        if how.multi_label is None:
            warn_of_lists(data.name, data.labels, "for several labels, pass --multi-label")
        warn_of_scores(data.name, data.first_places, "to predict a number, pass --regression")
    remedy = f"; if column {data.columns.label!r} is not the label, choose with --label"
    are_integers = all(label.lstrip("-").isdecimal() for label in data.first_places)
    if are_integers and len(data.first_places) > 1:
        remedy += ", or to predict a number, pass --regression"
    rows = sum(map(len, data.labels)) if data.multi_label else len(data.texts)
    check_classes(data.name, data.first_places, rows, "" if data.columns.flags else remedy)
    return data, files
