"""Sharing this machine's cores and GPUs among workers."""

import logging
import os
import subprocess
from typing import NamedTuple

from mlrun.launchers.job import THREAD_VARIABLES
from mlrun.sweep.plan import Plan
from mlrun.wording import plural

log = logging.getLogger(__name__)


class Share(NamedTuple):
    threads: int  # for each rank
    gpus: tuple[str, ...]

    def environment(self) -> dict[str, str]:
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        return {**os.environ, **dict.fromkeys(THREAD_VARIABLES, str(self.threads)), **gpus}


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
    devices, threads = plan.layout.devices, plan.layout.threads
    each = devices * plan.layout.gpus_each
    fitting = len(gpus) // each if gpus else cores // (devices * (threads or 1))
    workers = max(1, min(plan.launcher["workers"] or (1 if plan.layout.exclusive else fitting), trials))
    if workers > 1 and plan.layout.exclusive:
        log.warning("Trials that run at once write the same command.outputs, so one may keep another's files.")
    if not threads:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        threads = max(1, min(cores // (workers * devices), int(limit) if limit.isdecimal() else cores))
    if workers > 1 and workers * devices * threads > cores:
        log.warning("%d threads will share %d cores. Lower launcher.workers.", workers * devices * threads, cores)
    places = [range(worker * each, worker * each + min(each, len(gpus))) for worker in range(workers)]
    return [Share(threads, tuple(gpus[place % len(gpus)] for place in own)) for own in places]


def describe_shares(shares: list[Share]) -> str:
    each = plural(shares[0].threads, "thread")
    if shares[0].gpus:
        each += f" and {plural(len(shares[0].gpus), 'GPU')}"
    return f"{len(shares)} workers, each with {each}" if len(shares) > 1 else f"1 worker with {each}"
