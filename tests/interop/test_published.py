"""The published MPNet, T5, image and chat models, and the manual's recipes, against PyTorch."""

import jax
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

import jaxnets as jn
from tests.interop import pretrained
from tests.interop.test_pretrained_torch import TEXTS
from tests.interop.test_recorded import assert_equal, load, save, tensors, trained
from tests.interop.tiny import assert_near
from tests.support import ROOT, cached, peer
from tests.test_docs import tokens

pytestmark = pytest.mark.once

CHAT = pretrained.DECODERS[1]


@pytest.fixture(autouse=True)
def _no_gradients():
    with peer("torch").no_grad():
        yield


def check(name, actual, expected, share=1e-4):
    print(f"{name}: {np.abs(actual - expected).max() / np.abs(expected).max():.1e}")
    assert_near(actual, expected, share)


@pytest.mark.parametrize("name", pretrained.VISION)
def test_from_a_photo_to_the_outputs(name, tmp_path):
    transformers, folder, loaded = peer("transformers"), cached(name), load(name)
    Image.fromarray(load_sample_image("flower.jpg")).save(photo := tmp_path / "photo.jpg")
    save(out := tmp_path / "out", *loaded, like=name)
    assert_equal(tensors(out), tensors(folder))
    kind = (
        transformers.AutoModel if "dino" in name else transformers.AutoModelForImageClassification
    )
    with Image.open(photo) as image:
        pixels = transformers.AutoImageProcessor.from_pretrained(out, backend="pil")(
            image, return_tensors="pt"
        )
    expected = kind.from_pretrained(out).double()(pixels["pixel_values"].double())[0].numpy()
    check(name, jn.Predictor(*loaded)(jn.interop.load_image_processor(name)(photo)), expected)


def test_mpnet(tmp_path):
    name, encoder = pretrained.MPNET, jn.text.Encoder.load(pretrained.MPNET)
    save(tmp_path, encoder.model, encoder.params, like=name)
    assert_equal(tensors(tmp_path), tensors(cached(name)))
    theirs = peer("sentence_transformers").SentenceTransformer(str(tmp_path)).double()
    check("MPNet's embeddings", encoder.embed(TEXTS), theirs.encode(TEXTS))
    batch = theirs.tokenizer(TEXTS, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy() > 0
    expected = theirs[0].auto_model(**batch)[0].numpy()
    check(name, jn.Predictor(*load(name))(ids, mask)[mask], expected[mask])


def test_a_trained_encoder_with_more_modules(tmp_path):
    """Its token types are folded into its positions, and must come out again."""
    encoder = jn.text.Encoder.load(pretrained.MINILM)
    save(tmp_path / "same", encoder.model, encoder.params, like=pretrained.MINILM)
    assert_equal(tensors(tmp_path / "same"), tensors(cached(pretrained.MINILM)))
    head = jn.Sequential(jn.Dense(384, 5), jn.Activation("tanh"), jn.Dense(5, 3, bias=False))
    model = jn.Sequential(encoder.model, head)
    params = trained({"0": encoder.params, "1": head.init(jax.random.key(0))})
    save(out := tmp_path / "new", model, params, like=pretrained.MINILM)
    theirs = peer("sentence_transformers").SentenceTransformer(str(out)).double()
    ids = np.array(jn.interop.load_tokenizer(out).encode(TEXTS[1]).ids)
    assert_near(jax.jit(model.apply)(params, ids), theirs.encode(TEXTS[1]), 1e-4)


def test_flan_t5(tmp_path):
    transformers, name, loaded = peer("transformers"), pretrained.T5, load(pretrained.T5)
    save(tmp_path, *loaded, like=name)
    assert_equal(tensors(tmp_path), tensors(cached(name)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    prompts = [
        "Translate to German: The house is <extra_id_0>.",
        *(f"Summarize: {a}" for a in TEXTS),
    ]
    batch, generator = (
        tokenizer(prompts, padding=True, return_tensors="pt"),
        jn.text.Generator.load(name),
    )
    for penalty in 1.0, 1.5:
        ids = theirs.generate(**batch, max_new_tokens=20, repetition_penalty=penalty)
        expected = tokenizer.batch_decode(ids, skip_special_tokens=True)
        assert generator.generate(prompts, 20, repetition_penalty=penalty) == expected
    source = {
        "source": batch["input_ids"].numpy(),
        "source_mask": batch["attention_mask"].numpy() > 0,
    }
    logits = theirs.double()(**batch, decoder_input_ids=ids)[0].numpy()
    check(name, jax.jit(loaded.model.apply)(loaded.params, ids.numpy(), **source), logits)


def run_recipe(page, mark):
    [code] = (
        a.content for a in tokens(ROOT / "docs" / page) if a.type == "fence" and mark in a.content
    )
    assert code.count("\n") <= 24  # one screen
    exec(code, names := {})
    return names


def test_the_recipe_for_chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, transformers = run_recipe("lora.md", "encode_chats"), peer("transformers")
    theirs = peer("peft").AutoPeftModelForCausalLM.from_pretrained("pip", dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained("pip")
    chat = [
        {"role": "system", "content": "Be brief. 🙂"},
        *found["chats"][1],
        {"role": "user", "content": "Why?"},
    ]
    batch = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = theirs.generate(**batch, max_new_tokens=16)
    new = ids[0, batch["input_ids"].shape[1] :]
    assert found["tuned"].chat(chat, 16) == tokenizer.decode(new, skip_special_tokens=True)
    ours = jax.jit(found["model"].apply)(found["result"].params, ids.numpy())
    check("SmolLM2 with adapters", ours, theirs(ids)[0].numpy())


def test_the_recipe_for_a_probe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits = load_digits(n_class=2)
    images = [Image.fromarray(np.uint8(15 * pixels)) for pixels in digits.images[:18]]
    for i, image in enumerate(images[:12]):
        (folder := tmp_path / "photos" / ("zero", "one")[digits.target[i]]).mkdir(
            parents=True, exist_ok=True
        )
        image.save(folder / f"{i}.png")
    run_recipe("pretrained.md", '"probe"')
    theirs = peer("transformers").AutoModelForImageClassification.from_pretrained("probe")
    pixels = jn.interop.load_image_processor("probe")(images[12:]).transpose(0, 3, 1, 2)
    found = theirs(peer("torch").tensor(pixels))[0].argmax(-1).tolist()
    assert [theirs.config.id2label[i] for i in found] == [
        ("zero", "one")[i] for i in digits.target[12:18]
    ]
