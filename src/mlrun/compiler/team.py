"""The threads that run kernels. runner.ll is their native side."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mlrun.compiler.native import load, this_processor

_LINE = 16  # whole numbers in the 128 bytes that a processor fetches together
_CHUNKS_EACH = 2  # so that a thread that falls behind can be relieved

# A dead unit's momentum and a confident model's gradients sink into the subnormal numbers, where x86 is many times
# slower. This bit of its control register makes such results 0.
_X86_MODES = """
define internal i32 @flush_subnormals() nounwind {
  %place = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %place)
  %mode = load i32, ptr %place
  %flushing = or i32 %mode, 32768
  call void @restore_mode(i32 %flushing)
  ret i32 %mode
}
define internal void @restore_mode(i32 %mode) nounwind {
  %place = alloca i32
  store i32 %mode, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %place)
  ret void
}
"""
_NO_MODES = """
define internal i32 @flush_subnormals() nounwind { ret i32 0 }
define internal void @restore_mode(i32 %mode) nounwind { ret void }
"""


@functools.cache
def _runner() -> tuple[Callable[..., int], Callable[..., None]]:
    modes = _X86_MODES if this_processor().triple.startswith("x86") else _NO_MODES
    run, assist = load(Path(__file__).with_name("runner.ll").read_text() + modes, ("run", "help"))
    pointer, whole = ctypes.c_void_p, ctypes.c_int64
    return (
        ctypes.CFUNCTYPE(whole, pointer, whole, whole, pointer, pointer)(run),
        ctypes.CFUNCTYPE(None, pointer, whole, whole)(assist),
    )


def aligned(size: int) -> np.ndarray:
    """Zeroed bytes that begin a cache line."""
    memory = np.zeros(size + 8 * _LINE, np.uint8)
    return memory[-memory.ctypes.data % (8 * _LINE) :][:size]


class Team:
    """The calling thread and its helpers. They spin only during a call of `run`, and sleep in between."""

    def __init__(self, threads: int) -> None:
        self.threads, chunks = threads, threads * _CHUNKS_EACH
        self._fields = aligned(8 * _LINE * (2 + chunks)).view(np.int64)  # %Team in runner.ll
        self._fields[0], self._address = chunks, self._fields.ctypes.data
        self._helpers = ThreadPoolExecutor(threads - 1, "mlrun-kernel") if threads > 1 else None

    def run(self, calls: int, count: int, steps: int, sound: int) -> int:
        """As `run` in runner.ll."""
        run, assist = _runner()
        if not self._helpers:
            return run(calls, count, steps, sound, None)
        try:
            for helper in range(1, self.threads):
                self._helpers.submit(assist, self._address, int(self._fields[1]), helper * _CHUNKS_EACH)
            return run(calls, count, steps, sound, self._address)
        finally:
            self._fields[1] += 1

    def close(self) -> None:
        if self._helpers:
            self._helpers.shutdown()
