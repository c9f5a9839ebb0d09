"""Settings for the tests and the doctests alike."""

import os
from typing import Any

import jax
import pytest
from hypothesis import settings

os.environ["JAXNETS_OFFLINE"] = "1"
os.environ.pop("JAXNETS_BACKEND", None)

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart(session: Any) -> None:
    from jaxnets_kernels import _library

    if os.environ.get("JAXNETS_REQUIRE_NATIVE") and (reason := _library.why_missing()):
        raise pytest.UsageError(f"the native back end is required, but {reason}")
