"""Sharing this machine's cores and GPUs among workers."""

import contextlib
import logging
import math
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from mlrun.sweep.plan import Plan

log = logging.getLogger(__name__)

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Share(NamedTuple):
    threads: int  # for each rank
    gpus: tuple[str, ...]

    def environment(self) -> dict[str, str]:
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        return {**os.environ, **dict.fromkeys(THREAD_VARIABLES, str(self.threads)), **gpus}


def count_cores() -> int:
    """Those that this process may use, which in a container are fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def find_gpus() -> list[str]:
    """Without loading CUDA, which would take memory on each of them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1", "NoDevFiles")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def divide(plan: Plan, trials: int, cores: int, gpus: list[str]) -> list[Share]:
    """A share for each worker."""
    devices, threads = plan.layout["devices"], plan.layout["threads"]
    fitting = len(gpus) // devices if gpus else cores // (devices * (threads or 1))
    workers = max(1, min(plan.launcher["workers"] or fitting, trials))
    if not threads:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        threads = max(1, min(cores // (workers * devices), int(limit) if limit.isdecimal() else cores))
    if workers > 1 and workers * devices * threads > cores:
        log.warning("%d threads will share %d cores. Lower launcher.workers.", workers * devices * threads, cores)
    places = [range(worker * devices, worker * devices + min(devices, len(gpus))) for worker in range(workers)]
    return [Share(threads, tuple(gpus[place % len(gpus)] for place in own)) for own in places]
