"""The IDX format of MNIST: a header of sizes, then unsigned bytes. Files may be gzipped."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from mlrun.errors import InputError

MAX_BYTES = 2**32


def read_idx(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            # By content, since browsers unpack a download and leave its name as it was.
            return _read(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
    except (EOFError, ValueError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a whole IDX file ({error}). Fetch it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read(file: BufferedIOBase) -> np.ndarray:
    zero, kind, ndim = struct.unpack(">HBB", file.read(4))
    if zero or kind != 0x08 or not 1 <= ndim <= 4:
        raise ValueError("it does not start as a file of unsigned bytes does")
    shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
    if not 0 < (size := math.prod(shape)) <= MAX_BYTES:
        raise ValueError(f"its header gives {size:,} bytes, and from 1 to {MAX_BYTES:,} are allowed")
    values = np.frombuffer(file.read(size), np.uint8)
    if len(values) < size:
        raise ValueError("it ends early")
    if file.read(1):
        raise ValueError("it is longer than its header says")
    return values.reshape(shape)
