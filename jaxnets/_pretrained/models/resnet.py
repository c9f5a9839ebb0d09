"""ResNet, with basic or bottleneck blocks."""

from jaxnets._errors import InputError
from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.names import Part, chain, joined
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_HEADS, MOST_LAYERS
from jaxnets.layers._activation import Activation
from jaxnets.layers._containers import Residual
from jaxnets.layers._convolution import Conv2D
from jaxnets.layers._dense import Dense
from jaxnets.layers._normalization import BatchNorm
from jaxnets.layers._pooling import GlobalAvgPool2D, MaxPool2D


def _convolution(name: str, inputs: int, outputs: int, size: int, stride: int = 1) -> list[Part]:
    layer = Conv2D(inputs, outputs, size, stride=stride, padding=size // 2, bias=False)
    return [Part(layer, f"{name}.convolution"), Part(BatchNorm(outputs), f"{name}.normalization")]


def _block(config: Config, name: str, inputs: int, outputs: int, stride: int) -> Part:
    # Each convolution's inputs, outputs, size and stride.
    shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
    if config.read_choice("layer_type", {"basic": False, "bottleneck": True}):
        first, second = (stride, 1) if config.read_flag("downsample_in_bottleneck") else (1, stride)
        if not (narrow := outputs // 4):
            raise hub.damaged(config.path, "expected hidden_sizes to be at least 4")
        shapes = [(inputs, narrow, 1, first), (narrow, narrow, 3, second), (narrow, outputs, 1, 1)]
    # Whatever the config's activation is, `transformers` has ReLU within a block.
    parts = _convolution(f"{name}.layer.0", *shapes[0])
    for i, shape in enumerate(shapes[1:], 1):
        parts += Part(Activation("relu")), *_convolution(f"{name}.layer.{i}", *shape)
    layers = (part.layer for part in parts)
    if (inputs, stride) == (outputs, 1):
        return joined(Residual(*layers), *parts)
    shortcut = chain(*_convolution(f"{name}.shortcut", inputs, outputs, 1, stride))
    return joined(Residual(*layers, shortcut=shortcut.layer), *parts, shortcut)


def _body(config: Config) -> Body:
    if config.dtype:
        raise InputError("dtype: a ResNet computes in the dtype of its images; cast those instead")
    depths = config.read_ints("depths", MOST_LAYERS)
    if sum(depths) > MOST_LAYERS:
        raise hub.damaged(config.path, f"expected at most {MOST_LAYERS:,} blocks in its depths")
    widths = config.read_ints("hidden_sizes", MOST_FEATURES, len(depths))
    activation = Part(Activation(config.read_activation("hidden_act")))
    features = config.read_int("embedding_size", MOST_FEATURES)
    stem = _convolution(
        "embedder.embedder", config.read_int("num_channels", MOST_HEADS), features, 7, 2
    )
    parts = [chain(*stem, activation, Part(MaxPool2D(3, stride=2, padding=1)))]
    for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
        stride, blocks = 2 if stage or config.read_flag("downsample_in_first_stage") else 1, []
        for i in range(depth):
            name = f"encoder.stages.{stage}.layers.{i}"
            blocks.append(chain(_block(config, name, features, width, stride), activation))
            features, stride = width, 1
        parts.append(chain(*blocks))
    return Body(parts, features)


def _image(config: Config) -> Part:
    scores = Dense(config.body.features, config.label_count)
    return config.body.then(Part(GlobalAvgPool2D()), Part(scores, "classifier.1"))


RESNET = Architecture(
    prefix="resnet",
    body=_body,
    heads={
        "none": Head("ResNetModel"),
        "pooler": Head("ResNetModel", lambda config: config.body.then(Part(GlobalAvgPool2D()))),
        "image": Head("ResNetForImageClassification", _image),
    },
    settings="downsample_in_first_stage downsample_in_bottleneck",
    defaults={
        "num_channels": 3,
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
        "hidden_act": "relu",
    },
)
