"""ResNet-18 with its published weights, against PyTorch."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxnets as jn
from experiments import resnet
from tests.interop.pretrained import RESNET
from tests.support import cached, peer

pytestmark = pytest.mark.once


def reference(path, images):
    """The logits in float64, straight from the file's own names."""
    torch = peer("torch")
    f = torch.nn.functional
    tensors = {name: torch.tensor(array).double() for name, array in load_file(path).items()}

    def normed(x, conv, norm, stride=1):
        weight = tensors[f"{conv}.weight"]
        x = f.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        parts = "running_mean", "running_var", "weight", "bias"
        return f.batch_norm(x, *(tensors[f"{norm}.{part}"] for part in parts))

    x = torch.tensor(images).double().permute(0, 3, 1, 2)
    x = f.max_pool2d(normed(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in tensors
        y = normed(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1).relu()
        if shrinks:
            x = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + normed(y, f"{block}.conv2", f"{block}.bn2")).relu()
    return f.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()


@pytest.mark.parametrize("batch", [1, 3])
def test_the_published_weights_give_pytorchs_logits(batch):
    path = cached(RESNET, "model.safetensors") / "model.safetensors"
    # Coloured squares under noise. Noise alone would give every image much the same logits.
    rng = np.random.default_rng(batch)
    squares = rng.random((batch, 8, 8, 3), np.float32).repeat(28, 1).repeat(28, 2)
    images = 0.8 * squares + 0.2 * rng.random(squares.shape, np.float32)
    images = (images - resnet.MEAN) / resnet.DEVIATION
    expected = reference(path, images)

    model, (params, state) = resnet.resnet18(), resnet.load_timm_weights(path)
    predicted = jn.Predictor(model, params, state)(images)
    applied = jax.jit(model.apply)(params, images, state=state)
    for logits in (predicted, applied):
        print(f"batch of {batch}: {np.abs(np.asarray(logits) - expected).max():.1e}")
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
