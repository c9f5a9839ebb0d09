"""Whole models from tiny checkpoints, against NumPy. The other heads need PyTorch."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets._errors import InputError
from tests.interop.bert import (
    classifier_tensors,
    hidden_states,
    logits,
    new_tensors,
    write,
    write_classifier,
    write_tokenizer,
)

IDS = np.random.default_rng(1).integers(0, 23, (3, 9))
MASK, TYPES = np.arange(9) < np.array([[9], [4], [1]]), np.arange(27).reshape(3, 9) % 3
load = jn.interop.load_pretrained


def apply(loaded, **keywords):
    return np.asarray(jax.jit(loaded.model.apply)(loaded.params, IDS, mask=MASK, **keywords))


@pytest.mark.slow
def test_a_classifier_of_pairs_survives_a_file(tmp_path, capsys):
    loaded = load(write_classifier(tmp_path / "model"))
    rows = zip(IDS, TYPES, MASK, strict=True)
    expected = [logits(classifier_tensors(), ids[kept], types[kept]) for ids, types, kept in rows]
    assert_allclose(apply(loaded, types=TYPES), expected, atol=1e-5)
    assert (loaded.metadata["labels"], loaded.metadata["unused"]) == (["no", "yes", "maybe"], [])
    assert capsys.readouterr() == ("", "")
    jn.save(tmp_path / "ours", *loaded, metadata=loaded.metadata)
    assert_allclose(
        jn.Predictor(*jn.load(tmp_path / "ours"))(IDS, MASK, types=TYPES), expected, atol=1e-5
    )
    with pytest.raises(IndexError, match="expected types from 0 to 2, got 3"):
        loaded.model.apply(loaded.params, IDS, mask=MASK, types=TYPES + 1)


def test_another_head_than_the_configs(tmp_path, capsys):
    loaded = load(write_classifier(tmp_path), head="none")
    assert_allclose(apply(loaded)[0], hidden_states(new_tensors(), IDS[0]), atol=1e-5)
    assert "classifier.weight" in loaded.metadata["unused"]
    assert apply(load(tmp_path, head="pooler")).shape == (3, 8)
    assert capsys.readouterr() == ("", "")


def test_unused_tensors_are_named(tmp_path, capsys):
    load(write(tmp_path, num_hidden_layers=1))
    assert "does not use: encoder.layer.1.attention" in capsys.readouterr().err


def test_a_head_that_the_config_does_not_name_is_named(tmp_path, capsys):
    load(write(tmp_path, classifier_tensors()))
    assert "does not use: classifier.bias, classifier.weight." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "keywords", "expected"),
    [
        (
            {"architectures": ["BertForTokenClassification"]},
            {},
            "classifier.bias, classifier.weight",
        ),
        ({"architectures": ["BertForQuestionAnswering"]}, {}, 'pass head="none"'),
        ({"model_type": "bart"}, {}, "load_pretrained reads only 'bert' or"),
        ({"id2label": {"1": "a"}}, {"head": "token"}, "id2label to name each class"),
        ({}, {"head": "answer"}, "head: expected one of none, pooler"),
        ({}, {"revision": "main"}, "is a folder, which has no revisions"),
        ({"model_type": "roberta", "pad_token_id": 8}, {}, "none of its 9 positions"),
    ],
)
def test_refusals(tmp_path, changes, keywords, expected):
    with pytest.raises(InputError, match=expected):
        load(write(tmp_path, **changes), **keywords)


def test_the_tokenizer_pads_and_cuts_at_the_models_limit(tmp_path):
    tokenizer = jn.interop.load_tokenizer(write_tokenizer(write(tmp_path)))
    short, pair = tokenizer.encode_batch(["b", ("a " * 20, "b c")])
    assert short.ids == [2, 6, 3, 0, 0, 0, 0, 0, 0]
    assert (pair.ids, pair.type_ids) == ([2, 5, 5, 5, 5, 3, 6, 7, 3], [0] * 6 + [1] * 3)
    settings = {"model_max_length": 4, "truncation_side": "left"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert jn.interop.load_tokenizer(tmp_path).encode("a b c").ids == [2, 6, 7, 3]
    with pytest.raises(InputError, match="max_length: expected 3 to 9 tokens, got 10"):
        jn.interop.load_tokenizer(tmp_path, max_length=10)
