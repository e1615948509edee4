"""Keeps the C allocator from handing a step's memory back to the system, only to fault it in again for the next."""

import ctypes
import sys

# From glibc's malloc.h. The largest block that it will serve from the heap is 32 MB.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Lasts for the rest of the process. Other allocators than glibc's are left as they are."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**30)
