"""A failed write names the user's path, not the hidden draft."""

import errno
import os
from pathlib import Path

import pytest

from jaxnets._io.writing import new_folder, replacing, write_atomically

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
