"""Settings for the tests and the doctests alike."""

import gc
import os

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("once") or item.get_closest_marker("cubin"):
            item.add_marker("slow")


@pytest.fixture
def _one_device():
    with jax.default_device(jax.devices()[0]):
        yield
