"""A language model with an encoder: training, the cache of cross attention, and decoding."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxnets as jn
from jaxnets._errors import InputError

KEY = jax.random.key(0)


def stack(**settings):
    block = jn.TransformerBlock(16, 2, 32, **settings)
    return jn.Sequential(
        jn.LearnedPositions(8, 16, init_scale=0.3), jn.TransformerEncoder(block, 1)
    )


MODEL = jn.LanguageModel(
    jn.Embedding(12, 16, init_scale=0.3),
    stack(causal=True, cross_attention=True),
    encoder=stack(),
    start=1,
)


@pytest.fixture(scope="module")
def params():
    """It has learned to write the first three ids of its source backwards."""
    random = np.random.default_rng(0)
    source, lengths = random.integers(2, 12, (2048, 6)), random.integers(3, 7, (2048, 1))
    y = source[:, 2::-1]
    x = np.pad(y[:, :-1], ((0, 0), (1, 0)), constant_values=MODEL.start)
    batch = jn.Batch(x, y, keywords={"source": source, "source_mask": np.arange(6) < lengths})
    options = {"loss": jn.kernels.linear_cross_entropy, "optimizer": optax.adam(0.01), "key": KEY}
    return jn.fit(MODEL, batch, epochs=6, batch_size=64, progress=False, **options).params


@pytest.mark.slow
@pytest.mark.parametrize("cache", [True, False])
def test_it_decodes_sources_with_padding_on_either_side(params, cache):
    ids, mask = np.array([[5, 6, 7, 8, 9], [0, 0, 2, 3, 4]]), np.arange(5) >= np.array([[0], [2]])
    tokens = jn.generate(MODEL, params, ids, mask=mask, max_tokens=3, cache=cache)
    assert tokens.tolist() == [[7, 6, 5], [4, 3, 2]]


@pytest.mark.slow
def test_a_generator_and_its_limits(params):
    tokenizer = Tokenizer(models.WordLevel({letter: i for i, letter in enumerate("_>abcdefghij")}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    generator = jn.text.Generator(MODEL, params, {}, tokenizer)
    assert generator.generate(["a b c d e", "j i h", "b c d"], 3) == ["c b a", "h i j", "d c b"]
    assert "".join(generator.stream("a b c", 3)) == "c b a"
    assert len(generator.generate("a " * 8, 8).split()) == 8  # each side has a context of its own
    for prompt, count in ("a " * 9, 1), ("a", 9):
        with pytest.raises(InputError, match="context"):
            generator.generate(prompt, count)


@pytest.mark.slow
def test_the_context_is_projected_once():
    block = jn.TransformerBlock(
        8, 2, causal=True, cross_attention=True, context_features=3, norm="post"
    )
    params, random = block.init(KEY), np.random.default_rng(0)
    x, context = random.standard_normal((2, 4, 8), "f"), random.standard_normal((2, 5, 3), "f")
    context[1, 3:] = np.nan
    given, run = (
        {"context": context, "context_mask": ~np.isnan(context[..., 0])},
        jax.jit(block.run),
    )
    with pytest.raises(ValueError, match="expected context="):
        run(params, x, carry=block.init_carry((2,), 4))
    first, carry = run(params, x[:, :3], carry=block.init_carry((2,), 4), **given)
    last, _ = run(params, x[:, 3:], carry=carry)
    whole = jax.jit(block.apply)(params, x, **given)
    assert np.isfinite(whole).all()
    np.testing.assert_allclose(np.concatenate([first, last], 1), whole, atol=1e-5)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="expected source="):
        jax.eval_shape(lambda: MODEL.apply(MODEL.init(KEY), np.ones(2, int)))
    with pytest.raises(TypeError, match="cross_attention=True"):
        dataclasses.replace(MODEL, body=stack(causal=True))
    with pytest.raises(TypeError, match="got source"):
        dataclasses.replace(MODEL, encoder=None).apply(
            dict.fromkeys(["embedding", "body"]), [1], source=[1]
        )
