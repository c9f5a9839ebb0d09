"""Loads MNIST from its files in the IDX format."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._io.downloads import Unavailable
from jaxnets.datasets._dataset import Dataset, Images
from jaxnets.datasets._locating import locate, present

_GZIP_MAGIC, _IDX_BYTES_MAGIC = b"\x1f\x8b", b"\0\0\x08"
_MNIST_SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_MNIST_HOME = "https://ossci-datasets.s3.amazonaws.com/mnist"
_MNIST_SOURCES = tuple(
    {f"{home}/{name}.gz": f"sha256:{digest}" for name, digest in _MNIST_SHA256.items()}
    for home in (_MNIST_HOME, "https://storage.googleapis.com/cvdf-datasets/mnist")
)
_MNIST_FILES = {
    f"{name}.gz": [
        f"{inner}{spelling}{suffix}"
        for inner in ("", "raw/", "MNIST/raw/")  # as torchvision lays them out
        for spelling in (name, name.replace("-idx", ".idx"))
        for suffix in (".gz", "")
    ]
    for name in _MNIST_SHA256
}


def mnist(folder: PathLike | None = None) -> Dataset[Images]:
    """Loads MNIST's handwritten digits (LeCun, Cortes and Burges, from NIST's).

    The files are read from `folder` if that is given. Otherwise they are looked for in
    `$JAXNETS_DATA/mnist`, then in the user's cache, and then downloaded. If all of those fail, it
    raises an error. The four IDX files may be gzipped or not, and may lie in the folder itself or
    in torchvision's `MNIST/raw`.

    Returns an object with `name`, `folder`, `classes`, `train` and `test`. Each of the last two is
    a pair `(images, labels)`. The images are float32 `(n, 28, 28, 1)`, from 0 for paper to 1 for
    ink, and the labels are int32 `(n,)`.
    """
    try:
        found = locate("mnist", folder, _MNIST_FILES, _MNIST_SOURCES)
    except Unavailable as error:
        raise InputError(
            f"MNIST is not on this machine, and {error}; put {', '.join(_MNIST_FILES)} from "
            f"{_MNIST_HOME}/ in a folder and pass it as --data"
        ) from None
    paths = list(present(found, _MNIST_FILES).values())
    train, test = _read_digits(*paths[:2]), _read_digits(*paths[2:])
    if len(train.labels) < len(test.labels):
        raise InputError(
            f"{found} has {len(train.labels):,} training images and {len(test.labels):,} test "
            "images; see whether the train and t10k files are swapped"
        )
    return Dataset("mnist", found, tuple("0123456789"), train, test)


def _read_digits(images_file: Path, labels_file: Path) -> Images:
    images, labels = _read_idx(images_file), _read_idx(labels_file)
    if images.shape[1:] != (28, 28) or not images.size:
        fault = f"{images_file}: expected images of the shape (n, 28, 28), got {images.shape}"
    elif labels.shape != images.shape[:1]:
        fault = f"{labels_file}: expected {len(images):,} labels, got the shape {labels.shape}"
    elif labels.max() > 9:
        fault = f"{labels_file}: expected labels from 0 to 9, got {labels.max()}"
    else:
        return Images(images[..., None] / np.float32(255), labels.astype(np.int32))
    raise InputError(f"{fault}; see whether the files are swapped, or from another set")


def _read_idx(path: Path) -> np.ndarray:
    """Reads an array of unsigned bytes from an IDX file, which may be gzipped under any name.

    The format has a type code, the number of axes, the size of each axis, and then the values.
    """

    def refuse(fault: str) -> InputError:
        return InputError(f"{path} {fault}; delete it and download it again")

    data = path.read_bytes()
    if data.startswith(_GZIP_MAGIC):
        try:
            data = gzip.decompress(data)
        except EOFError:
            raise refuse("is cut short") from None
        except (gzip.BadGzipFile, zlib.error):
            raise refuse("is damaged") from None
    if not _IDX_BYTES_MAGIC.startswith(data[:3]):
        raise refuse("is not an IDX file of bytes")
    if len(data) < 4 or len(data) < (start := 4 + 4 * data[3]):
        raise refuse("is cut short")
    shape = struct.unpack(f">{data[3]}I", data[4:start])
    if (found := len(data) - start) != (expected := math.prod(shape)):
        fault = "is cut short" if found < expected else "is too long"
        raise refuse(f"{fault}: it has {found:,} values, and its header says {expected:,}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
