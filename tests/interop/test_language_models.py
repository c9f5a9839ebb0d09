"""GPT-2, the Llama family and ModernBERT, tiny and published, against transformers in float64."""

import re

import jax
import numpy as np
import pytest

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets._trees import by_path
from jaxnets.layers._paths import layers_of
from tests.interop import pretrained
from tests.interop.tiny import IDS, MASK, change, llama_tokenizer, tiny
from tests.support import SAMPLE, cached, peer

pytestmark = pytest.mark.once

GROUPED = {"num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 100.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
LOCAL = {"local_attention": 6, "hidden_size": 32}
BIASED = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
TINY = [
    ("GPT2LMHeadModel", {"n_inner": 10, "tie_word_embeddings": False}),
    ("LlamaForCausalLM", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    ("LlamaModel", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "head_dim": 4}),
    ("MistralForCausalLM", GROUPED | {"sliding_window": 5}),
    ("Qwen2ForCausalLM", GROUPED | SLIDING | {"tie_word_embeddings": True}),
    ("Qwen3ForCausalLM", GROUPED | {"head_dim": 8}),
    ("ModernBertForSequenceClassification", LOCAL | BIASED | {"classifier_pooling": "mean"}),
    ("ModernBertForTokenClassification", LOCAL | {"global_attn_every_n_layers": 1}),
]


def relative_error(loaded, reference, ids, mask):
    torch = peer("torch")
    with torch.no_grad():
        expected = reference(torch.tensor(ids), attention_mask=torch.tensor(mask).long())[0].numpy()
    got = np.asarray(jax.jit(loaded.model.apply)(loaded.params, ids, mask=mask))
    kept = mask if got.ndim == 3 else ...
    return np.abs(got - expected)[kept].max() / np.abs(expected[kept]).max()


@pytest.mark.parametrize(("kind", "settings"), TINY, ids=[kind for kind, _ in TINY])
def test_tiny_models(kind, settings, tmp_path, capsys):
    reference = tiny(tmp_path, kind, settings)
    jn.save(tmp_path / "ours", *jn.interop.load_pretrained(tmp_path))
    assert "does not use" not in capsys.readouterr().err
    assert relative_error(jn.load(tmp_path / "ours"), reference, IDS, MASK) < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings", "names"),
    [
        ("GPT2LMHeadModel", {}, ["blocks", "norm"]),
        ("Qwen2ForCausalLM", GROUPED | SLIDING | {"num_hidden_layers": 4}, ["0", "blocks", "norm"]),
        ("ModernBertModel", LOCAL | {"num_hidden_layers": 8}, ["0", "blocks", "7", "norm"]),
        ("BertModel", {"num_hidden_layers": 3}, ["blocks"]),
    ],
)
def test_a_scan_read_into_shards(kind, settings, names, tmp_path):
    reference, mesh = tiny(tmp_path, kind, settings), jax.make_mesh((2, 2), ("data", "model"))
    options = {"scan": True, "mesh": mesh, "sharding": ["fsdp", "tensor"]}
    loaded = jn.interop.load_pretrained(tmp_path, **options)
    assert relative_error(loaded, reference, IDS, MASK) < 1e-5
    stacks = (
        a for a in layers_of(loaded.model).values() if "blocks" in getattr(a, "_children", ())
    )
    assert list(next(stacks)._children) == names
    [query, *_] = (
        a for path, a in by_path(loaded.params).items() if re.search("blocks.*query/w", path)
    )
    assert query.sharding == jax.NamedSharding(mesh, jax.P(None, "data", "model"))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (
            "LlamaForCausalLM",
            {"rope_scaling": {"type": "yarn"}},
            "rope_scaling of rope_type 'yarn'",
        ),
        ("LlamaForCausalLM", {"rope_scaling": {"type": "linear"}}, "expected factor to be"),
        ("LlamaForCausalLM", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("LlamaForCausalLM", {"rope_interleaved": True}, "rope_interleaved True"),
        ("LlamaForCausalLM", {"is_causal": False}, "is_causal False"),
        ("LlamaForCausalLM", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("LlamaForCausalLM", {"architectures": ["LlamaForTokenClassification"]}, 'head="none"'),
        ("GPT2LMHeadModel", {"scale_attn_weights": False}, "scale_attn_weights False"),
        ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx True"),
        ("GPT2LMHeadModel", {"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_what_is_not_modelled_is_named(kind, changes, message, tmp_path):
    tiny(tmp_path, kind, {})
    change(tmp_path / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        jn.interop.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "changes"),
    [
        (
            "MistralModel",
            GROUPED | {"sliding_window": 3, "head_dim": 6},
            {"layer_types": ["full_attention", "sliding_attention"]},
        ),
        ("ModernBertModel", LOCAL, {"position_embedding_type": "sans_pos"}),
        (
            "ModernBertModel",
            LOCAL | {"global_rope_theta": 50.0},
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        ),
        ("GPT2Model", {}, {"num_attention_heads": 2}),
    ],
)
def test_settings_as_the_auto_classes_read_them(kind, settings, changes, tmp_path):
    tiny(tmp_path, kind, settings)
    change(tmp_path / "config.json", **changes)
    reference = peer("transformers").AutoModel.from_pretrained(tmp_path).double()
    assert relative_error(jn.interop.load_pretrained(tmp_path), reference, IDS, MASK) < 1e-5


def test_the_models_repetition_penalty_is_applied(tmp_path):
    settings = {"vocab_size": 269, "eos_token_id": None}
    reference, tokenizer = tiny(tmp_path, "LlamaForCausalLM", settings), llama_tokenizer()
    tokenizer.decoder = None  # so that the text spells out each token
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    change(tmp_path / "generation_config.json", repetition_penalty=3.0, do_sample=True, top_k=20)
    generator, prompts = jn.text.Generator.load(tmp_path), ["Hi", "a b a b"]

    def expected(prompt, penalty):
        ids = peer("torch").tensor([tokenizer.encode(prompt).ids])
        whole = reference.generate(ids, max_new_tokens=40, repetition_penalty=penalty)[0].tolist()
        return f" {tokenizer.decode(whole[ids.shape[1] :])}"

    assert generator.generate(prompts) == [expected(prompt, 3.0) for prompt in prompts]
    assert expected(prompts[0], 3.0) != expected(prompts[0], 1.0)


@pytest.mark.parametrize("name", [*pretrained.DECODERS, pretrained.MODERNBERT])
def test_published_models(name):
    torch, transformers, folder = peer("torch"), peer("transformers"), cached(name)
    texts = jn.datasets.ag_news(SAMPLE).test.texts
    texts, tokenizer = (
        [" ".join(texts[:4]), texts[4]],
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    rows = jn.interop.load_tokenizer(name).encode_batch(texts)
    ids, mask = (
        np.array([row.ids for row in rows]),
        np.array([r.attention_mask for r in rows], bool),
    )
    assert [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)] == tokenizer(
        texts
    ).input_ids
    assert ids.shape[1] > 65  # the window of ModernBERT's local attention
    kind = "AutoModelForCausalLM" if name in pretrained.DECODERS else "AutoModelForMaskedLM"
    reference = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float64)
    assert relative_error(jn.interop.load_pretrained(name), reference, ids, mask) < 1e-4
    if name in pretrained.DECODERS:
        prompt = ids[:1, :7]
        expected = reference.generate(torch.tensor(prompt), max_new_tokens=12, do_sample=False)
        written = jn.text.Generator.load(name).generate(tokenizer.decode(prompt[0]), max_tokens=12)
        assert written == tokenizer.decode(expected[0, 7:])


def test_int8_keeps_gpt2s_perplexity():
    loaded = jn.interop.load_pretrained(cached(pretrained.DECODERS[0]))
    tokenizer = jn.interop.load_tokenizer(pretrained.DECODERS[0], max_length=512)
    ids = np.array(tokenizer.encode(" ".join(jn.datasets.ag_news(SAMPLE).test.texts)).ids)
    exact, rounded = (
        jn.kernels.cross_entropy(jax.jit(model.apply)(params, ids[:-1]), ids[1:]).mean()
        for model, params, _ in (loaded, jn.quantize(*loaded))
    )
    assert abs(rounded - exact) < 0.02


def test_an_encoder_is_no_generator():
    with pytest.raises(InputError, match="is a modernbert, which writes no text"):
        jn.text.Generator.load(cached(pretrained.MODERNBERT))


def test_modernbert_is_fine_tuned_as_a_classifier(tmp_path):
    name, (texts, labels) = pretrained.MODERNBERT, jn.datasets.ag_news(SAMPLE).train
    tiny(tmp_path / "model", "ModernBertForMaskedLM", LOCAL | {"vocab_size": 50368})
    for file in "tokenizer.json", "tokenizer_config.json":
        (tmp_path / "model" / file).symlink_to(cached(name) / file)
    options = {"pretrained": tmp_path / "model", "folder": tmp_path / "run", "progress": False}
    jn.text.Classifier.fit(texts, labels, "bert", epochs=8, learning_rate=0.02, **options)
    assert np.mean(np.equal(jn.text.Classifier.load(tmp_path / "run").predict(texts), labels)) > 0.8
