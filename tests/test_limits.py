"""A model file that would ask for gigabytes is refused as it is loaded."""

import json

import numpy as np
import pytest
import safetensors.numpy

import jaxnets as jn
from jaxnets.cli import main
from tests.support import mistake


def layer(name, /, **settings):
    return {"layer": f"jaxnets.{name}", "settings": settings}


def stack(depth, layers):
    inner = stack(depth - 1, layers) if depth > 1 else layer("Activation", name="relu")
    return layer("TransformerEncoder", block=inner, layers=layers)


def write(folder, model, params=None, **metadata):
    """Writes the format by hand, since the layers themselves refuse such settings."""
    empty = {"dict": {}}
    header = {"format": 1, "model": model, "params": params or empty, "state": empty}
    entry = {"jaxnets": json.dumps(header | {"metadata": metadata})}
    safetensors.numpy.save_file({"a": np.zeros(3)}, path := folder / "model.safetensors", entry)
    return path


TOO_LARGE = {
    "a stack": (stack(1, 10**9), "layers is 1,000,000,000, over the limit of 50,000"),
    "an LSTM": (layer("LSTM", inputs=2, features=2, layers=10**9), "limit of 50,000"),
    "nested stacks": (stack(8, 10), "limit of 50,000 layers in all"),
    "a long list": (layer("Sequential", layers=[stack(1, 1)] * 25_001), "limit of 50,000 layers"),
    "a long MLP": (layer("MLP", sizes=[1] * 60_000), "limit of 50,000"),
    "depth": (stack(100, 1), "deeper than the limit of 64"),
    "a window": (layer("MaxPool1D", window=10**8, padding="same"), "limit of 4,194,304"),
    "an area": (layer("AvgPool2D", window=10**4, padding="same"), "limit of 4,194,304"),
    "padding": (layer("Conv1D", inputs=1, outputs=1, kernel_size=3, padding=10**8), "limit of 4,"),
    "dilation": (layer("Conv1D", inputs=1, outputs=1, kernel_size=3, dilation=10**8), "limit of"),
    "a factor": (layer("Upsample2D", factor=1000), "limit of 4,096"),
    "axes": (layer("GroupNorm", features=1, groups=1, axes=10**8), "limit of 64"),
    "a width": (layer("Dense", inputs=2**40, outputs=1), "inputs is .* limit of 2,147,483,647"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_settings_over_a_limit(case, tmp_path):
    model, message = TOO_LARGE[case]
    with pytest.raises(jn.InputError, match=f"cannot load .*{message}"):
        jn.load(write(tmp_path, model))


def test_the_largest_real_models_are_within_the_limits(tmp_path):
    deep = jn.TransformerEncoder(jn.TransformerBlock(16_384, 128), 1000)
    wide = jn.AvgPool1D(10**6), jn.MaxPool2D(1024), jn.Conv1D(1, 1, 3, dilation=2**16)
    model = jn.Sequential(deep, *wide, jn.Upsample1D(512), jn.Upsample2D(32))
    jn.save(tmp_path / "model", model, {})
    assert jn.load(tmp_path / "model").model == model


def test_one_tensor_named_many_times(tmp_path):
    with pytest.raises(jn.InputError, match="names the tensor a twice"):
        jn.load(write(tmp_path, stack(1, 1), {"list": [{"array": "a"}] * 1000}))


def test_an_input_too_large_to_export(tmp_path, capsys):
    spec = {"shape": ["batch", 2**27], "dtype": "float32"}
    path = write(tmp_path, layer("Dense", inputs=1, outputs=1), input=spec)
    refusal = mistake(capsys, main, "export", path, "--onnx", tmp_path / "a.onnx")
    assert "over 134,217,728 numbers" in refusal
