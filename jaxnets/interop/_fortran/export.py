"""`export_fortran`: a network as one standard Fortran module, with its weights in the source."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._io.writing import write_atomically
from jaxnets.interop._fortran.parts import Part
from jaxnets.interop._fortran.statements import Program
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model

SUFFIXES = ".f90", ".f95", ".f03", ".f08"  # by which compilers know free-form source
# Each kind of real, with its letter in BLAS.
_KINDS: dict[str, tuple[str, Any]] = {"sp": ("s", np.float32), "dp": ("d", np.float64)}
_BLOCK_NUMBERS, _LEAST_ROWS, _MOST_ROWS = 1 << 17, 128, 1024  # in all of a block's arrays
# Fortran 2008 allows 132 characters in a line, and 255 continuation lines in a statement.
_COLUMNS, _NUMBERS_A_LINE, _NUMBERS_A_STATEMENT = 100, 4, 1000

_MODULE = """\
! A neural network, exported by jaxnets.
!
!   use {name}, only: predict
!   call predict(x, y)  ! x({inputs}, rows) and y({outputs}, rows), or one row of each
!
! x and y are both real32 or both real64. Any number of threads may call it at once.
! It multiplies with matmul. For sgemm and dgemm, which are faster, link a BLAS and preprocess
! this file with JAXNETS_BLAS defined, as in: gfortran -O3 -cpp -DJAXNETS_BLAS -c {file}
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

    if (size(x, 1) /= predict_inputs .or. size(y, 1) /= predict_outputs .or. &
        size(y, 2) /= size(x, 2)) then
      error stop "predict: expected x({inputs}, rows) and y({outputs}, rows)"
    end if
    do first = 1, size(x, 2), block_rows
      last = min(first + block_rows - 1, size(x, 2))
      call predict_block{k}(last - first + 1, x(:, first:last), y(:, first:last))
    end do
  end subroutine predict_rows{k}

  recursive subroutine predict_row{k}(x, y)
    real({kind}), intent(in) :: x(:)
    real({kind}), intent(out) :: y(:)

    if (size(x) /= predict_inputs .or. size(y) /= predict_outputs) then
      error stop "predict: expected x({inputs}) and y({outputs})"
    end if
    call predict_block{k}(1, x, y)
  end subroutine predict_row{k}

  recursive subroutine predict_block{k}(n, x, y)
    integer, parameter :: wp = {kind}
    integer, intent(in) :: n
    real(wp), intent(in) :: x(predict_inputs, n)
    real(wp), intent(out) :: y(predict_outputs, n)
{body}
  end subroutine predict_block{k}
"""
_DENSE = """
  recursive subroutine apply_dense{k}(m, k, n, w, b, x, y)
    integer, intent(in) :: m, k, n
    real({kind}), intent(in) :: w(m, k), b(m), x(k, n)
    real({kind}), intent(out) :: y(m, n)
    integer :: j
    external :: {blas}gemm, {blas}gemv

    if (uses_blas) then
      do j = 1, n
        y(:, j) = b
      end do
      if (n == 1) call {blas}gemv("N", m, k, 1.0{k}, w, m, x, 1, 1.0{k}, y, 1)
      if (n > 1) call {blas}gemm("N", "N", m, n, k, 1.0{k}, w, m, x, k, 1.0{k}, y, m)
    else
      if (n == 1) y(:, 1) = matmul(w, x(:, 1))
      if (n > 1) y = matmul(w, x)
      do j = 1, n
        y(:, j) = y(:, j) + b
      end do
    end if
  end subroutine apply_dense{k}
"""


def export_fortran(
    path: PathLike, model: Layer, params: Params, state: State | None = None
) -> None:
    """Writes a self-contained Fortran 2008 module, named after the file, with `predict(x, y)`.

    That takes `x(inputs, rows)` and fills `y(outputs, rows)`, or one row of each, in single or
    double precision. A file already there is replaced whole or not at all. See docs/fortran.md.

    Args:
        path: The file to write, such as `"emulator.f90"`.
        model: `Sequential`, `MLP` and `Residual`, nested at will, of `Dense`, `Activation`,
            `Standardize`, `BatchNorm`, `LayerNorm`, `RMSNorm` and `Dropout`, from
            `(..., inputs)` to `(..., outputs)`. Any other layer is refused by name.
        params: Its parameters.
        state: Its state, if it has any.
    """
    check_model(model)
    path, whole = Path(path), Part(model, params, state, "Fortran")
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: expected a name that ends in .f90, as compilers do")
    program = Program({"x": whole.input_width() or 0})
    with np.errstate(all="ignore"):  # what is not finite is refused by name
        result = program.run(whole, "x")
        if not program.weights:
            whole.refuse("no layer has weights")
        weights = "\n".join(_weights(program))
    write_atomically(path, _source(path, model, program, result, weights).encode("ascii"))


def module_name(path: Path) -> str:
    return re.sub(r"\W", "_", path.stem, flags=re.ASCII)


def _source(path: Path, model: Layer, program: Program, result: str, weights: str) -> str:
    work = {name: width for name, width in program.widths.items() if name not in ("x", result)}
    statements = [re.sub(rf"\b{result}\b", "y", line) for line in program.lines()]
    body = [f"real(wp), allocatable :: {name}(:, :)" for name in work]
    body += ["integer :: j"] * ("end do" in statements)
    body += ["", *(f"allocate ({name}({width}, n))" for name, width in work.items()), *statements]
    template = _PROCEDURES.replace("{body}", "\n".join(map(_continued, body)))
    template += _DENSE * ("apply_dense" in template)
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
    listed = ascii(", ".join(model._input_names))[1:-1].replace("*", "_")  # cpp reads /* too
    names = textwrap.wrap(f"The inputs are, in order: {listed}." * bool(listed), _COLUMNS)
    rows = np.clip(_BLOCK_NUMBERS // sum(program.widths.values()), _LEAST_ROWS, _MOST_ROWS)
    return _MODULE.format(
        name=name, file=f"{name}{path.suffix}", names="".join(f"! {line}\n" for line in names),
        rows=rows // 16 * 16, weights=weights, procedures=procedures, **sizes,
    )  # fmt: skip


def _continued(statement: str) -> str:
    indents = {"initial_indent": " " * 4, "subsequent_indent": " " * 10}
    return " &\n".join(textwrap.wrap(statement, _COLUMNS, break_on_hyphens=False, **indents))  # type: ignore[arg-type]


def _weights(program: Program) -> Iterator[str]:
    """Each in both precisions. Compilers take large DATA statements, and no large constructors."""
    for name, (values, part) in program.weights.items():
        part.check_finite(values, np.float32)
        for kind, (_, dtype) in _KINDS.items():
            yield f"  real({kind}) :: {name}_{kind}({values.size})"
            # Compilers warn of subnormal numbers, which JAX takes for zeros too.
            own = np.where(abs(values) < np.finfo(dtype).tiny, 0, values.astype(dtype))
            is_short = np.array_equal(own, own.astype(np.float32))
            is_short &= not (abs(own[own != 0]) < np.finfo(np.float32).tiny).any()
            form = "%.8e_sp" if is_short else "%.16e_dp"  # the digits that identify a number
            for start in range(0, values.size, _NUMBERS_A_STATEMENT):
                some = [form % v for v in own[start : start + _NUMBERS_A_STATEMENT].tolist()]
                step = _NUMBERS_A_LINE
                lines = (", ".join(some[i : i + step]) for i in range(0, len(some), step))
                yield f"  data {name}_{kind}({start + 1}:{start + len(some)}) / &"
                yield "    " + ", &\n    ".join(lines) + " /"
