import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets as jn
from tests.support import peer

from .test_recurrent import MASK, X, assert_same, random_params, with_gradients

pytestmark = pytest.mark.once


def as_pytorch(params):
    """Our parameters, or their gradients, under PyTorch's names."""
    for key, cell in params.items():
        gated = cell["input"].shape[1]
        yield f"weight_ih_l{key}", cell["input"].T
        yield f"weight_hh_l{key}", cell["hidden"].T
        yield f"bias_ih_l{key}", cell["bias"][:gated]


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_values_and_gradients_on_packed_sequences(name):
    torch = peer("torch")
    settings = {} if name == "RNN" else {"bidirectional": True}
    module = getattr(torch.nn, name)(3, 4, 1 if name == "RNN" else 2, **settings)
    layer = (
        jn.RNN(jn.RNNCell(3, 4)) if name == "RNN" else getattr(jn, name)(3, 4, layers=2, **settings)
    )
    params = {"0": random_params(layer)} if name == "RNN" else random_params(layer)

    def ours(params, x):
        return layer.apply(params["0"] if name == "RNN" else params, x, mask=jnp.asarray(MASK))

    hidden_biases = {
        f"bias_hh_l{key}": np.concatenate([np.zeros(8), cell["bias"][12:]])
        if name == "GRU"
        else 0 * cell["bias"]
        for key, cell in params.items()
    }
    weights = dict(as_pytorch(params)) | hidden_biases
    module.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    x, packing = torch.tensor(X, requires_grad=True), torch.nn.utils.rnn
    packed = packing.pack_padded_sequence(x, MASK.sum(1), batch_first=True, enforce_sorted=False)
    expected = packing.pad_packed_sequence(module(packed)[0], batch_first=True)[0]
    expected.sin().sum().backward()

    y, (gradients, dx) = with_gradients(ours, params, X)
    assert_same((y, dx), (expected.detach().numpy(), x.grad.numpy()))
    for key, gradient in as_pytorch(gradients):
        assert_same(gradient, module.get_parameter(key).grad.numpy())
