"""The IDX format, in which MNIST comes: a type, the size of each axis, then the values."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from jaxnets._errors import InputError

_GZIP, _OF_BYTES = b"\x1f\x8b", b"\0\0\x08"


def read_idx(path: Path) -> np.ndarray:
    """Reads an array of unsigned bytes from an IDX file, which may be gzipped under any name.

    The format has a type code, the number of axes, the size of each axis, and then the values.
    """

    def refuse(fault: str) -> InputError:
        return InputError(f"{path} {fault}; delete it and download it again")

    data = path.read_bytes()
    if data.startswith(_GZIP):
        try:
            data = gzip.decompress(data)
        except EOFError:
            raise refuse("is cut short") from None
        except (gzip.BadGzipFile, zlib.error):
            raise refuse("is damaged") from None
    if not _OF_BYTES.startswith(data[:3]):
        raise refuse("is not an IDX file of bytes")
    if len(data) < 4 or len(data) < (start := 4 + 4 * data[3]):
        raise refuse("is cut short")
    shape = struct.unpack(f">{data[3]}I", data[4:start])
    if (found := len(data) - start) != (expected := math.prod(shape)):
        fault = "is cut short" if found < expected else "is too long"
        raise refuse(f"{fault}: it has {found:,} values, and its header says {expected:,}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
