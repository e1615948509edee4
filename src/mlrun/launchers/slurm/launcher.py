"""`launcher=slurm`: jobs as arrays, submitted through submitit."""

import contextlib
import dataclasses
import io
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlrun.engines.torch.engine import require_cuda_build
from mlrun.errors import InputError
from mlrun.launchers.base import JobStatus, Launcher, QueueFull
from mlrun.launchers.job import THREAD_VARIABLES, Job
from mlrun.launchers.slurm import commands
from mlrun.launchers.slurm.settings import SlurmSettings
from mlrun.launchers.submissions import Submission
from mlrun.settings import SettingError
from mlrun.tasks.resources import Resources

# The options whose SBATCH_ variable is not simply their name in capitals.
_OPTION_OF = {"TIMELIMIT": "time", "MEM_PER_NODE": "mem", "MEM_PER_CPU": "mem", "MEM_PER_GPU": "mem"}
_OPTION_OF |= {"ARRAY_INX": "array", "NO_REQUEUE": "requeue"}
# What submitit adds to the script, and what would break a submission.
_ALWAYS_OURS = ("array", "output", "error", "open-mode", "signal", "wait", "clusters")
# MaxSubmitJobs of a user, account or QOS, and the cluster's MaxJobCount. Each task of an array counts.
_TOO_MANY_JOBS = re.compile("MaxSubmit|GrpSubmit|job submit limit|job queue full|temporarily unable to accept")


@dataclass(frozen=True, kw_only=True)
class Slurm(SlurmSettings, Launcher):
    def check(self, resources: Resources, folder: Path) -> None:
        if not (shutil.which("sbatch") and shutil.which("srun")):
            problem = "is slurm, but there is no sbatch here. Use a login node, or launcher=local."
            raise SettingError("launcher", problem)
        if not str(folder).isprintable() or set(str(folder)) & set("%\\"):
            raise InputError(f"Slurm cannot log to {folder}, which has a %, a backslash or a line break. Set runs_dir.")
        if self.nodes not in (None, resources.nodes):
            key = resources.nodes_key
            fix = f"so set {key}={self.nodes} too" if key else "but this runs on one node. Remove it"
            raise SettingError("launcher.nodes", f"is {self.nodes}, {fix}.")
        if (self.gpus_per_node or 0) > resources.devices * resources.gpus_each:
            problem = f"would leave GPUs idle. Lower it, or set {resources.gpus_key}={self.gpus_per_node}."
            raise SettingError("launcher.gpus_per_node", problem)
        if self.gpus_per_node and not resources.gpu:
            raise SettingError("launcher.gpus_per_node", "asks for GPUs that this engine cannot use. Set engine=torch.")
        asking = ["gpus_per_node"] if self.gpus_per_node else []
        asking += [
            f"sbatch.{name}" for name, value in self.sbatch.items() if re.match("gpus|gres.*gpu", f"{name} {value}")
        ]
        if resources.gpus_each > (self.gpus_per_node or 1) and asking in ([], ["gpus_per_node"]):
            problem = f"is more than the job would get. Set launcher.gpus_per_node={resources.gpus_each}."
            raise SettingError(resources.gpus_key, problem)
        if asking and resources.gpu and resources.in_process:
            require_cuda_build(f"launcher.{asking[0]}")
        if resources.threads > self.cpus:
            raise SettingError("launcher.cpus", f"is below engine.threads. Set it to {resources.threads}.")

    def submit(self, jobs: Sequence[Job], parallel: int | None) -> Iterator[str]:
        """Arrays past the cluster's size follow one another if `parallel` is limited.

        Under a limit on submitted jobs, which few users can look up, the array is halved until Slurm accepts it.
        """
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        commands.await_configuration()
        size, parallel = commands.array_limit(), self.max_parallel or parallel
        ids, refusal = list[str](), ""
        while len(ids) < len(jobs):
            if refusal and parallel:
                size = min(size, parallel - len(ids))
            if size < 1:
                raise QueueFull(refusal)
            part = jobs[len(ids) : len(ids) + size]
            after = _array_of(ids[-1]) if ids and parallel and not refusal else None
            try:
                accepted = self._submit_array(part, parallel or len(part), after)
            except (FailedJobError, FailedSubmissionError) as error:
                _remove_unsubmitted(part[0].log.parent)
                size, refusal = len(part) // 2, f"Slurm refused the job: {_reason(error)}"
                if not _TOO_MANY_JOBS.search(str(error)):
                    raise InputError(refusal) from error
            else:
                ids += accepted
                yield from accepted

    @classmethod
    def status(cls, submission: Submission, cache: dict[Any, Any]) -> JobStatus | None:
        if submission.user not in cache:
            cache[submission.user] = commands.jobs_of(submission.user)
        if (jobs := cache[submission.user]) is None:
            return None
        if submission.job in jobs and not submission.cluster:  # on another cluster, the same id is another job
            array = "array", _array_of(submission.job)
            if array not in cache:
                cache[array] = commands.call("scontrol", "show", "job", array[1]) or ""
            if os.path.dirname(submission.log) not in cache[array]:
                return None
        return jobs.get(submission.job, JobStatus("ended"))

    @classmethod
    def cancel(cls, submissions: Sequence[Submission]) -> None:
        for start in range(0, len(submissions), 500):
            commands.call("scancel", "--quiet", *(each.job for each in submissions[start : start + 500]))

    @classmethod
    def cluster(cls) -> str | None:
        return commands.cluster_name()

    @property
    def code_globs(self) -> Sequence[str]:
        return self.snapshot

    def log_of(self, job: Job, job_id: str) -> Path:
        from submitit.core.utils import JobPaths

        return JobPaths(job.log.parent, job_id).stdout

    def describe(self, ids: Sequence[str], parallel: int | None) -> str:
        arrays, parallel = list(dict.fromkeys(map(_array_of, ids))), self.max_parallel or parallel
        if not arrays:
            return "Slurm, with no new job"
        words = f"Slurm {'jobs' if len(arrays) > 1 else 'job'} {', '.join(arrays)}"
        return f"{words}; at most {parallel} at a time" if parallel else words

    def _submit_array(self, jobs: Sequence[Job], parallel: int, after: str | None) -> list[str]:
        import submitit

        from mlrun.launchers.slurm.job import SlurmJob

        # -P keeps the working directory, and so the user's later edits, off the import path.
        python = shlex.quote(os.path.expanduser(self.python or sys.executable)) + " -P"
        executor = submitit.SlurmExecutor(jobs[0].log.parent, max_num_timeout=self.max_requeues, python=python)
        parameters = _parameters(self, jobs[0], after) | {"array_parallelism": parallel}
        executor.update_parameters(**parameters)
        wrapped = [SlurmJob(dataclasses.replace(job, threads=self.cpus).encode(), self.max_requeues) for job in jobs]
        # submitit repeats sbatch's reason on stderr.
        with _only_site_defaults(parameters), contextlib.redirect_stderr(io.StringIO()):
            return [each.job_id for each in executor.submit_array(wrapped)]


def _array_of(job_id: str) -> str:
    return job_id.partition("_")[0]


def _remove_unsubmitted(logs: Path) -> None:
    """The files that submitit leaves when sbatch refuses."""
    for path in (*logs.glob("?" * 32 + ".pkl"), *logs.glob(".submission_file_*")):
        if not path.is_symlink():
            path.unlink()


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


def _parameters(launcher: Slurm, job: Job, after: str | None) -> dict[str, Any]:
    given = {str(key).replace("_", "-"): value for key, value in launcher.sbatch.items()}
    extra = {key: value for key, value in given.items() if value is not None and value is not False}
    if after:
        extra["dependency"] = f"afterany:{after}"  # which has waited for any dependency of the user's
    return {
        "job_name": extra.pop("job-name", f"mlrun-{job.log.parent.parent.name}"),
        **{key: getattr(launcher, key) for key in ("partition", "account", "qos", "constraint")},
        "time": launcher.timeout_min,
        "nodes": job.resources.nodes,
        "ntasks_per_node": job.resources.devices,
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
