"""Finds and loads the C++ library. Plain C symbols let one wheel serve every Python."""

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jaxnets_kernels.native.threads import usable_cores

_REMEDY = "install a C++17 compiler and reinstall jaxnets"


def _find(name: str) -> Path | None:
    # An editable install keeps the sources and the built files in different folders.
    paths = (Path(folder, name) for folder in sys.modules["jaxnets_kernels"].__path__)
    return next((path for path in paths if path.exists()), None)


def _names(getter: Callable[[ctypes.c_size_t], bytes | None]) -> list[str]:
    names = (getter(ctypes.c_size_t(i)) for i in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names) if name]


@functools.cache
def _load() -> ctypes.CDLL | str:
    # The variable is for testing another build, such as the sanitized one.
    path = os.environ.get("JAXNETS_LIBRARY") or _find("libjaxnets_native.so")
    if path is None:
        note = _find("native_skipped.txt")
        return f"it was not built ({note.read_text() if note else 'no library found'}); {_REMEDY}"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"its library does not load ({error}); {_REMEDY}"
    library.jaxnets_isa_name.restype = library.jaxnets_kernel_name.restype = ctypes.c_char_p
    library.jaxnets_run.restype = ctypes.c_bool
    library.jaxnets_limit_threads(usable_cores())
    handler = jax.ffi.pycapsule(library.jaxnets_handler)
    for name in _names(library.jaxnets_kernel_name):
        jax.ffi.register_ffi_target(f"jaxnets_{name}", handler, platform="cpu")
    return library


def library() -> ctypes.CDLL | None:
    """Returns the library, with its kernels registered with XLA, or None if there is none."""
    loaded = _load()
    return None if isinstance(loaded, str) else loaded


def required() -> ctypes.CDLL:
    """Returns the library, and raises if there is none."""
    if isinstance(loaded := _load(), str):
        raise RuntimeError(f"the native back end is needed, but {loaded}")
    return loaded


def why_missing() -> str | None:
    """Returns why there is no library, with the remedy, or None if there is one."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def attributes(numbers: dict[str, float]) -> tuple[str, np.ndarray]:
    """Returns the names and the values, as `Attributes` in `csrc/threaded_call.h` has them."""
    return "".join(f"{name} " for name in numbers), np.array([*numbers.values()], np.float64)


def instruction_sets() -> list[str]:
    """Returns the instruction sets that both this machine and the library have, fastest first."""
    loaded = library()
    return _names(loaded.jaxnets_isa_name) if loaded else []


def has_bfloat16_dot() -> bool:
    """Whether the default instruction set multiplies bfloat16 without widening it."""
    return any(name.endswith("bf16") for name in instruction_sets()[:1])


def use_instruction_set(name: str) -> None:
    """Switches all kernels, even in compiled programs, from the default: the fastest set."""
    required().jaxnets_use_isa(ctypes.c_size_t(instruction_sets().index(name)))
