"""`jaxnets train` and `jaxnets eval`: the commands on a user's labelled file."""

import argparse
import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._errors import InputError, notice, printable
from jaxnets.cli._reading import columns_of_run, reading
from jaxnets.cli._results import Outcome, finish, trained_on
from jaxnets.cli._scores import headline
from jaxnets.cli._training import fit_options
from jaxnets.datasets._dataset import Texts
from jaxnets.text import Classifier
from jaxnets.text._labels import check_classes, in_order, likeness, number, stratified, tidy
from jaxnets.text._reading import Examples, read_examples
from jaxnets.training import distributed

HELD_OUT, MOST_HELD_OUT = 0.2, 10_000
_MANY_REPEATS = 0.05


def _as_test(test: Examples, classes: Sequence[str], allow_new: bool) -> Texts:
    """With the labels spelt as the classes are, which `Classifier.fit` takes as they come."""
    # JSON, pandas and spreadsheets each have their own case for a truth value.
    truths = [name for name in classes if name.lower() in ("true", "false")]
    known = {case(name): name for name in truths for case in (str.lower, str.upper, str.title)}
    known |= {tidy(name): name for name in classes} | {name: name for name in classes}
    if new := [label for label in test.first_places if label not in known]:
        counts, first = collections.Counter(test.labels), new[0]
        twins = [c for c in classes if likeness(c) == likeness(first)]
        fault = (
            f"{test.first_places[first]}: the label {first!r:.60} was not seen in training"
            + (f" (but {twins[0]!r:.60} was)" if twins else "")
            + (f", nor were {len(new) - 1:,} more ({new[1]!r:.60}, ...)" if new[1:] else "")
        )
        rows = f"rows with such labels ({sum(counts[label] for label in new):,})"
        if not allow_new:
            raise InputError(f"{fault}; correct the {rows}, or pass --allow-new-labels")
        notice(f"warning: {fault}; the {rows} count as mistakes.")
    return Texts(test.texts, [known.get(label, label) for label in test.labels])


def _hold_out(data: Examples, classes: Sequence[str], seed: int) -> tuple[Texts, Texts]:
    count = min(int(HELD_OUT * len(data.texts)), MOST_HELD_OUT)
    held = stratified(number(data.labels, classes)[0], count, seed)

    def part(chosen: np.ndarray) -> Texts:
        return Texts(*(list(itertools.compress(c, chosen)) for c in (data.texts, data.labels)))

    return part(~held), part(held)


def _mention_repeats(train: Texts, test: Texts) -> None:
    shared = {*test.texts}.intersection(train.texts)
    if (share := np.mean([text in shared for text in test.texts])) > _MANY_REPEATS:
        notice(f"{share:.0%} of the test texts are also in training; new texts will score lower.")


def _run_name(file: str) -> str:
    stem = Path(re.sub(r"(?i)\.gz$", "", file)).stem
    return re.sub(r"[^\w.-]+", "_", stem).strip("._-")[:100] or "run"


def train(options: argparse.Namespace) -> None:
    settings = fit_options(options, _run_name(options.file))
    data = read_examples(options.file, reading(options))
    remedy = f"; if column {data.columns.label!r} is not the label, choose with --label"
    check_classes(data.name, data.first_places, len(data.texts), remedy)
    classes, everything = in_order(data.first_places), Texts(data.texts, data.labels)
    if options.test is None:
        rest, test = _hold_out(data, classes, options.seed)
        title, origin = "Held-out accuracy", f"a stratified split of {data.name}"
    else:
        other = read_examples(options.test, reading(options), data.columns)
        rest, test = everything, _as_test(other, classes, options.allow_new_labels)
        title, origin = "Test accuracy", other.name

    # Fitting `bag` takes seconds, so it need not lose the rows that tested it.
    refit = settings["model"] == "bag" and len(rest.texts) < len(data.texts)
    scratch: dict[str, Any] = {"folder": None, "resume": False} if refit else {}
    classifier = Classifier.fit(*rest, classes=classes, **settings | scratch)
    outcome = Outcome.of(classifier, test) if test.texts else None
    about = f"({origin}; {trained_on(classifier, len(rest.texts))})"
    if refit:
        del classifier
        notice(f"Fitting again, on all {len(data.texts):,} rows.")
        classifier = Classifier.fit(*everything, classes=classes, **settings)
    if not distributed.is_writer():
        return

    scores: dict[str, Any] = {"test_examples": 0, "test_accuracy": None}
    if outcome:
        scores = outcome.scores
        _mention_repeats(rest, test)
        print(printable(f"{headline(title, scores)} {about}"))
        if refit:
            print(f"The saved model was then refitted on all {len(data.texts):,} rows.")
        outcome.print_details()
    else:
        print(printable(f"{data.name} has too few rows to hold any out, so there is no score."))
    print()
    metrics = {
        "dataset": Path(data.name).name,
        "columns": dataclasses.asdict(data.columns),
        "train_examples": len((everything if refit else rest).texts),
        "held_out": options.test is None,
        "refitted": refit,
    }
    finish(classifier, settings, metrics | scores, '"Some new text"')


def evaluate(options: argparse.Namespace) -> None:
    classifier = Classifier.load(options.run, int8=options.int8)
    data = read_examples(options.file, reading(options), columns_of_run(Path(options.run)))
    outcome = Outcome.of(classifier, _as_test(data, classifier.classes, options.allow_new_labels))
    if options.json:
        print(json.dumps(outcome.scores))
    else:
        print(printable(f"{headline('Accuracy', outcome.scores)} ({data.name})"))
        outcome.print_details()
