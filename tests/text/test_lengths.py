"""`max_length`, and the windows in which `embed` reads a long text."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.text import Classifier
from jaxnets.text._recipes import embed
from tests.interop import bert

pytestmark = pytest.mark.usefixtures("_one_device")


@pytest.fixture
def tiny(tmp_path):
    """It reads 9 tokens at a time: 7 words, and two special ones."""
    return bert.write_tokenizer(bert.write(tmp_path / "tiny"))


def late_words(count, seed=0):
    """Only what follows the first 7 words shows the label."""
    random = np.random.default_rng(seed)
    starts = (" ".join(random.choice(list("cdefghijk"), 7)) for _ in range(count))
    return [start + f" {'ab'[i % 2]}" * 10 for i, start in enumerate(starts)], [0, 1] * (count // 2)


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.slow
def test_embed_reads_all_of_a_text_in_windows(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(embed, "LEAST_GAIN", np.inf)  # so that n-grams cannot help
    Classifier.fit(*late_words(100), "embed", pretrained=tiny, folder=tmp_path / "run")
    fitted, (texts, labels) = Classifier.load(tmp_path / "run"), late_words(40, seed=1)
    assert fitted.predict(texts) == labels
    assert "too long" not in capsys.readouterr().err

    def expected(text):
        words, total = text.split(), 0
        for start in range(0, len(words) or 1, 7):
            states = bert.hidden_states(
                bert.new_tensors(), bert.ids_of(" ".join(words[start:][:7]))
            )
            total += len(states) * unit(states.mean(0))
        head, near = (
            np.array(unit(total) @ fitted.params[n]["weight"]) + fitted.params[n]["bias"]
            for n in ("head", "centroids")
        )
        return jax.nn.softmax(head * near.max().clip(0.05, 1))

    texts = ["", "a", "c " * 7, "c d " * 4, "a b c d e " * 9, *texts[:2]]
    found, (ids, mask) = fitted.probabilities(texts), fitted.encode(texts)
    assert_allclose(found, list(map(expected, texts)), atol=1e-4)
    logits = jax.jit(fitted.model.apply)(fitted.params, ids, mask=mask, state=fitted.state)
    assert_allclose(jax.nn.softmax(logits), found, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "read"), [(5, 5), (14, 14), (19, 18)])
def test_a_limit_for_embed_is_shared_among_its_windows(tiny, limit, read, capsys):
    fitted = Classifier.fit(*late_words(20), "embed", pretrained=tiny, max_length=limit)
    assert (
        f"20 of 20 texts were too long for the model, and were cut to their first {read} tokens"
        in capsys.readouterr().err
    )
    ids, mask = fitted.encode(["a " * 50])
    assert (ids[mask] < fitted.model.first_ngram).sum() == read


@pytest.mark.slow
@pytest.mark.parametrize(("model", "limit"), [("transformer", 300), ("lstm", 6), ("bert", 5)])
def test_a_limit_for_a_network(model, limit, tiny, tmp_path):
    options = {"pretrained": tiny} if model == "bert" else {}
    Classifier.fit(*late_words(8), model, max_length=limit, max_steps=1, **options).save(
        tmp_path / "run"
    )
    assert_array_equal(Classifier.load(tmp_path / "run").encode(["a " * 999])[0].shape, (1, limit))


@pytest.mark.parametrize(
    ("model", "limit", "message"),
    [
        ("bag", 50, "bag reads whole texts"),
        ("bert", 10, "reads at most 9 tokens"),
        ("bert", 2, "at least 3 tokens"),
        ("embed", 2, "at least 3 tokens"),
        ("lstm", 0, "max_length: expected"),
        ("lstm", 10**9, "at most 1,048,576"),
    ],
)
def test_limits_that_cannot_be(model, limit, message, tiny):
    options = {"pretrained": tiny} if model in ("embed", "bert") else {}
    with pytest.raises(jn.InputError, match=message):
        Classifier.fit(*late_words(8), model, max_length=limit, **options)
