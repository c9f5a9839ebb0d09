"""What a training command writes and prints."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxnets import _runs
from jaxnets._errors import notice, printable
from jaxnets.cli._advice import advise
from jaxnets.cli._outcome import Outcome, Test
from jaxnets.cli._scores import headline
from jaxnets.cli._shell import program
from jaxnets.cli._training import deciding_options
from jaxnets.datasets._dataset import Dataset, Texts
from jaxnets.text import Classifier, Regressor
from jaxnets.text._examples import as_named
from jaxnets.text._seen import count_seen
from jaxnets.text._tasks.score import check_scores
from jaxnets.text._text_model import TextModel
from jaxnets.text._texts import Text, are_pairs, as_list, as_strings, as_texts
from jaxnets.training import distributed


def mention_shared(name: str, shared: int, total: int, is_estimate: bool = False) -> None:
    if shared:
        share = f"{shared / total:.0%}" if 100 * shared >= total else "under 1%"
        notice(
            f"{name}: {'about ' * is_estimate}{shared:,} of {total:,} test texts ({share}) are "
            "also in training, or are near copies of texts there; new texts may score lower."
        )


def check_overlap(classifier: TextModel, texts: Sequence[Text], name: str) -> dict[str, int]:
    """Counts and mentions the test texts that were trained on, if the run has a record of those."""
    if not (seen := classifier._training.get("seen")):
        return {}
    mention_shared(name, shared := count_seen(seen, texts), len(texts), seen["share"] < 1)
    return {"shared_examples": shared}


def trained_on(classifier: TextModel, rows: int) -> str:
    held = classifier._training["validation_examples"]
    return f"trained on {rows - held:,}" + (f" and validated on {held:,}" if held else "")


def write_results(
    classifier: TextModel,
    options: Mapping[str, Any],
    metrics: Mapping[str, Any],
    outcome: Outcome | None,
) -> None:
    """Writes the scores and mistakes. Call it before printing, which raises under `| head`."""
    folder, held = options["folder"], classifier._training["validation_examples"]
    scores = outcome.scores if outcome else {"test_examples": 0, "test_accuracy": None}
    more = {"validation_examples": held, "options": deciding_options(options)}
    _runs.write_metrics(folder, {**metrics, **scores, **more})
    if outcome:
        _runs.write_mistakes(folder, outcome.mistakes)


def print_next_steps(
    options: Mapping[str, Any], texts: Sequence[Text], outcome: Outcome | None, example: str
) -> None:
    """Prints where the run is, and the command that predicts for `example`."""
    folder = options["folder"]
    print()
    if outcome and outcome.mistakes[1:]:
        path = Path(folder, _runs.MISTAKES)
        worst = "largest errors" if "test_pearson" in outcome.scores else "most confident mistakes"
        print(printable(f"The {worst}, often wrong labels, are in {path}."))
    if advice := advise(options, as_strings(texts), outcome.scores if outcome else None):
        print(advice)
    example = '"A first text" "A second text"' if are_pairs(texts) else example
    print(printable(f"Saved in {folder}. To predict:"))
    print(printable(f"  {program()} predict {shlex.quote(str(folder))} {example}"))


def report(
    classifier: Classifier | Regressor, data: Dataset[Texts], options: Mapping[str, Any]
) -> None:
    """Tests the model, writes `metrics.json` and prints the scores, in process 0 alone.

    Args:
        classifier: A classifier or a regressor, fitted on `data.train`, with `options`.
        data: A set of texts, as from `jn.datasets.ag_news`. Any object will do that has a `name`,
            and `train` and `test` as pairs `(texts, labels)`.
        options: The dict that `fit_options` gave.
    """
    if not distributed.is_writer():
        return
    if isinstance(classifier, Regressor):
        scores = check_scores(as_list("scores", data.test[1]))
        test = Test(classifier._texts(data.test[0]), scores.tolist())
    else:
        test = Test(*as_named(*data.test, classifier._names, classifier.multi_label))
    outcome, rows = Outcome.of(classifier, test), len(data.train[0])
    metrics = {"dataset": data.name, "train_examples": rows}
    metrics |= check_overlap(classifier, test.texts, data.name)
    write_results(classifier, options, metrics, outcome)
    print(f"{headline('Test', outcome.scores)} ({data.name}, {trained_on(classifier, rows)})")
    if data.name == "sample":
        print("This is the bundled model-written sample, not the real data set; see --data.")
    outcome.print_details()
    print_next_steps(
        options, as_texts(data.train[0], None), outcome, '"Oil prices rise as stocks slip"'
    )
