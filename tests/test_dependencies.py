"""What pyproject.toml declares is what the code imports."""

import ast
import re
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import jaxnets as jn
from jaxnets_kernels import pallas
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
MODULES = {
    "absl-py": "absl",
    "markdown-it-py": "markdown_it",
    "orbax-checkpoint": "orbax",
    "pillow": "PIL",
    "scikit-learn": "sklearn",
    "sentence-transformers": "sentence_transformers",
}
OURS = {"experiments", "jaxnets", "jaxnets_kernels", "tests"}


def declared(*extras):
    """The modules that an install with these extras is sure to have."""
    lists = [PROJECT["dependencies"], *(PROJECT["optional-dependencies"][e] for e in extras)]
    names = (re.match(r"[\w-]+", line).group() for lines in lists for line in lines)
    return {MODULES.get(name, name) for name in names}


def imported(*patterns):
    """The third-party modules that these files import, within functions too."""
    names = set()
    for path in (path for pattern in patterns for path in ROOT.glob(pattern)):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - OURS - sys.stdlib_module_names


@pytest.mark.slow
def test_the_product_imports_its_dependencies_and_no_others():
    used = imported(
        "jaxnets/**/*.py", "kernels/**/*.py", "experiments/*.py", "experiments/web/*.py"
    )
    # IPython is imported only where it is already running.
    assert used - declared("fortran", "images", "onnx", "parquet", "sklearn", "xlsx") == {"IPython"}
    # These are declared for JAX's sake.
    assert declared() - used == {"absl", "ml_dtypes"}


def test_the_benchmarks_need_only_their_extra():
    assert imported("experiments/bench/*.py") - declared("bench") == set()


@pytest.mark.slow
def test_the_tests_need_only_their_extra():
    # ipykernel brings IPython. The tests that use the others skip without them.
    assert imported("tests/**/*.py") - declared("test") <= {"IPython", "torch", "transformers"}


def pinned(path):
    return dict(line.split("==") for line in path.read_text().split())


def test_ci_pins_every_minor_version_of_jax_from_the_oldest_to_the_newest_checked():
    (oldest,) = re.findall(r"\bjax>=([\d.]+)", " ".join(PROJECT["dependencies"]))
    found = {path.stem: pinned(path)["jax"] for path in ROOT.glob(".ci/pins/*.txt")}
    minors = range(int(oldest.split(".")[1]), pallas.NEWEST_CHECKED_JAX[1] + 1)
    assert found.keys() == {f"0.{minor}" for minor in minors}
    assert all(version.startswith(f"{minor}.") for minor, version in found.items())
    assert oldest in found.values()


@pytest.mark.parametrize("path", sorted(ROOT.glob(".ci/pins/*.txt")), ids=lambda path: path.stem)
def test_ci_pins_all_that_it_installs(path):
    pins, extras = pinned(path), PROJECT["optional-dependencies"]
    installed = PROJECT["dependencies"] + extras["test"] + extras["lint"] + extras["docs"]
    for wanted in map(Requirement, installed):
        assert wanted.marker or pins[wanted.name.replace("_", "-")] in wanted.specifier


def test_the_version_is_the_same_everywhere():
    assert jn.__version__ == PROJECT["version"]
