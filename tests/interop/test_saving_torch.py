"""Every architecture and head, tiny, in both directions with transformers and with PEFT."""

import jax
import pytest

import jaxnets as jn
from tests.interop import recorded
from tests.interop.test_recorded import KEY, assert_equal, load, save, tensors, trained
from tests.interop.tiny import assert_near, our_output, their_output, tiny
from tests.support import peer

pytestmark = pytest.mark.once

GROUPED, GATED = {"num_key_value_heads": 2}, {"feed_forward_proj": "gated-gelu"}
KINDS = [
    ("BertForMaskedLM", {}),
    ("DistilBertForSequenceClassification", {"hidden_dim": 6}),
    ("RobertaForMaskedLM", {}),
    ("XLMRobertaForTokenClassification", {}),
    ("MPNetForSequenceClassification", {}),
    ("MPNetForMaskedLM", {}),
    ("ModernBertForMaskedLM", {"hidden_size": 32}),
    ("GPT2LMHeadModel", {}),
    ("LlamaForCausalLM", {}),
    ("MistralModel", GROUPED),
    ("Qwen2ForCausalLM", GROUPED | {"tie_word_embeddings": True}),
    ("Qwen3ForCausalLM", GROUPED | {"head_dim": 8}),
    ("T5ForConditionalGeneration", GATED | {"tie_word_embeddings": False, "num_decoder_layers": 1}),
    ("T5EncoderModel", {}),
    ("ViTModel", {"qkv_bias": False, "pooler_output_size": 3}),
    ("Dinov2Model", {"use_swiglu_ffn": True}),
    (
        "ResNetModel",
        {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_act": "gelu"},
    ),
    ("ResNetForImageClassification", {"downsample_in_bottleneck": True}),
]


def reopened(kind, folder):
    model, report = getattr(peer("transformers"), kind).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.double()


@pytest.mark.parametrize(("kind", "settings"), KINDS, ids=[kind for kind, _ in KINDS])
def test_in_and_out(kind, settings, tmp_path):
    reference = tiny(like := tmp_path / "like", kind, settings)
    model, params, state = load(like)
    assert_near(our_output(model, params, state), their_output(reference))
    save(tmp_path / "same", model, params, state, like=like)
    assert_equal(tensors(tmp_path / "same"), tensors(like))
    save(tmp_path / "new", model, params := trained(params), state, like=like)
    assert_near(our_output(model, params, state), their_output(reopened(kind, tmp_path / "new")))


@pytest.mark.parametrize("name", recorded.KINDS)
def test_the_recorded_outputs_are_those_of_transformers(name):
    reference = reopened(recorded.KINDS[name][0], recorded.FOLDER / name)
    assert_near(their_output(reference), recorded.expected(name), 1e-6)


@pytest.mark.parametrize("kind", ["ViTModel", "Dinov2Model", "ResNetModel"])
def test_the_poolers(kind, tmp_path):
    reference = tiny(tmp_path, kind, {})
    assert_near(our_output(*load(tmp_path, head="pooler")), their_output(reference, "pooler"))


def test_a_new_head_is_another_class(tmp_path):
    tiny(like := tmp_path / "like", "RobertaForMaskedLM", {})
    body, arrays, _ = load(like, head="none")
    model = jn.Sequential(body, jn.Dense(24, 5))
    params = model.init(KEY) | {"0": arrays}
    save(tmp_path / "new", model, params, like=like, labels=list("abcde"))
    new = peer("transformers").AutoModelForTokenClassification.from_pretrained(tmp_path / "new")
    assert (new.config.architectures, new.config.id2label[4]) == ([type(new).__name__], "e")
    assert_near(our_output(model, params), their_output(new.double()))


ADAPTED = [
    ("GPT2LMHeadModel", {}, ["*query", "*value", "*4_mlp"]),
    ("ModernBertForSequenceClassification", {"hidden_size": 32}, ["*key", "*up"]),
    ("DistilBertForSequenceClassification", {"hidden_dim": 6}, "*value"),
    ("T5ForConditionalGeneration", {}, "*"),
    ("ViTForImageClassification", {}, "*"),
    ("Dinov2Model", {"use_swiglu_ffn": True}, "*"),
]


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match")
@pytest.mark.parametrize(("kind", "settings", "targets"), ADAPTED, ids=[a[0] for a in ADAPTED])
def test_adapters_in_both_directions(kind, settings, targets, tmp_path):
    peft, like = peer("peft"), tmp_path / "like"
    tiny(like, kind, settings)
    model, params, _ = jn.lora(*(base := load(like)), rank=2, alpha=5, key=KEY, targets=targets)
    head = max(params) if "Sequence" in kind else None
    params = jax.tree.map_with_path(
        lambda keys, a, b: b if "lora" in str(keys) or keys[0].key == head else a,
        params,
        trained(params),
    )
    save(tmp_path / "ours", model, params, like=like)
    theirs = peft.PeftModel.from_pretrained(reopened(kind, like), tmp_path / "ours").double()
    assert_near(our_output(model, params), their_output(theirs))

    options = {
        "r": 3,
        "use_rslora": True,
        "init_lora_weights": False,
        "fan_in_fan_out": "GPT" in kind,
    }
    patterns = {"rank_pattern": {"v_proj": 1, "v": 2}, "alpha_pattern": {"c_attn": 3, "k": 1}}
    config = peft.LoraConfig(target_modules="all-linear", **options, **patterns)
    theirs = peft.get_peft_model(reopened(kind, like), config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    assert_near(
        our_output(*jn.load_lora(tmp_path / "theirs", *base)), their_output(theirs.double())
    )


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("BertForSequenceClassification", {"bias": "all", "task_type": "SEQ_CLS"}),
        ("LlamaForCausalLM", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("LlamaForCausalLM", {"modules_to_save": ["embed_tokens"]}),
        ("LlamaForCausalLM", {"target_modules": ["v_proj", "lm_head"]}),
    ],
)
def test_what_peft_trains_beside_its_adapters(kind, options, tmp_path):
    peft, torch, like = peer("peft"), peer("torch"), tmp_path / "like"
    tiny(like, kind, {"tie_word_embeddings": True})
    theirs = peft.get_peft_model(reopened(kind, like), peft.LoraConfig(r=2, **options)).eval()
    for tensor in theirs.parameters():
        if tensor.requires_grad:
            torch.nn.init.normal_(tensor, std=0.2)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = jn.load_lora(tmp_path / "theirs", *load(like))
    assert_near(our_output(*ours), their_output(theirs.double()))
