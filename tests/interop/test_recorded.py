"""Loading and saving MPNet, T5 and the image models, against recorded outputs of transformers."""

import dataclasses
import json
import os
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets.layers._pooling import SentencePooling
from tests.interop.recorded import FOLDER, KINDS, expected
from tests.interop.tiny import IDS, IMAGES, MASK, assert_near, change, our_output

KEY = jax.random.key(0)
load, save = jn.interop.load_pretrained, jn.interop.save_pretrained
VIT = FOLDER / "vit"


def tensors(folder):
    return load_file(folder / "model.safetensors")


def assert_equal(actual, wanted):
    assert actual.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def trained(params):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda a: a + 0.1 * random.standard_normal(a.shape, np.float32), params)


@pytest.mark.parametrize("name", KINDS)
def test_the_outputs_and_the_way_back(name, tmp_path, capsys):
    jn.save(tmp_path / "ours", *load(FOLDER / name))
    assert capsys.readouterr() == ("", "")
    loaded = jn.load(tmp_path / "ours")
    assert_near(our_output(*loaded), expected(name))
    save(tmp_path / "same", *loaded, like=FOLDER / name)
    assert_equal(tensors(tmp_path / "same"), tensors(FOLDER / name))
    params = trained(loaded.params)
    save(tmp_path / "new", loaded.model, params, loaded.state, like=FOLDER / name)
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path / "new").params, params)


@pytest.mark.parametrize("name", ["t5", "dinov2"])
def test_a_scan_with_remat(name, tmp_path):
    model, params, _ = load(FOLDER / name, scan=True)
    assert_near(our_output(model, params), expected(name))
    save(tmp_path, jn.remat(model), params, like=FOLDER / name)
    assert_equal(tensors(tmp_path), tensors(FOLDER / name))


def test_16_bits_are_kept_unless_that_would_round(tmp_path):
    like = shutil.copytree(VIT, tmp_path / "like")
    narrow = {name: array.astype("bfloat16") for name, array in tensors(like).items()}
    save_file(narrow, like / "model.safetensors")
    change(like / "config.json", dtype="bfloat16")
    model, params, _ = load(like)
    save(tmp_path / "same", model, params, like=like)
    assert_equal(tensors(tmp_path / "same"), narrow)
    save(tmp_path / "new", model, params := trained(params), like=like)
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path / "new").params, params)
    assert json.loads((tmp_path / "new" / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.slow
def test_a_new_head_on_a_nested_body(tmp_path):
    body, arrays, _ = load(VIT, head="none")
    model = jn.Sequential(
        body=body, pool=jn.FirstStep(), noise=jn.Dropout(0.5), head=jn.Dense(8, 3)
    )
    params = model.init(KEY) | {"body": arrays}
    with pytest.raises(InputError, match="labels: expected 3 different names"):
        save(tmp_path, model, params, like=VIT, labels=["a", "b"])
    save(tmp_path, model, params, like=VIT, labels=["a", "b", "c"])
    again = load(tmp_path)
    assert again.metadata["labels"] == ["a", "b", "c"]
    assert_near(our_output(*again), our_output(model, params))


@dataclasses.dataclass(frozen=True)
class Doubled(jn.Dense):
    def apply(self, params, x, *, mask=None, state=None):
        return 2 * super().apply(params, x, mask=mask)


@pytest.mark.parametrize(
    ("at", "by", "message"),
    [
        ("3/1/4_mlp/1", jn.Activation("relu"), r"3/1/4_mlp/1 has \w+='relu', and not the 'gelu'"),
        ("3/0/1_attention", jn.MultiHeadAttention(8, 4), "3/0/1_attention has heads=4"),
        ("3/0/3_norm", jn.RMSNorm(8), r"3/0/3_norm is RMSNorm\(8\), and not the LayerNorm"),
        ("5", Doubled(8, 2), "5 is Doubled"),
        (
            "5",
            jn.Sequential(jn.Dense(8, 2), jn.Bias(2)),
            "5/1 is Bias.*no part of this ViTForImage",
        ),
        ("3/1", jn.TransformerBlock(8, 2, 6, eps=1e-12, layer_scale=1), "3/1/1_attention_scale"),
    ],
)
def test_a_model_that_no_longer_fits_is_refused_by_its_layer(at, by, message, tmp_path):
    with pytest.raises(InputError, match=message):
        save(tmp_path / "out", *jn.replace(*load(VIT), at=at, by=by, key=KEY), like=VIT)
    assert not any(tmp_path.iterdir())


def test_nothing_is_lost_or_half_written(tmp_path):
    loaded, out = load(FOLDER / "resnet"), tmp_path / "out"
    with pytest.raises(InputError, match="expected the state to have 0/1/mean"):
        save(out, loaded.model, loaded.params, like=FOLDER / "resnet")
    with pytest.raises(InputError, match="has int8 weights"):
        save(out, *jn.quantize(*loaded), like=FOLDER / "resnet")
    with pytest.raises(InputError, match="no longer fits"):
        save(out, *loaded, like=VIT)
    broken = mock.patch("jaxnets._pretrained.hub.write_json", side_effect=KeyboardInterrupt)
    with broken, pytest.raises(KeyboardInterrupt):
        save(out, *loaded, like=FOLDER / "resnet")
    assert not any(tmp_path.iterdir())
    save(out, *loaded, like=FOLDER / "resnet")
    assert len({os.stat(path).st_mode for path in out.iterdir()}) == 1  # noqa: PTH116
    with pytest.raises(InputError, match="already exists"):
        save(out, *loaded, like=FOLDER / "resnet")


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_adapters_and_a_trained_head_survive_pefts_format(scan, tmp_path):
    like = shutil.copytree(VIT, tmp_path / "like")
    base = load(like, scan=scan)
    model, params, _ = jn.lora(*base, rank=2, alpha=3, key=KEY, targets=["*query", "*4_mlp"])
    moved = trained(params)
    is_trained = lambda keys: "lora" in str(keys) or keys[0].key == "5"  # noqa: E731
    params = jax.tree.map_with_path(lambda keys, a, b: b if is_trained(keys) else a, params, moved)
    save(tmp_path / "out", model, params, like=like)
    with pytest.raises(InputError, match=r"0 is not as it is in .* jn\.merge_lora"):
        save(tmp_path / "all", model, moved, like=like)
    jn.save(tmp_path / "base", *base)
    for given in base, jn.load(tmp_path / "base"):  # the second does not know its config
        assert_near(our_output(*jn.load_lora(tmp_path / "out", *given)), our_output(model, params))
    shutil.rmtree(like)
    assert jn.load_lora(tmp_path / "out" / "adapter_model.safetensors", *base).model == model
    with pytest.raises(InputError, match="has no place for"):
        jn.load_lora(tmp_path / "out", *load(FOLDER / "t5"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora True"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"lora_alpha": "8"}, "expected lora_alpha to be"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_other_kinds_of_adapter_are_refused(changes, message, tmp_path):
    save(tmp_path, *jn.lora(*(base := load(VIT)), rank=1, key=KEY), like=VIT)
    change(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        jn.load_lora(tmp_path, *base)


def test_a_sentence_model_that_gives_logits_keeps_its_labels(tmp_path):
    body, arrays, _ = load(FOLDER / "mpnet", head="none")
    model = jn.Sequential(body, SentencePooling(("mean",)), jn.Dense(8, 2))
    params = model.init(KEY) | {"0": arrays}
    save(tmp_path, model, params, like=FOLDER / "mpnet", labels=["no", "yes"])
    assert json.loads((tmp_path / "config.json").read_text())["id2label"] == {"0": "no", "1": "yes"}


def test_mpnet_as_a_sentence_model_with_texts_end_to_end():
    model, params, _ = load(FOLDER / "mpnet")
    lengths = MASK.sum(1)
    packing = {"segments": np.repeat([0, 1], lengths), "positions": np.nonzero(MASK)[1]}
    assert_near(jax.jit(model.apply)(params, IDS[MASK], **packing), expected("mpnet"))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("resnet", {"depths": [1]}, "hidden_sizes to be a list of 1 integers"),
        ("resnet", {"depths": [1000, 1000]}, "at most 1,024 blocks"),
        ("vit", {"patch_size": 13}, "larger than its image_size"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "feed_forward_proj 'gated-mish'"),
        ("t5", {"relative_attention_max_distance": 2}, "relative_attention_max_distance to be"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets 64"),
    ],
)
def test_settings_that_are_not_modelled(name, changes, message, tmp_path):
    change(shutil.copytree(FOLDER / name, tmp_path / name) / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


def test_an_image_model_is_no_text_model():
    for reader in jn.interop.load_tokenizer, jn.text.Encoder.load, jn.text.Classifier.load:
        with pytest.raises(InputError, match="reads images and not text"):
            reader(VIT)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov2", "resnet"])
def test_the_predictor_and_onnx(name, tmp_path):
    import onnxruntime

    loaded = load(FOLDER / name)
    assert_near(jn.Predictor(*loaded)(IMAGES), expected(name))
    jn.interop.export_onnx(tmp_path / "m.onnx", *loaded, example=IMAGES)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert_near(session.run(None, {session.get_inputs()[0].name: IMAGES})[0], expected(name))
