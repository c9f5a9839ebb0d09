"""Converts a convolutional jaxnets model to an equivalent PyTorch module.

The module takes `(batch, channels, height, width)`. A sequence is an image of height 1, since
PyTorch's channels-last kernels and ONNX Runtime's blocked layout serve only images.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import jaxnets as jn

CONVOLUTIONS = nn.Conv2d, nn.ConvTranspose2d
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, body: Any, shortcut: Any) -> None:
        super().__init__()
        self.body, self.shortcut, self.in_place = body, shortcut, _may_overwrite(body[-1])

    def forward(self, x: Any) -> Any:
        y, skipped = self.body(x), self.shortcut(x)
        return y.add_(skipped) if self.in_place else y + skipped


class GlobalAverage(nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        if self.training:  # the pool's gradient is channels-first, which slows the layers before it
            return x.permute(0, 2, 3, 1).mean((1, 2))
        return nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)


def to_torch(layer: jn.Layer, params: Any, state: Any) -> Any:
    """Returns a module in training mode, with copied arrays and in-place ops where safe."""
    match layer:
        case jn.Sequential():
            return _chain(layer.children(), params, state)
        case jn.Residual():
            body = layer.children()
            shortcut = {"shortcut": body.pop("shortcut")} if "shortcut" in body else {}
            return Residual(_chain(body, params, state), _chain(shortcut, params, state))
        case jn.Conv1D() | jn.Conv2D() | jn.ConvTranspose1D() | jn.ConvTranspose2D():
            return _convolution(layer, params)
        case jn.BatchNorm():
            norm = nn.BatchNorm2d(layer.features, layer.eps, 1 - layer.momentum)
            running = {"running_mean": state["mean"], "running_var": state["variance"]}
            return _holding(norm, weight=params["scale"], bias=params["bias"], **running)
        case jn.Dense():
            linear = nn.Linear(layer.inputs, layer.outputs, layer.bias)
            return _holding(linear, **params | {"weight": params["weight"].T})
        case jn.Activation(name) if name in ACTIVATIONS:
            return ACTIVATIONS[name]()
        case jn.MaxPool1D() | jn.MaxPool2D():
            return nn.MaxPool2d(*_geometry(layer))
        case jn.AvgPool1D() | jn.AvgPool2D():
            return nn.AvgPool2d(*_geometry(layer), count_include_pad=False)
        case jn.GlobalAvgPool1D() | jn.GlobalAvgPool2D():
            return GlobalAverage()
    raise ValueError(f"{layer!r} has no twin in PyTorch")


def folded(module: Any) -> Any:
    """A copy for inference, with each batch norm folded into the convolution before it."""
    module = copy.deepcopy(module).eval()
    for chain in [part for part in module.modules() if isinstance(part, nn.Sequential)]:
        for i in reversed(range(1, len(chain))):
            first, second = chain[i - 1], chain[i]
            if isinstance(first, CONVOLUTIONS) and isinstance(second, nn.BatchNorm2d):
                if first.transposed and first.groups > 1:  # PyTorch cannot fold these
                    continue
                chain[i - 1] = fuse_conv_bn_eval(first, second, first.transposed)
                del chain[i]
    return module


def channels_first(x: Any) -> Any:
    """Returns a channels-first view of images or sequences. Memory stays channels-last."""
    return x if x.ndim == 2 else (x[:, None] if x.ndim == 3 else x).permute(0, 3, 1, 2)


def channels_last(y: Any, ndim: int) -> Any:
    """Returns a view of the module's output in the jaxnets layout, which has `ndim` axes."""
    return y if ndim == 2 else y[:, :, 0].mT if ndim == 3 else y.permute(0, 2, 3, 1)


def _may_overwrite(module: Any) -> bool:
    """Whether the module's output is a new tensor that its backward pass does not need."""
    return isinstance(module, (*CONVOLUTIONS, nn.BatchNorm2d, nn.Linear, Residual))


def _chain(layers: dict[str, jn.Layer], params: Any, state: Any) -> Any:
    """Builds one flat `Sequential`, so `folded` finds each batch norm after its convolution."""
    chain = nn.Sequential()
    for name, layer in layers.items():
        twin = to_torch(layer, params[name], (state or {}).get(name))
        for module in twin if isinstance(twin, nn.Sequential) else [twin]:
            if hasattr(module, "inplace") and chain:
                module.inplace = _may_overwrite(chain[-1])
            chain.append(module)
    return chain


def _geometry(layer: Any) -> list[tuple[int, ...]]:
    """Returns the layer's window span, stride and padding, each as (height, width)."""
    axes = [(1, 1, 0)]
    for window in layer._windows():
        span, stride, spread, (before, after) = (
            window.span,
            window.stride,
            window.spread,
            window.padding,
        )
        if before != after:
            raise ValueError(f"{layer!r}: PyTorch pads both ends alike; give padding as a count")
        axes.append((span, spread, span - 1 - before) if _grows(layer) else (span, stride, before))
    return list(zip(*axes[-2:], strict=True))


def _grows(layer: jn.Layer) -> bool:
    return isinstance(layer, jn.ConvTranspose1D | jn.ConvTranspose2D)


def _convolution(layer: Any, params: Any) -> Any:
    weight = np.array(params["weight"], ndmin=4)
    size, (_, stride, padding) = weight.shape[:2], _geometry(layer)
    if _grows(layer):  # PyTorch's taps are flipped, and its groups lie along the inputs
        grouped = weight[::-1, ::-1].reshape(*weight.shape[:3], layer.groups, -1)
        weight = grouped.transpose(3, 2, 4, 0, 1).reshape(layer.inputs, -1, *size)
    else:
        weight = weight.transpose(3, 2, 0, 1)
    settings = {name: getattr(layer, name) for name in ("groups", "bias", "padding_mode")}
    settings["dilation"] = (1, *layer._sizes("dilation"))[-2:]
    kind = nn.ConvTranspose2d if _grows(layer) else nn.Conv2d
    module = kind(layer.inputs, layer.outputs, size, stride, padding, **settings)
    return _holding(module, **params | {"weight": weight})


def _holding(module: Any, **arrays: Any) -> Any:
    module.load_state_dict({name: torch.tensor(np.array(a)) for name, a in arrays.items()})
    return module
