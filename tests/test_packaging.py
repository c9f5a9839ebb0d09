"""Installs the project as users do, and runs it outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile

import pytest

pytestmark = pytest.mark.slow


def run(*command, cwd=None, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "JAXNETS_DATA"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(pytestconfig, tmp_path):
    """A git repository of the files that the checkout tracks."""
    root, copy = pytestconfig.rootpath, tmp_path / "clone"
    if not (root / ".git").exists():
        pytest.skip("needs a git checkout")
    for name in run("git", "ls-files", cwd=root).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / name, copy / name)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm.", cwd=copy
    )
    return copy


def install_and_use(source, tmp_path, **variables):
    """Trains and predicts from a new environment; returns what `jaxnets info --check` prints."""
    home, programs = tmp_path / "home", tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "python", "-m", "pip", "install", "--no-deps", source, **variables)
    # The dependencies are borrowed from this environment, but not its editable jaxnets.
    (packages,) = programs.parent.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (home / "experiments").mkdir(parents=True)  # users have such a folder too
    (home / "experiments" / "mine.py").write_text("print('mine')")

    cache = {"XDG_CACHE_HOME": str(home / "cache")}
    assert run(programs / "python", "-m", "experiments.mine", cwd=home) == "mine\n"
    run(programs / "python", "-m", "experiments.ag_news", cwd=home, **cache)
    metrics = json.loads((home / "runs/ag_news/metrics.json").read_text())
    assert (metrics["dataset"], metrics["test_accuracy"] > 0.8) == ("sample", True)
    text = "The striker scored twice to win the cup final"
    assert run(programs / "jaxnets", "predict", "runs/ag_news", text, cwd=home).startswith("Sports")
    where = run(
        programs / "python", "-c", "import jaxnets_kernels as k; print(k.__file__)", cwd=home
    )
    assert where.startswith(str(packages))
    return run(programs / "jaxnets", "info", "--check", cwd=home)


def test_a_wheel(clone, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, clone)
    (wheel,) = tmp_path.glob("jaxnets-*-py3-none-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    tops = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert tops == {"experiments", "jaxnets", "jaxnets_kernels"}
    assert "experiments/__init__.py" not in names
    assert "native  live" in install_and_use(wheel, tmp_path)


def test_a_git_url_on_a_machine_with_no_compiler(clone, tmp_path):
    info = install_and_use(f"git+{clone.as_uri()}", tmp_path, CXX="/no/such/compiler")
    assert "native  not live: it was not built (no working C++ compiler" in info
    assert "xla     live" in info
