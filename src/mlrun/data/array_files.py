"""Reading .npy and .npz files. What is large and stored plainly is memory-mapped, and nothing is ever unpickled."""

import contextlib
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from mlrun.errors import InputError
from mlrun.graph import Arrays

MAX_UNPACKED_BYTES = 2**34
_MAP_ABOVE = 2**26  # a smaller member is read whole, which also checks its CRC


def read_npy_set(path: Path) -> Arrays:
    """Reads a folder of .npy files, or a file of inputs and those beside it: x_a.npy, y_a.npy, w_a.npy."""
    with _reading(path):
        if path.is_dir():
            files = [file for file in path.iterdir() if file.suffix.lower() == ".npy" and file.name[0] != "."]
            return {file.stem: read_npy(file) for file in sorted(files)}
    x = read_npy(path)
    partners = [path.with_name(letter + path.name[1:]) for letter in "yY" if path.name[0] in "xX"]
    partner = next(filter(Path.is_file, partners), None)
    if partner is None:
        raise InputError(f"{path} has no targets beside it. Save inputs and targets as x.npy and y.npy in one folder.")
    weights = path.with_name("w" + path.name[1:])
    return {"x": x, "y": read_npy(partner)} | ({"w": read_npy(weights)} if weights.is_file() else {})


def read_npy(path: Path) -> np.ndarray:
    with _reading(path):
        # As a plain array, because np.memmap's subclass hooks cost more than reading a batch does.
        return np.asarray(npy.open_memmap(path, mode="r"))


def read_npz(path: Path) -> Arrays:
    with _reading(path), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is not a whole .npz file. Write one with np.savez(path, name=array, ...).")
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            packed = sum(member.file_size for member in members if member.compress_type != zipfile.ZIP_STORED)
            if packed > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{path} unpacks to {packed:,} bytes, above the limit of {MAX_UNPACKED_BYTES:,}. "
                    "Save it with np.savez or np.save, which are read without loading them."
                )
            return {member.filename.removesuffix(".npy"): _member(path, archive, member) for member in members}


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if not member.filename.endswith(".npy"):
        raise InputError(f"{path} holds '{member.filename}', which is no array. Write the file with np.savez.")
    if member.compress_type != zipfile.ZIP_STORED or member.file_size <= _MAP_ABOVE:
        with archive.open(member) as stored:
            return npy.read_array(stored, allow_pickle=False)
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the lengths of the name and the extra field, which the data follows
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("Python objects")
        return np.asarray(np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C"))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory: {error}. Save it with np.save.") from error
    except Exception as error:  # zipfile and NumPy raise many kinds for a damaged file
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise InputError(f"{path} holds Python objects. Save each array with .astype(float) or (str).") from error
        raise InputError(f"{path} is damaged ({str(error)[:200]}). Save or copy it again.") from error
