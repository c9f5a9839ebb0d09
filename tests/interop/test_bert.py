import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets._pretrained.load import config_of, load_encoder
from jaxnets._pretrained.weights import in_jax
from jaxnets.layers._positions import TokenTypes
from tests.interop.bert import CONFIGS, hidden_states, new_tensors, write
from tests.support import run

IDS = np.random.default_rng(1).integers(0, 23, (3, 9))
MASK = np.arange(9) < np.array([[9], [4], [1]])
KINDS = pytest.mark.parametrize("kind", CONFIGS)
QUERY = "encoder.layer.1.attention.self.query.weight"
apply = jax.jit(lambda model, params: model.apply(params, IDS, mask=MASK), static_argnums=0)


def check(loaded, tensors, tolerance=1e-5, **settings):
    got = np.asarray(apply(loaded.model, loaded.params), np.float64)
    for row, ids, kept in zip(got, IDS, MASK, strict=True):
        expected = hidden_states(tensors, ids[kept], **settings)
        np.testing.assert_allclose(row[kept], expected, atol=tolerance, rtol=0)
    assert not got[~MASK].any()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(loaded.params)} == {"float32"}


def refusal(folder):
    with pytest.raises(InputError) as caught:
        jn.interop.load_pretrained(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(folder), "FOLDER")


def shard(folder, **changes):
    """Into two files, and a third, absent, that holds only a head."""
    (folder / "model.safetensors").unlink()
    tensors = new_tensors()
    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        own = {name: tensors[name] for name in files if files[name] == file}
        safetensors.numpy.save_file(own, folder / file)
    files |= {"cls.bias": "head.safetensors"} | changes
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@KINDS
def test_hidden_states(tmp_path, kind, capsys):
    loaded = jn.interop.load_pretrained(str(write(tmp_path, kind=kind)))
    check(loaded, new_tensors(kind), kind=kind)
    eps = 0.01 if kind == "bert" else 1e-12
    block = jn.TransformerBlock(8, 2, 12, norm="post", dropout=0.25, eps=eps)
    types = TokenTypes(3 if kind == "bert" else 0, 8)
    front = jn.Embedding(23, 8), types, jn.LearnedPositions(9, 8), jn.LayerNorm(8, eps=eps)
    assert loaded.model == jn.Sequential(*front, jn.Dropout(0.25), jn.TransformerEncoder(block, 2))
    facts = {"architecture": kind, "features": 8, "max_length": 9, "vocabulary": 23}
    facts |= {"head": "none", "labels": [], "unused": []}
    assert (loaded.metadata, loaded.state) == (facts, {})
    assert capsys.readouterr() == ("", "")


@KINDS
def test_the_encoder_of_a_classifier_needs_no_token_types(tmp_path, kind):
    loaded = in_jax(load_encoder(write(tmp_path, kind=kind), config_of(tmp_path, "a test")))
    check(loaded, new_tensors(kind), kind=kind)
    assert loaded.model.layers[:2] == (jn.Embedding(23, 8), jn.LearnedPositions(9, 8))


@KINDS
def test_prefixes_old_names_and_heads(tmp_path, kind):
    tensors = new_tensors(kind)
    stored = {
        f"{kind}.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in tensors.items()
    }
    stored[f"{kind}.embeddings.position_ids"] = np.arange(9)[None]
    stored["cls.predictions.transform.LayerNorm.gamma"] = np.ones(5, np.float32)
    check(jn.interop.load_pretrained(write(tmp_path, stored, kind)), tensors, kind=kind)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_weights_of_other_widths(tmp_path, dtype):
    tensors = {name: x.astype(dtype) for name, x in new_tensors().items()}
    check(jn.interop.load_pretrained(write(tmp_path, tensors)), tensors)


def test_only_the_shards_in_use_are_read(tmp_path):
    check(jn.interop.load_pretrained(shard(write(tmp_path))), new_tensors())


def test_more_than_ten_layers_keep_their_order(tmp_path):
    tensors = new_tensors(layers=11)
    blocks = jn.interop.load_pretrained(write(tmp_path, tensors, num_hidden_layers=11)).params["5"]
    for i in range(11):
        expected = tensors[f"encoder.layer.{i}.output.LayerNorm.bias"]
        np.testing.assert_array_equal(blocks[f"{i:02}"]["6_norm"]["bias"], expected)


@pytest.mark.parametrize("name", ["gelu_new", "relu", "swish"])
def test_activations_in_a_model_cut_to_one_layer(tmp_path, name):
    loaded = jn.interop.load_pretrained(write(tmp_path, hidden_act=name, num_hidden_layers=1))
    check(loaded, new_tensors(), layers=1, activation=name)


def test_computing_in_bfloat16_and_saving(tmp_path):
    loaded = jn.interop.load_pretrained(write(tmp_path), dtype=jnp.bfloat16)
    check(loaded, new_tensors(), tolerance=0.15)
    jn.save(tmp_path / "ours.safetensors", *loaded, metadata=loaded.metadata)
    again = jn.load(tmp_path / "ours.safetensors")
    assert (again.model, again.metadata) == (loaded.model, loaded.metadata)
    before, after = apply(loaded.model, loaded.params), apply(again.model, again.params)
    assert after.dtype == jnp.bfloat16
    np.testing.assert_array_equal(after, before)


def test_the_trainer_can_tell_which_rows_are_read(tmp_path):
    lookups = jn.interop.load_pretrained(write(tmp_path)).model._lookups(IDS, MASK)
    np.testing.assert_array_equal(lookups["0", "table"][0], np.where(MASK, IDS, -1))


def test_a_second_dropout_rate_gets_a_notice(tmp_path, capsys):
    model = jn.interop.load_pretrained(write(tmp_path, attention_probs_dropout_prob=0.5)).model
    assert model.layers[-1].block.dropout == 0.25
    assert "attention weights at a rate of 0.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "bart"),
        ("model_type", ["bert"]),
        ("position_embedding_type", "relative_key"),
        ("is_decoder", True),
        ("add_cross_attention", True),
        ("hidden_act", "quick_gelu"),
        ("hidden_act", {}),
        ("pruned_heads", {"0": [1]}),
        ("quantization_config", {"load_in_8bit": True}),
        ("auto_map", {"AutoModel": "mine.Model"}),
        ("hidden_size", "8"),
        ("vocab_size", None),
        ("intermediate_size", 10**30),
        ("num_hidden_layers", 0),
        ("num_attention_heads", True),
        ("hidden_dropout_prob", 2),
        ("layer_norm_eps", float("nan")),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, name, value):
    message = refusal(write(tmp_path, **{name: value}))
    assert name in message
    assert repr(value) in message


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"num_attention_heads": 3}, "3 heads do not divide 8 features"),
        ({"num_hidden_layers": 100}, "has no tensor encoder.layer.2."),
        ({"vocab_size": 24}, "word_embeddings.weight of shape (24, 8), got (23, 8)"),
        ({"intermediate_size": 16}, "intermediate.dense.bias of shape (16,), got (12,)"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, changes, expected):
    assert expected in refusal(write(tmp_path, **changes))


def test_missing_misshapen_and_quantised_tensors(tmp_path):
    tensors = new_tensors()
    query = tensors.pop(QUERY)
    assert f"has no tensor {QUERY}" in refusal(write(tmp_path, tensors))
    message = refusal(write(tmp_path, tensors | {QUERY: query[:4]}))
    assert f"expected {QUERY} of shape (8, 8), got (4, 8)" in message
    assert f"{QUERY} as I8" in refusal(write(tmp_path, tensors | {QUERY: query.astype(np.int8)}))


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("config.json", b'{"model_type": "be', "config.json is damaged"),
        ("config.json", b"\xff\x80", "config.json is damaged"),
        ("config.json", b"[]", "expected a JSON object, got list"),
        ("config.json", b"{}", "has no model_type"),
        ("config.json", b'{"model_type": "bert"}', "hidden_size"),
        ("model.safetensors", b"", "model.safetensors is damaged"),
        ("model.safetensors", None, "model.safetensors is damaged"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_files(tmp_path, file, content, expected):
    path = write(tmp_path) / file
    path.write_bytes(path.read_bytes()[:-10] if content is None else content)
    assert expected in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("gone.safetensors", "FOLDER has no gone.safetensors"),
        ("model-0.safetensors", f"lists {QUERY}, which it lacks"),
        ("../model-1.safetensors", "index.json is damaged"),
        (1, "index.json is damaged"),
    ],
)
def test_a_wrong_index(tmp_path, file, expected):
    assert expected in refusal(shard(write(tmp_path), **{QUERY: file}))


def test_a_pickle_is_refused_with_the_way_to_convert_it(tmp_path):
    (write(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert "from_pretrained('FOLDER').save_pretrained(" in refusal(tmp_path)


@pytest.mark.slow
def test_a_folder_needs_no_other_framework(tmp_path):
    code = (
        "import sys, jaxnets as jn; jn.interop.load_pretrained('.'); "
        "print({'torch', 'transformers', 'huggingface_hub', 'tokenizers'} & set(sys.modules))"
    )
    done = run([sys.executable, "-c", code], write(tmp_path))
    assert done.stdout == "set()\n", done.stderr
