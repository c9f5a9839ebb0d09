"""Each class of tokenizer, with each setting, against transformers' `AutoTokenizer`."""

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from jaxnets._errors import InputError
from jaxnets._pretrained.tokenizer.build import read_tokenizer
from tests.interop.tiny import SPACE, byte_tokenizer, change, llama_tokenizer
from tests.support import peer

pytestmark = pytest.mark.once

TEXTS = [
    "Hi a",
    " a  b ",
    "<s>[INST] Hi</s>Hi <s> a",
    "a<think>b <THINK> 12 e\u0301\n\n中",
    "[E] <e>",
]


def word_tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "hi", "Hi", "a", "e"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def unigram_tokenizer():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", SPACE, *"Hiab", f"{SPACE}a"]
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 3))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer


def listing(first_id):
    tokens = [{"content": "<think>", "special": False}, {"content": "[E]", "lstrip": True}]
    return {"added_tokens_decoder": dict(enumerate(tokens, first_id))}


CASES = [
    ("llama", "LlamaTokenizer", llama_tokenizer),
    ("llama", "CodeLlamaTokenizerFast", llama_tokenizer),
    ("llama", "LlamaTokenizerFast", byte_tokenizer),
    ("llama", "GPTNeoXTokenizer", byte_tokenizer),
    ("llama", "PreTrainedTokenizerFast", llama_tokenizer),
    ("llama", None, llama_tokenizer),
    ("mistral", "LlamaTokenizer", llama_tokenizer),
    ("qwen2", "LlamaTokenizerFast", byte_tokenizer),
    ("qwen3", None, byte_tokenizer),
    ("qwen3", "TokenizersBackend", byte_tokenizer),
    ("gpt2", None, byte_tokenizer),
    ("roberta", None, byte_tokenizer),
    ("roberta", "BertTokenizer", word_tokenizer),
    ("modernbert", "GPT2Tokenizer", byte_tokenizer),
    ("bert", None, word_tokenizer),
    ("bert", "MPNetTokenizer", word_tokenizer),
    ("bert", "XLMRobertaTokenizer", unigram_tokenizer),
    ("xlm-roberta", None, unigram_tokenizer),
]


@pytest.mark.parametrize(("model_type", "kind", "make"), CASES)
def test_ids_and_texts(tmp_path, model_type, kind, make):
    (written := make()).save(str(tmp_path / "tokenizer.json"))
    change(tmp_path / "config.json", model_type=model_type)
    for settings in [
        {"legacy": False},
        {"legacy": True, "do_lower_case": False, "strip_accents": True, "add_eos_token": True},
        {"add_prefix_space": False, "additional_special_tokens": ["<e>"]},
        {"extra_special_tokens": ["<f>"], "additional_special_tokens": ["<e>"]},
        {"add_prefix_space": True, "image_token": "<e>", "tokenize_chinese_chars": False},
        listing(written.get_vocab_size()),
    ]:
        (tmp_path / "tokenizer_config.json").unlink(missing_ok=True)
        change(tmp_path / "tokenizer_config.json", tokenizer_class=kind, **settings)
        ours = read_tokenizer(tmp_path)
        theirs = peer("transformers").AutoTokenizer.from_pretrained(tmp_path)
        for text in TEXTS:
            expected = theirs(text, "a", return_token_type_ids=True)
            got = ours.encode(text, "a")
            assert (got.ids, got.type_ids) == (expected.input_ids, expected.token_type_ids), (
                settings
            )
            assert ours.encode(text).ids == theirs(text).input_ids
            assert ours.decode(got.ids) == theirs.decode(got.ids, skip_special_tokens=True)
        theirs.save_pretrained(tmp_path / "again")
        change(tmp_path / "again" / "config.json", model_type=model_type)
        again = peer("transformers").AutoTokenizer.from_pretrained(tmp_path / "again")
        assert read_tokenizer(tmp_path / "again").encode(TEXTS[2]).ids == again.encode(TEXTS[2])


def test_the_older_files_of_added_tokens_beside_a_tokenizer_json(tmp_path):
    llama_tokenizer().save(str(tmp_path / "tokenizer.json"))
    change(tmp_path / "config.json", model_type="llama")
    change(tmp_path / "added_tokens.json", **{"<think>": 269})
    change(tmp_path / "special_tokens_map.json", pad_token="<e>")
    expected = peer("transformers").AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids
    assert [one.ids for one in read_tokenizer(tmp_path).encode_batch(TEXTS)] == expected


def test_a_class_that_is_not_known(tmp_path):
    unigram_tokenizer().save(str(tmp_path / "tokenizer.json"))
    change(tmp_path / "tokenizer_config.json", tokenizer_class="AlbertTokenizer")
    with pytest.raises(InputError, match=r"tokenizer_class 'AlbertTokenizer'.*'TokenizersBackend'"):
        read_tokenizer(tmp_path)
