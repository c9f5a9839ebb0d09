"""ResNet-18 from the public layers, and the weights that timm publishes for it.

path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
predict = jn.Predictor(resnet18(), *load_timm_weights(path))
logits = predict((images - MEAN) / DEVIATION)  # RGB from 0 to 1, (batch, 224, 224, 3)
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import load_file

import jaxnets as jn

# The mean and standard deviation of ImageNet's red, green and blue channels.
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)

RELU = jn.Activation("relu")
# Where timm's names differ from ours.
TIMM_NAMES = {
    ".residual": "",
    "shortcut": "downsample",
    "scale": "weight",
    "mean": "running_mean",
    "variance": "running_var",
}


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> jn.Conv2D:
    # With a stride, "same" pads the end more, but timm's weights expect symmetric padding.
    return jn.Conv2D(inputs, outputs, size, stride=stride, padding=size // 2, bias=False)


def _block(inputs: int, outputs: int, stride: int = 1) -> jn.Sequential:
    projection = jn.Sequential(_conv(inputs, outputs, 1, stride), jn.BatchNorm(outputs))
    residual = jn.Residual(
        conv1=_conv(inputs, outputs, 3, stride),
        bn1=jn.BatchNorm(outputs),
        relu=RELU,
        conv2=_conv(outputs, outputs, 3),
        bn2=jn.BatchNorm(outputs),
        shortcut=None if (inputs, stride) == (outputs, 1) else projection,
    )
    return jn.Sequential(residual=residual, relu=RELU)


def resnet18(classes: int = 1000) -> jn.Sequential:
    """Images to logits: `(..., height, width, 3) -> (..., classes)`."""
    return jn.Sequential(
        conv1=_conv(3, 64, 7, stride=2),
        bn1=jn.BatchNorm(64),
        relu=RELU,
        pool=jn.MaxPool2D(3, stride=2, padding=1),
        layer1=jn.Sequential(_block(64, 64), _block(64, 64)),
        layer2=jn.Sequential(_block(64, 128, stride=2), _block(128, 128)),
        layer3=jn.Sequential(_block(128, 256, stride=2), _block(256, 256)),
        layer4=jn.Sequential(_block(256, 512, stride=2), _block(512, 512)),
        average=jn.GlobalAvgPool2D(),
        fc=jn.Dense(512, classes),
    )


def load_timm_weights(path: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and the state of `resnet18()`, from timm's `model.safetensors`."""
    model, tensors = resnet18(), load_file(path)

    def find(keys: Any, _: Any) -> jax.Array:
        name = jax.tree_util.keystr(keys, simple=True, separator=".")
        for ours, theirs in TIMM_NAMES.items():
            name = name.replace(ours, theirs)
        array = tensors[name]  # PyTorch's weights begin with (outputs, inputs)
        return jax.numpy.asarray(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T)

    shapes = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    params, state = (jax.tree.map_with_path(find, tree) for tree in shapes)
    return params, state
