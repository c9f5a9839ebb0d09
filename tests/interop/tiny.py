"""Tiny random models and tokenizers, in folders as transformers saves them."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import peer

SIZES = {"vocab_size": 50, "hidden_size": 24, "num_attention_heads": 4, "num_hidden_layers": 2}
SIZES |= {"intermediate_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def tiny(folder, kind, settings):
    torch, cls = peer("torch"), getattr(peer("transformers"), kind)
    torch.manual_seed(0)
    model = cls(cls.config_class(**SIZES | settings)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    model.save_pretrained(folder)
    return model.double()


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
