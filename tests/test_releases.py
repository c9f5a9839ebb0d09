"""Programs that follow the last release's manual still run, and files of any release still open.

`fixtures/last_release` has the Python examples of that manual, and the arrays that they left in
their variables. To make it for a new release, run `python -m tests.test_releases` on that commit.
"""

import dataclasses
import json
import re
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets.cli import images
from jaxnets.datasets._dataset import Images
from tests.support import FIXTURES, LAST_RELEASE, Linear, run
from tests.test_docs import MANUAL, README, need_peers, script

FIRST_RELEASE = FIXTURES / "first_release" / "saved"
# Follows a program, and records the type and some evenly spaced values of each array.
RECORD_ARRAYS = """
import json, pathlib, jax, numpy
pathlib.Path("arrays.json").write_text(json.dumps({
    name: [f"{a.dtype}{list(a.shape)}", numpy.array(a, float).ravel()[:: a.size // 8 + 1].tolist()]
    for name, a in globals().items() if isinstance(a, jax.Array | numpy.ndarray)
    and not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)
}))
"""
# The arrays that a change in CHANGELOG.md alters, by program. Only their dtypes are compared.
CHANGED = dict.fromkeys(["onnx", "text"], ("ids", "mask", "logits"))


def arrays_of(program, folder, **variables):
    (folder / "program.py").write_text(program.read_text("utf-8") + RECORD_ARRAYS, "utf-8")
    done = run([sys.executable, "-W", "error", "program.py"], folder, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "arrays.json").read_text())


@pytest.mark.once
@pytest.mark.parametrize("program", sorted(LAST_RELEASE.glob("*.txt")), ids=lambda path: path.stem)
def test_a_program_gives_the_arrays_that_it_gave(program, tmp_path):
    need_peers(program.read_text("utf-8"))
    found = arrays_of(program, tmp_path)
    expected = json.loads((LAST_RELEASE / "arrays.json").read_text())[program.stem]
    assert found.keys() == expected.keys()
    for name, (kind, values) in expected.items():
        if name in CHANGED.get(program.stem, ()):
            assert found[name][0].startswith(kind.partition("[")[0]), name
            continue
        assert found[name][0] == kind, name
        if values:
            tolerance = 2e-2 if kind.startswith("bfloat16") else 1e-3
            assert_allclose(found[name][1], values, tolerance, tolerance, err_msg=name)


@jn.register
@dataclasses.dataclass(frozen=True)
class Project(Linear):
    """The user's layer that the first release's `layers.safetensors` names."""


X = np.random.default_rng(0).standard_normal((3, 8), np.float32)
# Each file's input, and evenly spaced values of the output that the first release gave.
FIRST_OUTPUTS = {
    "formats": (X[:, :4], [-1.0310042, 1.1684852, 0.3858816, 0.15851195, -2.1574655, 1.8029116]),
    "layers": (np.array([[5, 8, 2], [7, 1, 4]]), [5.9136839, -3.8057601, -7.1703463, 4.7656713]),
    "training": (X, [1.248279, -0.92629087, -0.039726153, -0.25508374, -0.65541738, 1.1030065]),
}


@pytest.mark.parametrize("name", FIRST_OUTPUTS)
def test_a_model_file_of_the_first_release(name):
    x, expected = FIRST_OUTPUTS[name]
    y = jn.Predictor(*jn.load(FIRST_RELEASE / f"{name}.safetensors"))(x)
    assert_allclose(y.ravel()[:: y.size // 8 + 1], expected, atol=1e-4)


def test_the_other_files_of_the_first_release():
    assert jn.load(FIRST_RELEASE / "formats.safetensors").metadata == {"note": "any JSON"}
    y = jn.Predictor(*jn.interop.load_fortran(FIRST_RELEASE / "fkb.txt"))(X[:, :5])
    expected = [[-0.43962193, -0.71968234], [0.56541568, 0.56884772], [-0.30493265, -1.48413]]
    assert_allclose(y, expected, atol=1e-4)
    classifier = jn.text.Classifier.load(FIRST_RELEASE / "text_run")
    found = classifier.probabilities(["What a goal!", "Shares fell"])
    assert_allclose(found, [[0.14100309, 0.85899687], [0.8789413, 0.12105867]], atol=1e-4)


def test_a_finished_run_on_images_of_the_first_release_is_kept_and_tested_again(tmp_path):
    x = np.random.default_rng(0).standard_normal((52, 2, 2, 1), np.float32)
    rows = Images(x, (x[:, 0, 0, 0] > 0).astype(np.int32))
    data = types.SimpleNamespace(name="signs", classes=("low", "high"), train=rows, test=rows)
    folder = shutil.copytree(FIRST_RELEASE / "image_run", tmp_path / "run")
    given = images.parser("train.py", None, 2, 16).parse_args(["--out", str(folder), "--resume"])
    scores = images.run(pytest.fail, data, images.options(given, "signs"))
    assert scores["test_accuracy"] == 46 / 52  # as that release wrote in metrics.json


def record_this_release():
    """Values that differ between back ends would differ between machines, and are left out."""
    shutil.rmtree(LAST_RELEASE, ignore_errors=True)
    LAST_RELEASE.mkdir()
    recorded = {}
    for page in README, *MANUAL:
        if (source := script(page)) and page.stem != "architecture":  # that one is not for users
            program = LAST_RELEASE / f"{page.stem.lower()}.txt"
            program.write_text(re.sub(r"\n{3,}", "\n\n\n", source.lstrip()), "utf-8")
            with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as two:
                usual = arrays_of(program, Path(one))
                plain = arrays_of(program, Path(two), JAXNETS_BACKEND="xla")
            recorded[program.stem] = {
                name: [kind, [float(f"{value:.6g}") for value in values] if is_stable else None]
                for name, (kind, values) in usual.items()
                for is_stable in [np.allclose(values, plain[name][1], 1e-5, 1e-5)]
            }
    lines = (f"{json.dumps(name)}: {json.dumps(arrays)}" for name, arrays in recorded.items())
    (LAST_RELEASE / "arrays.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_this_release()
