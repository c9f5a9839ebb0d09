"""Joins convolutions that follow one another, once their weights are packed."""

import dataclasses
import math

from jaxnets_kernels._backends import INTERNAL
from jaxnets_kernels._maths import typed
from jaxnets_kernels.ops.convolution_chain import MOST_LAYERS, Layer, convolve_chain
from jaxnets_kernels.rewrite.graph import Node, op
from jaxnets_kernels.rewrite.passes import CHAIN

_FEWEST_VALUES = 1 << 16  # in a batch between two layers; fewer are in cache anyway
_MOST_VALUES = 1 << 18  # in one image between two layers; more would leave the cache anyway


@CHAIN("convolve")
def _join(node: Node) -> None:
    """Joins a convolution to the one, or to the chain, whose result it alone reads."""
    before, precision = node.inputs[0], node.params["precision"]
    if before.kind not in ("convolve", "convolve_chain") or len(before.users) != 1:
        return
    if before.params.get("sums") or not node.is_float32:
        return
    layers = [*(before.params.get("layers") or [_layer(before)]), _layer(node)]
    if len(layers) > MOST_LAYERS or before.params["precision"] != precision:
        return
    if not all(layer and len(layer.windows) == len(node.params["windows"]) for layer in layers):
        return
    if _FEWEST_VALUES <= before.size <= _MOST_VALUES * _images(node):
        x = before.inputs[0]
        node.replace_by(op(convolve_chain, x, layers=layers, like=node, precision=precision))


@CHAIN("jaxnets_sum")
def _join_sum(node: Node) -> None:
    """Lets a chain sum over each image's pixels, for global average pooling."""
    chain = node.inputs[0]
    if chain.kind != "convolve_chain" or len(chain.users) != 1 or len(node.inputs) != 1:
        return
    first = chain.ndim - 1 - len(chain.params["layers"][0].windows)
    is_global = node.params["axes"] == tuple(range(first, chain.ndim - 1))
    is_small = math.prod(chain.shape[first:]) <= _MOST_VALUES
    if is_global and is_small and node.params["backend"] in (None, INTERNAL):
        settings = chain.params | {"sums": True}
        node.replace_by(op(convolve_chain, *chain.inputs, like=node, **settings))


def _images(node: Node) -> int:
    return math.prod(node.shape[: -len(node.params["windows"]) - 1])


def _layer(node: Node) -> Layer | None:
    """Returns a convolution as a layer, if a chain could take its batch in several pieces."""
    x, weight = node.inputs
    layer = Layer(weight, *(node.params[name] for name in ("epilogue", "windows", "groups")))
    # A packed node has no shape, and only the number of outputs matters here.
    shaped = dataclasses.replace(layer, weight=typed(node.shape[-1:]))
    is_worth_it = shaped.fits_kernel(x) and _images(node) >= 4 * shaped.fewest_images(x)
    is_packed = weight.kind == "precomputed"
    return layer if is_packed and is_worth_it and not _may_suit_winograd(x, layer) else None


def _may_suit_winograd(x: Node, layer: Layer) -> bool:
    """Such a layer is faster alone, where its weights are transformed once for the batch."""
    is_dense = all(w.stride == w.spread == 1 for w in layer.windows) and layer.groups == 1
    return is_dense and layer.windows[0].taps >= 3 and x.shape[-1] >= 16
