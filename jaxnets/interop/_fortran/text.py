"""The text formats of FKB, neural-fortran and RRTMGP-NN."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxnets._errors import InputError
from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._fortran import network
from jaxnets.interop._fortran.network import Network, find_activation
from jaxnets.interop._fortran.records import Records
from jaxnets.layers._activation import Activation
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import BatchNorm


def read_text(file: Records) -> Checkpoint:
    if not isinstance(first := file.peek(), float):
        got = "is empty" if first is None else f"begins with {first[:20]!r}, not a count of layers"
        raise InputError(
            f"{file.place(0)}: not a model from FKB, neural-fortran or RRTMGP-NN: the file {got}"
        )
    count = file.size("the number of layers", low=2)
    if isinstance(file.peek(), str):
        return _fkb(file, count)
    sizes = [file.size(f"the size of layer {i + 1} of {count}") for i in range(count)]
    if file.peek() in range(1, count + 1) and isinstance(file.peek(1), str):
        return _neural_fortran(file, sizes)
    return _rrtmgp(file, sizes)


def _activation(file: Records, known: dict[str, Activation], owner: str) -> Activation:
    name = file.word(f"the activation of {owner}")
    return find_activation(name, known, file.place())


def _dense_arrays(file: Records, sizes: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each layer's weight and bias. All biases come first."""
    if file.peek() is None:
        file.fail("the file describes a network but has no weights; save it again after training")
    shapes = list(enumerate(itertools.pairwise(sizes), 1))
    biases = [file.array(outputs, f"biases of dense layer {i}") for i, (_, outputs) in shapes]
    weights = [
        file.array(inputs * outputs, f"weights of dense layer {i}").reshape(outputs, inputs).T
        for i, (inputs, outputs) in shapes
    ]
    return list(zip(weights, biases, strict=True))


def _neural_fortran(file: Records, sizes: list[int]) -> Checkpoint:
    activations, model = {}, Network(file.path)
    for _ in sizes:
        index = file.size("the index of a layer", high=len(sizes))
        if index in activations:
            file.fail(f"layer {index} has a second activation")
        activations[index] = _activation(file, network.NEURAL_FORTRAN, f"layer {index}")
    # Layer 1 is the input. Its activation is saved, but never applied.
    for index, arrays in enumerate(_dense_arrays(file, sizes), 2):
        model.add_dense(*arrays, activations[index])
    file.close()
    return model.finish(format="neural-fortran")


def _rrtmgp(file: Records, sizes: list[int]) -> Checkpoint:
    dense, model = _dense_arrays(file, sizes), Network(file.path)
    if file.peek() is None:
        file.fail(
            "the file ends before the activations; it is truncated, or from an early "
            "neural-fortran, which saved none: then add a line with each dense layer's"
        )
    for i, arrays in enumerate(dense, 1):
        model.add_dense(*arrays, _activation(file, network.RRTMGP, f"dense layer {i}"))
    file.close()
    return model.finish(format="rrtmgp-nn")


def _fkb_activation(file: Records, owner: str) -> Activation:
    activation = _activation(file, network.FKB, owner)
    alpha = file.number("the activation's alpha")
    if activation.name != "leaky_relu":
        return activation
    if not -math.inf < alpha <= 1:  # FKB's is max(alpha * x, x), which is then another function
        file.fail(f"expected leakyrelu's alpha to be at most 1, got {alpha:g}")
    return dataclasses.replace(activation, slope=alpha)


def _fkb_entries(file: Records, count: int) -> tuple[list[int], list[Activation | Dropout | None]]:
    """The sizes, and the layers in order: an activation for a dense one, None for a batch norm."""
    if (name := file.word("input")).lower() != "input":
        file.fail(f"expected the sizes of the layers, or FKB's entry 'input', got {name[:40]!r}")
    sizes, entry = [file.size("the input's size")], 1
    layers: list[Activation | Dropout | None] = []
    while (entry := entry + 1) <= count:
        match (name := file.word(f"the name of entry {entry} of {count}")).lower():
            case "dense":
                sizes.append(file.size("a dense layer's size"))
                layers.append(_fkb_activation(file, f"dense layer {len(sizes) - 1}"))
                if (entry := entry + 1) > count:
                    file.fail(f"the file has more entries than the {count} that it begins with")
            case "dropout":
                if not 0 <= (rate := file.number("a dropout rate")) <= 1:
                    file.fail(f"expected a dropout rate from 0 to 1, got {rate:g}")
                layers.append(Dropout(rate))
            case "batchnormalization":
                file.number("a number after batchnormalization")
                layers.append(None)
            case stray if stray in network.FKB:
                file.fail(f"{name} follows no dense layer, so FKB would skip it; move or remove it")
            case _:
                file.fail(
                    f"unknown layer {name[:40]!r}; FKB has dense, dropout and batchnormalization"
                )
    if len(sizes) == 1 and None not in layers:
        file.fail("the network has no layer with weights")
    return sizes, layers


def _fkb(file: Records, count: int) -> Checkpoint:
    sizes, layers = _fkb_entries(file, count)
    learning_rate = file.number(f"the learning rate after {count} entries")
    dense, model = iter(_dense_arrays(file, sizes)), Network(file.path)
    width, norms = sizes[0], 0
    for layer in layers:
        if isinstance(layer, Activation):
            weight, bias = next(dense)
            model.add_dense(weight, bias, layer)
            width = len(bias)
        elif layer is None:
            norms += 1
            beta, gamma, mean, variance = (
                file.array(width, f"{name}s of batch norm {norms}")
                for name in ("beta", "gamma", "mean", "variance")
            )
            norm = BatchNorm(width, eps=network.FKB_EPS)
            model.add(norm, {"scale": gamma, "bias": beta}, {"mean": mean, "variance": variance})
        else:
            model.add(layer)
    file.close()
    return model.finish(format="fkb", learning_rate=learning_rate)
