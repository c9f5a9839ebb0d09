"""Keeps compiled programs on disk, for later processes. See docs/prediction.md.

An entry is one file: a checksum, and a serialised executable. Loading one runs its code, so nobody
but the user may be able to write the file or its folder. Any fault only means compiling again.
"""

import collections
import contextlib
import functools
import gc
import hashlib
import itertools
import os
import re
import secrets
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.extend import core
from jax.interpreters import partial_eval

from jaxnets._errors import notice
from jaxnets._io.downloads import cache_folder
from jaxnets_kernels import library, trim_heap, usable_cores

MOST_BYTES, MOST_ENTRIES = 256 << 20, 1000
_CHECKSUM_BYTES = 32
_OUR_FILES = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{8})?\.xla")  # entries and their drafts
_CPUINFO = Path("/proc/cpuinfo")
_CLOCK_SPEED = re.compile(r"(cpu mhz|bogomips|clock)\s*:", re.IGNORECASE)
_HIT = "/jax/compilation_cache/cache_hits"
_TUNING_FEATURE = b"+prefer-no-"
_STDERR_LOCK = threading.Lock()


def load_or_compile(
    closed: Any, lowered: jax.stages.Lowered, devices: Iterable[Any]
) -> jax.stages.Compiled:
    """Returns `lowered.compile()`, from the cache if it is there, and otherwise puts it there.

    `closed` is the jaxpr that was lowered.
    """
    devices = list(devices)
    is_plain = [device.platform for device in devices] == ["cpu"] and jax.process_count() == 1
    with _private_folder() if is_plain else contextlib.nullcontext() as folder:
        if folder is None or not (name := _entry_name(closed, lowered, devices[0])):
            return compile_anew(lowered)
        from jax.experimental.serialize_executable import deserialize_and_load, serialize

        with contextlib.suppress(Exception):  # XLA and pickle raise nothing narrower
            if data := _read(folder, name):
                trees = lowered.in_tree, lowered.out_tree
                with _no_false_alarm() if _TUNING_FEATURE in data else contextlib.nullcontext():
                    return deserialize_and_load(data, *trees, devices[0].client, devices)
        before, compiled = _events_in_jax()[_HIT], compile_anew(lowered)
        # A program that came from JAX's own cache would be serialised without its machine code.
        if _events_in_jax()[_HIT] == before:
            with contextlib.suppress(Exception):
                _write(folder, name, serialize(compiled)[0])
        return compiled


def compile_anew(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiling is the peak of a process's memory, so this frees all that it can on both sides."""
    gc.collect(1)
    trim_heap()
    compiled = lowered.compile()
    trim_heap()
    return compiled


@functools.cache
def _events_in_jax() -> collections.Counter[str]:
    """Returns a running count of the events that JAX reports, from the first call on."""
    counts = collections.Counter[str]()
    jax.monitoring.register_event_listener(lambda event, **details: counts.update([event]))
    return counts


def holds_arrays(closed: Any) -> bool:
    """Whether a jaxpr has constant arrays, such as a user's data that a function closes over."""
    jaxpr = getattr(closed, "jaxpr", closed)
    operands = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
    literals: Any = (var for var in operands if isinstance(var, core.Literal))
    has_own = any(var.aval.size > 1 for var in itertools.chain(jaxpr.constvars, literals))
    return has_own or any(map(holds_arrays, core.subjaxprs(jaxpr)))


def _entry_name(closed: Any, lowered: jax.stages.Lowered, device: Any) -> str | None:
    """Hashes all that the compiled code depends on. None is for a program that cannot be kept."""
    text, platform = lowered.as_text(), _platform()
    if not platform or re.search(r"custom_call @\S*callback", text):
        return None
    # The text does not say which arguments were dropped as unused, nor what shapes those have,
    # nor which arrays are weakly typed or hold PRNG keys.
    _, are_used = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    types = jax.tree.leaves((lowered.in_avals, lowered.out_info))
    parts = (
        text,
        are_used,
        [(a.shape, str(a.dtype), a.weak_type) for a in types],
        sorted(jax.config.values.items()),  # they include the compiler's options
        os.environ.get("XLA_FLAGS"),
        (device.id, device.client.platform_version, device.client.device_count()),
        platform,
    )
    return f"{hashlib.sha256(repr(parts).encode()).hexdigest()}.xla"


@functools.cache
def _platform() -> tuple[Any, ...] | None:
    """Identifies JAX, the C++ library and the processor. Returns None if it cannot."""
    try:
        with _CPUINFO.open() as lines:
            first = itertools.takewhile(str.strip, lines)
            processor = [line for line in first if not _CLOCK_SPEED.match(line)]
        loaded = library.library()
        build = loaded and hashlib.sha256(Path(loaded._name).read_bytes()).hexdigest()
    except OSError:
        return None
    cores = usable_cores(), len(os.sched_getaffinity(0))  # XLA divides its loops among them
    return (jax.__version__, jaxlib.__version__, build, processor, cores) if processor else None


@contextlib.contextmanager
def _private_folder() -> Iterator[int | None]:
    """Yields a descriptor of the cache's folder, which stays that folder whatever is renamed."""
    chosen, folder = os.environ.get("JAXNETS_CACHE", ""), None
    if chosen != "0" and os.name == "posix":
        with contextlib.suppress(OSError, RuntimeError):  # the latter is for an unknown home
            path = cache_folder() / "compiled" if chosen in ("", "1") else Path(chosen).expanduser()
            path.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    if folder is None:
        yield None
        return
    try:
        if not (is_private := _is_private(os.fstat(folder))):
            _report_shared(path)
        yield folder if is_private else None
    finally:
        os.close(folder)


def _is_private(found: os.stat_result) -> bool:
    return found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _report_shared(path: Path) -> None:
    notice(
        f"Compiled programs are not kept, because others can write to {path}. Set JAXNETS_CACHE "
        "to a folder that only you can write, or to 0."
    )


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _read(folder: int, name: str) -> bytes | None:
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    with os.fdopen(descriptor, "rb") as file:
        if not _is_private(os.fstat(descriptor)):
            return None
        checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        with contextlib.suppress(OSError):
            os.utime(descriptor)  # the entry that was used longest ago is the first to go
    return data if checksum == _checksum(name, data) else None


def _write(folder: int, name: str, data: bytes) -> None:
    if (size := _CHECKSUM_BYTES + len(data)) > MOST_BYTES // 4:
        return
    _make_room(folder, size)
    draft = name.replace(".", f".{secrets.token_hex(4)}.")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(name, data) + data)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)


def _make_room(folder: int, size: int) -> None:
    """Deletes the oldest entries, until one more of `size` bytes is within the limits."""
    entries = []
    for name in filter(_OUR_FILES.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # another process is making room too
            found = os.stat(name, dir_fd=folder, follow_symlinks=False)
            entries.append((found.st_mtime_ns, found.st_size, name))
    for count, (_, own, name) in enumerate(sorted(entries, reverse=True), 2):
        if (size := size + own) > MOST_BYTES or count > MOST_ENTRIES:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)


@contextlib.contextmanager
def _no_false_alarm() -> Iterator[None]:
    """Filters standard error while XLA loads a program.

    On many Xeons, XLA takes LLVM's tuning preferences for instruction sets that the processor
    lacks, and logs a long error for each. The program loads and runs all the same.
    """
    with _STDERR_LOCK, tempfile.TemporaryFile() as log, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            log.seek(0)
            stderr.writelines(line for line in log if _TUNING_FEATURE not in line)
