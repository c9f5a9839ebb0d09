"""The four front ends own their arrays: nothing that a caller does later changes their model."""

import copy
import dataclasses
import multiprocessing
import pickle
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.text import Classifier, Encoder, Generator
from jaxnets_kernels.rewrite.stored import Stored
from tests.interop.bert import new_tensors, write, write_tokenizer
from tests.interop.tiny import byte_tokenizer, change
from tests.layers.support import random_params
from tests.support import FIXTURES, needs_native

pytestmark = pytest.mark.usefixtures("_one_device")
TEXTS = ["a b c", "oil d"]
MODEL = jn.LanguageModel(jn.Embedding(264, 128), jn.Sequential(jn.Dense(128, 128), jnp.sin))


@pytest.fixture(params=["Predictor", "Classifier", "bag", "Encoder", "Generator"])
def front_end(request, tmp_path):
    """Parameters, and a function from such parameters to a function that predicts."""
    if request.param == "Predictor":
        return random_params(MODEL), lambda p: partial(jn.Predictor(MODEL, p), np.int32([[1, 2]]))
    if request.param == "Generator":
        new = partial(Generator, MODEL, state={}, tokenizer=byte_tokenizer(), cache=False)
        return random_params(MODEL), lambda p: partial(new(p).generate, TEXTS, 4)
    if request.param == "Encoder":
        loaded, run = Encoder.load(write_tokenizer(write(tmp_path))), Encoder.embed
    else:
        folder = "run_v1" if request.param == "bag" else "lstm_run_v1"
        loaded, run = Classifier.load(FIXTURES / folder), Classifier.probabilities
    return loaded.params, lambda p: partial(run, dataclasses.replace(loaded, params=p), TEXTS)


def test_changing_or_donating_the_callers_arrays_changes_nothing(front_end):
    params, new = front_end
    in_numpy, in_jax = jax.tree.map(np.array, params), jax.tree.map(jnp.array, params)
    called, waiting = new(in_numpy), new(in_jax)
    before = called()
    jax.tree.map(lambda a: a.fill(0), in_numpy)
    jax.tree.map(lambda a: a.delete(), in_jax)
    assert_array_equal(called(), before)
    assert_array_equal(waiting(), before)


def test_params_may_be_donated_and_read_again():
    classifier = Classifier.load(FIXTURES / "run_v1")
    before, kept = classifier.probabilities(TEXTS), jax.tree.map(np.array, classifier.params)
    jax.jit(lambda p: jax.tree.map(jnp.negative, p), donate_argnums=0)(classifier.params)
    assert_array_equal(classifier.probabilities(TEXTS), before)
    jax.tree.map(assert_array_equal, classifier.params, kept)


def test_params_that_are_first_read_under_jit_outlive_it():
    classifier = Classifier.load(FIXTURES / "run_v1")
    inside = jax.jit(lambda: classifier.params)()
    jax.tree.map(assert_array_equal, classifier.params, inside)


def test_replacing_a_setting_shares_the_arrays_and_the_programs(monkeypatch):
    generator = Generator(MODEL, random_params(MODEL), {}, byte_tokenizer(), cache=False)
    text = generator.generate("a", 3)
    monkeypatch.setattr(Stored, "read", None)
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    assert dataclasses.replace(generator, start=5).generate("a", 3) == text
    with pytest.raises(TypeError, match="temperature"):
        dataclasses.replace(generator, temperature=1)


@needs_native
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_checkpoint_in_16_bits_stays_so_and_gives_the_same(tmp_path, dtype):
    narrow = {name: tensor.astype(dtype) for name, tensor in new_tensors().items()}
    wide = {name: tensor.astype(np.float32) for name, tensor in narrow.items()}
    small, large = (
        Encoder.load(write_tokenizer(write(tmp_path / name, tensors)))
        for name, tensors in (("narrow", narrow), ("wide", wide))
    )
    (tmp_path / "narrow" / "model.safetensors").write_bytes(b"")  # nothing reads it any more
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), small.params, large.params)
    changed = dataclasses.replace(small, params=dict(small.params))
    for encoder in small, changed, pickle.loads(pickle.dumps(small)), copy.deepcopy(small):
        assert_allclose(encoder.embed(TEXTS), large.embed(TEXTS), atol=1e-6)
        assert encoder._held.stored()[0]["0"]["table"].stored_dtype == dtype


def write_gpt2(folder):
    """Writes a GPT-2 in bfloat16 whose matrices are large enough to pack."""
    shapes = {"wte.weight": (264, 256), "wpe.weight": (40, 256)}
    dense = {"attn.c_attn": 768, "attn.c_proj": 256, "mlp.c_fc": 1040, "mlp.c_proj": 256}
    for name, width in dense.items():
        shapes |= {f"h.0.{name}.weight": (256, width), f"h.0.{name}.bias": (width,)}
    shapes["h.0.mlp.c_proj.weight"] = 1040, 256
    for name in "h.0.ln_1", "h.0.ln_2", "ln_f":
        shapes |= {f"{name}.weight": (256,), f"{name}.bias": (256,)}
    random = np.random.default_rng(0)
    tensors = {n: random.normal(0, 0.3, shape).astype(jnp.bfloat16) for n, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size": 264, "n_positions": 40, "n_embd": 256, "n_inner": 1040, "n_head": 2}
    change(folder / "config.json", model_type="gpt2", n_layer=1, **sizes)
    byte_tokenizer().save(str(folder / "tokenizer.json"))


@needs_native
@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_a_generator_packs_from_the_file_and_holds_each_matrix_once(tmp_path, int8):
    write_gpt2(tmp_path)
    generator = Generator.load(tmp_path, int8=int8)
    plain = jn.interop.load_pretrained(tmp_path, head="causal")
    model, params, _ = jn.quantize(*plain) if int8 else plain
    tokens = jn.generate(model, params, generator.tokenizer.encode("Hi").ids, max_tokens=9)
    assert generator.generate("Hi", 9) == generator.tokenizer.decode(tokens.tolist())

    loop = generator._held.prepared[1]
    programs = [*loop._read._compiled._values.values(), *loop._write._compiled._values.values()]
    arrays = {a.unsafe_buffer_pointer(): a.nbytes for own in programs for a in own.arrays}
    stored = (jax.tree.leaves(a.held[0])[0] for a in jax.tree.leaves(generator._held.stored()))
    arrays |= {a.ctypes.data: a.nbytes for a in stored}
    count = sum(a.size for a in jax.tree.leaves(plain.params))
    assert sum(arrays.values()) < count * (1.2 if int8 else 2.1)
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), generator.params, params)


def _predict_in_child(classifier, expected):
    sys.exit(not np.array_equal(classifier.probabilities(TEXTS * 20), expected))


@needs_native
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_bag_that_was_loaded_before_a_fork_predicts_after_it(tmp_path):
    Classifier.fit(TEXTS, ["x", "y"], progress=False).save(tmp_path / "run")
    called, fresh = (Classifier.load(tmp_path / "run") for _ in range(2))
    expected = called.probabilities(TEXTS * 20)
    for classifier in called, fresh:
        arguments = {"target": _predict_in_child, "args": [classifier, expected], "daemon": True}
        child = multiprocessing.get_context("fork").Process(**arguments)
        with warnings.catch_warnings(action="ignore"):  # JAX's and Python's, about forking
            child.start()
        child.join(60)
        assert child.exitcode == 0
