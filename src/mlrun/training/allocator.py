"""Whether the C allocator hands a step's memory back to the system, only to fault it in again for the next."""

import ctypes
import sys

# From glibc's malloc.h. The largest block that it will serve from the heap is 32 MB.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Lasts beyond the run. Other allocators than glibc's are left as they are."""
    _set_thresholds(2**25, 2**30)


def return_freed_memory() -> None:
    """For sharding, whose large buffers come and go between tensors that stay, and would leave holes in the heap."""
    _set_thresholds(2**18, 2**24)


def _set_thresholds(mapped_from: int, trimmed_from: int) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, mapped_from)
        mallopt(_TRIM_THRESHOLD, trimmed_from)
