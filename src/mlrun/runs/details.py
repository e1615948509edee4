"""The rest of a run's record, by name. It is kept off `Run`, whose attributes are public."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from mlrun.runs.run import Run, engine_label


@dataclass(frozen=True)
class Details:
    """A default stands for what a sweep, or a run that has not begun, has not recorded."""

    created: float
    host: str
    engine: str
    simulated: bool
    kind: str = "run"
    model: str = ""
    data: str = ""
    tier: str = ""
    total_steps: int | None = None
    monitor: str | None = None
    mode: str | None = None
    fingerprint: str | None = None
    source: str | None = None  # with data.folds, the checksum of what every fold is cut from
    description: str | None = None  # the checksum of data.json
    arithmetic: int = 1  # rises when mlrun corrects how it averages a loss
    versions: dict[str, str] = field(default_factory=dict)
    git: dict[str, Any] | None = None  # commit and dirty
    code: dict[str, Any] = field(default_factory=lambda: {"roots": [], "files": {}})
    changes: list[dict[str, Any]] = field(default_factory=list)  # step, key, old and new
    notes: list[str] = field(default_factory=list)  # the warnings of its launch, resumes and training
    baseline: dict[str, Any] | None = None  # the `answer` that ignores the inputs, in words, and its `metrics`
    positive: str | None = None  # of two classes, the one that f1 is about, quoted
    statistics: str = "{}"  # of the training data, as JSON: that answer, and the inputs' ranges
    pid: int | None = None
    owner: str = ""  # differs for each process that has held the run
    signal: int | None = None  # the one that interrupted it
    followed: bool = False  # whether this process was a rank other than 0
    stack: list[str] = field(default_factory=list)  # the trials that this one trains with, itself among them
    command: str = ""  # of a sweep
    winner: str | None = None  # of a sweep

    @property
    def is_sweep(self) -> bool:
        return self.kind == "sweep"

    @property
    def engine_label(self) -> str:
        return engine_label(self.engine, self.simulated)

    @property
    def has_begun(self) -> bool:
        return self.total_steps is not None


_NAMES = [each.name for each in dataclasses.fields(Details)]


def details(run: Run) -> Details:
    return Details(**{name: run._record[name] for name in _NAMES if name in run._record})


def settings(run: Run) -> str | None:
    """The settings in force, as JSON."""
    return run._record.get("settings")


def document(run: Run) -> dict[str, Any]:
    """All of run.json that is of use to a reader."""
    return {key: value for key, value in run._record.items() if key not in ("owner", "settings", "statistics")}


def amended(run: Run, status: str | None = None, **facts: Any) -> Run:
    """The run with what is known besides its record. Nothing is written."""
    return Run(run.dir, status or run.status, {**run._record, **facts})
