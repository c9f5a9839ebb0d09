"""`jaxnets train` and `jaxnets eval`: the commands on a user's labelled file."""

import argparse
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._errors import InputError, notice, printable
from jaxnets._io.source import split_part
from jaxnets._runs import has_classifier
from jaxnets.cli._outcome import Outcome, Test
from jaxnets.cli._reading import columns_of_run, columns_to_json, reading
from jaxnets.cli._results import (
    check_overlap,
    mention_shared,
    print_next_steps,
    trained_on,
    write_results,
)
from jaxnets.cli._scores import headline
from jaxnets.cli._training import fit_options
from jaxnets.cli._training_files import read_training
from jaxnets.text import Classifier, Regressor
from jaxnets.text._copies import find_copies
from jaxnets.text._examples import TrainingSet
from jaxnets.text._labels import in_order, lookalike_key, tidy
from jaxnets.text._logits import remembering_embeddings
from jaxnets.text._reading import Examples, read_examples
from jaxnets.text._recipes.options import Defaults
from jaxnets.text._regressor import load_either
from jaxnets.text._saving import defaults_for
from jaxnets.text._texts import Text
from jaxnets.training import distributed

HELD_OUT, MOST_HELD_OUT = 0.2, 10_000


def _as_test(test: Examples, classes: Sequence[str], allow_new: bool) -> Test:
    """Spells the test labels as the training classes are spelt, and reports any that are new."""
    if test.are_scores:
        return Test(test.texts, test.labels, test.rows)
    # JSON, pandas and spreadsheets each have their own case for a truth value.
    truths = [name for name in classes if name.lower() in ("true", "false")]
    known = {case(name): name for name in truths for case in (str.lower, str.upper, str.title)}
    known |= {tidy(name): name for name in classes} | {name: name for name in classes}
    if new := [label for label in test.first_places if label not in known]:
        first, lists = new[0], test.labels if test.multi_label else zip(test.labels)
        twins = [c for c in classes if lookalike_key(c) == lookalike_key(first)]
        fault = (
            f"{test.first_places[first]}: the label {first!r:.60} was not seen in training"
            + (f" (but {twins[0]!r:.60} was)" if twins else "")
            + (f", nor were {len(new) - 1:,} more ({new[1]!r:.60}, ...)" if new[1:] else "")
        )
        rows = f"rows with such labels ({sum(map(bool, map({*new}.intersection, lists))):,})"
        if not allow_new:
            raise InputError(f"{fault}; correct the {rows}, or pass --allow-new-labels")
        notice(f"warning: {fault}; the {rows} count as mistakes.")
    if test.multi_label:
        lists = [[known.get(label, label) for label in own] for own in test.labels]
        return Test(test.texts, lists, test.rows)
    return Test(test.texts, [known.get(label, label) for label in test.labels], test.rows)


def _selected(rows: Sequence[Any] | None, chosen: np.ndarray) -> Any:
    return rows and list(itertools.compress(rows, chosen))


def _count_shared(train: list[Text], test: list[Text]) -> int:
    return int((find_copies(train + test).near[len(train) :] < len(train)).sum())


def _count_copies(examples: TrainingSet, name: str) -> dict[str, int]:
    """Counts and mentions the rows that repeat an earlier text, exactly or nearly."""
    copies, rows = examples.copies, len(examples)
    exact, either = (int((own != np.arange(rows)).sum()) for own in (copies.exact, copies.near))
    if either:
        kinds = [f"{exact:,} of {rows:,} rows repeat an earlier text"] if exact else []
        if near := either - exact:
            some = f"{near:,} more" if exact else f"{near:,} of {rows:,} rows"
            kinds.append(f"{some} are near copies of {'one' if exact else 'an earlier text'}")
        notice(f"{name}: {', and '.join(kinds)}; copies stay on one side of every split.")
    if copies.in_templates:
        notice(
            f"{name}: {copies.in_templates:,} of {rows:,} rows follow a few templates, which are "
            "on both sides of a split; texts of other forms may score lower."
        )
    return {"repeated_examples": exact, "near_copies": either - exact}


def _hold_out(examples: TrainingSet, copies: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of the rows to hold out, and of those of them to score."""
    count = min(int(HELD_OUT * len(examples)), MOST_HELD_OUT)
    held = examples.hold_out(count, copies, seed)
    scored = np.zeros_like(held)
    scored[examples.unseen(np.flatnonzero(held))] = True
    if leaked := held.sum() - scored.sum():
        cause = "This run keeps an earlier release's split"
        notice(
            f"{cause if examples.given_groups is None else 'This run keeps each group whole'}, so "
            f"{leaked:,} of its {held.sum():,} held-out rows have near copies in training; they "
            "are left out of the score."
        )
    return held, scored


def _run_name(file: str) -> str:
    stem = Path(re.sub(r"(?i)\.gz$", "", split_part(file)[0])).stem
    return re.sub(r"[^\w.-]+", "_", stem).strip("._-")[:100] or "run"


@remembering_embeddings()
def train(options: argparse.Namespace) -> None:
    if options.test_label_file and options.test is None:
        raise InputError("--test-label-file needs the test texts too; give them with --test")
    settings = fit_options(options, _run_name(options.files[0]), keep_memory=True)
    defaults = Defaults.of(defaults_for(settings["folder"], options.resume))
    data, files = read_training(options, defaults)
    classes, rows = in_order(data.first_places), len(data.texts)
    if data.are_scores:
        examples = TrainingSet.of_scores(data.texts, data.labels, None, data.groups)
    else:
        examples = TrainingSet.of(
            data.texts, data.labels, classes, data.multi_label, None, None, data.groups
        )
    counts = _count_copies(examples, data.name)
    # A linear model takes seconds to fit, so after its test it is fitted again on all the rows.
    # Any other is trained on the split, and a resumed one must keep the split that it began on.
    is_linear = settings["model"] in ("bag", "embed")
    if options.test is None:
        held, scored = _hold_out(examples, "near" if is_linear else defaults.copies, options.seed)
        test = Test(*(_selected(c, scored) for c in (data.texts, data.labels, data.rows, files)))
        split = f"split by {data.columns.group!r}" if data.groups else "stratified split"
        title, origin = "Held-out", f"a {split} of {data.name}"
    else:
        kind = {"multi_label": data.multi_label, "scores": data.are_scores}
        how = reading(options, **kind, pairs=data.columns.pair, label_file=options.test_label_file)
        other = read_examples(options.test, how, data.columns)
        held, test = np.zeros(rows, bool), _as_test(other, classes, options.allow_new_labels)
        title, origin = "Test", other.name
        counts["shared_examples"] = _count_shared(data.texts, test.texts)
        mention_shared(origin, counts["shared_examples"], len(test.texts))

    def fit(chosen: np.ndarray, **changes: Any) -> Classifier | Regressor:
        texts, labels, weights, groups = (
            _selected(c, chosen) for c in (data.texts, data.labels, data.weights, data.groups)
        )
        given = {"weights": weights, "groups": groups} | settings | changes
        if data.are_scores:
            return Regressor.fit(texts, labels, **given)
        return Classifier.fit(texts, labels, classes=classes, **given)

    refit = is_linear and bool(held.any())
    classifier = fit(~held, folder=None, resume=False) if refit else fit(~held)
    outcome = Outcome.of(classifier, test) if test.texts else None
    about = f"({origin}; {trained_on(classifier, rows - held.sum())})"
    if refit:
        del classifier
        if not has_classifier(settings["folder"]):  # a finished run is only loaded
            notice(f"Fitting again, on all {rows:,} rows.")
        classifier = fit(np.ones(rows, bool))
    if not distributed.is_writer():
        return

    trained = rows if refit else rows - int(held.sum())
    metrics = {
        "dataset": " + ".join(Path(name).name for name in dict.fromkeys(files or [data.name])),
        "columns": columns_to_json(data.columns),
        "train_examples": trained,
        "held_out": options.test is None,
        "refitted": refit,
    }
    write_results(classifier, settings, metrics | counts, outcome)
    if outcome:
        print(printable(f"{headline(title, outcome.scores)} {about}"))
        if refit:
            print(f"The saved model was then refitted on all {rows:,} rows.")
        outcome.print_details()
    else:
        few = "groups" if data.groups else "rows"
        print(printable(f"{data.name} has too few {few} to hold any out, so there is no score."))
    print_next_steps(settings, data.texts, outcome, '"Some new text"')


def evaluate(options: argparse.Namespace) -> None:
    classifier = load_either(options.run, options.int8, options.precision)
    multi_label = isinstance(classifier, Classifier) and classifier.multi_label
    if options.label_separator and not multi_label:
        raise InputError(f"{options.run} gives a text one label; leave out --label-separator")
    kind = {"multi_label": multi_label, "scores": isinstance(classifier, Regressor)}
    how = reading(options, **kind, pairs=classifier._pairs)
    data = read_examples(options.file, how, columns_of_run(Path(options.run)))
    outcome = Outcome.of(classifier, _as_test(data, classifier._names, options.allow_new_labels))
    overlap = check_overlap(classifier, data.texts, data.name)
    if options.json:
        print(json.dumps(outcome.scores | overlap))
    else:
        print(printable(f"{headline('', outcome.scores)} ({data.name})"))
        outcome.print_details()
