"""Images decoded once into an .npy file, which later runs map into memory."""

import contextlib
import errno
import hashlib
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from stat import S_ISREG
from typing import TypeVar

import numpy as np
import PIL
import platformdirs
from numpy.lib import format as npy
from rich.console import Console
from rich.progress import track

from mlrun.data.array_files import read_npy
from mlrun.data.decoding import reading
from mlrun.data.images.decoding import Shape, decode, own_limits, read_header
from mlrun.errors import InputError
from mlrun.files import replacing

log = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_SIZE = 64
KEPT_UP_TO = 128  # images that are all of one size keep it, if no side is longer
_DECODER_VERSION = 1
_FAR_ABOVE_WHITE = 2 * 255  # resizing overshoots a little
_THREADS_ABOVE = 20_000  # bytes a file; for smaller ones, threads only wait for each other


def cached_images(
    files: Sequence[Path], training: int, size: tuple[int, int] | None, channels: int | None, version: int = 1
) -> np.ndarray:
    """The images as (files, channels, height, width). The first `training` files settle any size not given."""
    stamps = []
    for file in files:
        with reading(file):
            stat = file.stat()
        if not S_ISREG(stat.st_mode):
            raise InputError(f"{file} is not an ordinary file. Remove it.")
        stamps.append((str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    # The first half of the name is shared with the caches that this one makes stale.
    family = _hash(os.path.commonpath([files[0], files[training - 1]]), size, channels, version)
    content = _hash(stamps, training, _DECODER_VERSION, PIL.__version__)
    path = platformdirs.user_cache_path("mlrun") / "images" / f"{family}-{content}.npy"
    with contextlib.suppress(InputError):  # absent or damaged
        return read_npy(path)
    threads = min(8, os.cpu_count() or 1) if sum(stamp[1] for stamp in stamps) > _THREADS_ABOVE * len(files) else 1
    with own_limits():
        headers = list(_each(read_header, files, "Checking images", 1))
        shape = _settle({header.shape for header in headers[:training]}, size, channels)
        shallow = next((file for file, header in zip(files, headers, strict=True) if not header.deep), None)
        dtype = np.dtype("<f4" if version > 1 and any(header.deep for header in headers) else "u1")

        def pixels(file: Path) -> bytes:
            levels = decode(file, shape, version)
            if shallow and levels.max() > _FAR_ABOVE_WHITE:
                raise InputError(
                    f"{file} has values far above white, so it is not on the scale of {shallow}. Save all the images "
                    "in one format."
                )
            return levels.astype(dtype, copy=False).tobytes()

        try:
            images = _write(path, (len(files), *shape), dtype, _each(pixels, files, "Decoding images", threads))
        except OSError as error:
            raise InputError(
                f"Cannot write the image cache in {path.parent}: {error.strerror}. Make room, lower data.size, or set "
                "XDG_CACHE_HOME to another folder."
            ) from error
    for stale in set(path.parent.glob(f"{family}-*.npy")) - {path}:
        with contextlib.suppress(OSError):
            stale.unlink()  # a run that has it mapped keeps it
    return images


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def _settle(shapes: set[Shape], size: tuple[int, int] | None, channels: int | None) -> Shape:
    sizes = {shape[1:] for shape in shapes}
    own = sizes.pop() if len(sizes) == 1 else None
    size = size or (own if own and max(own) <= KEPT_UP_TO else (DEFAULT_SIZE, DEFAULT_SIZE))
    return (channels or max(shape[0] for shape in shapes), *size)


def _write(path: Path, shape: tuple[int, ...], dtype: np.dtype, images: Iterator[bytes]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    path.parent.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(path.parent).free:
        raise OSError(errno.ENOSPC, f"it needs {size:,} bytes")
    log.info("Decoding %s images into %s", f"{shape[0]:,}", path)
    with replacing(path) as stored:
        npy.write_array_header_1_0(stored, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        start = stored.tell()
        stored.writelines(images)
        stored.flush()
        return np.asarray(np.memmap(stored, dtype, "r", start, shape))


def _each(work: Callable[[Path], T], files: Sequence[Path], doing: str, threads: int) -> Iterator[T]:
    console = Console(stderr=True)
    with ThreadPoolExecutor(threads) as pool:
        apply = pool.map if threads > 1 else map
        # A few at a time, so that neither results nor, after an error, work pile up.
        results = (each for start in range(0, len(files), 64) for each in apply(work, files[start : start + 64]))
        yield from track(results, doing, len(files), console=console, transient=True, disable=not console.is_terminal)
