"""What several test modules share: a user's layers, small data, and ways to run the product."""

import contextlib
import dataclasses
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets._pretrained import hub
from jaxnets_kernels.native import library

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
LAST_RELEASE = FIXTURES / "last_release"
SAMPLE = Path(jn.__file__).parent / "data" / "ag_news_sample"
CLASSES = ("World", "Sports", "Business", "Sci/Tech")
TRAIN = [sys.executable, "-m", "experiments.ag_news"]

needs_native = pytest.mark.skipif(not library.library(), reason="the C++ library is not built")


def lacking(what):
    """Stops a test that cannot run. CI has everything, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def real_data(name, variable="JAXNETS_DATA"):
    """A published data set or model, in the folder that the variable names."""
    root = os.environ.get(variable)
    if not (root and Path(root, name).exists()):
        lacking(f"{name} in ${variable}")
    return Path(root, name).resolve()


def cached(name, file="config.json"):
    """The folder of a published model."""
    try:
        return hub.fetch(name, file).parent
    except InputError:
        lacking(f"{name}, which `python -m tests.interop.pretrained` fetches")


def peer(name):
    """A library that no extra installs."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else lacking(name)


@jn.register
@dataclasses.dataclass(frozen=True)
class Linear(jn.Layer):
    inputs: int
    outputs: int
    name: str = "weight"

    def init(self, key):
        return {self.name: jax.random.normal(key, (self.inputs, self.outputs))}

    def apply(self, params, x, *, mask=None, state=None):
        return x @ params[self.name]


@jn.register
@dataclasses.dataclass(frozen=True)
class Noisy(jn.Layer):
    """In training, adds noise and counts its calls."""

    def init(self, key):
        return {}

    def init_state(self):
        return {"calls": jnp.zeros((), jnp.int32), "noise": jnp.zeros(())}

    def apply(self, params, x, *, mask=None, state=None):
        return x

    def apply_train(self, params, x, *, key, mask=None, state=None):
        noise = jax.random.normal(key)
        return x + noise, {"calls": state["calls"] + 1, "noise": noise}


def environment(home, **extra):
    """For a process that can find neither data nor the network."""
    kept = {name: value for name, value in os.environ.items() if name != "JAXNETS_DATA"}
    path = os.pathsep.join(filter(None, [str(ROOT), kept.get("PYTHONPATH")]))
    own = {"JAXNETS_OFFLINE": "1", "HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    return kept | own | {"PYTHONPATH": path} | extra


def run(command, folder, **extra):
    env = environment(folder, **extra)
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, seconds, **details):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def write_set(folder, marker="word", rows=8):
    """A small data set whose every text has `marker` in it."""
    folder.mkdir(parents=True)
    lines = "".join(f'"{i % 4 + 1}","{marker}","topic{i % 4} item{i}"\n' for i in range(rows))
    for name in ("train.csv", "test.csv"):
        (folder / name).write_text(lines)
    return folder


def mistake(capsys, main, *arguments):
    """The one line with which a command refuses these arguments."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    assert (stop.value.code, out, err.count("\n")) == (2, "", 1), err
    return err
