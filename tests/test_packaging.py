"""Installs the project as users do, and runs it outside the checkout."""

import importlib.util
import json
import os
import shutil
import site
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support import ROOT
from tests.test_dependencies import declared

NEWS = "The striker scored twice to win the cup final"


def run(*command, cwd=None, status=0, **variables):
    ours = ("JAXNETS_DATA", "JAXNETS_LIBRARY", "PYTHONPATH")
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def tracked(root):
    return set(run("git", "ls-files", cwd=root).stdout.splitlines())


@pytest.fixture
def clone(tmp_path):
    """A git repository of the files that the checkout tracks."""
    copy = tmp_path / "clone"
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    for name in tracked(ROOT):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm.", cwd=copy
    )
    return copy


def install_and_use(source, tmp_path, **variables):
    """Trains and predicts from a new environment; returns what `jaxnets info --check` prints."""
    home, programs = tmp_path / "home", tmp_path / "env" / "bin"
    python, jaxnets = programs / "python", programs / "jaxnets"
    run(sys.executable, "-m", "venv", programs.parent)
    run(python, "-m", "pip", "install", "--no-deps", source, **variables)
    # The dependencies are borrowed from this environment, but not its editable jaxnets.
    (packages,) = programs.parent.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (home / "experiments").mkdir(parents=True)  # users have such a folder too
    (home / "experiments" / "mine.py").write_text("print('mine')")

    def use(*command, status=0):
        own = {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
        return run(*command, cwd=home, status=status, **own)

    if importlib.util.find_spec("transformers"):  # CI installs it, and with it PyPI's `kernels`
        for names in ("transformers, kernels, jaxnets", "jaxnets, kernels, transformers"):
            use(python, "-c", f"import {names}; kernels.get_kernel, jaxnets.kernels.softmax")
    # From here on there are no extras: importing a name that maps to None fails.
    extras = sorted(declared("test", "bench") - declared())
    (packages / "bare.pth").write_text(f"import sys; sys.modules.update(dict.fromkeys({extras}))")

    assert use(python, "-m", "experiments.mine").stdout == "mine\n"
    use(python, "-m", "experiments.ag_news")
    metrics = json.loads((home / "runs/ag_news/metrics.json").read_text())
    assert (metrics["dataset"], metrics["test_accuracy"] > 0.8) == ("sample", True)
    predicted = use(jaxnets, "predict", "runs/ag_news", NEWS)
    assert (predicted.stdout.split()[0], predicted.stderr) == ("Sports", "")
    refusal = use(jaxnets, "export", "runs/ag_news", "--onnx", "news.onnx", status=2).stderr
    assert (refusal.count("\n"), "pip install" in refusal) == (1, True)
    where = use(python, "-c", "import jaxnets_kernels as k; print(k.__file__)").stdout
    assert where.startswith(str(packages))
    return use(jaxnets, "info", "--check").stdout


@pytest.mark.once
def test_a_source_distribution_and_the_wheel_built_from_it(clone, tmp_path):
    sources = tracked(clone)
    for name in ("tickets.csv", "mine/tickets.csv", "jaxnets/__pycache__/stale.pyc"):
        (clone / name).parent.mkdir(exist_ok=True)
        (clone / name).write_text("not the project's")
    quick = {"CMAKE_ARGS": "-DJAXNETS_X86=0"}  # one instruction set, of three
    run(sys.executable, "-m", "build", "--outdir", tmp_path, clone, cwd=tmp_path, **quick)

    (sdist,) = tmp_path.glob("jaxnets-*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert {name.partition("/")[2] for name in archive.getnames()} == sources | {"PKG-INFO"}

    (wheel,) = tmp_path.glob("jaxnets-*-py3-none-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    packages = ("experiments/", "jaxnets/", "kernels/jaxnets_kernels/")
    expected = {name.removeprefix("kernels/") for name in sources if name.startswith(packages)}
    assert names == expected | {"jaxnets_kernels/libjaxnets_native.so"}
    assert "experiments/__init__.py" not in names
    assert "native  live" in install_and_use(wheel, tmp_path)


@pytest.mark.once
def test_a_git_url_on_a_machine_with_no_build_tools(clone, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("git", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    bare = {"PATH": str(tools), "CXX": "/no/such/compiler"}  # CMake looks beyond the PATH
    info = install_and_use(f"git+{clone.as_uri()}", tmp_path, **bare)
    assert "native  not live: it was not built (no working C++ compiler" in info
    assert "xla     live" in info


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_starts_again_on_a_half_made_environment(tmp_path):
    def plan():
        return run("make", "--dry-run", f"VENV={tmp_path}", cwd=ROOT, MAKEFLAGS="").stdout

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").touch()
    assert "-m venv" in plan()
    (tmp_path / "bin" / "pip").touch()
    assert "-m venv" not in plan()
