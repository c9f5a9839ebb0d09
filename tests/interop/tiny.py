"""Tiny random models and tokenizers, in folders as transformers saves them."""

import json

import jax
import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jaxnets.layers._paths import first_layer
from tests.support import peer

SIZES = {"vocab_size": 50, "hidden_size": 24, "num_attention_heads": 4, "num_hidden_layers": 2}
SIZES |= {"intermediate_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VISION = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
_VISION |= {"image_size": 12, "patch_size": 4}
OWN_SIZES = {
    "T5": {"vocab_size": 50, "d_model": 8, "d_kv": 3, "d_ff": 6, "num_heads": 2, "num_layers": 2}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    | {"decoder_start_token_id": 0},
    "ViT": _VISION | {"intermediate_size": 6},
    "Dinov2": _VISION | {"mlp_ratio": 2},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1]},
    "MPNet": SIZES | {"hidden_size": 8, "max_position_embeddings": 24, "pad_token_id": 1},
    "Roberta": SIZES | {"pad_token_id": 1},
}
_random = np.random.default_rng(0)
IDS, TARGETS = _random.integers(3, 50, (2, 20)), _random.integers(3, 50, (2, 15))
MASK = np.arange(20) < np.array([[20], [13]])
IMAGES = _random.standard_normal((2, 17, 8, 3), np.float32)  # not the size that the models expect
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def tiny(folder, kind, settings):
    torch, cls = peer("torch"), getattr(peer("transformers"), kind)
    torch.manual_seed(0)
    sizes = next((own for name, own in OWN_SIZES.items() if kind.startswith(name)), SIZES)
    model = cls(cls.config_class(**sizes | settings)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.4)
    model.save_pretrained(folder)
    return model.double()


def their_output(reference, head=None):
    """What a model of transformers gives for the inputs above, laid out as ours is."""
    torch, kind = peer("torch"), reference.config.model_type
    if kind in ("vit", "dinov2", "resnet"):
        given = {"pixel_values": torch.tensor(IMAGES.transpose(0, 3, 1, 2)).to(reference.dtype)}
        given |= {"interpolate_pos_encoding": True} if kind == "vit" else {}
    else:
        given = {"input_ids": torch.tensor(IDS), "attention_mask": torch.tensor(MASK).long()}
        if (
            "Conditional"
            in type(getattr(reference, "get_base_model", lambda: reference)()).__name__
        ):
            given["decoder_input_ids"] = torch.tensor(TARGETS)
    with torch.no_grad():
        outputs = reference(**given)
    y = (outputs.pooler_output.flatten(1) if head == "pooler" else outputs[0]).numpy()
    return y.transpose(0, 2, 3, 1) if y.ndim == 4 else y[MASK] if y.shape[:2] == MASK.shape else y


def our_output(model, params, state=None):
    if "source" in model._keywords:
        x, keywords = TARGETS, {"source": IDS, "source_mask": MASK}
    else:
        x, keywords = (
            (IDS, {"mask": MASK}) if hasattr(first_layer(model), "vocabulary") else (IMAGES, {})
        )
    y = np.asarray(jax.jit(model.apply)(params, x, state=state, **keywords))
    return y[MASK] if y.shape[:2] == MASK.shape else y


def assert_near(actual, expected, share=1e-5):
    np.testing.assert_allclose(actual, expected, atol=share * np.abs(expected).max(), rtol=0)


def change(path, **settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def llama_tokenizer():
    """Has 269 tokens, and the steps of Llama 2's tokenizer.json."""
    tokens = ["<unk>", "<s>", "</s>", *BYTES, SPACE, *"abHi[]", f"{SPACE}a", "Hi", f"{SPACE}Hi"]
    merges = [(SPACE, "a"), ("H", "i"), (SPACE, "Hi")]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    steps = decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


def byte_tokenizer():
    """Has the steps of GPT-2's tokenizer.json, and a normalizer that no class of its kind has."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [("H", "i"), ("1", "2"), ("Ġ", "a"), ("Ċ", "Ċ")]
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens(tokens[:4])
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor, tokenizer.decoder = processors.ByteLevel(), decoders.ByteLevel()
    return tokenizer
