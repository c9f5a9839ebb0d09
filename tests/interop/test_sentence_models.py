"""Tiny folders of each layout that sentence-transformers reads, against that library."""

import json
import re

import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets._errors import InputError
from tests.interop import pretrained
from tests.interop.bert import write_tokenizer
from tests.interop.tiny import change, llama_tokenizer, tiny
from tests.support import cached, peer

pytestmark = pytest.mark.once

TEXTS = ["a B c", "d e f g h i j k l"]


def theirs(folder):
    return peer("sentence_transformers").SentenceTransformer(str(folder))


def check(folder):
    assert_allclose(
        jn.text.Encoder.load(folder).embed(TEXTS), theirs(folder).encode(TEXTS), atol=1e-5
    )


@pytest.fixture
def saved(tmp_path):
    """A model with every supported module, as the library saves it."""
    library, plain = peer("sentence_transformers"), tmp_path / "plain"
    tiny(plain, "BertModel", {})
    modules = library.sentence_transformer.modules
    later = modules.Pooling(24, "cls"), modules.Dense(24, 5), modules.Normalize()
    model = library.SentenceTransformer(modules=[theirs(write_tokenizer(plain))[0], *later])
    model.save(str(tmp_path / "saved"), create_model_card=False)
    return tmp_path / "saved"


@pytest.fixture
def causal(tmp_path):
    tiny(tmp_path, "LlamaForCausalLM", {"vocab_size": 269})
    llama_tokenizer().save(str(tmp_path / "tokenizer.json"))
    change(tmp_path / "tokenizer_config.json", pad_token="<unk>")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {"tokenizer_args": {"model_max_length": 5}, "max_seq_length": 7}),
        ("bert", {"processor_kwargs": {"do_lower_case": False}}),
        ("bert", {"tokenizer_args": {"truncation_side": "left"}, "max_seq_length": 5}),
        ("roberta", {"max_seq_length": 4}),
        ("distilbert", {"max_seq_length": 5, "do_lower_case": True}),
    ],
)
def test_the_transformers_settings(saved, name, settings):
    (saved / "sentence_bert_config.json").unlink()
    change(saved / f"sentence_{name}_config.json", **settings)
    check(saved)
    expected = theirs(saved).preprocess(TEXTS)["input_ids"].tolist()
    assert [one.ids for one in jn.interop.load_tokenizer(saved).encode_batch(TEXTS)] == expected


def test_a_published_tokenizer_cuts_where_its_encoder_does():
    folder = cached(pretrained.MINILM, "modules.json")
    assert len(jn.interop.load_tokenizer(pretrained.MINILM).encode("word " * 600)) == 256
    assert json.loads((folder / "sentence_bert_config.json").read_text())["max_seq_length"] == 256


def test_a_language_model_is_pooled_by_its_last_token(causal):
    check(causal)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_model_that_reads_its_texts_as_chats_is_refused(causal, file):
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    if file.endswith(".json"):
        change(causal / file, chat_template=template)
    else:
        (causal / file).write_text(template)
    with pytest.raises(InputError, match="has a chat_template"):
        jn.text.Encoder.load(causal)
    theirs(causal).save(str(causal / "saved"), create_model_card=False)
    with pytest.raises(InputError, match="modality_config with 'message'"):
        jn.text.Encoder.load(causal / "saved")


def test_a_cross_encoder_is_no_encoder_but_has_a_tokenizer(tmp_path):
    with pytest.raises(InputError, match="is a cross-encoder"):
        jn.text.Encoder.load(cached(pretrained.CROSS_ENCODER))
    tiny(tmp_path, "BertForSequenceClassification", {"num_labels": 3})
    check(write_tokenizer(tmp_path))
    scorer = peer("sentence_transformers").CrossEncoder(str(tmp_path), max_length=6)
    scorer.save(str(folder := tmp_path / "saved"), create_model_card=False)
    with pytest.raises(InputError, match="model_type 'CrossEncoder'"):
        jn.text.Encoder.load(folder)
    assert jn.interop.load_tokenizer(folder).truncation["max_length"] == 6
    assert len(jn.text.Classifier.load(folder).classes) == 3


def follow_advice(load, folder):
    """Turns the folder's weights into pickles, and converts them as the refusal says."""
    torch, names = peer("torch"), ("transformers", "sentence_transformers")
    for path in list(folder.rglob("model.safetensors")):
        tensors = {k: torch.tensor(v) for k, v in safetensors.numpy.load_file(path).items()}
        torch.save(tensors, path.with_name("pytorch_model.bin"))
        path.unlink()
    with pytest.raises(InputError, match="never opens") as caught:
        load(folder)
    code, new = re.search(r"convert one with (.*\))", str(caught.value))[1], folder / "converted"
    exec(code, {name: peer(name) for name in names} | {"FOLDER": str(new)})
    return load(new)


def test_the_advice_for_a_pickle_keeps_the_pooling(saved):
    expected = theirs(saved).encode(TEXTS)
    assert_allclose(follow_advice(jn.text.Encoder.load, saved).embed(TEXTS), expected, atol=1e-5)


def test_the_advice_for_a_pickle_keeps_the_head(tmp_path):
    reference = tiny(tmp_path, "BertForSequenceClassification", {"num_labels": 3})
    logits = reference(peer("torch").tensor([[2, 5, 6, 7, 3]])).logits.detach()
    classifier = follow_advice(jn.text.Classifier.load, write_tokenizer(tmp_path))
    assert_allclose(classifier.probabilities(TEXTS[:1]), logits.softmax(-1).numpy(), atol=1e-5)
