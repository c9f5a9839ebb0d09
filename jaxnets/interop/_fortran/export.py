"""Writes a network as one standard Fortran module, with its weights in the source."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._io.writing import write_export
from jaxnets.interop._fortran.parts import Part
from jaxnets.interop._fortran.product import Product
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model
from jaxnets.layers._containers import Lambda, Residual
from jaxnets.layers._dense import Bias, Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import BatchNorm, LayerNorm, RMSNorm
from jaxnets.layers._scaling import Standardize
from jaxnets_kernels import PLAIN, slope_of

SUFFIXES = ".f90", ".f95", ".f03", ".f08"  # compilers treat these as free-form source
# For each Fortran real kind, its BLAS prefix and its NumPy dtype.
_KINDS: dict[str, tuple[str, Any]] = {"sp": ("s", np.float32), "dp": ("d", np.float64)}
# Rows are processed in blocks whose arrays hold about `_BLOCK_NUMBERS` numbers in total.
_BLOCK_NUMBERS, _LEAST_ROWS, _MOST_ROWS = 1 << 17, 128, 1024
# Fortran 2008 allows 132 characters in a line, and 255 continuation lines in a statement.
_COLUMNS, _NUMBERS_A_LINE, _NUMBERS_A_STATEMENT = 100, 4, 1000

_MODULE = """\
! A neural network, exported by jaxnets.
!
!   use {name}, only: predict
!   call predict(x, y)  ! x({inputs}, rows) and y({outputs}, rows), or one row of each
!
! x and y are both real32 or both real64. Any number of threads may call it at once.
! It is fastest with -O3 -march=native. To multiply with sgemm and dgemm instead, link a BLAS and
! preprocess this file with JAXNETS_BLAS defined: gfortran -O3 -cpp -DJAXNETS_BLAS -c {file}
{names}module {name}
  use, intrinsic :: iso_fortran_env, only: sp => real32, dp => real64
  implicit none
  private
  public :: predict, predict_inputs, predict_outputs

  integer, parameter :: predict_inputs = {inputs}, predict_outputs = {outputs}
  integer, parameter :: block_rows = {rows}  ! so that the work arrays stay in cache

  ! Fortran ignores case and the preprocessor does not, so this compiles with it or without.
  integer, parameter :: jaxnets_blas = 0
  logical, parameter :: uses_blas = JAXNETS_BLAS /= 0

  interface predict
    module procedure predict_rows_sp, predict_rows_dp, predict_row_sp, predict_row_dp
  end interface predict

{weights}
contains
{procedures}
end module {name}
"""
_PROCEDURES = """
  recursive subroutine predict_rows{k}(x, y)
    real({kind}), intent(in) :: x(:, :)
    real({kind}), intent(out) :: y(:, :)
    integer :: first, last
{allocatable}

    if (size(x, 1) /= predict_inputs .or. size(y, 1) /= predict_outputs .or. &
        size(y, 2) /= size(x, 2)) then
      error stop "predict: expected x({inputs}, rows) and y({outputs}, rows)"
    end if
{allocate_block}
    do first = 1, size(x, 2), block_rows
      last = min(first + block_rows - 1, size(x, 2))
{call_block}
    end do
  end subroutine predict_rows{k}

  recursive subroutine predict_row{k}(x, y)
    real({kind}), intent(in) :: x(:)
    real({kind}), intent(out) :: y(:)
{allocatable}

    if (size(x) /= predict_inputs .or. size(y) /= predict_outputs) then
      error stop "predict: expected x({inputs}) and y({outputs})"
    end if
{run_row}
  end subroutine predict_row{k}

{header}
    integer, parameter :: wp = {kind}
    integer, intent(in) :: n
    real(wp), intent(in) :: x(predict_inputs, n)
    real(wp), intent(out) :: y(predict_outputs, n)
{body}
  end subroutine predict_block{k}
"""

# These formulas allow for Fortran having no log1p or expm1, and for its max and min dropping NaNs.
# No exponential in them can overflow, because simulations often trap overflow.
_NEGATIVE = "merge(V, 0.0_wp, V < 0)"
_SOFTPLUS = "(merge(0.0_wp, V, V < 0) + 2*atanh(exp(-abs(V))/(2 + exp(-abs(V)))))"
_EXPM1 = f"2*tanh({_NEGATIVE}/2)/(1 - tanh({_NEGATIVE}/2))"
_LOGISTIC = f"exp({_NEGATIVE})/(1 + exp(-abs(V)))"
_ACTIVATIONS = {  # each formula is assigned in turn to the row `V`
    "linear": [],
    "relu": ["merge(0.0_wp, V, V < 0)"],
    "leaky_relu": ["V*merge(SLOPE, 1.0_wp, V < 0)"],
    "gelu": ["V/2*erfc(-V*sqrt(0.5_wp))"],
    "gelu_tanh": ["V/2*(1 + tanh(0.7978845608028654_wp*(V + 0.044715_wp*min(V*V, 1.0e3_wp)*V)))"],
    "silu": [f"V*{_LOGISTIC}"],
    "elu": [f"merge({_EXPM1}, V, V < 0)"],
    "selu": [f"1.0507009873554805_wp*merge(1.6732632423543772_wp*{_EXPM1}, V, V < 0)"],
    "softplus": [_SOFTPLUS],
    "mish": [f"V*tanh{_SOFTPLUS}"],
    "sigmoid": [_LOGISTIC],
    "hard_sigmoid": ["(SLOPE)*V + 0.5_wp", "merge(0.0_wp, V, V < 0)", "merge(1.0_wp, V, V > 1)"],
    "tanh": ["tanh(V)"],
    "softsign": ["V/(1 + abs(V))"],
    "gaussian": ["exp(-V*V)"],
    "step": ["merge(1.0_wp, merge(0.0_wp, V, V <= 0), V > 0)"],
    "softmax": ["exp(V - maxval(V))", "V/sum(V)"],
    "log_softmax": ["V - maxval(V)", "V - log(sum(exp(V)))"],
}
_COVERED = "Dense, Activation, Standardize, BatchNorm, LayerNorm, RMSNorm, Dropout and Residual"


def export_fortran(
    path: PathLike, model: Layer, params: Params, state: State | None = None
) -> None:
    """Writes the model as a self-contained Fortran 2008 module with a `predict(x, y)` subroutine.

    The module is named after the file: `"emulator.f90"` defines `emulator`. `predict` takes
    `x(inputs, rows)` and fills `y(outputs, rows)`, or one row of each, in single or double
    precision. It replaces an earlier export atomically, and no other file. See docs/fortran.md.

    `model` maps `(..., inputs)` to `(..., outputs)`. It may be any nesting of `Sequential`, `MLP`
    and `Residual` over `Dense`, `Activation`, `Standardize`, `BatchNorm`, `LayerNorm`, `RMSNorm`
    and `Dropout`. An unsupported layer raises an error that names it.
    """
    check_model(model)
    path, root = Path(path), Part(model, params, state, "Fortran")
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: expected a name that ends in .f90, as compilers do")
    program = Program({"x": root.input_width() or 0})
    with np.errstate(all="ignore"):  # `check_finite` reports the layer at fault
        result = program.add(root, "x")
        if not program.weights:
            root.refuse("no layer has weights")
        weights = "\n".join(_weights(program))
    source = _source(path, model, program, result, weights)
    write_export(path, source.encode("ascii"), _MODULE.partition("\n")[0].encode())


def module_name(path: Path) -> str:
    return re.sub(r"\W", "_", path.stem, flags=re.ASCII)


@dataclasses.dataclass
class Program:
    """The Fortran statements that run a dense network on a block of `n` rows.

    Each row is a column of a Fortran array. The same statements serve both precisions: `wp` is the
    real kind, and `{k}` stands for the kind's suffix in the name of a weight or a procedure.
    """

    widths: dict[str, int]  # of the input `x` and the work arrays `h1`, `h2`, ...
    # The flattened constants `w1`, `w2`, ..., each with the layer that it belongs to.
    weights: dict[str, tuple[np.ndarray, Part]] = dataclasses.field(default_factory=dict)
    products: list[Product] = dataclasses.field(default_factory=list)  # one for each dense layer
    # Each statement, and whether it goes inside a loop over the rows `j`.
    steps: list[tuple[str, bool]] = dataclasses.field(default_factory=list)
    # The arrays that must not be overwritten: `x`, and those that a residual has yet to add.
    protected: list[str] = dataclasses.field(default_factory=lambda: ["x"])

    def lines(self) -> list[str]:
        """Returns the code. Consecutive per-row steps share a loop, so the row stays in cache."""
        lines = []
        for by_row, steps in itertools.groupby(self.steps, lambda step: step[1]):
            own = [f"{'  ' * by_row}{statement}" for statement, _ in steps]
            lines += ["do j = 1, n", *own, "end do"] if by_row else own
        return lines

    def add(self, root: Part, value: str) -> str:
        """Adds a model's statements, which read the array `value`. Returns the output's name."""
        for part in root.flatten():
            part.check_follows(self.widths[value])
            if type(part.layer) is Dense:
                value = self._dense(part, value)
            elif type(part.layer) is Residual:
                value = self._residual(part, value)
            else:
                value = self.assign(value, self._formulas(part, self.widths[value]))
        return value

    def assign(self, value: str, formulas: list[str]) -> str:
        """Applies per-row formulas to `value`, in place if allowed. Returns the result's name."""
        for formula in formulas:
            target = self._work_array(self.widths[value]) if value in self.protected else value
            self.steps.append((f"{target}(:, j) = {formula.replace('V', f'{value}(:, j)')}", True))
            value = target
        return value

    def _work_array(self, width: int, *busy: str) -> str:
        """Returns a free work array. Reusing arrays keeps a deep network's data in cache."""
        free = (
            n for n, w in self.widths.items() if w == width and n not in (*self.protected, *busy)
        )
        name = next(free, f"h{len(self.widths)}")
        self.widths[name] = width
        return name

    def _constants(self, part: Part, *arrays: np.ndarray) -> list[str]:
        names = [f"w{len(self.weights) + i}" for i in range(1, len(arrays) + 1)]
        self.weights |= {name: (a.ravel(), part) for name, a in zip(names, arrays, strict=True)}
        return [f"{name}{{k}}" for name in names]

    def _dense(self, part: Part, value: str) -> str:
        inputs, outputs = part.layer.inputs, part.layer.outputs
        shapes = {"weight": (inputs, outputs)} | ({"bias": (outputs,)} if part.layer.bias else {})
        weight, *bias = part.arrays("params", **shapes)
        # (inputs, outputs) in C's order is (outputs, inputs) in Fortran's.
        self.products.append(product := Product(inputs, outputs))
        names = self._constants(
            part, *map(product.padded, [weight, *(bias or [np.zeros(outputs)])])
        )
        target = self._work_array(outputs, value)
        arguments = ", ".join([*names, value, target])
        self.steps.append((f"call {product.name}{{k}}(n, {arguments})", False))
        return target

    def _residual(self, part: Part, skipped: str) -> str:
        children, value = part.children(), skipped
        shortcut = children.pop("shortcut") if part.layer.shortcut is not None else None
        self.protected.append(skipped)
        for child in children.values():
            value = self.add(child, value)
        if shortcut:
            self.protected[-1] = value
            skipped = self.add(shortcut, skipped)
        if self.widths[value] != self.widths[skipped]:
            part.refuse(f"it adds {self.widths[value]} outputs to {self.widths[skipped]}")
        self.protected[-1] = skipped
        value = self.assign(value, [f"V + {skipped}(:, j)"])
        self.protected.pop()
        return value

    def _formulas(self, part: Part, width: int) -> list[str]:
        """Returns the per-row formulas of a layer other than `Dense` and `Residual`."""
        layer, kind, row = part.layer, type(part.layer), (width,)
        if kind is Dropout:
            return []
        if kind is Lambda and (names := [n for n, f in PLAIN.items() if f is layer.function]):
            return _ACTIVATIONS[names[0]]
        if kind is Activation:
            slope = f"{slope_of(layer.name, layer.slope)!r}_wp"
            return [formula.replace("SLOPE", slope) for formula in _ACTIVATIONS[layer.name]]
        if kind is Bias:
            return ["V + {}".format(*self._constants(part, *part.arrays("params", bias=row)))]
        if kind is Standardize:
            arrays = self._constants(part, *part.arrays("state", offset=row, scale=row))
            return [("V*{1} + {0}" if layer.inverse else "(V - {0})/{1}").format(*arrays)]
        if kind is BatchNorm:
            scale, bias = part.arrays("params", scale=row, bias=row)
            mean, variance = part.arrays("state", mean=row, variance=row)
            factor = scale / np.sqrt(variance + layer.eps)
            return ["(V - {})*{} + {}".format(*self._constants(part, mean, factor, bias))]
        if kind not in (LayerNorm, RMSNorm):
            part.refuse(f"the module has only {_COVERED}")
        shapes = {"scale": row} | ({"bias": row} if kind is LayerNorm and layer.bias else {})
        affine = " + ".join(self._constants(part, *part.arrays("params", **shapes)))
        # Subtracting the mean a second time removes the rounding error of the first.
        centring = [f"V - sum(V)/{width}"] * 2 * (kind is LayerNorm)
        return [*centring, f"V/sqrt(sum(V*V)/{width} + {float(layer.eps)!r}_wp)*{affine}"]


def _source(path: Path, model: Layer, program: Program, result: str, weights: str) -> str:
    work = {name: width for name, width in program.widths.items() if name not in ("x", result)}
    statements = [re.sub(rf"\b{result}\b", "y", line) for line in program.lines()]
    body = [f"real(wp), intent(out) :: {name}({width}, n)" for name, width in work.items()]
    body += ["integer :: j"] * ("end do" in statements)
    more = "".join(f", {name}" for name in work)

    def allocate(rows: str) -> list[str]:
        """It is done once in a call, since freed memory can cost page faults when it returns."""
        return [f"allocate ({name}({width}, {rows}))" for name, width in work.items()]

    block = "last - first + 1, x(:, first:last), y(:, first:last)"
    slots = {  # each has its indent, and its statements
        "allocatable": (4, [f"real({{kind}}), allocatable :: {name}(:, :)" for name in work]),
        "allocate_block": (4, allocate("min(block_rows, size(x, 2))")),
        "call_block": (6, [f"call predict_block{{k}}({block}{more})"]),
        "run_row": (4, [*allocate("1"), f"call predict_block{{k}}(1, x, y{more})"]),
        "header": (2, [f"recursive subroutine predict_block{{k}}(n, x, y{more})"]),
        "body": (4, [*body, "", *statements]),
    }
    template = _PROCEDURES
    for slot, (indent, lines) in slots.items():
        template = template.replace(f"{{{slot}}}\n", "".join(_wrapped(s, indent) for s in lines))
    template += "".join(product.source() for product in dict.fromkeys(program.products))
    sizes = {"inputs": program.widths["x"], "outputs": program.widths[result]}
    procedures = "".join(
        template.format(k=f"_{kind}", kind=kind, blas=letter, **sizes)
        for kind, (letter, _) in _KINDS.items()
    )

    name = module_name(path)
    code = re.sub(r"!.*|\{\w+\}|\"[^\"]*\"", " ", _MODULE + procedures)
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", name) or re.search(rf"(?i)\b{name}\b", code):
        raise InputError(
            f"{path}: a module cannot be called {name}; choose a name that begins with a letter, "
            "has at most 63 characters and is no word of its code, such as emulator.f90"
        )
    # The preprocessor would take `/*` for the start of a C comment, even in a Fortran comment.
    listed = ascii(", ".join(model._input_names))[1:-1].replace("*", "_")
    names = textwrap.wrap(f"The inputs are, in order: {listed}." * bool(listed), _COLUMNS)
    rows = np.clip(_BLOCK_NUMBERS // sum(program.widths.values()), _LEAST_ROWS, _MOST_ROWS)
    return _MODULE.format(
        name=name,
        file=f"{name}{path.suffix}",
        names="".join(f"! {line}\n" for line in names),
        rows=rows // 16 * 16,
        weights=weights,
        procedures=procedures,
        **sizes,
    )


def _wrapped(statement: str, indent: int) -> str:
    indents: Any = {"initial_indent": " " * indent, "subsequent_indent": " " * 10}
    return " &\n".join(textwrap.wrap(statement, _COLUMNS, break_on_hyphens=False, **indents)) + "\n"


def _weights(program: Program) -> Iterator[str]:
    """Yields the declarations of every weight, in both precisions.

    They are DATA statements because compilers reject large array constructors.
    """
    for name, (values, part) in program.weights.items():
        part.check_finite(values, np.float32)
        for kind, (_, dtype) in _KINDS.items():
            yield f"  real({kind}) :: {name}_{kind}({values.size})"
            # Compilers warn about subnormal numbers, so flush them to zero, as JAX does.
            flushed = np.where(abs(values) < np.finfo(dtype).tiny, 0, values.astype(dtype))
            fits_float32 = np.array_equal(flushed, flushed.astype(np.float32))
            fits_float32 &= not (abs(flushed[flushed != 0]) < np.finfo(np.float32).tiny).any()
            form = "%.8e_sp" if fits_float32 else "%.16e_dp"  # enough digits to round-trip
            for start in range(0, values.size, _NUMBERS_A_STATEMENT):
                literals = [
                    form % v for v in flushed[start : start + _NUMBERS_A_STATEMENT].tolist()
                ]
                step = _NUMBERS_A_LINE
                lines = (", ".join(literals[i : i + step]) for i in range(0, len(literals), step))
                yield f"  data {name}_{kind}({start + 1}:{start + len(literals)}) / &"
                yield "    " + ", &\n    ".join(lines) + " /"
