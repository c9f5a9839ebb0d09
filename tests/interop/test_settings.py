"""A setting that is not known is refused by name, and so is a size beyond its limit."""

import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets._pretrained.tokenizer.build import read_tokenizer
from tests.interop.bert import CONFIGS, write, write_classifier, write_modules
from tests.interop.tiny import change

HUGE = 2_000_000_000
LLAMA = CONFIGS["bert"] | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def refusal(load, folder):
    """Returns the message, after checking that it is one short line and took little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError) as caught:
            load(folder)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    message = str(caught.value).replace(str(folder), "FOLDER")
    assert "\n" not in message
    assert len(message) < 500
    return message


@pytest.fixture
def sentences(tmp_path):
    files = {"2_Dense/config.json": {"in_features": 8, "out_features": 5, "bias": False}}
    write_modules(tmp_path, files, "Transformer", "Pooling", "Dense", "Normalize")
    weights = {"linear.weight": np.ones((5, 8), np.float32)}
    safetensors.numpy.save_file(weights, tmp_path / "2_Dense/model.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    "file",
    [
        "config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "config_sentence_transformers.json",
        "sentence_bert_config.json",
        "sentence_xlm-roberta_config.json",
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "3_Normalize/config.json",
    ],
)
def test_an_unknown_setting_in_any_file(sentences, file):
    change(sentences / file, whiten=None)
    assert jn.text.Encoder.load(sentences).width == 5
    change(sentences / file, whiten=False)
    message = refusal(jn.text.Encoder.load, sentences)
    assert f"FOLDER/{file} has whiten False" in message.replace(os.sep, "/")
    assert "delete it from a copy" in message


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "transformers_weights", "other.safetensors"),
        ("config.json", "use_bidirectional_attention", True),
        ("tokenizer_config.json", "split_special_tokens", True),
        ("tokenizer_config.json", "auto_map", {"AutoTokenizer": ["mine.Tokenizer", None]}),
        ("sentence_bert_config.json", "config_args", {"num_hidden_layers": 1}),
        ("sentence_bert_config.json", "model_kwargs", {"variant": "fp16"}),
        ("sentence_bert_config.json", "tokenizer_args", {"add_eos_token": True}),
        ("sentence_bert_config.json", "tokenizer_name_or_path", "us/other"),
        ("sentence_bert_config.json", "module_output_name", "sentence_embedding"),
        ("sentence_bert_config.json", "modality_config", {"text": {"method": "embed"}}),
        ("2_Dense/config.json", "module_output_name", "scores"),
        ("2_Dense/config.json", "activation_function", "mine.ReLU"),
        ("3_Normalize/config.json", "module_input_name", "token_embeddings"),
        # Sizes.
        ("config.json", "vocab_size", HUGE),
        ("config.json", "hidden_size", HUGE),
        ("config.json", "num_hidden_layers", HUGE),
        ("config.json", "max_position_embeddings", HUGE),
        ("1_Pooling/config.json", "pooling_mode", ["mean"] * 1000),
        ("2_Dense/config.json", "out_features", HUGE),
        ("config_sentence_transformers.json", "truncate_dim", -1),
    ],
)
def test_a_setting_that_is_not_followed(sentences, file, name, value):
    change(sentences / file, **{name: value})
    assert name in refusal(jn.text.Encoder.load, sentences)


def test_a_module_with_settings_of_its_own(sentences):
    modules = json.loads((path := sentences / "modules.json").read_text())
    path.write_text(json.dumps([modules[0] | {"kwargs": ["task"]}, *modules[1:]]))
    assert "Transformer.kwargs ['task']" in refusal(jn.text.Encoder.load, sentences)


@pytest.mark.parametrize(
    "load", [jn.interop.load_pretrained, jn.text.Encoder.load, jn.text.Classifier.load]
)
def test_adapters_beside_the_weights(tmp_path, load):
    change(write_classifier(tmp_path) / "adapter_config.json", peft_type="LORA")
    assert "has an adapter_config.json" in refusal(load, tmp_path)


def test_harmless_leftovers(tmp_path):
    leftovers = {"_name_or_path": "x", "directionality": "bidi", "pooler_fc_size": 768}
    leftovers |= {"do_sample": False, "max_length": 20, "bad_words_ids": None, "emb_size": 8}
    leftovers |= {"torch_dtype": "float16", "eos_token_ids": 0, "no_repeat_ngram_size": 3}
    leftovers |= {"padding": "max_length"}
    assert jn.interop.load_pretrained(write(tmp_path, **leftovers)).metadata["features"] == 8


def test_keywords_that_a_training_script_passed_to_its_tokenizer(sentences):
    expected = jn.interop.load_tokenizer(sentences).encode("a b").ids
    passed = {"problem_type": "multi_label_classification", "num_labels": 3}
    passed |= {"return_attention_mask": True, "pad_to_max_length": True}
    change(sentences / "tokenizer_config.json", **passed)
    assert jn.interop.load_tokenizer(sentences).encode("a b").ids == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("head_dim", HUGE),
        ("num_key_value_heads", HUGE),
        ("bos_token_id", HUGE),
        ("rope_scaling", {"rope_type": "linear", "factor": 2, "attention_factor": 2}),
        ("rope_parameters", {"sliding_attention": {"rope_theta": 5}}),
        ("layer_types", ["sliding_attention"] * 2),
        ("attention_chunk_size", 4),
        ("no_repeat_ngram_size", 3),
    ],
)
def test_the_config_of_a_language_model(sentences, name, value):
    write(sentences, **LLAMA | {name: value})
    assert name in refusal(jn.text.Generator.load, sentences)


@pytest.mark.parametrize(
    ("name", "value"),
    [("suppress_tokens", [3]), ("stop_strings", ["."]), ("min_new_tokens", 5), ("mirostat", 2)],
)
def test_a_setting_for_generation_that_is_not_followed(tmp_path, name, value):
    change(write(tmp_path, **LLAMA) / "generation_config.json", **{name: value})
    assert f"generation_config.json has {name} {value}" in refusal(jn.text.Generator.load, tmp_path)


@pytest.mark.parametrize("load", [jn.interop.load_pretrained, jn.text.Classifier.load])
def test_too_many_labels(tmp_path, load):
    write_classifier(tmp_path, id2label=None, num_labels=2**20 + 1)
    assert "num_labels to be an integer from 1 to 1,048,576" in refusal(load, tmp_path)


def test_a_token_with_a_huge_id(sentences):
    spec = json.loads(read_tokenizer(sentences).to_str())
    spec["model"]["vocab"]["far"] = HUGE
    change(sentences / "tokenizer.json", **spec)
    assert f"the id {HUGE}, and the limit is" in refusal(jn.interop.load_tokenizer, sentences)


@pytest.mark.parametrize(
    ("file", "megabytes"),
    [("config.json", 8), ("modules.json", 8), ("vocab.txt", 32), ("tokenizer.json", 128)],
)
def test_a_file_beyond_its_limit(sentences, file, megabytes):
    with (sentences / file).open("ab") as opened:
        opened.truncate(megabytes * 10**6 + 1)
    assert f"the limit is {megabytes} MB" in refusal(jn.text.Encoder.load, sentences)


def test_a_list_of_tensors_beyond_its_limit(sentences):
    header = b"{}" + b" " * 8_000_000
    (sentences / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "the limit is 8 MB" in refusal(jn.interop.load_pretrained, sentences)


def test_an_encoders_prompt_beyond_its_limit(sentences):
    encoder = jn.text.Encoder.load(sentences)
    with pytest.raises(InputError, match="100,002 characters, and the limit is 100,000"):
        encoder.embed(["a"], prompt="a " * 50_001)
