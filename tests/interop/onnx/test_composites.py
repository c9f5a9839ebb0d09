"""A user's composites, with pytrees and keywords."""

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jaxnets as jn
from tests.interop.onnx.support import export, weights
from tests.layers.composites import Gated, Siamese, Tagger
from tests.layers.support import assert_trees_close, normal

TAGGER = Tagger(jn.Embedding(7, 4), jn.Embedding(3, 4))


@pytest.mark.slow
def test_a_pair_goes_in(tmp_path):
    model, (a, b) = Siamese(Gated(4)), normal(2, 5, 4)
    path, (params, state) = export(tmp_path, model, (a[:2], b[:2])), weights(model)
    (y,) = onnxruntime.InferenceSession(path).run(["y"], {"x.0": a, "x.1": b})
    assert_trees_close(y, model.apply(params, (a, b), state=state), 1e-4)


@pytest.mark.slow
def test_keywords_go_in_and_a_pytree_comes_out(tmp_path):
    heads = jn.Parallel(jn.Dense(4, 2), jn.GlobalAvgPool1D(), merge=None)
    model = jn.Sequential(TAGGER, heads, lambda pair: {"tags": pair[0], "mean": pair[1]})
    zeros = np.zeros((1, 3), np.int64)
    options = {"mask": zeros == 0, "keywords": {"kinds": zeros}, "dynamic_axes": (0, 1)}
    session = onnxruntime.InferenceSession(export(tmp_path, model, zeros, **options))
    ids = np.arange(10).reshape(2, 5) % 7
    given = {"mask": ids != 4, "kinds": ids % 3}
    tags, mean = session.run(["tags", "mean"], {"x": ids} | given)
    assert_trees_close({"tags": tags, "mean": mean}, model.apply(weights(model)[0], ids, **given))


@pytest.mark.slow
def test_inputs_and_outputs_go_by_their_keys_and_may_have_lengths_of_their_own(tmp_path):
    def score(x, mask):
        query, passage = (
            jnp.where(mask[k][..., None], x[k], 0).sum(1) for k in ("query", "passage")
        )
        return {"score": (query * passage).sum(-1), "query": query}

    def inputs(rows, *lengths):
        x = {k: normal(rows, n, 4) for k, n in zip(("query", "passage"), lengths, strict=True)}
        return x, {k: a[..., 0] > -1 for k, a in x.items()}

    (x, mask), model = inputs(2, 3, 3), jn.Lambda(score)
    axes = {"query": {0: "batch", 1: "short"}, "passage": {0: "batch", 1: "long"}}
    session = onnxruntime.InferenceSession(export(tmp_path, model, x, mask=mask, dynamic_axes=axes))
    assert {value.name: value.shape[1] for value in session.get_inputs()} == {
        "query": "short", "passage": "long", "mask.query": "short", "mask.passage": "long"
    }  # fmt: skip
    x, mask = inputs(5, 2, 7)
    found = session.run(["score", "y.query"], x | {f"mask.{k}": a for k, a in mask.items()})
    assert_trees_close(found, list(score(x, mask).values()), 1e-4)
    with pytest.raises(ValueError, match="short is both 2 and 7"):
        export(tmp_path, model, x, mask=mask, dynamic_axes=dict.fromkeys(x, axes["query"]))
    with pytest.raises(ValueError, match=r"expected inputs among.*got 'text'"):
        export(tmp_path, model, x, mask=mask, dynamic_axes={"text": (0,)})


def test_each_inputs_unnamed_axes_are_its_own(tmp_path):
    model, x = (
        jn.Lambda(lambda x: x["q"].mean(1) - x["p"].mean(1)),
        dict.fromkeys("qp", normal(1, 4)),
    )
    path = export(tmp_path, model, x, dynamic_axes=dict.fromkeys(x, (0, 1)))
    ones = {"q": np.ones((2, 5), np.float32), "p": np.ones((2, 10), np.float32)}
    assert onnxruntime.InferenceSession(path).run(None, ones)[0].tolist() == [0, 0]


def test_a_pair_for_a_function_is_not_stacked(tmp_path):
    model, (a, b) = jn.Sequential(lambda pair: pair[0] - 2 * pair[1], jn.Bias(4)), normal(2, 5, 4)
    session = onnxruntime.InferenceSession(export(tmp_path, model, (a[:2], b[:2])))
    (y,) = session.run(["y"], {"x.0": a, "x.1": b})
    assert_trees_close(y, a - 2 * b + weights(model)[0]["1"]["bias"][None], 1e-5)


def test_an_id_out_of_range_in_the_example_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"example: .* 0 to 2, got 5"):
        export(tmp_path, TAGGER, [[5]], keywords={"kinds": [[5]]})
