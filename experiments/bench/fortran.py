"""An exported Fortran module beside loops that go row by row, as FKB and neural-fortran do.

All are in one program, with the same flags, OpenBLAS and one thread. The first loop has a list of
layers whose sizes are known only at run time, as those libraries have. The other two are written
for this one network, with its sizes as constants.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxnets as jn
from experiments.bench import report

SIZES, MILLION, ROWS = [18, 58, 58, 256], [200, 800, 800, 256], 10_000
FLAGS = "-O2", "-O3", "-O3 -march=native"
WAYS = "module", "module, BLAS", "layer list", "fixed sizes", "fixed sizes, BLAS"
PROGRAM = """
program race
  use with_blas, only: predict_with_blas => predict
  use without_blas, only: predict_without_blas => predict
  implicit none
  integer, parameter :: wp = {size}, rows = {rows}, n0 = {0}, n1 = {1}, n2 = {2}, n3 = {3}
  real(wp), save :: w1(n1, n0), b1(n1), w2(n2, n1), b2(n2), w3(n3, n2), b3(n3)
  real(wp), save :: x(n0, rows), y(n3, rows), expected(n3, rows), a1(n1), a2(n2)
  type layer
    real(wp), allocatable :: w(:, :), b(:), a(:)
  end type layer
  type(layer) :: layers(0:3)
  integer(8) :: start, finish, rate
  integer :: round, way, i, j

  open (1, file="arrays", access="stream")
  read (1) b1, w1, b2, w2, b3, w3, x, expected
  layers(1:) = [layer(w1, b1), layer(w2, b2), layer(w3, b3)]
  do round = 1, {rounds}
    do way = 1, 5
      y = 0
      call system_clock(start, rate)
      select case (way)
      case (1)
        call predict_without_blas(x, y)
      case (2)
        call predict_with_blas(x, y)
      case (3)
        do j = 1, rows
          layers(0)%a = x(:, j)
          do i = 1, 3
            layers(i)%a = matmul(layers(i)%w, layers(i - 1)%a) + layers(i)%b
            if (i < 3) layers(i)%a = layers(i)%a/(1 + abs(layers(i)%a))
          end do
          y(:, j) = layers(3)%a
        end do
      case (4)
        do j = 1, rows
          a1 = matmul(w1, x(:, j)) + b1
          a1 = a1/(1 + abs(a1))
          a2 = matmul(w2, a1) + b2
          a2 = a2/(1 + abs(a2))
          y(:, j) = matmul(w3, a2) + b3
        end do
      case (5)
        do j = 1, rows
          a1 = b1
          call {blas}gemv("N", n1, n0, 1.0_wp, w1, n1, x(:, j), 1, 1.0_wp, a1, 1)
          a1 = a1/(1 + abs(a1))
          a2 = b2
          call {blas}gemv("N", n2, n1, 1.0_wp, w2, n2, a1, 1, 1.0_wp, a2, 1)
          a2 = a2/(1 + abs(a2))
          y(:, j) = b3
          call {blas}gemv("N", n3, n2, 1.0_wp, w3, n3, a2, 1, 1.0_wp, y(:, j), 1)
        end do
      end select
      call system_clock(finish)
      if (.not. all(abs(y - expected) < 1e-4)) error stop "a contestant disagrees with Predictor"
      print *, real(finish - start)/real(rate)
    end do
  end do
end program race
"""


def _run(folder: Path, *command: str) -> str:
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE)
    return done.stdout.decode()


def _compile(folder: Path, name: str, model: jn.Layer, params: Any, flags: str) -> None:
    jn.interop.export_fortran(folder / f"{name}.f90", model, params)
    _run(folder, "gfortran", *flags.split(), "-c", f"{name}.f90")


def _race(folder: Path, flags: str, rounds: int) -> list[list[str]]:
    model = jn.MLP(SIZES, "softsign")
    params = model.init(jax.random.key(0))
    _compile(folder, "with_blas", model, params, f"{flags} -cpp -DJAXNETS_BLAS")
    _compile(folder, "without_blas", model, params, flags)
    x = np.random.default_rng(0).random((ROWS, SIZES[0]), np.float32)
    arrays, rows = [*jax.tree.leaves(params), x, jn.Predictor(model, params)(x)], []
    for size, blas in (4, "s"), (8, "d"):
        (folder / "arrays").write_bytes(b"".join(np.array(a, f"f{size}").data for a in arrays))
        source = PROGRAM.format(*SIZES, size=size, blas=blas, rows=ROWS, rounds=rounds)
        (folder / "race.f90").write_text(source)
        _run(folder, *f"gfortran {flags} race.f90 with_blas.o without_blas.o -lopenblas".split())
        times = np.array(_run(folder, "./a.out").split(), float).reshape(rounds, len(WAYS))
        seconds = np.median(times, 0)
        name = f"`{flags}`, float{8 * size}"
        rows.append(
            [name, f"{1000 * seconds[0]:.1f} ms", *(f"{s / seconds[0]:.2f}" for s in seconds[1:])]
        )
    return rows


def main(options: argparse.Namespace) -> None:
    report.print_setting("jaxnets")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print(_run(folder, "gfortran", "--version").splitlines()[0])
        chosen = [flags for flags in FLAGS if options.only in flags]
        rows = [row for flags in chosen for row in _race(folder, flags, options.rounds or 41)]
        print(
            f"{ROWS:,} rows through {SIZES}: the first's time, and the others' as multiples of it:"
        )
        report.print_table(["Flags", *WAYS], rows)
        if not options.only:
            model, start = jn.MLP(MILLION), time.perf_counter()
            _compile(folder, "million", model, model.init(jax.random.key(0)), FLAGS[-1])
            print(f"Exporting and compiling {model!r} took {time.perf_counter() - start:.0f} s.")
