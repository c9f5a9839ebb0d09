"""`jaxnets predict MODEL_FILE --input FILE`: rows of numbers in, and a line out for each."""

import argparse
import contextlib
import dataclasses
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from jaxnets import checkpoint
from jaxnets._errors import InputError
from jaxnets._io import binary
from jaxnets._io.decoding import open_text
from jaxnets._io.source import open_source
from jaxnets._transforms.quantize import quantize
from jaxnets._trees import has_float64
from jaxnets.cli._arrays import mapped_npy, output_path, writing_npy
from jaxnets.cli._models import input_width, load_model
from jaxnets.cli._numeric_table import read_table
from jaxnets.interop._floats import to_dtype
from jaxnets.predictor import Predictor

_VALUES = 2**20  # the most numbers in a block's input or output

Block = tuple[np.ndarray, Callable[[int], str]]  # rows, and a function that names a row's place


def _npy_block(name: str, array: np.ndarray, width: int | None) -> Block:
    rows = np.atleast_1d(array)
    if rows.ndim == 1:
        rows = rows[:, None] if width == 1 else rows[None]
    if width not in (None, rows.shape[-1]):
        hint = "; transpose it" if array.ndim == 2 and len(array) == width else ""
        raise InputError(f"{name}: expected the shape (rows, {width}), got {array.shape}{hint}")
    return rows, lambda row: f"{name}, row {row + 1}"


def _read(options: argparse.Namespace, saved: checkpoint.Checkpoint) -> Iterator[Block]:
    """Yields the input in blocks. There is at least one, though it may have no rows."""
    width = input_width(saved.model)
    with open_source(options.input) as source, contextlib.ExitStack() as stack:
        if source.head.startswith(b"\x93NUMPY"):
            yield _npy_block(source.name, stack.enter_context(mapped_npy(source)), width)
            return
        if binary.WORKBOOK.match(source.head):
            lines: Iterator[tuple[int, str]] = (
                (number, "\t".join("" if cell is None else str(cell) for cell in row) + "\t")
                for number, row in binary.sheet_rows(source)
            )
        else:
            text, _ = stack.enter_context(open_text(source, options.encoding, ".npy, CSV or .xlsx"))
            lines = source.numbered(text)
        for rows, numbers in read_table(source.name, lines, width, saved.model._input_names):
            yield rows, functools.partial(_line_of, source.name, numbers)


def _line_of(name: str, lines: list[int], row: int) -> str:
    return f"{name}, line {lines[row]}"


@dataclasses.dataclass(frozen=True)
class _InputSpec:
    """The dtype that the model takes, and how many rows to give it at a time."""

    dtype: np.dtype
    rows: int

    @classmethod
    def of(cls, saved: checkpoint.Checkpoint, block: Block) -> "_InputSpec":
        """Asks the model whether it takes such rows, as real numbers or else as ids."""
        (model, params, state), (rows, place) = saved, block
        real = np.float64 if has_float64(params, state) else np.float32
        refusals = []
        for dtype in (real, np.int32):
            x = jax.ShapeDtypeStruct((2, *rows.shape[1:]), dtype)
            try:
                with jax.enable_x64(real is np.float64):
                    y = jax.eval_shape(functools.partial(model.apply, params, state=state), x)
            except (TypeError, ValueError) as error:
                refusals.append(str(error).partition("\n")[0])
                continue
            if getattr(y, "shape", ())[:1] == (2,):
                return cls(np.dtype(dtype), max(2 * _VALUES // max(x.size, y.size, 1), 1))
            refusals.append("it would not give one array for each")
        raise InputError(
            f"{place(0)}: the model cannot take rows of shape {rows.shape[1:]} ({refusals[0]})"
        )

    def convert(self, block: Block, start: int) -> np.ndarray:
        rows = block[0][start : start + self.rows]

        def place(index: int) -> str:
            return block[1](start + index // math.prod(rows.shape[1:]))

        if self.dtype.kind == "f":
            return rows if rows.dtype == self.dtype else to_dtype(rows, self.dtype, place)
        with np.errstate(invalid="ignore"):
            ids = rows.astype(self.dtype)
        for index in np.flatnonzero(ids != rows)[:1]:
            raise InputError(f"{place(int(index))}: expected an id, got {rows.flat[index]}")
        return ids


def _predictions(saved: checkpoint.Checkpoint, options: argparse.Namespace) -> Iterator[np.ndarray]:
    predict, spec = Predictor(*saved, precision=options.precision), None
    for block in _read(options, saved):
        spec = spec or _InputSpec.of(saved, block)
        for start in range(0, max(len(block[0]), 1), spec.rows):
            x = spec.convert(block, start)
            try:
                y = np.asarray(predict(x))
            except IndexError as error:  # an id outside its table
                raise InputError(f"{block[1](start)} or later: {error}") from None
            yield y.astype(np.float32) if y.dtype == jax.numpy.bfloat16 else y


def _print(y: np.ndarray, as_json: bool) -> None:
    columns = math.prod(y.shape[1:])
    # Nine digits identify a float32, and are far quicker to find than the fewest that do.
    form = ",".join(["%r" if y.dtype.itemsize == 8 else "%.9g"] * columns)
    form = f"[{form}]\n" if as_json else f"{form}\n"
    text = "".join(form % tuple(row) for row in y.reshape(len(y), columns).tolist())
    if as_json and not np.isfinite(y).all():
        text = re.sub("-?inf|nan", "null", text)
    sys.stdout.write(text)


def predict_rows(options: argparse.Namespace) -> None:
    if options.output and options.json:
        raise InputError("--output takes a .npy file and no --json; for text, redirect with >")
    output = options.output and output_path(options.output, options.input)
    saved = load_model(Path(options.run), options.dtype)
    saved = quantize(*saved) if options.int8 else saved
    predictions = _predictions(saved, options)
    if output:
        with writing_npy(output) as append:
            for y in predictions:
                append(y)
    else:
        for y in predictions:
            _print(y, options.json)
