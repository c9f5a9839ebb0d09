"""Exported modules, compiled with gfortran and run."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets import cli
from jaxnets._errors import InputError
from jaxnets_kernels.ops.activations import NAMES
from tests.interop.fortran.support import X, netcdf_answer, real_file, write_netcdf
from tests.interop.onnx.support import weights
from tests.layers.support import normal
from tests.support import FIXTURES, lacking, mistake

STRICT = ["-std=f2008", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fcheck=all", "-fopenmp"]
BLAS = ["-O2", "-cpp", "-DJAXNETS_BLAS", "-lopenblas"]
# For each precision it writes y three times: by all rows at once, by threads that each take one
# row at a time, and through array sections with strides.
DRIVER = """
program driver
  use net
  implicit none
  integer :: rows, i
  real(8), allocatable :: given(:, :)
  open (1, file="x", access="stream")
  read (1) rows
  allocate (given(predict_inputs, rows))
  read (1) given
  open (2, file="y", access="stream", status="replace")
  {}
end program
""".format("".join(f"""
  block
    real({size}), allocatable :: x(:, :), y(:, :), wide(:, :)
    allocate (x(predict_inputs, rows), y(predict_outputs, rows), wide(2*predict_outputs, rows))
    x(:, :) = real(given, {size})
    call predict(x(:, 1:0), y(:, 1:0))
    call predict(x, y)
    write (2) real(y, 8)
    !$omp parallel do num_threads(4)
    do i = 1, rows
      call predict(x(:, i), y(:, i))
    end do
    write (2) real(y, 8)
    call predict(x(:, rows:1:-1), wide(::2, rows:1:-1))
    write (2) real(wide(::2, :), 8)
  end block""" for size in (4, 8)))  # fmt: skip


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def build(driver, flags=()):
    if not shutil.which("gfortran"):
        lacking("gfortran")
    Path("driver.f90").write_text(driver)
    command = ["gfortran", *STRICT, "net.f90", "driver.f90", "-o", "driver", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if "cannot find -lopenblas" in done.stderr:
        lacking("OpenBLAS")
    assert (done.returncode, done.stderr) == (0, "")


def in_fortran(x, flags=()):
    """`(precision, way of calling, rows, outputs)` from `net.f90`."""
    build(DRIVER, flags)
    Path("x").write_bytes(np.int32(len(x)).tobytes() + np.float64(x).tobytes())
    subprocess.run(["./driver"], check=True)
    return np.fromfile("y").reshape(2, 3, len(x), -1)


def assert_agrees(saved, x, flags=(), single=1e-5):
    model, *arrays = saved
    expected = jn.Predictor(model, *jn.astype(arrays, "float64"))(np.float64(x))
    for ways, tolerance in zip(in_fortran(x, flags), (single, 1e-12), strict=True):
        for y in ways:
            assert_allclose(y, expected, rtol=tolerance, atol=tolerance * np.nanmax(abs(expected)))


def exported(model):
    jn.interop.export_fortran("net.f90", model, *(arrays := weights(model)))
    return model, *arrays


ACTIVATIONS = [
    *(jn.Activation(name) for name in (*NAMES, "softmax", "log_softmax")),
    jn.Activation("leaky_relu", slope=-1.5),
    jn.Activation("hard_sigmoid", slope=-2e-5),
    jn.Lambda(jax.nn.silu),
]


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_an_activation_to_its_tails_and_with_nan(activation):
    model = jn.Sequential(jn.Standardize(3), activation)
    saved = model, model.init(jax.random.key(0)), model.init_state()
    jn.interop.export_fortran("net.f90", *saved)
    x = np.float32([[0, 1e-6, -1e-6], [-200, -30, -8], [8, 30, 200], *3 * normal(20, 3)])
    expected = jn.Predictor(model, *jn.astype(saved[1:], "float64"))(x)
    single, double = in_fortran(x, ["-ffpe-trap=overflow,invalid,zero"])[:, 0]
    assert_allclose(single, expected, rtol=2e-5, atol=2e-7)
    assert_allclose(double, expected, rtol=1e-12, atol=1e-15)
    assert np.isnan(in_fortran([[np.nan, 1, 2]], ["-O3"])[..., 0]).all()


MODELS = {
    "one product": jn.Dense(4, 3, bias=False),
    "no product": jn.Sequential(jn.Dropout(0.5), jn.Activation("tanh"), jn.Bias(4)),
    "everything": jn.Sequential(
        jn.Standardize(4),
        jn.Residual(jn.LayerNorm(4), jn.MLP([4, 9, 9, 4], "gelu", dropout=0.1)),
        jn.Residual(jn.Residual(jn.Dense(4, 4), jn.BatchNorm(4)), jn.Activation("tanh")),
        jn.Residual(jn.RMSNorm(4), jn.Dense(4, 9), shortcut=jn.MLP([4, 9, 9], "tanh")),
        jn.LayerNorm(9, bias=False, eps=1e-3),
        jn.Standardize(9, inverse=True),
    ),
    "residuals of next to nothing": jn.Sequential(
        jn.Residual(jn.Dropout(0.5)),
        jn.Residual(jn.Dropout(0.5), shortcut=jn.Bias(4)),
        jn.Residual(jn.Bias(4), shortcut=jn.Dropout(0.5)),
        jn.Residual(jn.Residual(jn.Residual(), shortcut=jn.Dense(4, 4))),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_layers(name):
    assert_agrees(exported(MODELS[name]), normal(2100, 4))  # the last block is short


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-O3", "-march=native"], BLAS], ids=str)
def test_sizes_that_leave_parts_of_strips_and_tiles(flags):
    sizes = [13, 1, 130, 6, 64, 17, 512, 5]
    assert_agrees(exported(jn.MLP(sizes, "tanh")), normal(135, 13), flags)


@pytest.mark.slow
def test_with_blas():
    assert_agrees(exported(MODELS["everything"]), normal(2100, 4), BLAS)
    assert b"sgemm_" in Path("driver").read_bytes()


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(
    "name",
    [
        "fkb/getting_started_model.txt",
        "fkb/simple_model_with_weights.txt",
        "rrtmgp_nn/lw-g128-210809_both_64_64.nc",
        "rrtmgp_nn/lw-g256-2018-12-04_absorption_58_58.nc",
        "rrtmgp_nn/lw-g256-2018-12-04_planck_frac_16_16.nc",
        "rrtmgp_nn/sw-g224-2018-12-04-absorption_16_16.nc",
        "rrtmgp_nn/sw-g224-2018-12-04-rayleigh_16_16.nc",
        "rrtmgp_nn/pfrac-18-16-16.txt",
        "rrtmgp_nn/tau-lw-18-58-58_goodfluxes.txt",
        "rrtmgp_nn/tau-sw-abs-7-16-16-mae_2.txt",
        "rrtmgp_nn/tau-sw-ray-7-16-16_2.txt",
    ],
)
def test_real_models(name):
    cli.main(["export", str(real_file(name)), "--fortran", "net.f90"])
    saved = jn.interop.load_fortran(real_file(name), dtype="float64")
    first = saved.model[0]
    x = np.random.default_rng(0).random((300, getattr(first, "inputs", None) or first.features))
    if isinstance(first, jn.Standardize):  # within the range that it was trained on
        x = x * saved.state["0"]["scale"] + saved.state["0"]["offset"]
    for flags in [], BLAS:
        assert_agrees(saved, np.float32(x), flags)


def test_the_command_names_the_module_and_the_inputs(folder, capsys):
    cli.main(["export", str(write_netcdf(folder / "model.nc")), "--fortran", "a-b.F90"])
    assert "use a_b, only: predict" in capsys.readouterr().out
    source = Path("a-b.F90").read_text()
    assert "in order: tlay, play, h2o." in source
    Path("net.f90").write_text(source.replace("a_b", "net"))
    assert_allclose(in_fortran(X)[1, 0], netcdf_answer(X), atol=1e-13)
    error = mistake(capsys, cli.main, "export", FIXTURES / "run_v1", "--fortran", "text.f90")
    assert "layer 0, EmbeddingBag" in error


def test_weights_keep_every_bit():
    values = np.float32([1 / 3, -3.4e38, 1.2e-38, 1e-40, 0])
    for bias in values, np.float64(values) / 7:
        jn.interop.export_fortran("net.f90", jn.Bias(5), {"bias": bias})
        single, double = in_fortran(np.zeros((1, 5)))[:, 0, 0]
        assert_array_equal(double, bias)
        assert_array_equal(single, np.where(abs(bias) < 1.17e-38, 0, np.float32(bias)))


def test_a_wrong_shape_stops_the_program():
    exported(jn.Dense(4, 3))
    build("use net\nreal :: x(5, 4), y(5, 3)\nx = 0\ncall predict(x, y)\nend\n")
    done = subprocess.run(["./driver"], capture_output=True, text=True)
    assert (done.returncode, "expected x(4, rows) and y(3, rows)" in done.stderr) == (1, True)


@dataclasses.dataclass(frozen=True)
class Doubled(jn.Dense):
    def apply(self, params, x, *, mask=None, state=None):
        return 2 * super().apply(params, x)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (jn.Sequential(jn.Dense(4, 4), jn.Residual(jn.GRU(4, 4))), "a.f90", "layer 1/0, GRU"),
        (jn.Sequential(Doubled(4, 4)), "a.f90", "layer 0, Doubled"),
        (jn.Sequential(jn.Dense(4, 4), abs), "a.f90", "layer 1, Lambda"),
        (jn.Sequential(jn.Dense(4, 3), jn.Dense(4, 3)), "a.f90", "follows a layer with 3 outputs"),
        (jn.Residual(jn.Dense(4, 3)), "a.f90", "adds 3 outputs to 4"),
        (jn.Activation("relu"), "a.f90", "no layer has weights"),
        (jn.Dense(4, 3), "a.txt", "ends in .f90"),
        (jn.Dense(4, 3), "2d.f90", "cannot be called 2d"),
        (jn.Dense(4, 3), "Predict.f90", "cannot be called Predict"),
    ],
)
def test_refusals(model, name, message, folder):
    with pytest.raises(InputError, match=message):
        jn.interop.export_fortran(name, model, *weights(model))
    assert not any(folder.iterdir())


def test_weights_that_are_not_finite():
    with pytest.raises(InputError, match=r"Bias\(1\).*not finite"):
        jn.interop.export_fortran("a.f90", jn.Bias(1), {"bias": np.float32([np.nan])})


@pytest.mark.parametrize(("name", "remedy"), [("a.F90", "export_fortran"), ("a.nc", ".txt")])
def test_save_fortran_writes_neither_source_nor_netcdf(name, remedy):
    with pytest.warns(UserWarning, match=f"FKB's text format.*{remedy}"):
        jn.interop.save_fortran(name, jn.Dense(4, 3), *weights(jn.Dense(4, 3)))
    assert jn.interop.load_fortran(name).metadata["format"] == "fkb"
