"""Compiled programs that are kept on disk. A new `Predictor` stands for a new process."""

import concurrent.futures
import errno
import os
import shutil
import stat
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.predictor import _cache
from tests.support import FIXTURES, run

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux names its processor"),
    pytest.mark.usefixtures("_one_device"),
]
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXNETS_CACHE", str(tmp_path / "compiled"))
    use_jaxs_cache(False)
    yield tmp_path / "compiled"
    use_jaxs_cache(True)


def use_jaxs_cache(is_used):
    jax.config.update("jax_enable_compilation_cache", is_used)
    compilation_cache.reset_cache()


@pytest.fixture
def compiles(monkeypatch):
    """Returns how many programs were compiled, not loaded, for a function's right result."""
    seen, real = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: seen.append(1) or real(self))

    def count(factor=2.0):
        seen.clear()
        assert_array_equal(jn.batched(lambda row: row * factor, chunk_size=2)(X), X * factor)
        return len(seen)

    return count


def test_a_program_is_compiled_once_and_kept_in_private(folder, compiles):
    settings = dict(jax.config.values)
    assert [compiles(), compiles(), compiles(3.0), compiles(3.0)] == [1, 0, 1, 0]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600, 0o600]
    assert dict(jax.config.values) == settings


def test_it_can_be_turned_off(tmp_path, compiles, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAXNETS_CACHE", "0")
    assert [compiles(), compiles(), [*tmp_path.iterdir()]] == [1, 1, []]
    monkeypatch.delenv("JAXNETS_CACHE")
    assert [compiles(), compiles(), len([*tmp_path.glob("jaxnets/compiled/*")])] == [1, 0, 1]


def test_it_works_beside_jaxs_own_cache(folder, compiles):
    use_jaxs_cache(True)
    compiles()
    shutil.rmtree(folder)
    assert compiles() == 1
    compiles()  # it checks the result, of a program that JAX's cache may have supplied


def test_programs_that_differ_only_in_what_they_leave_unused():
    for which in 0, 1, 0:
        pick = jn.batched(lambda *rows, which=which: -rows[which], chunk_size=2)
        assert_array_equal(pick(X, X + 1), -(X + which))
    for unused in X, X[:, :1]:
        assert_array_equal(jn.batched(lambda row, _: -row, chunk_size=2)(X, unused), -X)


@pytest.mark.parametrize("other", ["flags", "option", "jax", "jaxlib", "processor", "library"])
def test_another_platform_never_hits(other, compiles, monkeypatch, tmp_path, request):
    compiles()
    request.addfinalizer(_cache._platform.cache_clear)
    _cache._platform.cache_clear()
    assert compiles() == 0
    _cache._platform.cache_clear()
    (file := tmp_path / "other").write_text("flags : sse2\n")
    if other == "flags":
        monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    elif other == "option":
        request.addfinalizer(lambda: jax.config.update("jax_disable_most_optimizations", False))
        jax.config.update("jax_disable_most_optimizations", True)
    elif other == "processor":
        monkeypatch.setattr(_cache, "_CPUINFO", file)
    elif other == "library":
        monkeypatch.setattr(_cache.library.library() or pytest.skip("none"), "_name", str(file))
    else:
        monkeypatch.setattr(sys.modules[other], "__version__", "99.0")
    assert compiles() == 1


@pytest.mark.parametrize(
    "damage",
    [lambda a: b"", lambda a: a[: len(a) // 2], lambda a: a[:-9] + bytes([a[-9] ^ 1]) + a[-8:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_entry_is_replaced(folder, compiles, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_an_entry_under_another_name_is_not_loaded(folder, compiles):
    compiles(2.0), compiles(3.0)
    one, two = folder.iterdir()
    two.write_bytes(one.read_bytes())
    assert compiles(2.0) + compiles(3.0) == 1


def test_what_others_can_write_is_not_loaded(folder, compiles, monkeypatch, capsys):
    compiles()
    next(folder.iterdir()).chmod(0o666)
    assert [compiles(), compiles()] == [1, 0]
    folder.chmod(0o770)
    assert [compiles(), compiles(3.0), len([*folder.iterdir()])] == [1, 1, 1]
    assert capsys.readouterr().err.count("others can write") == 1
    folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert compiles() == 1


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_folder_that_takes_no_more_is_still_read(folder, compiles, monkeypatch, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    compiles()
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert [compiles(), compiles(3.0), compiles(3.0), len([*folder.iterdir()])] == [0, 1, 1, 1]


def test_a_file_in_place_of_the_folder(folder, compiles):
    folder.write_text("mine")
    assert [compiles(), compiles(), folder.read_text()] == [1, 1, "mine"]


@pytest.mark.parametrize("limit", ["MOST_ENTRIES", "MOST_BYTES"])
def test_the_entry_used_longest_ago_goes_first(folder, compiles, monkeypatch, limit):
    compiles(2.0)
    size = next(folder.iterdir()).stat().st_size
    monkeypatch.setattr(_cache, limit, 4 if limit == "MOST_ENTRIES" else int(4.5 * size))
    (folder / "notes.txt").write_text("mine")
    assert [compiles(factor) for factor in (3.0, 4.0, 5.0, 2.0, 6.0)] == [1, 1, 1, 0, 1]
    assert len([*folder.glob("*.xla")]) == 4
    assert [compiles(2.0), compiles(3.0), (folder / "notes.txt").exists()] == [0, 1, True]


def test_several_writers_at_once(folder, compiles):
    def double(_):
        return jn.batched(lambda row: row * 2.0, devices=jax.devices()[:1], chunk_size=2)(X)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(double, range(8))), [2 * X] * 8)
    assert len([*folder.iterdir()]) == 1


def test_no_data_of_the_users_is_kept(folder):
    secret = np.float32([1234.5, 6789.25, 1011.125])
    nested = jax.jit(lambda row: row + secret)
    for function in lambda row: row + secret, lambda row: row + jnp.asarray(secret), nested:
        assert_array_equal(jn.batched(function)(X), X + secret)
        assert_array_equal(jn.Predictor(jn.Lambda(function), {})(X), X + secret)
    assert [*folder.glob("*")] == []
    assert_array_equal(jn.Predictor(jn.Bias(3), {"bias": secret})(X), X + secret)
    (entry,) = folder.iterdir()
    assert secret[:1].tobytes() not in entry.read_bytes()


def test_callbacks_and_several_devices_go_round_it(folder):
    def negative(row):
        return jax.pure_callback(np.negative, row, row, vmap_method="expand_dims")

    assert_array_equal(jn.batched(negative)(X), -X)
    assert_array_equal(jn.batched(jnp.negative, devices=jax.devices()[:2])(X), -X)
    assert [*folder.glob("*")] == []


def test_only_the_false_alarm_of_some_xeons_is_hidden(compiles, monkeypatch, capfd):
    real = serialize_executable.deserialize_and_load

    def noisy(*arguments):
        os.write(2, b"Target machine feature +prefer-no-gather is not supported\nanother line\n")
        return real(*arguments)

    compiles()
    read = _cache._read
    monkeypatch.setattr(_cache, "_read", lambda *a: read(*a) + b"+prefer-no-gather")
    monkeypatch.setattr(serialize_executable, "deserialize_and_load", noisy)
    assert compiles() == 0
    os.write(2, b"later\n")
    assert capfd.readouterr().err == "another line\nlater\n"


SCRIPT = """
import sys, jax, jaxnets as jn
if sys.argv[2] == "warm":
    jax.stages.Lowered.compile = None
print(*jn.text.Classifier.load(sys.argv[1]).probabilities(["oil prices rose"])[0])
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    command = [sys.executable, "-c", SCRIPT, FIXTURES / "lstm_run_v1"]
    cold, warm = (run([*command, word], tmp_path) for word in ("cold", "warm"))
    assert (warm.returncode, warm.stderr, warm.stdout) == (0, "", cold.stdout)
    assert_allclose(sum(map(float, warm.stdout.split())), 1, atol=1e-5)
