"""Texts that are longer than a model reads are counted in a notice."""

import numpy as np
import pytest
from tokenizers import Tokenizer

from jaxnets import cli
from jaxnets.text import Classifier, Encoder
from tests.interop.pretrained import MINILM
from tests.support import FIXTURES, cached


def notice(cut, total, kept):
    return f"{cut} of {total} texts were too long for the model, and were cut to their {kept}.\n"


@pytest.mark.parametrize("run", ["lstm_run_v1", "embed_run_v1"])
@pytest.mark.parametrize("method", ["predict", "probabilities", "encode"])
def test_a_classifier_counts_the_texts_with_too_many_tokens(run, method, capsys):
    whole = Tokenizer.from_file(str(FIXTURES / run / "tokenizer.json"))
    limit = whole.truncation["max_length"]
    whole.no_truncation()
    texts = ["a " * count for count in range(limit - 4, limit + 4)] * 2
    texts += ["a" + " " * 100 * limit, "a " * 100 * limit, " " * 100 * limit + "a " * limit]
    cut = [text for text in texts if len(whole.encode(text)) > limit]
    use = getattr(Classifier.load(FIXTURES / run), method)

    use(texts)
    assert capsys.readouterr() == ("", notice(len(cut), len(texts), f"first {limit} tokens"))
    use([text for text in texts if text not in cut])
    assert capsys.readouterr() == ("", "")


def test_a_bag_counts_the_texts_with_too_many_characters(capsys):
    Classifier.load(FIXTURES / "run_v3").predict(["a" * size for size in range(2**20, 2**20 + 3)])
    assert capsys.readouterr().err == notice(2, 3, "first 1,048,576 characters")


@pytest.mark.once
def test_an_encoder_counts_the_prompt_too(capsys):
    encoder = Encoder.load(cached(MINILM), max_length=8)
    encoder.embed(["a " * 6])
    assert capsys.readouterr().err == ""
    encoder.embed(["a " * count for count in range(4, 8)], prompt="b ")
    assert capsys.readouterr().err == notice(2, 4, "first 8 tokens")


@pytest.mark.once
def test_the_embed_command_gives_one_notice_for_the_whole_file(tmp_path, capsys):
    (file := tmp_path / "texts.txt").write_text("a b c d e f g\nshort\n" * 1500)
    options = "--input", file, "--output", tmp_path / "out.npy", "--max-length", 8
    cli.main(["embed", *map(str, (cached(MINILM), *options))])
    assert capsys.readouterr().err.count(notice("1,500", "3,000", "first 8 tokens")) == 1
    assert len(np.load(tmp_path / "out.npy")) == 3000


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        ("bag", "first 1,048,576 characters"),
        pytest.param("lstm", "first 256 tokens", marks=pytest.mark.slow),
        pytest.param("embed", "first 256 tokens", marks=pytest.mark.once),
    ],
)
def test_training_counts_them_once(model, kept, capsys):
    if model == "embed":
        cached(MINILM, "model.safetensors")
    long = "a b " * (2**18 + 1 if model == "bag" else 200)
    options = {"max_steps": 1, "max_length": 256 if model == "embed" else None, "progress": False}
    Classifier.fit([long, "one", long, "two"], list("xyxy"), model, **options)
    assert capsys.readouterr().err == notice(2, 4, kept)
