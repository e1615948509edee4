"""The keys of `launcher=slurm`."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from mlrun.config.launching import LauncherSettings
from mlrun.settings import Count, Index, Positive, Range, SettingError

# sbatch options that mlrun sets itself, with the key that decides each.
_OWNED = {
    "array": "", "output": "", "error": "", "open-mode": "", "chdir": "", "wrap": "", "wait": "", "parsable": "",
    "quiet": "", "test-only": "", "clusters": "", "requeue": "launcher.max_requeues",
    "no-requeue": "launcher.max_requeues", "signal": "launcher.signal_delay_s", "time": "launcher.timeout_min",
    "nodes": "launcher.nodes", "ntasks": "engine.devices", "ntasks-per-node": "engine.devices",
    "cpus-per-task": "launcher.cpus", "gpus-per-node": "launcher.gpus_per_node", "mem": "launcher.mem_gb",
    "partition": "launcher.partition", "account": "launcher.account", "qos": "launcher.qos",
    "constraint": "launcher.constraint",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class SlurmSettings(LauncherSettings):
    name: ClassVar = "slurm"
    hints: ClassVar = {
        **dict.fromkeys(("workers", "array_parallelism"), "Use launcher.max_parallel."),
        **{key: f"Use launcher.sbatch.{key}." for key in ("gres", "exclude", "nodelist", "comment", "mail_user")},
        "additional_parameters": "Use launcher.sbatch.",
        "cpus_per_task": "Use launcher.cpus.",
        "tasks_per_node": "A task is started for each of engine.devices.",
        "time": "Use launcher.timeout_min.",
    }

    partition: str | None = None
    """As for sbatch."""
    account: str | None = None
    """As for sbatch."""
    qos: str | None = None
    """As for sbatch."""
    constraint: str | None = None
    """As for sbatch."""
    timeout_min: Annotated[int, Range(at_least=1, at_most=10**6)] = 60
    """Each job's time limit. A run that needs longer saves and is requeued."""
    nodes: Count | None = None
    """By default, `engine.num_nodes`. Each node runs `engine.devices` processes."""
    cpus: Count = 1
    """For each process. It is also the default of `engine.threads`."""
    gpus_per_node: Index | None = None
    """GPUs to ask for on each node."""
    mem_gb: Positive | None = None
    """Memory to ask for on each node."""
    max_parallel: Count | None = None
    """Trials at a time. By default all, or 4 with TPE or a pruner."""
    max_requeues: Index = 100
    """For each run or trial."""
    signal_delay_s: Annotated[int, Range(at_least=1, at_most=65535)] | None = None
    """How long before the time limit a job is told to save. By default 120, or a quarter of a shorter limit."""
    python: str | None = None
    """The path of the nodes' interpreter. By default, the one that submits."""
    setup: tuple[str, ...] | str = ()
    """Shell lines to run first, such as `module load cuda`. No other value is read by a shell."""
    snapshot: tuple[str, ...] | str = ()
    """Globs of the files to copy for the jobs, in which `*` crosses folders. By default `*.py`, `*.yaml` and
    `*.yml`."""
    sbatch: dict[str, Any] = field(default_factory=dict)
    """Any other option by its long name, as in `{gres: "gpu:a100:1", mail-type: END, exclusive: true}`. An `SBATCH_`
    variable acts only on an option that the launcher leaves unset."""

    def __post_init__(self) -> None:
        for key in ("setup", "snapshot"):
            if isinstance(getattr(self, key), str):
                object.__setattr__(self, key, (getattr(self, key),))
        for key in ("partition", "account", "qos", "constraint", "python"):
            _require_one_line(key, getattr(self, key))
        for option, value in self.sbatch.items():
            _check_sbatch(str(option), value)
        if (self.signal_delay_s or 0) >= self.timeout_min * 60:
            raise SettingError("signal_delay_s", "leaves no time to train. Lower it, or raise launcher.timeout_min.")
        for pattern in self.snapshot:
            if not pattern or pattern.startswith("/") or ".." in pattern.split("/"):
                raise SettingError("snapshot", f"has '{pattern}', but globs start at the project, as in src/*.py.")


def _check_sbatch(option: str, value: Any) -> None:
    key, flag = f"sbatch.{option}", option.replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", flag):
        raise SettingError(key, "is no sbatch option. Give its long name without the dashes, as in mail-type.")
    if flag in _OWNED:
        raise SettingError(key, f"is set by mlrun. {f'Use {_OWNED[flag]}.' if _OWNED[flag] else 'Remove it.'}")
    if isinstance(value, dict | list):
        raise SettingError(key, "must be text, a number, or true for an option that takes no value.")
    _require_one_line(key, value)


def _require_one_line(key: str, value: object) -> None:
    """A line break would end the #SBATCH comment, and the shell would run what follows."""
    if isinstance(value, str) and not value.isprintable():
        raise SettingError(key, "holds a line break or a control character. Shell lines belong in launcher.setup.")
