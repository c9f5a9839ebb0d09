import gzip
import hashlib

import numpy as np
import pytest

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets.datasets import _digits
from tests.experiments.support import NAMES, idx, write_digits
from tests.support import real_data


@pytest.mark.parametrize(
    ("spell", "pack"),
    [
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),  # as some browsers save it
        (str, bytes),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        ("MNIST/raw/{}".format, bytes),
        ("raw/{}.gz".format, gzip.compress),
    ],
)
def test_every_layout(spell, pack, tmp_path):
    written = write_digits(tmp_path, spell, pack)
    data = jn.datasets.mnist(tmp_path)
    for split, images, labels in (data.train, *written[:2]), (data.test, *written[2:]):
        assert (split.images.dtype, split.labels.dtype) == (np.float32, np.int32)
        np.testing.assert_allclose(split.images, images[..., None] / 255, rtol=1e-6)
        np.testing.assert_array_equal(split.labels, labels)


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        (0, lambda data: data[:-1], "cut short: it has 37,631 values, and its header says 37,632"),
        (0, lambda data: data[:9], "is cut short"),
        (0, lambda data: b"", "is cut short"),
        (0, lambda data: gzip.compress(data)[:500], "is cut short"),
        (0, lambda data: gzip.compress(data)[:-8] + bytes(8), "is damaged"),
        (1, lambda data: data + b"\0", "is too long"),
        (1, lambda data: data[:-1] + b"\x0a", "expected labels from 0 to 9, got 10"),
        (2, lambda data: b"<html>Not found", "is not an IDX file"),
        (2, lambda data: idx(np.zeros((10, 32, 32))), "got (10, 32, 32)"),
        (2, lambda data: idx(np.zeros((0, 28, 28))), "got (0, 28, 28)"),
    ],
)
def test_a_bad_file_is_named(file, spoil, message, tmp_path):
    write_digits(tmp_path, str, bytes)
    path = tmp_path / NAMES[file]
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError) as raised:
        jn.datasets.mnist(tmp_path)
    assert str(raised.value).startswith(str(path))
    assert message in str(raised.value)


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 3, 2, 1), (2, 1, 0, 3), (2, 3, 0, 1)])
def test_swapped_files(order, tmp_path):
    write_digits(tmp_path, lambda name: NAMES[order[NAMES.index(name)]])
    with pytest.raises(InputError, match="files are swapped"):
        jn.datasets.mnist(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    write_digits(tmp_path)
    (tmp_path / f"{NAMES[3]}.gz").unlink()
    with pytest.raises(InputError, match=rf"has no {NAMES[3]}\.gz; give"):
        jn.datasets.mnist(tmp_path)


@pytest.mark.slow
def test_the_real_set_and_its_checksums():
    data = jn.datasets.mnist(folder := real_data("mnist"))
    assert (len(data.train.images), len(data.test.images)) == (60_000, 10_000)
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.train.images.mean() == pytest.approx(0.1307, abs=1e-4)  # the published figure
    for source in _digits._MNIST_SOURCES:
        for url, checksum in source.items():
            if (path := folder / url.rpartition("/")[2]).exists():
                assert checksum == f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
