"""A user's composites, with pytrees and keywords."""

import numpy as np
import onnxruntime
import pytest

import jaxnets as jn
from tests.interop.onnx.support import export, weights
from tests.layers.composites import Gated, Siamese, Tagger
from tests.layers.support import assert_trees_close, normal

TAGGER = Tagger(jn.Embedding(7, 4), jn.Embedding(3, 4))


def test_a_pair_goes_in(tmp_path):
    model, (a, b) = Siamese(Gated(4)), normal(2, 5, 4)
    path, (params, state) = export(tmp_path, model, (a[:2], b[:2])), weights(model)
    (y,) = onnxruntime.InferenceSession(path).run(["y"], {"x.0": a, "x.1": b})
    assert_trees_close(y, model.apply(params, (a, b), state=state), 1e-4)


def test_keywords_go_in_and_a_pytree_comes_out(tmp_path):
    heads = jn.Parallel(jn.Dense(4, 2), jn.GlobalAvgPool1D(), merge=None)
    model = jn.Sequential(TAGGER, heads, lambda pair: {"tags": pair[0], "mean": pair[1]})
    zeros = np.zeros((1, 3), np.int64)
    options = {"mask": zeros == 0, "keywords": {"kinds": zeros}, "dynamic_axes": (0, 1)}
    session = onnxruntime.InferenceSession(export(tmp_path, model, zeros, **options))
    ids = np.arange(10).reshape(2, 5) % 7
    given = {"mask": ids != 4, "kinds": ids % 3}
    tags, mean = session.run(["y.tags", "y.mean"], {"x": ids} | given)
    assert_trees_close({"tags": tags, "mean": mean}, model.apply(weights(model)[0], ids, **given))


def test_an_id_out_of_range_in_the_example_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"example: .* 0 to 2, got 5"):
        export(tmp_path, TAGGER, [[5]], keywords={"kinds": [[5]]})
