"""Running a whole process, and measuring its time and memory."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any, NamedTuple

import psutil

# These would choose BLAS kernels and thread counts behind the benchmark's back.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") and not name.endswith("_NUM_THREADS")
}


class Finished(NamedTuple):
    printed: str
    seconds: float
    megabytes: float  # peak resident memory, summed over the process and its descendants
    largest: float  # the same of the largest single process


def run_python(*arguments: str, folder: str | None = None, **variables: str) -> Finished:
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as errors:
        start, ended, totals = time.perf_counter(), threading.Event(), [0]
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, stdout=printed, stderr=errors, cwd=folder, env=ENVIRONMENT | variables)
        sampler = threading.Thread(target=_sample_memory, args=(process.pid, ended, totals), daemon=True)
        sampler.start()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        ended.set()
        sampler.join()
        printed.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read()}{printed.read()}")
        largest = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Finished(printed.read(), seconds, max(largest, *totals) / 1e6, largest / 1e6)


def run_process(*arguments: str) -> tuple[Any, float]:
    """The JSON that a Python process prints, and its peak memory in MB."""
    finished = run_python(*arguments)
    return json.loads(finished.printed), finished.megabytes


def _sample_memory(pid: int, ended: threading.Event, totals: list[int]) -> None:
    """The kernel keeps the peak of the largest process only. Sampling more often would slow what is measured."""
    while not ended.wait(0.25):
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            totals.append(sum(each.memory_info().rss for each in (root, *root.children(recursive=True))))
