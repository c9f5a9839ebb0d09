import sys

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets._errors import InputError
from tests.interop.fortran.support import (
    X,
    netcdf_answer,
    real_file,
    refusal,
    run,
    two_layers,
    write_netcdf,
)


@pytest.mark.parametrize(
    ("text", "twin"),
    [
        ("tau-lw-18-58-58_goodfluxes", "lw-g256-2018-12-04_absorption_58_58"),
        ("pfrac-18-16-16", "lw-g256-2018-12-04_planck_frac_16_16"),
        ("tau-sw-abs-7-16-16-mae_2", "sw-g224-2018-12-04-absorption_16_16"),
        ("tau-sw-ray-7-16-16_2", "sw-g224-2018-12-04-rayleigh_16_16"),
    ],
)
def test_a_real_file_is_its_text_twin_with_scaling(text, twin):
    bare = jn.interop.load_fortran(real_file(f"rrtmgp_nn/{text}.txt"))
    scaled = jn.interop.load_fortran(path := real_file(f"rrtmgp_nn/{twin}.nc"))
    with h5py.File(path) as file:
        low, high = (np.float64(file[f"nn_input_coeffs_{end}"][()]) for end in ("min", "max"))
        mean = np.array(file.get("nn_output_coeffs_mean", 0))
        deviation = np.array(file.get("nn_output_coeffs_std", 1))
    unit = np.random.default_rng(0).random((5, len(low)))
    y = (run(scaled, low + unit * (high - low)) - mean) / deviation
    assert_allclose(y, run(bare, unit), atol=5e-5, rtol=1e-4)
    assert scaled.metadata["input_names"][:4] == ["tlay", "play", "h2o", "o3"]


def test_scaling_and_metadata_survive_jn_save(tmp_path):
    loaded = jn.interop.load_fortran(write_netcdf(tmp_path / "no suffix"))
    assert_allclose(run(loaded), netcdf_answer(X), atol=1e-5)
    jn.save(tmp_path / "saved", *loaded, metadata=loaded.metadata)
    assert jn.load(tmp_path / "saved").metadata == {
        "format": "rrtmgp-nn-netcdf",
        "input_names": ["tlay", "play", "h2o"],
        "attributes": {"model_info": "A test"},
    }


def test_a_file_with_strings_and_no_scaling(tmp_path):
    coefficients = [
        "input_coeffs_min",
        "input_coeffs_max",
        "output_coeffs_mean",
        "output_coeffs_std",
    ]
    gone = {f"nn_{name}": None for name in [*coefficients, "inputs_char", "activation_char"]}
    path = write_netcdf(tmp_path / "model.nc", **gone, nn_activation=["relu", "tanh"])
    assert_allclose(run(jn.interop.load_fortran(path)), two_layers(X, "relu"), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nn_weights_1", None, "no variable nn_weights_1"),
        ("nn_bias_2", None, "no variable nn_bias_2"),
        ("nn_input_coeffs_max", None, "no variable nn_input_coeffs_max"),
        ("nn_output_coeffs_mean", None, "no variable nn_output_coeffs_mean"),
        ("nn_weights_2", np.ones((2, 4)), r"nn_weights_2: .*\(4, any\), got .*\(2, 4\)"),
        ("nn_bias_1", np.ones(1), r"nn_bias_1: .*\(4,\), got .*\(1,\)"),
        ("nn_bias_2", np.array([b"a", b"b"]), "nn_bias_2: expected numbers"),
        ("nn_bias_2", np.float32([1, 9.96921e36]), "nn_bias_2: .*never written"),
        ("nn_bias_2", np.array([1, 1e300]), "nn_bias_2: .*too large for float32"),
        ("nn_input_coeffs_max", np.float32([0, -2, 2]), "input 2's equals its minimum"),
        ("nn_inputs_char", np.array([[b"t"]]), "expected 3 names, got 1"),
        ("nn_activation_char", np.array([list("relu")], "S1"), "layer 2 has none"),
        ("nn_activation_char", np.array([list("gelu")] * 2, "S1"), "unknown activation 'gelu'"),
    ],
)
def test_mistakes(name, value, message, tmp_path):
    with pytest.raises(InputError, match=rf"model\.nc.*{message}"):
        jn.interop.load_fortran(write_netcdf(tmp_path / "model.nc", **{name: value}))


def test_an_absurd_shape_is_not_read(tmp_path):
    with h5py.File(write_netcdf(tmp_path / "model.nc", nn_weights_1=None), "a") as file:
        file.create_dataset("nn_weights_1", (10**6, 10**6), "f4", chunks=(8, 8))
    with pytest.raises(InputError, match="nn_weights_1: absurd shape"):
        jn.interop.load_fortran(tmp_path / "model.nc")


def test_truncation(tmp_path):
    data = write_netcdf(tmp_path / "model.nc").read_bytes()
    for size in (*range(4, len(data), 499), len(data) - 1):
        assert "truncated" in refusal(tmp_path, data[:size])


def test_the_package_is_named_where_it_is_missing(tmp_path, monkeypatch):
    path = write_netcdf(tmp_path / "model.nc")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        jn.interop.load_fortran(path)


def test_a_both_model_leaves_its_planck_fractions_unscaled():
    path = real_file("rrtmgp_nn/lw-g128-210809_both_64_64.nc")
    x = np.random.default_rng(0).random((5, 18))
    with h5py.File(path) as file:
        low, high, mean, std = (
            file[f"nn_{name}"][()].astype(float)
            for name in (
                "input_coeffs_min",
                "input_coeffs_max",
                "output_coeffs_mean",
                "output_coeffs_std",
            )
        )
        y = x
        for i in 1, 2, 3:
            y = (y if i == 1 else y / (1 + abs(y))) @ file[f"nn_weights_{i}"] + file[f"nn_bias_{i}"]
    y[:, :128] = y[:, :128] * std[:128] + mean[:128]
    predict = jn.Predictor(*jn.interop.load_fortran(path, dtype="float64"))
    assert_allclose(predict(low + x * (high - low)), y, rtol=1e-9, atol=1e-12)
