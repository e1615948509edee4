"""Putting runs in the queue, as job arrays."""

import contextlib
import io
import math
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlrun.config.launching import Slurm
from mlrun.errors import InputError
from mlrun.runs import slurm
from mlrun.runs.record import has_record
from mlrun.runs.run import read_run, set_status
from mlrun.runs.tickets import Ticket, ticket_path, write_ticket
from mlrun.settings import SettingError
from mlrun.sweep.local.machine import THREAD_VARIABLES
from mlrun.sweep.slurm.job import Job

# The options whose SBATCH_ variable is not simply their name in capitals.
_OPTION_OF = {"TIMELIMIT": "time", "MEM_PER_NODE": "mem", "MEM_PER_CPU": "mem", "MEM_PER_GPU": "mem"}
_OPTION_OF |= {"ARRAY_INX": "array", "NO_REQUEUE": "requeue"}
# What submitit adds to the script, and what would break a submission.
_ALWAYS_OURS = ("array", "output", "error", "open-mode", "signal", "wait", "clusters")
# MaxSubmitJobs of a user, account or QOS, and the cluster's MaxJobCount. Each task of an array counts.
_TOO_MANY_JOBS = re.compile("MaxSubmit|GrpSubmit|job submit limit|job queue full|temporarily unable to accept")


class Rejected(InputError):
    """sbatch refused a submission. The first `queued` jobs had been accepted, as `arrays`."""

    def __init__(self, reason: str, queued: int, arrays: list[str]) -> None:
        super().__init__(f"Slurm refused the job: {reason}")
        self.queued, self.arrays = queued, arrays


class QueueFull(Rejected):
    """The refusal may be only for the number of jobs."""


def require_cluster(launcher: Slurm, layout: Mapping[str, Any], folder: Path) -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise SettingError("launcher", "is slurm, but there is no sbatch here. Use a login node, or launcher=local.")
    if not str(folder).isprintable() or set(str(folder)) & set("%\\"):
        raise InputError(f"Slurm cannot log to {folder}, which has a %, a backslash or a line break. Set runs_dir.")
    if launcher.nodes not in (None, layout["nodes"]):
        raise SettingError("launcher.nodes", f"is {launcher.nodes}, so set engine.num_nodes={launcher.nodes} too.")
    if (launcher.gpus_per_node or 0) > layout["devices"]:
        raise SettingError(
            "launcher.gpus_per_node",
            f"would leave GPUs idle. Lower it, or set engine.devices={launcher.gpus_per_node}.",
        )
    if launcher.gpus_per_node and not layout["gpu"]:
        raise SettingError("launcher.gpus_per_node", "asks for GPUs that this engine cannot use. Set engine=torch.")
    if layout["threads"] > launcher.cpus:
        raise SettingError("launcher.cpus", f"is below engine.threads. Set it to {layout['threads']}.")


def submit(
    jobs: Sequence[Job], launcher: Slurm, layout: Mapping[str, Any], logs: Path, name: str, parallel: int | None = None
) -> list[str]:
    """Returns the id of each array. Arrays past the cluster's size follow one another if `parallel` is limited.

    Under a limit on submitted jobs, which few users can look up, the array is halved until Slurm accepts it.
    """
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    slurm.await_configuration()
    size, cluster = slurm.array_limit(), slurm.cluster_name()
    arrays, queued, refusal = list[str](), 0, ""
    while queued < len(jobs):
        if refusal and parallel:
            size = min(size, parallel - queued)
        if size < 1:
            raise QueueFull(refusal, queued, arrays)
        part = jobs[queued : queued + size]
        after = arrays[-1] if arrays and parallel and not refusal else None
        parameters = _parameters(launcher, layout, name, after) | {"array_parallelism": parallel or len(part)}
        try:
            arrays.append(_submit_array(part, launcher, logs, parameters, cluster))
            queued += len(part)
        except (FailedJobError, FailedSubmissionError) as error:
            if not _TOO_MANY_JOBS.search(str(error)):
                raise Rejected(_reason(error), queued, arrays) from error
            size, refusal = len(part) // 2, _reason(error)
    return arrays


def _submit_array(
    jobs: Sequence[Job], launcher: Slurm, logs: Path, parameters: Mapping[str, Any], cluster: str | None
) -> str:
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    python = shlex.quote(os.path.expanduser(launcher.python or sys.executable))
    # -P keeps the working directory, and so the user's later edits, off the import path.
    executor = submitit.SlurmExecutor(logs, max_num_timeout=launcher.max_requeues, python=f"{python} -P")
    executor.update_parameters(**parameters)
    for job in jobs:
        ticket_path(job.folder).unlink(missing_ok=True)
    before = [_requeued(job.folder) for job in jobs]
    try:
        # submitit repeats sbatch's reason on stderr.
        with _only_site_defaults(parameters), contextlib.redirect_stderr(io.StringIO()):
            accepted = executor.submit_array(jobs)
    except (FailedJobError, FailedSubmissionError):
        for job, (status, cause) in zip(jobs, before, strict=True):
            if status:
                set_status(job.folder, status, cause)
        for path in (*logs.glob("?" * 32 + ".pkl"), *logs.glob(".submission_file_*")):
            if not path.is_symlink():
                path.unlink()
        raise
    for job, queued in zip(jobs, accepted, strict=True):
        log = str(queued.paths.stdout)
        write_ticket(job.folder, Ticket(queued.job_id, cluster, str(os.getuid()), log, time.time()))
    return accepted[0].job_id.partition("_")[0]


@contextlib.contextmanager
def _only_site_defaults(parameters: Mapping[str, Any]) -> Iterator[None]:
    """A job submitted from within another would inherit its ranks, and an SBATCH_ variable overrides the script."""
    from submitit.helpers import clean_env

    given = {**parameters, **parameters["additional_parameters"]}
    ours = {key.replace("_", "-") for key, value in given.items() if value is not None}.union(_ALWAYS_OURS)

    def is_default(name: str) -> bool:
        option = name.removeprefix("SBATCH_")
        return option != name and _OPTION_OF.get(option, option.lower().replace("_", "-")) not in ours

    kept = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF") or is_default(name)}
    with clean_env():
        os.environ.update(kept)
        yield


def _requeued(folder: Path) -> tuple[str | None, str | None]:
    """Marks a run that has a record as queued, and returns the status and error that it had."""
    if not has_record(folder):
        return None, None
    run = read_run(folder)
    set_status(folder, "queued")
    return run.status, run.error


def _parameters(launcher: Slurm, layout: Mapping[str, Any], name: str, after: str | None) -> dict[str, Any]:
    given = {str(key).replace("_", "-"): value for key, value in launcher.sbatch.items()}
    extra = {key: value for key, value in given.items() if value is not None and value is not False}
    if after:
        extra["dependency"] = f"afterany:{after}"  # which has waited for any dependency of the user's
    return {
        "job_name": extra.pop("job-name", f"mlrun-{name}"),
        **{key: getattr(launcher, key) for key in ("partition", "account", "qos", "constraint")},
        "time": launcher.timeout_min,
        "nodes": layout["nodes"],
        "ntasks_per_node": layout["devices"],
        "cpus_per_task": launcher.cpus,
        "gpus_per_node": launcher.gpus_per_node or None,
        "mem": launcher.mem_gb and f"{math.ceil(launcher.mem_gb * 1024)}M",
        "signal_delay_s": launcher.signal_delay_s or min(120, launcher.timeout_min * 15),
        # The user's lines come last, and may set the thread counts otherwise.
        "setup": [*(f"export {name}={launcher.cpus}" for name in THREAD_VARIABLES), *launcher.setup],
        "stderr_to_stdout": True,
        "wckey": None,
        # Some versions of srun do not inherit the CPU count, and after `sbatch --export=NONE` none passes on the setup.
        "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={launcher.cpus}", "--export=ALL"],
        "additional_parameters": {"requeue": True, **extra},
    }


def _reason(error: Exception) -> str:
    lines = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).strip().splitlines()]
    return "; ".join(filter(None, lines[:6]))
