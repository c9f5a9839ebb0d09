"""`Encoder`, Hugging Face classifiers and their commands, on tiny checkpoints, against NumPy."""

import multiprocessing
import pickle
import warnings

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from jaxnets._errors import InputError
from jaxnets.cli import main
from jaxnets.text import Classifier, Encoder, _encoder
from tests.interop.bert import (
    classifier_tensors,
    hidden_states,
    ids_of,
    logits,
    new_tensors,
    write,
    write_classifier,
    write_modules,
    write_tokenizer,
)
from tests.support import FIXTURES, mistake

TEXTS = ["a b c", "", "d", "e f g h i j k l m n", "b", "c" + " " * 5000 + "d"]
WEIGHT = np.random.default_rng(0).normal(size=(5, 16)).astype(np.float32)


def states(text, longest=9):
    return hidden_states(new_tensors(), ids_of(text, longest))


@pytest.fixture
def plain(tmp_path):
    return write_tokenizer(write(tmp_path / "plain"))


@pytest.mark.parametrize("backend", ["", "xla"])  # end to end, and padded
def test_a_plain_encoder_averages_its_tokens(plain, backend, monkeypatch, capsys):
    monkeypatch.setenv("JAXNETS_BACKEND", backend)
    encoder, expected = Encoder.load(plain), np.array([states(text).mean(0) for text in TEXTS])
    assert (encoder.width, encoder.max_length) == (8, 9)
    assert_allclose(encoder.embed(np.array(TEXTS)), expected, atol=1e-5)
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    assert_allclose(encoder.embed(TEXTS, normalize=True), unit, atol=1e-5)
    assert encoder.embed([]).shape == (0, 8)
    cut = "1 of 6 texts was too long for the model, and was cut to its first 9 tokens.\n"
    assert capsys.readouterr() == ("", 2 * cut)


def test_many_texts_come_in_parts_with_progress(plain, monkeypatch, capsys):
    monkeypatch.setattr(_encoder, "TEXTS_AT_ONCE", 140)
    encoder = Encoder.load(plain)
    assert_allclose(
        encoder.embed(iter(TEXTS * 50)), np.tile(encoder.embed(TEXTS), (50, 1)), atol=1e-6
    )
    assert "Embedding [##########] 300/300" in capsys.readouterr().err


@pytest.mark.slow
def test_the_modules_the_length_limit_and_the_prompts(tmp_path):
    pooling = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    general = {"prompts": {"query": "q r "}, "default_prompt_name": "query", "truncate_dim": 4}
    files = {
        "1_Pooling/config.json": pooling | {"include_prompt": False},
        "2_Dense/config.json": {"out_features": 5, "bias": False},
        "sentence_bert_config.json": {"max_seq_length": 7},
        "config_sentence_transformers.json": general,
    }
    folder = write_modules(tmp_path, files, "Transformer", "Pooling", "Dense", "Normalize")
    safetensors.numpy.save_file({"linear.weight": WEIGHT}, folder / "2_Dense/model.safetensors")

    def expected(text, skipped):
        x = states(text, 7)[skipped:]
        y = np.tanh(WEIGHT @ np.concatenate([x.max(0), x.mean(0)]))
        return (y / np.linalg.norm(y))[:4]

    encoder = Encoder.load(folder)
    assert_allclose(encoder.embed(TEXTS), [expected(f"q r {t}", 3) for t in TEXTS], atol=1e-5)
    assert_allclose(encoder.embed(TEXTS, prompt=""), [expected(t, 0) for t in TEXTS], atol=1e-5)
    with pytest.raises(InputError, match=r"no prompt named 'passage' \(it has query\)"):
        encoder.embed(TEXTS, prompt_name="passage")


@pytest.mark.parametrize(
    ("kinds", "files", "expected"),
    [
        (["Transformer", "Pooling", "LayerNorm"], {}, "lists Transformer, Pooling, LayerNorm"),
        (["Transformer", "Pooling", "Dense"], {}, "has no 2_Dense/config.json"),
        (["Transformer", "Pooling"], {"1_Pooling/config.json": {"pooling_mode": "odd"}}, "odd"),
        (["Transformer", "Pooling"], {"modules.json": [3]}, "are damaged"),
        (
            ["Transformer", "Pooling"],
            {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}},
            "SparseEncoder",
        ),
    ],
)
def test_what_is_not_modelled_is_refused(tmp_path, kinds, files, expected):
    with pytest.raises(InputError, match=expected):
        Encoder.load(write_modules(tmp_path, files, *kinds))


def test_a_tokenizer_of_another_model(plain):
    with (plain / "vocab.txt").open("a") as file:
        file.write("zebra\n")
    with pytest.raises(InputError, match="gave the id 23, and the model has only 23"):
        Encoder.load(plain).embed(["zebra"])


def test_replaced_arrays_take_effect_and_a_copy_is_the_same(plain):
    encoder = Encoder.load(plain)
    before = encoder.embed(TEXTS)
    assert_array_equal(pickle.loads(pickle.dumps(encoder)).embed(TEXTS), before)
    encoder.params["4"]["1"]["6_norm"]["bias"] += 1
    assert_allclose(encoder.embed(TEXTS), before + 1, atol=1e-5)


def test_the_embed_command(plain, tmp_path, capsys):
    source, target = tmp_path / "texts.txt", tmp_path / "out.npy"
    source.write_text("\r\n".join(TEXTS), "utf-16", newline="")
    command = ["embed", str(plain), "--input", str(source), "--output", str(target)]
    main([*command, "--prompt", "q "])
    assert_allclose(np.load(target), [states(f"q {t}").mean(0) for t in TEXTS], atol=1e-5)
    assert "Wrote 6 embeddings of width 8" in capsys.readouterr().err
    main([*command, "--int8"])
    assert 1e-4 < np.abs(np.load(target) - [states(t).mean(0) for t in TEXTS]).max() < 0.1
    capsys.readouterr()
    assert "takes a .npy file" in mistake(capsys, main, *command[:-1], "out.csv")
    assert "gone.txt" in mistake(capsys, main, *command, "--input", "gone.txt")
    assert "max_length: expected" in mistake(capsys, main, *command, "--max-length", 99)


@pytest.mark.slow
def test_a_hugging_face_classifier(tmp_path, capsys):
    classifier = Classifier.load(folder := write_classifier(tmp_path / "theirs"))
    scores = np.exp([logits(classifier_tensors(), ids_of(text)) for text in TEXTS])
    expected = scores / scores.sum(1, keepdims=True)
    assert classifier.classes == ("no", "yes", "maybe")
    assert_allclose(classifier.probabilities(TEXTS), expected, atol=1e-5)
    main(["predict", str(folder), TEXTS[0]])
    assert capsys.readouterr().out == f"{classifier.predict(TEXTS)[0]}\t{expected[0].max():.4f}\n"

    (small := Classifier.load(folder, int8=True)).save(tmp_path / "ours")
    assert 1e-5 < np.abs(small.probabilities(TEXTS) - expected).max() < 0.03
    again = Classifier.load(tmp_path / "ours")
    assert_array_equal(again.probabilities(TEXTS), small.probabilities(TEXTS))


def test_a_hugging_face_classifier_of_several_labels(tmp_path):
    folder = write_classifier(tmp_path / "theirs", problem_type="multi_label_classification")
    classifier = Classifier.load(folder)
    scores = np.array([logits(classifier_tensors(), ids_of(text)) for text in TEXTS])
    assert_allclose(classifier.probabilities(TEXTS), 1 / (1 + np.exp(-scores)), atol=1e-5)
    assert list(map(len, classifier.predict(TEXTS))) == (scores >= 0).sum(1).tolist()


def test_what_is_no_classifier(plain, tmp_path, capsys):
    assert "--model bert --pretrained" in mistake(capsys, main, "predict", plain, "a")
    with pytest.raises(InputError, match="gives several scores"):
        Classifier.load(write_classifier(tmp_path / "scores", problem_type="regression"))
    with pytest.raises(InputError, match="or hf:OWNER/NAME"):
        Classifier.load("us/tiny")
    assert "OFFLINE forbids" in mistake(capsys, main, "predict", "hf:us/absent", "a")
    assert "a bag model" in mistake(capsys, main, "predict", FIXTURES / "run_v1", "a", "--int8")


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_is_told_to_spawn(plain):
    functions = Classifier.load(FIXTURES / "lstm_run_v1").predict, Encoder.load(plain).embed
    with (
        warnings.catch_warnings(action="ignore"),
        multiprocessing.get_context("fork").Pool(1) as pool,
    ):
        for function in functions:
            assert len(function(TEXTS)) == 6
            with pytest.raises(RuntimeError, match='get_context\\("spawn"\\)'):
                pool.map_async(function, [TEXTS]).get(60)
