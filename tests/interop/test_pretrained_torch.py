"""Published models, and tiny ones of every kind, against transformers and sentence-transformers."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxnets as jn
from jaxnets._pretrained.tokenizer.build import read_tokenizer
from tests.interop import pretrained
from tests.support import SAMPLE, cached, peer, real_data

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
    model, params, _ = jn.interop.load_pretrained(name, head="none")
    got = np.asarray(jax.jit(model.apply)(params, ids, mask=mask))
    difference = np.abs(got - expected)[mask].max()
    print(f"{name}: {difference:.1e} over {mask.sum(1)} tokens")
    assert difference < 1e-4


@pytest.mark.parametrize("name", pretrained.WORDPIECES)
def test_ids(name, tmp_path):
    transformers, folder = peer("transformers"), cached(name, "vocab.txt")
    texts = [*TEXTS, "word " * 600, *(SAMPLE / "test.csv").read_text("utf-8").splitlines()]
    expected = transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    for file in ("vocab.txt", "tokenizer_config.json"):
        shutil.copy(folder / file, tmp_path)
    for source in (name, tmp_path):
        assert [one.ids for one in read_tokenizer(source).encode_batch(texts)] == expected


@pytest.mark.parametrize("name", [*pretrained.OTHER_TOKENIZERS, pretrained.SST2])
def test_the_ids_of_other_tokenizers(name):
    texts = [
        *TEXTS,
        "  two  spaces ",
        "a <mask> b",
        *(SAMPLE / "test.csv").read_text("utf-8").splitlines(),
    ]
    expected = peer("transformers").AutoTokenizer.from_pretrained(cached(name))(texts)["input_ids"]
    assert [one.ids for one in read_tokenizer(name).encode_batch(texts)] == expected


def difference(reference, loaded, ids, mask, types):
    """The largest, at the positions that are kept."""
    torch, given = peer("torch"), {"input_ids": ids, "attention_mask": mask.astype(int)}
    given |= {} if reference.config.model_type == "distilbert" else {"token_type_ids": types}
    with torch.no_grad():
        outputs = reference.double().eval()(**{k: torch.tensor(v) for k, v in given.items()})
    expected = outputs[loaded.metadata["head"] == "pooler"].numpy()
    gaps = np.abs(
        jax.jit(loaded.model.apply)(loaded.params, ids, mask=mask, types=types) - expected
    )
    return np.asarray(gaps)[mask].max() if gaps.ndim == 3 else gaps.max()


@pytest.mark.parametrize("name", pretrained.WHOLE)
def test_published_models_with_their_heads(name):
    transformers, folder = peer("transformers"), cached(name)
    kind = json.loads((folder / "config.json").read_bytes())["architectures"][0]
    batch = jn.interop.load_tokenizer(name).encode_batch([(text, TEXTS[1]) for text in TEXTS])
    ids, mask, types = (
        np.array([getattr(one, field) for one in batch])
        for field in ("ids", "attention_mask", "type_ids")
    )
    reference = getattr(transformers, kind).from_pretrained(folder)
    gap = difference(reference, jn.interop.load_pretrained(name), ids, mask > 0, types)
    print(f"{name}: {gap:.1e}")
    assert gap < 1e-4


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "XLMRoberta"])
@pytest.mark.parametrize(
    "task",
    ["Model", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM", "Untied"],
)
def test_every_head(family, task, tmp_path, capsys):
    torch, transformers = peer("torch"), peer("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 23}
    sizes |= {"hidden_dim" if family == "DistilBert" else "intermediate_size": 12, "num_labels": 3}
    config = getattr(transformers, f"{family}Config")(**sizes, tie_word_embeddings=task != "Untied")
    torch.manual_seed(0)
    reference = getattr(transformers, family + task.replace("Untied", "ForMaskedLM"))(config)
    for array in reference.parameters():
        torch.nn.init.normal_(array, std=0.4)
    reference.save_pretrained(tmp_path)
    capsys.readouterr()

    mask = np.arange(9) < np.array([[9], [4], [6]])
    if "Roberta" in family and task not in ("Model", "ForSequenceClassification"):
        mask = mask[:, ::-1].copy()  # its positions count from the first token that is no padding
    ids = np.where(mask, np.random.default_rng(0).integers(2, 23, (3, 9)), config.pad_token_id)
    for head in [None, "pooler"] if task == "Model" and family != "DistilBert" else [None]:
        loaded = jn.interop.load_pretrained(tmp_path, head=head)
        assert difference(reference, loaded, ids, mask, ids % 2) < 2e-5
    assert (loaded.metadata["unused"], "does not use" in capsys.readouterr().err) == ([], False)


def test_embeddings_as_published_and_with_every_setting(tmp_path):
    library = peer("sentence_transformers")
    modules = library.sentence_transformer.modules
    reference = library.SentenceTransformer(str(cached(pretrained.MINILM, "modules.json")))
    texts = [*TEXTS, TEXTS[-1] * 3]  # longer than its tokenizer.json's limit, and than its own
    expected = reference.encode(texts)
    assert np.abs(jn.text.Encoder.load(pretrained.MINILM).embed(texts) - expected).max() < 1e-5
    rough = jn.text.Encoder.load(pretrained.MINILM, int8=True).embed(texts)
    assert (rough * expected).sum(-1).mean() > 0.995

    modes = "lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"
    pooling, dense = modules.Pooling(384, modes, include_prompt=False), modules.Dense(6 * 384, 20)
    settings = {
        "prompts": {"query": "Find this: "},
        "default_prompt_name": "query",
        "truncate_dim": 16,
    }
    reference = library.SentenceTransformer(modules=[reference[0], pooling, dense], **settings)
    reference.max_seq_length = 40
    reference.save(str(tmp_path), create_model_card=False)
    assert (
        np.abs(jn.text.Encoder.load(tmp_path).embed(texts) - reference.encode(texts)).max() < 1e-4
    )


def test_the_sst2_classifier_loses_little_in_int8():
    cached(pretrained.SST2)
    texts, labels = jn.text.read(real_data("tasks") / "sst2" / "test.jsonl.gz")
    guesses = [
        np.array(jn.text.Classifier.load(f"hf:{pretrained.SST2}", int8=int8).predict(texts[::6]))
        for int8 in (False, True)
    ]
    assert np.mean((guesses[0] == "POSITIVE") == (np.array(labels[::6]) == max(labels))) > 0.88
    assert np.mean(guesses[0] != guesses[1]) < 0.015
