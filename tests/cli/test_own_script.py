"""A user's script, made from `jaxnets.cli`, on data that is not one of our data sets."""

import json
import types

import numpy as np
import pandas as pd
import pytest

import jaxnets as jn
from jaxnets import cli

TEXTS = ["a wrong invoice", "a late parcel"] * 4


def options_in(folder):
    return cli.fit_options(cli.training_parser("train").parse_args(["--out", str(folder)]), "own")


@pytest.mark.parametrize(
    "labels",
    [
        ["bill", "ship"] * 4,
        np.array([0, 1] * 4),
        pd.Series([0.0, 1.0] * 4, index=range(10, 18)),
        [[0, 2], [1]] * 4,
        np.array([[1, 0, 1], [0, 1, 0]] * 4),
    ],
    ids=["names", "numbers", "a column", "lists", "a table of flags"],
)
def test_report_takes_pairs_of_whatever_fit_takes(labels, tmp_path):
    options, pair = options_in(tmp_path), (pd.Series(TEXTS, index=range(10, 18)), labels)
    classifier = jn.text.Classifier.fit(*pair, **options)
    cli.report(classifier, types.SimpleNamespace(name="own", train=pair, test=pair), options)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["test_accuracy"], metrics["test_examples"]) == (1, 8)

    short = types.SimpleNamespace(name="own", train=pair, test=(TEXTS[:3], labels))
    with pytest.raises(jn.InputError, match="a label for each text, got 8 for 3"):
        cli.report(classifier, short, options)


def test_images_run_takes_pairs(tmp_path, capsys):
    def train(data, validation, **options):
        assert (len(data.labels), len(validation.labels)) == (22, 2)
        return jn.Checkpoint(jn.Flatten(3), {}), [{"step": 1, "epoch": 1, "loss": 1.0}]

    pair = np.tile(np.eye(2, dtype=np.float32), (12, 1)).reshape(24, 1, 1, 2), [0, 1] * 11 + [1, 1]
    data = types.SimpleNamespace(name="own", classes=range(2), train=pair, test=pair)
    given = cli.images.parser("train", None, 1, 8).parse_args(["--out", str(tmp_path)])
    scores = cli.images.run(train, data, cli.images.options(given, "own"))
    assert scores["test_accuracy"] == pytest.approx(23 / 24)
    cli.images.report(scores, tmp_path)
    assert "\n\nSaved in" in capsys.readouterr().out
