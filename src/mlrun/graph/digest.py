"""A checksum of named arrays."""

from __future__ import annotations

import hashlib

import numpy as np

from mlrun.graph.program import Arrays


def digest_arrays(arrays: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()
