"""Reads the text formats of FKB, neural-fortran and RRTMGP-NN."""

import bisect
import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._floats import to_dtype
from jaxnets.interop._fortran import network
from jaxnets.interop._fortran.fields import not_a_number, split_line
from jaxnets.interop._fortran.network import MAX_SIZE, ModelBuilder, find_activation
from jaxnets.layers._activation import Activation
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import BatchNorm

_TAIL = 400  # characters kept from the file's end: more than `_ALIKE` numbers in any format
_ALIKE = 8  # this many consecutive numbers of the same form indicate a fixed-width format


class Records:
    """Reads a text file's values in order, however they are wrapped. Errors name the line.

    A Fortran program starts each record on a new line, so line ends are used to diagnose an array
    with the wrong number of values.
    """

    def __init__(self, path: Path, lines: Iterable[str], dtype: np.dtype) -> None:
        self.path, self._dtype = path, dtype
        self._values: list[float | str] = []
        self._ends = [0]  # how many values lie up to the end of each line
        self._read = 0
        self._arrays: list[tuple[int, int, str]] = []  # start, end and name
        self._tail = ""
        room = MAX_SIZE  # limits the values that repeat counts, as in `1000*0.0`, may expand to
        for number, line in enumerate(lines, 1):
            try:
                values = split_line(line, room)
            except OverflowError as error:
                raise InputError(
                    f"{path}, line {number}: absurd repeat count in {str(error)[:40]!r}"
                ) from None
            room -= max(len(values) - len(line), 0)
            self._values += values
            self._ends.append(len(self._values))
            self._tail = (self._tail + line[-_TAIL:])[-_TAIL:]
            if self._values and isinstance(self._values[0], str):
                break  # no format begins with a word, and this may be a large file of another kind

    def peek(self, ahead: int = 0) -> float | str | None:
        index = self._read + ahead
        return self._values[index] if index < len(self._values) else None

    def _line(self, index: int) -> int:
        return bisect.bisect_right(self._ends, min(index, len(self._values) - 1))

    def place(self, index: int | None = None) -> str:
        """Names the file and line of the value at `index`, by default the last one read."""
        return f"{self.path}, line {max(self._line(self._read - 1 if index is None else index), 1)}"

    def fail(self, message: str) -> NoReturn:
        raise InputError(f"{self.place()}: {message}")

    def _miscount(self) -> str | None:
        """Describes the first array that starts at the beginning of a line but ends mid-line."""
        for start, end, what in self._arrays:
            first, last = self._line(start), self._line(end - 1)
            if start != self._ends[first - 1] or end > len(self._values):
                break
            if end == self._ends[last]:
                continue
            asked = f"the sizes ask for {end - start} {what}"
            if last > first + 1:
                return f"{asked} from line {first} on, which would end within line {last}"
            return f"line {first} has {self._ends[first] - start} values, but {asked}"
        return None

    def _fail_with_cause(self, message: str, remedy: str = "") -> NoReturn:
        self.fail(f"{message}; {cause}" if (cause := self._miscount() or remedy) else message)

    def _take(self, count: int, what: str, kind: type) -> list[float | str]:
        start, values = self._read, self._values[self._read : self._read + count]
        for i, value in enumerate(values):
            if not isinstance(value, kind):
                self._read = start + i + 1
                got = not_a_number(value) if isinstance(value, str) else f"got {value:g}"
                where = f" (number {i + 1} of {count}, from line {self._line(start)})" * (i > 0)
                self._fail_with_cause(f"expected {what}{where}, {got}")
        self._read += len(values)
        if len(values) < count:
            where = f"after {len(values)} of the {count}" if count > 1 else "before"
            self._fail_with_cause(
                f"the file ends {where} {what}", "it is truncated, or a size in it is wrong"
            )
        return values

    def word(self, what: str) -> str:
        return str(self._take(1, what, str)[0])

    def number(self, what: str) -> float:
        return float(self._take(1, what, float)[0])

    def size(self, what: str, low: int = 1, high: int = MAX_SIZE) -> int:
        value = self.number(what)
        if not (value.is_integer() and low <= value <= high):
            self.fail(f"expected {what}, a whole number from {low} to {high:,}, got {value:.12g}")
        return int(value)

    def array(self, count: int, what: str) -> np.ndarray:
        start = self._read
        self._arrays.append((start, start + count, what))
        values = np.array(self._take(count, what, float), np.float64)
        return to_dtype(values, self._dtype, lambda i: self.place(start + i))

    def close(self) -> None:
        """Checks that every value was read, and that the file is not misaligned or cut short."""
        if left := len(self._values) - self._read:
            self._read += 1
            self._fail_with_cause(
                f"the model has ended, but the file has {left} more values", "a size may be wrong"
            )
        # An extra value in one array and a missing value in another leave the total right. That
        # can still be detected if the file has one line per array.
        start, end = self._arrays[0][0], self._arrays[-1][1]
        ends = self._ends[self._line(start) - 1 : self._line(end - 1) + 1]
        counts = [after - before for before, after in itertools.pairwise(ends) if after > before]
        wrapped_evenly = len(set(counts[:-1])) == 1
        if len(counts) == len(self._arrays) and not wrapped_evenly and (cause := self._miscount()):
            raise InputError(f"{self.path}: {cause}")
        if isinstance(self._values[-1], float) and re.search(r"[\d.]\Z", self._tail):
            self._check_last_number()

    def _check_last_number(self) -> None:
        """Handles a file that ends in a number with no newline, and so may be truncated.

        Fortran ends every line, but an editor may drop the last newline. So this raises only if the
        last number is shorter than the fixed-width ones before it, and otherwise warns.
        """
        *before, last = re.split(r"[\s,;]+", self._tail)[-_ALIKE - 1 :]
        form, *forms = (_form(word) for word in (last, *before))
        if len(forms) == _ALIKE and len(set(forms)) == 1 and len(form) < len(forms[0]):
            self.fail(
                f"the file ends within its last number, {last!r}; copy it again, or if the number "
                "is whole, end its line"
            )
        notice(f"{self.place()} has no line end, so its last number, {last[-40:]!r}, may be cut")


def _form(word: str) -> str:
    """Returns a number's text from its decimal point on, with digits and signs replaced by 0."""
    return re.sub(r"[-+\d]", "0", "".join(word.partition(".")[1:]))


def read_text(path: Path, lines: Iterable[str], dtype: np.dtype) -> Checkpoint:
    file = Records(path, lines, dtype)
    if not isinstance(first := file.peek(), float):
        got = "is empty" if first is None else f"begins with {first[:20]!r}, not a count of layers"
        raise InputError(
            f"{file.place(0)}: not a model from FKB, neural-fortran or RRTMGP-NN: the file {got}"
        )
    count = file.size("the number of layers", low=2)
    if isinstance(file.peek(), str):
        return _read_fkb(file, count)
    sizes = [file.size(f"the size of layer {i + 1} of {count}") for i in range(count)]
    if file.peek() in range(1, count + 1) and isinstance(file.peek(1), str):
        return _read_neural_fortran(file, sizes)
    return _read_rrtmgp(file, sizes)


def _activation(file: Records, known: dict[str, Activation], owner: str) -> Activation:
    name = file.word(f"the activation of {owner}")
    return find_activation(name, known, file.place())


def _dense_arrays(file: Records, sizes: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Reads each dense layer's weight and bias. The file has all biases before all weights."""
    if file.peek() is None:
        file.fail("the file describes a network but has no weights; save it again after training")
    shapes = list(enumerate(itertools.pairwise(sizes), 1))
    biases = [file.array(outputs, f"biases of dense layer {i}") for i, (_, outputs) in shapes]
    weights = [
        file.array(inputs * outputs, f"weights of dense layer {i}").reshape(outputs, inputs).T
        for i, (inputs, outputs) in shapes
    ]
    return list(zip(weights, biases, strict=True))


def _read_neural_fortran(file: Records, sizes: list[int]) -> Checkpoint:
    activations, model = {}, ModelBuilder(file.path)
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


def _read_rrtmgp(file: Records, sizes: list[int]) -> Checkpoint:
    dense, model = _dense_arrays(file, sizes), ModelBuilder(file.path)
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
    if not -math.inf < alpha <= 1:  # above 1, FKB's max(alpha * x, x) is not a leaky ReLU
        file.fail(f"expected leakyrelu's alpha to be at most 1, got {alpha:g}")
    return dataclasses.replace(activation, slope=alpha)


def _fkb_entries(file: Records, count: int) -> tuple[list[int], list[Activation | Dropout | None]]:
    """Reads FKB's header, and returns the layer sizes and the layers in order.

    A dense layer is represented by its activation, and a batch norm by None.
    """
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


def _read_fkb(file: Records, count: int) -> Checkpoint:
    sizes, layers = _fkb_entries(file, count)
    learning_rate = file.number(f"the learning rate after {count} entries")
    dense, model = iter(_dense_arrays(file, sizes)), ModelBuilder(file.path)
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
