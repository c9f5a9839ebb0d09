"""The matrix product of an exported module, written for the sizes of each dense layer.

A tile of the result is a strip of outputs by a few rows. Its innermost loop runs down the strip,
and adds several inputs' terms to each row at once, so a weight that is loaded serves every row, and
a sum is stored once for several terms. That loop has a constant length in whole vectors of any
width, which is the only kind that gfortran vectorises at -O2.
"""

import dataclasses

import numpy as np

WIDEST_STRIP, VECTOR = 64, 16  # in outputs
TILE_ROWS, TERMS = 4, 6

_PROCEDURE = """
  recursive subroutine {name}{{k}}(n, w, b, x, y)
    integer, parameter :: m = {outputs}, k = {inputs}, strip = {strip}, stride = {stride}
    integer, intent(in) :: n
    real({{kind}}), intent(in) :: w(stride, k), b(stride), x(k, n)
    real({{kind}}), intent(out) :: y(m, n)
    real({{kind}}) :: s(strip, {rows})
    integer :: top, i, j, l
    external :: {{blas}}gemm, {{blas}}gemv

    if (uses_blas) then
      do j = 1, n
        y(:, j) = b(:m)
      end do
      if (n == 1) call {{blas}}gemv("N", m, k, 1.0{{k}}, w, stride, x, 1, 1.0{{k}}, y, 1)
      if (n > 1) call {{blas}}gemm("N", "N", m, n, k, 1.0{{k}}, w, stride, x, k, 1.0{{k}}, y, m)
      return
    end if
    do top = 0, m - 1, strip
      do j = 0, n - {rows}, {rows}
{tile}
      end do
      do j = n - mod(n, {rows}), n - 1
{one_row}
      end do
    end do
  end subroutine {name}{{k}}
"""


@dataclasses.dataclass(frozen=True)
class Product:
    """The subroutine that computes `y = matmul(w, x) + b` for a layer of these sizes."""

    inputs: int
    outputs: int

    @property
    def name(self) -> str:
        return f"dense_{self.inputs}_{self.outputs}"

    @property
    def strip(self) -> int:
        strips = -(-self.outputs // WIDEST_STRIP)
        unit = min(VECTOR, 1 << (self.outputs - 1).bit_length())
        return -(-self.outputs // (strips * unit)) * unit

    @property
    def stride(self) -> int:
        """From one input's weights to the next. A multiple of 256 would crowd a cache's sets."""
        whole = -(-self.outputs // self.strip) * self.strip
        return whole + VECTOR * (whole > 256 and whole % 256 == 0)

    def padded(self, array: np.ndarray) -> np.ndarray:
        """Pads the outputs of a weight or a bias. Copies of the last raise no new exception."""
        padding = [(0, 0)] * (array.ndim - 1) + [(0, self.stride - self.outputs)]
        return np.pad(array, padding, "edge")

    def source(self) -> str:
        """Returns the code, with `{k}`, `{kind}` and `{blas}` left for each precision to fill."""
        names = "name", "inputs", "outputs", "strip", "stride"
        tiles = {"tile": self._tile(TILE_ROWS), "one_row": self._tile(1)}
        return _PROCEDURE.format(**{n: getattr(self, n) for n in names}, rows=TILE_ROWS, **tiles)

    def _tile(self, rows: int) -> str:
        def adding(first: int, last: int, terms: int) -> list[str]:
            lines = [f"do l = {first}, {last - 1}, {terms}", "  do i = 1, strip"]
            for row in range(1, rows + 1):
                lines.append(f"    s(i, {row}) = s(i, {row})")
                for t in range(1, terms + 1):
                    lines[-1] += " &"
                    lines.append(f"      + w(top + i, l + {t})*x(l + {t}, j + {row})")
            return [*lines, "  end do", "end do"] if first < last else []

        def copy(length: object) -> str:
            return f"y(top + 1:top + {length}, j + 1:j + {rows}) = s(:{length}, :{rows})"

        whole, rest = self.inputs // TERMS * TERMS, self.outputs % self.strip
        # Each copy has a constant length: of a whole strip, or of the part that the last one holds.
        if not rest:
            copies = [copy("strip")]
        elif rest == self.outputs:
            copies = [copy(rest)]
        else:
            copies = [
                f"if (top + strip <= m) {copy('strip')}",
                f"if (top + strip > m) {copy(rest)}",
            ]
        lines = [
            *(f"s(:, {row}) = b(top + 1:top + strip)" for row in range(1, rows + 1)),
            *adding(0, whole, TERMS),
            *adding(whole, self.inputs, self.inputs - whole),
            *copies,
        ]
        return "\n".join(" " * 8 + line for line in lines)
