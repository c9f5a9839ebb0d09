"""Writing a file: what it may replace, what it keeps, and the path that a failure names."""

import errno
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxnets as jn
from jaxnets._io.writing import new_folder, replacing, write_atomically
from jaxnets.cli import main
from tests.support import mistake

pytestmark = pytest.mark.usefixtures("bare_machine")


@pytest.fixture
def full_disk(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)


def test_a_folder_in_the_way():
    Path("model").mkdir()
    with pytest.raises(IsADirectoryError, match=r"Is a directory: 'model'$"):
        write_atomically(Path("model"), b"data")
    assert list(Path().iterdir()) == [Path("model")]


def test_a_full_disk(full_disk):
    with pytest.raises(OSError, match=r"No space left on device: 'model'$"):
        write_atomically(Path("model"), b"data")


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_in_a_new_folder(full_disk, exists):
    if exists:
        Path("run").mkdir()
    with pytest.raises(OSError, match=r": 'run/model'$"), new_folder(Path("run")) as draft:
        write_atomically(draft / "model", b"data")
    assert list(Path().rglob("*")) == [Path("run")] * exists


def test_an_error_about_another_file_keeps_its_name():
    with pytest.raises(FileNotFoundError, match=r": 'input'$"), replacing(Path("output")) as file:
        file.write(Path("input").read_bytes())


def save_model(path):
    model = jn.Dense(2, 2)
    jn.save(path, model, model.init(jax.random.key(0)))


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o775])
def test_a_replaced_file_keeps_its_mode_and_so_does_its_draft(mode):
    (path := Path("model")).touch()
    path.chmod(mode)
    save_model(path)
    assert path.stat().st_mode & 0o777 == mode
    with replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode


def test_a_new_file_follows_the_umask():
    Path("plain").touch()
    save_model("model")
    assert Path("model").stat().st_mode == Path("plain").stat().st_mode


def test_a_file_that_may_not_be_written_is_kept(monkeypatch):
    Path("model").write_bytes(b"precious")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write any file
    with pytest.raises(PermissionError, match=r": 'model'$"):
        save_model("model")
    assert Path("model").read_bytes() == b"precious"


def test_a_pipe_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(jn.InputError, match="pipe is a device or a pipe"):
        save_model("pipe")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(("option", "name"), [("--fortran", "main.f90"), ("--onnx", "net.onnx")])
def test_an_export_replaces_only_an_earlier_export(option, name, capsys):
    save_model("model")
    (path := Path(name)).write_bytes(theirs := b"program main\nend program\n")
    assert f"would replace {name}" in mistake(capsys, main, "export", "model", option, name)
    assert path.read_bytes() == theirs

    path.write_bytes(b"")
    main(["export", "model", option, name])
    first = path.read_bytes()
    jn.save("model", jn.Dense(2, 1, bias=False), {"weight": np.ones((2, 1), np.float32)})
    main(["export", "model", option, name])
    assert b"" != first != path.read_bytes()
