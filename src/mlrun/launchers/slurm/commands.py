"""Slurm's own commands. None needs accounting, which many small clusters lack."""

import os
import re
import subprocess
import time

from mlrun.launchers.base import JobStatus

_ENDED = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
)  # fmt: skip
# A user's own defaults, such as SQUEUE_PARTITION, would hide jobs that are alive, or make scancel ask a question.
_PREFERENCES = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS")
# Reasons to wait that pass by themselves, or that only follow from launcher.max_parallel.
_ROUTINE = ("None", "BeginTime", "Dependency", "JobArrayTaskLimit")
_PAUSES = (0, 1, 3)  # before each try of a question that must be answered
_CONFIGURATIONS: dict[str | None, str] = {}


def call(*command: str) -> str | None:
    """What the command prints, or None if it is missing or fails."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
    try:
        return subprocess.run(command, env=plain, capture_output=True, errors="replace", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _configuration() -> str:
    """Empty if Slurm does not answer. Only an answer is kept, since a busy controller gives one later."""
    file = os.environ.get("SLURM_CONF")
    if not _CONFIGURATIONS.get(file):
        _CONFIGURATIONS[file] = call("scontrol", "show", "config") or ""
    return _CONFIGURATIONS[file]


def await_configuration() -> None:
    """Asks a few times, for a submission, which needs the cluster's name and limits."""
    for pause in _PAUSES:
        time.sleep(pause)
        if _configuration():
            return


def cluster_name() -> str | None:
    found = re.search(r"^ClusterName\s*=\s*(\S+)", _configuration(), re.MULTILINE)
    return found and found[1]


def array_limit() -> int:
    limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", _configuration(), re.MULTILINE)
    return max(1, min(map(int, limits), default=1000))


def own_job() -> str:
    """The id of the job that this process is in."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    return f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]


def is_running(job: str) -> bool:
    """False where Slurm itself is cancelling or requeueing the job."""
    state = call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %r") or "RUNNING"
    return "RUNNING" in state or "TimeLimit" in state


def requeue(job: str) -> bool:
    """From within the job. False if Slurm refuses, or never answers."""
    for pause in _PAUSES:
        time.sleep(pause)
        if call("scontrol", "requeue", job) is not None:
            return True
        # The TERM that a requeue sends may end scontrol itself, so its failure alone proves nothing.
        state = call("squeue", "--noheader", f"--jobs={job}", "--format=%T")
        if state is not None and "RUNNING" not in state:
            return True
    return False


def jobs_of(user: str) -> dict[str, JobStatus] | None:
    """Those that have not ended, by id. None if Slurm does not answer."""
    columns = "--Format=JobArrayID:40,State:40,RestartCnt:20,Reason:200"
    listing = call("squeue", "--noheader", "--array", "--all", f"--user={user}", "--states=all", columns)
    if listing is None:
        return None
    rows = [row for line in listing.splitlines() if len(row := line.split(maxsplit=3)) == 4]
    return {
        job: JobStatus("queued" if state == "PENDING" else "running", _reported(reason.strip()), restarts != "0")
        for job, state, restarts, reason in rows
        if state not in _ENDED
    }


def _reported(reason: str) -> str:
    return "" if reason in _ROUTINE else f"Slurm's reason: {reason}"
