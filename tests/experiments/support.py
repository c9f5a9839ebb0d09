"""Sets in MNIST's format, and the real one."""

import gzip

import numpy as np

NAMES = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def idx(array):
    sizes = b"".join(size.to_bytes(4, "big") for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


def bars(count, seed):
    """Class 0 is a level bar and class 1 an upright one, on faint noise."""
    images, labels = np.random.default_rng(seed).integers(0, 30, (count, 28, 28)), np.arange(count)
    images[0::2, 12:16, 4:24] = images[1::2, 4:24, 12:16] = 255
    return images, labels % 2


def write_digits(folder, spell=lambda name: f"{name}.gz", pack=gzip.compress, seed=0):
    """Returns the four arrays."""
    arrays = [*bars(48, seed), *bars(10, seed + 1)]
    for name, array in zip(NAMES, arrays, strict=True):
        (folder / spell(name)).parent.mkdir(parents=True, exist_ok=True)
        (folder / spell(name)).write_bytes(pack(idx(array)))
    return arrays
