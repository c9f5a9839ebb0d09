"""Settings for the tests and the doctests alike."""

import collections
import gc
import os
import zlib

import jax
import pytest
from hypothesis import settings

os.environ["JAXNETS_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["JAXNETS_CACHE"] = "0"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.pop("JAXNETS_BACKEND", None)

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Tracing makes many short-lived objects, and each full collection walks all of JAX's caches.
gc.set_threshold(200_000, 50, 100)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Most tests spend their time compiling a program that they run once, so LLVM does not optimise.
# Set XLA_FLAGS, even to nothing, to compile as users do.
QUICK_COMPILING = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false"


# Nearly every case of a test in these folders compiles a program of its own.
SWEEPS = "tests/kernels/", "tests/layers/", "tests/rewrite/", "tests/training/"


def pytest_addoption(parser):
    text = "run only this many cases of each test that compiles; 0 runs them all"
    parser.addoption("--cases", type=int, default=0, help=text)


def pytest_configure(config):
    """Only `-m gpu` uses a card. The environment carries this to the processes that tests start."""
    if not config.option.markexpr.startswith("gpu"):
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    if hasattr(config, "cache"):
        keep_compiled_programs(config.cache.mkdir("jax"))


def keep_compiled_programs(folder):
    """Processes that tests start do not inherit this, as those joined by Gloo must not."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_sessionstart(session):
    from jaxnets_kernels.native import library

    if os.environ.get("JAXNETS_REQUIRE_NATIVE") and (reason := library.why_missing()):
        raise pytest.UsageError(f"the native back end is required, but {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("once") or item.get_closest_marker("cubin"):
            item.add_marker("slow")
    yield  # to `-m` and `-k`
    if most := config.getoption("cases"):
        left_out = surplus_cases(items, most)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def surplus_cases(items, most):
    """Returns all but `most` cases of each test in `SWEEPS`, the same ones in every run."""
    tests = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if item.nodeid.startswith(SWEEPS):
            tests[item.nodeid.partition("[")[0]].append(item)
    return {item for cases in tests.values() for item in cases[most:]}


@pytest.fixture
def _one_device():
    with jax.default_device(jax.devices()[0]):
        yield
