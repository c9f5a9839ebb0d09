"""`jn.generate` against a full pass for each token, `Generator`, and the fused loss."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from tokenizers import ByteLevelBPETokenizer

import jaxnets as jn
from experiments import language_model
from jaxnets._errors import InputError
from jaxnets.text._tokenizers import prompts
from tests.interop.tiny import byte_tokenizer, llama_tokenizer
from tests.layers.support import KEY, assert_trees_close, random_params
from tests.support import SAMPLE, compilations

BLOCK = jn.TransformerBlock(32, 4, 16, causal=True, rotary=True, kv_heads=2)
BODY = jn.Sequential(jn.LearnedPositions(200, 32), BLOCK)
MODEL = jn.LanguageModel(jn.Embedding(600, 32), BODY, max_length=100)
PROMPTS = [[5, 6, 7, 8], [9], [10, 11]]


@functools.cache
def params_of(model):
    return random_params(model)


def plain_greedy(model, params, prompt, count):
    ids, apply = np.zeros(len(prompt) + count, np.int32), _jitted(model)
    ids[: len(prompt)] = prompt
    for t in range(len(prompt), len(ids)):
        ids[t] = apply(params, np.pad(ids, (0, 96 - len(ids))))[t - 1].argmax()
    return ids[len(prompt) :].tolist()


@functools.cache
def _jitted(model):
    return jax.jit(model.apply)


@pytest.mark.parametrize("form", ["cached", "uncached", "int8"])
def test_greedy_tokens_of_prompts_of_different_lengths(form):
    model, params = MODEL, params_of(MODEL)
    model, params, _ = jn.quantize(model, params) if form == "int8" else (model, params, {})
    tokens = jn.generate(model, params, PROMPTS, max_tokens=9, cache=form != "uncached")
    assert tokens.tolist() == [plain_greedy(model, params, prompt, 9) for prompt in PROMPTS]


@pytest.mark.slow
def test_it_is_pure_and_takes_padding_on_either_side():
    params, ids = params_of(MODEL), np.array([[10, 11, -1], [-1, 10, 11]])
    generate = functools.partial(jn.generate, MODEL, max_tokens=8)
    tokens = jax.jit(jax.vmap(lambda p, ids: generate(p, ids, mask=ids >= 0), (None, 0)))(
        params, ids
    )
    assert tokens.tolist() == [plain_greedy(MODEL, params, [10, 11], 8)] * 2


def test_a_row_repeats_its_end_token():
    free = jn.generate(MODEL, params_of(MODEL), PROMPTS, max_tokens=9).tolist()
    for ends in [free[0][2], 599, 598], [row[1] for row in free]:
        ended = jn.generate(MODEL, params_of(MODEL), PROMPTS, max_tokens=9, end=ends)
        for row, got in zip(free, ended.tolist(), strict=True):
            stop = next((i for i, token in enumerate(row) if token in ends), 8)
            assert got == row[:stop] + [row[stop]] * (9 - stop)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.5}, np.square([0.1, 0.4, 0.05, 0.3, 0.15])),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 99}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"top_p": 0.72}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
    ],
    ids=str,
)
def test_tokens_are_drawn_with_their_probabilities(options, shares):
    table = np.tile(np.log(np.float32([0.1, 0.4, 0.05, 0.3, 0.15])), (5, 1))
    given = jn.Embedding(5, 5), {"table": table}, np.zeros((4000, 1), int)
    tokens = np.asarray(jn.generate(*given, max_tokens=2, key=KEY, **options))
    counts = np.bincount(tokens.ravel(), minlength=5)
    assert ((counts > 0) == (np.array(shares) > 0)).all()
    assert_allclose(counts / counts.sum(), shares / np.sum(shares), atol=0.02)
    assert_allclose(np.mean(tokens[:, 0] == tokens[:, 1]), ((counts / 8000) ** 2).sum(), atol=0.03)


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        ([1] * 101, {}, InputError, "101 tokens, and the model's context is 100"),
        ([1] * 99, {}, InputError, "ask for at most 2"),
        ([[1], []], {}, InputError, "a prompt has no tokens"),
        ([600], {}, IndexError, "ids from 0 to 599, got 600"),
        ([1.5], {}, TypeError, "expected integers"),
        ([1], {"key": 0}, TypeError, "key: expected jax.random.key"),
        ([1], {"top_k": 5}, InputError, "also pass key="),
        ([1], {"top_k": 0, "key": KEY}, InputError, "top_k: expected a positive integer"),
        ([1], {"top_p": 2, "key": KEY}, ValueError, "top_p: expected a number from 0 to 1"),
    ],
)
def test_mistakes(ids, options, error, message):
    with pytest.raises(error, match=message):
        jn.generate(MODEL, params_of(MODEL), ids, max_tokens=3, **options)


def test_weights_of_nan_are_reported():
    params = jax.tree.map(lambda array: array * np.nan, params_of(MODEL))
    with pytest.raises(FloatingPointError, match="not finite"):
        jn.generate(MODEL, params, PROMPTS, max_tokens=9)


@pytest.mark.slow
def test_a_users_layer_that_reads_earlier_steps_needs_no_cache():
    def with_an_earlier_step(x):
        return x + jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (3, 0), (0, 0)])[..., :-3, :]

    model = jn.Sequential(jn.Embedding(20, 8), with_an_earlier_step, jn.Dense(8, 20))
    with pytest.raises(InputError, match="pass cache=False"):
        jn.generate(model, params_of(model), PROMPTS, max_tokens=4)
    jitted = jax.jit(lambda params: jn.generate(model, params, PROMPTS, max_tokens=4))
    assert (jitted(params_of(model)) == -1).all()
    tokens = jn.generate(model, params_of(model), PROMPTS, max_tokens=4, cache=False)
    assert tokens.tolist() == [plain_greedy(model, params_of(model), p, 4) for p in PROMPTS]


@dataclasses.dataclass(frozen=True)
class Body(jn.Composite):
    positions: jn.Layer
    block: jn.Layer

    def forward(self, run, x, mask):
        return run("block", run("positions", x), mask)


@pytest.mark.slow
def test_padding_takes_no_positions_in_a_users_composite():
    model = jn.LanguageModel(MODEL.embedding, Body(*BODY.layers))
    generate = functools.partial(jn.generate, model, params_of(model), max_tokens=5)
    expected = [plain_greedy(model, params_of(model), prompt, 5) for prompt in PROMPTS]
    assert generate(PROMPTS).tolist() == jax.jit(generate)(PROMPTS).tolist() == expected


@pytest.fixture(scope="module")
def generator():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(jn.datasets.ag_news(SAMPLE).train.texts, 600, 1, False)
    return jn.text.Generator(MODEL, params_of(MODEL), {}, tokenizer, start=3)


@pytest.mark.slow
def test_a_generator_writes_those_tokens_whole_or_as_a_stream(generator):
    prompts, tokenizer = ["é" * 35, "", "Stocks fell"], generator.tokenizer  # two chunks, and none
    rows = [
        plain_greedy(MODEL, generator.params, tokenizer.encode(p).ids or [3], 20) for p in prompts
    ]
    assert generator.generate(prompts, max_tokens=20) == tokenizer.decode_batch(rows)
    assert generator.generate(prompts[2], max_tokens=20) == tokenizer.decode(rows[2])
    ending = dataclasses.replace(generator, end=(rows[2][5],))
    assert ending.generate(prompts[2]) == tokenizer.decode(rows[2][: rows[2].index(rows[2][5])])
    uncached = dataclasses.replace(generator, cache=False)
    assert uncached.generate(prompts, max_tokens=20) == tokenizer.decode_batch(rows)
    with pytest.raises(TypeError, match="end: expected an id or a list of ids"):
        dataclasses.replace(generator, end=("<end>",))
    options = {"max_tokens": 90, "temperature": 50}  # its bytes split many characters
    pieces = list(generator.stream("A", seed=1, **options))
    assert len(pieces) > 20
    assert "".join(pieces) == generator.generate("A", seed=1, **options)
    assert generator.generate("A", **options) != generator.generate("A", **options)
    with pytest.raises(InputError, match="the model's context is 100"):
        generator.stream("é" * 51)


def scripted(monkeypatch, written):
    """Returns a generator with Llama's sort of tokenizer that writes these bytes, and its input."""
    prompts = []

    def steps(self, request, _):
        prompts.extend(request.prompts)
        return ([3 + byte] * len(request.prompts) for byte in written)

    monkeypatch.setattr(jn.text.Generator, "_steps", steps)
    return jn.text.Generator(MODEL, params_of(MODEL), {}, llama_tokenizer()), prompts


def test_a_prompt_that_has_the_start_token_gets_no_other(monkeypatch):
    generator, prompts = scripted(monkeypatch, b"")
    generator.generate(["<s>Hi", "Hi", "Hi<s>", "<s>", ""])
    hi = generator.tokenizer.encode("Hi").ids[1]
    assert sorted(prompts) == [[1], [1], [1, hi], [1, hi], [1, hi, 1]]


@pytest.mark.parametrize("prompt", ["Hi", "中"])
@pytest.mark.parametrize("written", ["文字".encode()[:-1], "文".encode() + b"\xff" + "字".encode()])
def test_a_broken_character_spoils_no_other(monkeypatch, prompt, written):
    generator, expected = scripted(monkeypatch, written)[0], written.decode(errors="replace")
    assert generator.generate(prompt) == "".join(generator.stream(prompt)) == expected


@pytest.mark.parametrize("tokenizer", [llama_tokenizer, byte_tokenizer])
@pytest.mark.parametrize("written", ["random", "one broken byte", "special"])
def test_a_stream_decodes_only_a_few_tokens_for_each(monkeypatch, tokenizer, written):
    tokenizer = tokenizer()
    broken = tokenizer.token_to_id("<0xFF>") or tokenizer.token_to_id("ÿ")
    new = np.random.default_rng(0).integers(0, 280, 2000).tolist()  # a few are not in it
    new = {"random": new, "one broken byte": [broken] * 300, "special": [1] * 300 + new[:9]}[
        written
    ]
    monkeypatch.setattr(jn.text.Generator, "_steps", lambda *_: ([token] for token in new))
    generator = jn.text.Generator(MODEL, params_of(MODEL), {}, tokenizer)
    whole, sizes, decode = generator.generate("a Hi"), [], prompts.decode
    monkeypatch.setattr(prompts, "decode", lambda t, ids: sizes.append(len(ids)) or decode(t, ids))
    assert "".join(generator.stream("a Hi")) == whole
    assert 0 < max(sizes) < 10


def test_a_lone_surrogate_in_a_prompt_is_replaced(monkeypatch):
    generator, prompts = scripted(monkeypatch, b"x")
    assert generator.generate("a\ud800b") == "".join(generator.stream("a?b")) == "x"
    assert prompts[0] == prompts[1]


def test_the_penalty_falls_on_the_prompt_and_on_what_was_written(generator):
    table = np.tile(np.float32(np.random.default_rng(0).normal(size=600)), (600, 1))
    tokenizer, penalty = generator.tokenizer, {"repetition_penalty": 9}
    table[:, 0], table[:, tokenizer.encode("Stocks fell").ids] = 5, 6  # padding has the id 0
    prompts, expected = ["Stocks fell" + " x" * 40, "A"], []
    for ids in (tokenizer.encode(prompt).ids for prompt in prompts):
        for _ in range(8):
            logits, seen = table[0].copy(), table[0, ids]
            logits[ids] = np.where(seen < 0, seen * 9, seen / 9)
            ids.append(int(logits.argmax()))
        expected.append(tokenizer.decode(ids[-8:]))
    fixed = jn.text.Generator(jn.Embedding(600, 600), {"table": table}, {}, tokenizer, **penalty)
    assert fixed.generate(prompts, 8) == expected


@pytest.mark.slow
def test_a_generator_samples_as_generate_does_with_one_program_for_all_settings(generator):
    ids = generator.tokenizer.encode("Stocks fell").ids
    generator.generate("Stocks fell", 2, key=KEY)
    for options in {"top_k": 5}, {"top_p": 0.5, "temperature": 3}:
        tokens = jn.generate(MODEL, params_of(MODEL), [ids], max_tokens=9, key=KEY, **options)
        with compilations() as seen:
            text = generator.generate("Stocks fell", 9, key=KEY, **options)
        assert (text, seen) == (generator.tokenizer.decode(tokens[0].tolist()), [])


def test_a_huge_prompt_is_refused_before_it_is_all_encoded(generator):
    with pytest.raises(InputError, match="a prompt has more than 100 tokens"):
        generator.generate("word " * 100_000)
    with pytest.raises(InputError, match="10,000,001 characters, and the limit is 10,000,000"):
        generator.generate("a" * 10_000_001)
    with pytest.raises(TypeError, match="got a dict"):
        generator.generate({"prompt": "a"})


def test_a_model_without_a_context_has_a_limit_too():
    model = jn.LanguageModel(jn.Embedding(600, 32), BLOCK)
    with pytest.raises(InputError, match="context of 16777216"):
        jn.generate(model, params_of(model), [1], max_tokens=2 * 10**9)


@pytest.mark.parametrize("head", [None, jn.Dense(32, 600)], ids=["tied", "dense"])
def test_the_fused_loss_trains_as_the_plain_one_does(head):
    model = jn.LanguageModel(MODEL.embedding, jn.LayerNorm(32), head)
    ids = np.random.default_rng(0).integers(0, 600, (4, 7))
    weights = np.arange(6) < np.array([[6], [2], [5], [3]])
    batch = jn.Batch(ids[:, :-1], np.where(weights, ids[:, 1:], -100), weights=weights)

    def step(loss):
        smoothed = functools.partial(loss, label_smoothing=0.1)
        metrics = {"top": lambda logits, y: logits.max(-1)}
        trainer = jn.Trainer(model, loss=smoothed, optimizer=optax.sgd(1.0), metrics=metrics)
        after, scores = jax.jit(trainer.step)(trainer.init(KEY, params_of(model)), batch, KEY)
        return after.params, scores

    assert_trees_close(step(jn.kernels.linear_cross_entropy), step(jn.kernels.cross_entropy))


@pytest.mark.slow
def test_a_run_with_the_fused_loss_resumes_only_with_that_loss(tmp_path):
    model = jn.LanguageModel(MODEL.embedding, jn.LayerNorm(32))
    ids = np.random.default_rng(0).integers(0, 600, (2, 8, 6))
    options = {"optimizer": optax.sgd(0.1), "key": KEY, "batch_size": 4, "progress": False}
    fit = functools.partial(
        jn.fit, model, tuple(ids), loss=jn.kernels.linear_cross_entropy, **options
    )
    saved = {"folder": tmp_path, "resume": True, "checkpoint_seconds": 0}
    fit(**saved)
    with pytest.raises(InputError, match="loss"):
        fit(
            epochs=2,
            loss=functools.partial(jn.kernels.linear_cross_entropy, label_smoothing=0.5),
            **saved,
        )
    jax.tree.map(np.testing.assert_array_equal, fit(epochs=2, **saved).params, fit(epochs=2).params)


def test_what_the_fused_loss_cannot_do_is_refused():
    loss, dense = jn.kernels.linear_cross_entropy, jn.Sequential(jn.Dense(3, 4))
    dropping = jn.lora(dense, params_of(dense), rank=1, key=KEY, dropout=0.1).model
    for model, given, message in [
        (BODY, loss, "ends in one; use cross_entropy"),
        (dropping, loss, "the dropout of the head's adapter"),
        (dense, functools.partial(loss, mask=True), "use weights="),
    ]:
        with pytest.raises(InputError, match=message):
            jn.Trainer(model, loss=given, optimizer=optax.sgd(1.0))


@pytest.mark.once
def test_the_example_script_learns_and_writes(capsys):
    language_model.main(["--steps", "20", "--data", str(SAMPLE)])
    out, err = capsys.readouterr()
    assert out.startswith("Stocks fell")
    losses = [
        float(line.split("loss ")[1].split()[0]) for line in err.splitlines() if "Training" in line
    ]
    assert losses[-1] < losses[0] - 1
