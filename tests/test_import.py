"""`import jaxnets` is cheap because of what it leaves out, which must then come when asked for."""

import json
import sys

import pytest

import jaxnets as jn
from tests.support import FIXTURES, run

LAZY = "cli", "datasets", "interop", "text", "training"

ADDED = """
import json, sys, jax, jax.extend
before = set(sys.modules)
import jaxnets
dir(jaxnets)
print(json.dumps(list(sys.modules.keys() - before)))
"""

LOADED = """
import importlib, json, pkgutil, sys, jaxnets as jn
for path in sys.argv[1:]:
    jn.load(path)
from jaxnets.layers._registry import _CLASSES
early = set(_CLASSES)
for module in pkgutil.walk_packages(jn.__path__, "jaxnets."):
    importlib.import_module(module.name)
print(json.dumps(list(_CLASSES.keys() - early)))
"""

EACH_FIRST = """
import importlib, json, sys
for first in sys.argv[1:]:
    for name in [name for name in sys.modules if name.partition(".")[0] == "jaxnets"]:
        del sys.modules[name]
    module = importlib.import_module(f"jaxnets.{first}")
    assert all(getattr(module, name) for name in module.__all__)
print(json.dumps(True))
"""


def fresh(code, folder, *arguments):
    done = run([sys.executable, "-c", code, *arguments], folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_it_imports_only_layers_prediction_and_files(tmp_path):
    added = fresh(ADDED, tmp_path)
    assert {f"jaxnets.{name}" for name in LAZY} & {*added} == {"jaxnets.text"}  # for two layers
    assert len([name for name in added if name.startswith("jaxnets.text.")]) == 2
    assert [name for name in added if "experimental.pallas" in name or "mosaic.gpu" in name] == []
    packages = {name.partition(".")[0] for name in added} - sys.stdlib_module_names
    assert packages <= {"jax", "jaxlib", "numpy", "jaxnets", "jaxnets_kernels", "safetensors"}


@pytest.mark.slow
def test_loading_needs_no_other_import(tmp_path):
    models = [FIXTURES / "layers_v1.safetensors", *FIXTURES.rglob("model*.safetensors")]
    models = [path for path in models if "tiny_pretrained" not in path.parts]  # transformers' own
    assert len(models) >= 6
    # That one is registered only so that saving it is refused with a better message.
    assert fresh(LOADED, tmp_path, *models) == ["jaxnets.FromFlax"]


@pytest.mark.slow
def test_any_package_can_be_the_first_imported(tmp_path):
    assert fresh(EACH_FIRST, tmp_path, *LAZY)


def test_lazy_names_are_listed_and_found():
    from jaxnets.training._fit import fit

    assert {"fit", "text", "Dense"} <= set(dir(jn))
    assert (jn.fit, jn.text) == (fit, sys.modules["jaxnets.text"])
    with pytest.raises(AttributeError, match="'jaxnets' has no attribute 'fitt'"):
        _ = jn.fitt
