"""Slurm's own commands. None needs accounting, which many small clusters lack."""

import functools
import re
import subprocess


def call(*command: str) -> str | None:
    """What the command prints, or None if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


@functools.cache
def _configuration() -> str:
    return call("scontrol", "show", "config") or ""


def cluster_name() -> str | None:
    found = re.search(r"^ClusterName\s*=\s*(\S+)", _configuration(), re.MULTILINE)
    return found and found[1]


def array_limit() -> int:
    limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", _configuration(), re.MULTILINE)
    return max(1, min(map(int, limits), default=1000))


def job_states(user: str) -> dict[str, str] | None:
    """Of the jobs that have not ended. None if Slurm does not answer."""
    listing = call("squeue", "--noheader", "--array", "--all", f"--user={user}", "--states=all", "--format=%i %T")
    if listing is None:
        return None
    states = dict(line.split()[:2] for line in listing.splitlines() if len(line.split()) > 1)
    return {job: state for job, state in states.items() if state not in _ENDED}


_ENDED = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
)  # fmt: skip
