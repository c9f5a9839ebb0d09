"""`jaxnets export`."""

import json
import shutil

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from tokenizers import Tokenizer

import jaxnets as jn
from jaxnets.cli import main
from tests.interop.bert import write_modules
from tests.interop.onnx.support import assert_agrees, ragged, run, weights
from tests.interop.pretrained import MINILM
from tests.layers.support import normal
from tests.support import FIXTURES, cached, mistake
from tests.text.test_pairs import write_cross_encoder

TEXTS = ["Stocks fell on Wall Street as oil rose again", "", "The team won", "a new chip " * 200]


def exported(capsys, source, folder):
    main(["export", str(source), "--onnx", str(folder / "out.onnx")])
    return folder / "out.onnx", capsys.readouterr().out.splitlines()[1:]


def saved(path, model, **metadata):
    jn.save(path, model, *weights(model), metadata=metadata)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run_v1", "lstm_run_v1", "transformer_run_v1", "embed_run_v1"])
def test_a_text_run(tmp_path, capsys, name):
    path, lines = exported(capsys, FIXTURES / name, tmp_path)
    classifier = jn.text.Classifier.load(FIXTURES / name)
    odds = np.exp(run(path, *classifier.encode(TEXTS)))
    assert_allclose(odds / odds.sum(1, keepdims=True), classifier.probabilities(TEXTS), atol=1e-4)
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(metadata["classes"]) == list(classifier.classes)
    assert [line.split(None, 3) for line in lines[:3]] == [
        ["input", "x", "int32", "(batch, length)"],
        ["input", "mask", "bool", "(batch, length)"],
        ["output", "y", "float32", f"(batch, {len(classifier.classes)})"],
    ]


@pytest.mark.slow
def test_an_embed_run_refuses_subwords_without_their_ngrams(tmp_path, capsys):
    path, _ = exported(capsys, FIXTURES / "embed_run_v1", tmp_path)
    subwords = Tokenizer.from_file(str(FIXTURES / "embed_run_v1" / "tokenizer.json"))
    ids = np.array([subwords.encode(TEXTS[0]).ids], np.int32)
    with pytest.raises(Exception, match="needs the ids of n-grams after the subwords"):
        run(path, ids, np.ones(ids.shape, bool))


def test_a_run_of_images(tmp_path, capsys):
    model = jn.Sequential(jn.Conv2D(1, 2, 3), jn.BatchNorm(2), jn.Flatten(3))
    spec = {"shape": ["batch", 5, 5, 1], "dtype": "float32"}
    saved(tmp_path / "model.safetensors", model, input=spec)
    path, lines = exported(capsys, tmp_path, tmp_path)
    assert lines == [
        "input   x     float32  (batch, 5, 5, 1)",
        "output  y     float32  (batch, 50)",
    ]
    assert_agrees(path, model, normal(3, 5, 5, 1))


@pytest.mark.slow
def test_a_model_file_of_ids_with_a_greatest_length(tmp_path, capsys):
    model = jn.Sequential(jn.Embedding(7, 4), jn.LearnedPositions(5, 4))
    path, lines = exported(capsys, saved(tmp_path / "m.safetensors", model), tmp_path)
    assert lines[-1] == "length is 1 to 5"
    assert_agrees(path, model, np.arange(15, dtype=np.int32).reshape(3, 5) % 7, ragged((3, 5)))


def test_a_fortran_file(tmp_path, capsys):
    model = jn.MLP([3, 5, 2], "sigmoid")
    jn.interop.save_fortran(tmp_path / "net.txt", model, *weights(model))
    assert_agrees(exported(capsys, tmp_path / "net.txt", tmp_path)[0], model, normal(6, 3))


@pytest.mark.slow
def test_mistakes(tmp_path, capsys):
    def refusal(source, target=tmp_path / "out.onnx"):
        return mistake(capsys, main, "export", source, "--onnx", target)

    assert "does not exist" in refusal(tmp_path / "absent")
    assert "give the run folder" in refusal(tmp_path)
    assert "does not record the shape" in refusal(saved(tmp_path / "a", jn.Conv2D(1, 2, 3)))
    assert "is not valid" in refusal(saved(tmp_path / "b", jn.Dense(2, 2), input={"shape": 3}))
    file = saved(tmp_path / "c", jn.Dense(2, 2))
    assert "would replace" in refusal(file, file)
    assert "is a folder" in refusal(file, tmp_path)
    folder = shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    for source in folder, folder / "model.safetensors", file:
        assert "would replace" in refusal(source, folder / "classifier.json")
    misnamed = saved(tmp_path / "d.onnx", jn.Dense(2, 2))
    assert "would replace" in refusal(misnamed, misnamed)
    assert not (tmp_path / "out.onnx").exists()


def from_strings(path, texts):
    """What a program gets that has only ONNX Runtime and `tokenizers`."""
    encoded = Tokenizer.from_file(str(path.with_suffix(".tokenizer.json"))).encode_batch(texts)
    session = onnxruntime.InferenceSession(path)
    fields = {
        "x": ("ids", np.int32),
        "mask": ("attention_mask", bool),
        "types": ("type_ids", np.int32),
    }
    inputs = {
        name: np.array([getattr(own, fields[name][0]) for own in encoded], fields[name][1])
        for name in (given.name for given in session.get_inputs())
    }
    return session.run(["y"], inputs)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm_run_v1", "transformer_run_v1"])
def test_a_network_and_its_tokenizer_read_raw_strings(tmp_path, capsys, name):
    found = jax.nn.softmax(from_strings(exported(capsys, FIXTURES / name, tmp_path)[0], TEXTS))
    assert_allclose(found, jn.text.Classifier.load(FIXTURES / name).probabilities(TEXTS), atol=1e-4)


@pytest.mark.slow
def test_so_does_a_cross_encoder(tmp_path, capsys):
    folder, pairs = write_cross_encoder(tmp_path / "theirs", None), [("a b", "c"), ("", "d e " * 9)]
    found = from_strings(exported(capsys, folder, tmp_path)[0], pairs)
    assert_allclose(found[:, 0], jn.text.Regressor.load(folder).predict(pairs), atol=1e-4)


@pytest.mark.slow
def test_so_does_an_encoder_with_a_prompt_and_short_vectors(tmp_path, capsys):
    general = {"prompts": {"query": "q r "}, "default_prompt_name": "query", "truncate_dim": 4}
    files = {
        "1_Pooling/config.json": {"include_prompt": False},
        "config_sentence_transformers.json": general,
    }
    folder, texts = (
        write_modules(tmp_path / "theirs", files, "Transformer", "Pooling"),
        ["a", "b c " * 9],
    )
    found = from_strings(exported(capsys, folder, tmp_path)[0], texts)
    assert_allclose(found, jn.text.Encoder.load(folder).embed(texts), atol=1e-4)


@pytest.mark.once
def test_so_does_a_published_encoder_by_its_name(tmp_path, capsys):
    cached(MINILM, "model.safetensors")
    found = from_strings(exported(capsys, MINILM, tmp_path)[0], TEXTS)
    assert_allclose(found, jn.text.Encoder.load(MINILM).embed(TEXTS), atol=1e-4)


@pytest.mark.slow
def test_an_embed_run_of_pairs_and_windows(tmp_path, capsys):
    path, _ = exported(capsys, run_folder := FIXTURES / "embed_pairs_run_v3", tmp_path)
    classifier, pairs = jn.text.Classifier.load(run_folder), [("a b " * 9, "c"), ("", "d a")]
    found = jax.nn.softmax(run(path, *classifier.encode(pairs)))
    assert_allclose(found, classifier.probabilities(pairs), atol=1e-4)


def test_a_mistyped_folder_is_not_looked_up_and_no_other_file_is_replaced(tmp_path, capsys):
    target = tmp_path / "out.onnx"
    for name in "runs/tickets", "tests/tickets", "models/a.safetensors":
        assert "does not exist" in mistake(capsys, main, "export", name, "--onnx", target)
    (tmp_path / "out.tokenizer.json").write_text("mine")
    assert "would replace" in mistake(
        capsys, main, "export", FIXTURES / "lstm_run_v1", "--onnx", target
    )
    assert not target.exists()


@pytest.mark.parametrize(("flag", "name"), [("onnx", "a.onnx"), ("fortran", "net.f90")])
def test_a_tilde_that_the_shell_left_is_the_home_folder(flag, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = saved(tmp_path / "model.safetensors", jn.Dense(3, 2))
    main(["export", str(path), f"--{flag}=~/{name}"])
    assert (tmp_path / name).is_file()
