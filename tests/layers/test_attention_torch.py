"""Attention and transformers against PyTorch's, with copied weights."""

import jax
import numpy as np
import pytest

import jaxnets as jn
from tests.layers.sequences import (
    assert_close,
    lengths_mask,
    normal,
    random_params,
    value_and_gradients,
)
from tests.support import peer

pytestmark = pytest.mark.once

MASK = lengths_mask([5, 3], 5)
COTANGENT = normal(2, 5, 8, seed=1) * MASK[..., None]


@pytest.fixture
def torch():
    return peer("torch")


def linear(name, params):
    return {f"{name}.weight": params["weight"].T, f"{name}.bias": params["bias"]}


def norm(name, params):
    return {f"{name}.weight": params["scale"], f"{name}.bias": params["bias"]}


def attention(prefix, params):
    torch = peer("torch")
    inputs = [params[name] for name in ("0_query", "1_key", "2_value")]
    weights = [part["weight"].T for part in inputs]
    if weights[0].shape == weights[1].shape:
        named = {"in_proj_weight": torch.cat(weights)}
    else:
        named = {f"{name}_proj_weight": w for name, w in zip("qkv", weights, strict=True)}
    named["in_proj_bias"] = torch.cat([part["bias"] for part in inputs])
    return {
        prefix + name: a for name, a in (named | linear("out_proj", params["4_output"])).items()
    }


def compare(ours, theirs, *arguments):
    torch = peer("torch")
    y, gradients = value_and_gradients(ours, COTANGENT, *arguments)
    tensors = jax.tree.map(lambda a: torch.tensor(a, requires_grad=True), arguments)
    expected = theirs(*tensors)
    expected.backward(torch.tensor(COTANGENT))
    assert_close(y[MASK], expected.detach().numpy()[MASK])
    assert_close(gradients, jax.tree.map(lambda tensor: tensor.grad.numpy(), tensors))


@pytest.mark.parametrize("causal", [False, True])
def test_self_attention(torch, causal):
    layer = jn.MultiHeadAttention(8, 2, causal=causal)
    module = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    future = torch.tensor(~np.tri(5, dtype=bool)) if causal else None
    masks = {"key_padding_mask": torch.tensor(~MASK), "attn_mask": future}
    compare(
        lambda p, x: layer.apply(p, x, mask=MASK),
        lambda p, x: torch.func.functional_call(module, attention("", p), (x, x, x), masks)[0],
        random_params(layer),
        normal(2, 5, 8),
    )


def test_cross_attention(torch):
    layer, mask = jn.MultiHeadAttention(8, 2, context_features=3), lengths_mask([2, 7], 7)
    module = torch.nn.MultiheadAttention(8, 2, kdim=3, vdim=3, batch_first=True)
    masks = {"key_padding_mask": torch.tensor(~mask)}
    compare(
        lambda p, x, c: layer.apply(p, x, mask=MASK, context=c, context_mask=mask),
        lambda p, x, c: torch.func.functional_call(module, attention("", p), (x, c, c), masks)[0],
        random_params(layer),
        normal(2, 5, 8),
        normal(2, 7, 3),
    )


@pytest.mark.parametrize(("pre", "activation"), [(True, "relu"), (False, "gelu")])
def test_an_encoder(torch, pre, activation):
    block = jn.TransformerBlock(8, 2, 6, norm="pre" if pre else "post", activation=activation)
    encoder = jn.TransformerEncoder(block, 2)
    layer = torch.nn.TransformerEncoderLayer(
        8, 2, 6, dropout=0.0, activation=activation, batch_first=True, norm_first=pre
    )
    last = torch.nn.LayerNorm(8) if pre else None
    module = torch.nn.TransformerEncoder(layer, 2, last, enable_nested_tensor=False)

    def theirs(params, x):
        named = norm("norm", params["2"]) if pre else {}
        for i in "01":
            own, prefix = params[i], f"layers.{i}."
            named |= attention(prefix + "self_attn.", own["1_attention"])
            named |= linear(prefix + "linear1", own["4_mlp"]["0"])
            named |= linear(prefix + "linear2", own["4_mlp"]["3"])
            named |= norm(prefix + "norm1", own["0_norm" if pre else "3_norm"])
            named |= norm(prefix + "norm2", own["3_norm" if pre else "6_norm"])
        masks = {"src_key_padding_mask": torch.tensor(~MASK)}
        return torch.func.functional_call(module, named, (x,), masks, strict=True)

    compare(
        lambda p, x: encoder.apply(p, x, mask=MASK), theirs, random_params(encoder), normal(2, 5, 8)
    )
