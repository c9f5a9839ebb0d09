"""Published models against transformers."""

import shutil

import jax
import numpy as np
import pytest

import jaxnets as jn
from jaxnets import _hub
from tests.interop import pretrained
from tests.support import SAMPLE, cached, peer

pytestmark = pytest.mark.once

TEXTS = [
    "",
    "Stocks fell.",
    "Naïve CAFÉS in İstanbul don't sell 中文 books 🙂,\tsays [MASK]\x00 \u2028 " + "z" * 101,
    "The striker scored twice to win the cup final, and Apple unveiled a faster chip. " * 8,
]


@pytest.mark.parametrize("name", pretrained.ENCODERS)
def test_hidden_states(name):
    torch, transformers, folder = peer("torch"), peer("transformers"), cached(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(TEXTS, padding=True, return_token_type_ids=False, return_tensors="pt")
    # In float32, PyTorch's own rounding passes 1e-4 on some processors.
    reference = transformers.AutoModel.from_pretrained(folder).double()
    with torch.no_grad():
        expected = reference(**batch).last_hidden_state.numpy()
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy() > 0
    model, params, _ = jn.interop.load_bert(name)
    got = np.asarray(jax.jit(model.apply)(params, ids, mask=mask))
    difference = np.abs(got - expected)[mask].max()
    print(f"{name}: {difference:.1e} over {mask.sum(1)} tokens")
    assert difference < 1e-4


@pytest.mark.parametrize("name", pretrained.TOKENIZERS)
def test_ids(name, tmp_path):
    transformers, folder = peer("transformers"), cached(name, "vocab.txt")
    texts = [*TEXTS, "word " * 600, *(SAMPLE / "test.csv").read_text("utf-8").splitlines()]
    expected = transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    for file in ("vocab.txt", "tokenizer_config.json"):
        shutil.copy(folder / file, tmp_path)
    for source in (name, tmp_path):
        assert [one.ids for one in _hub.load_tokenizer(source).encode_batch(texts)] == expected
