"""RunRecord: what run.json holds, and how a run's status follows from it."""

import contextlib
import hashlib
import json
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typing_extensions import TypedDict

from mlrun.errors import InputError
from mlrun.files import is_file, read_regular, to_json
from mlrun.runs.lock import is_locked
from mlrun.settings import Range, conforms, field_types

FORMAT = 2
HEARTBEAT_SECONDS = 10
LOST_AFTER_SECONDS = 60
PENDING = ".pending"  # beside the runs: a record for each one that has no folder yet

Status = Literal["queued", "running", "completed", "interrupted", "failed", "pruned", "lost"]
STATUSES = get_args(Status)
LIVE = ("queued", "running")
FINISHED = ("completed", "pruned")

_Time = Annotated[float, Range(at_least=0, below=1e11)]
_Scores = dict[str, float | None]
_REQUIRED = ("status", "engine", "simulated", "step", "metrics", "best", "created", "heartbeat", "host")
_CHECKSUMMED = ("calibration", "statistics")  # predictions and scores are computed from these


class _Best(TypedDict):
    step: int
    metrics: _Scores


class _Baseline(TypedDict):
    answer: str  # the prediction that ignores the inputs, in words
    metrics: _Scores


class _Git(TypedDict):
    commit: str
    dirty: bool


class Code(TypedDict):
    roots: list[str]  # the folders that the user's modules are imported from
    files: dict[str, str]  # the original of each file in code/


class _Origin(TypedDict):
    run: str  # its id, or SWEEP/TRIAL
    step: int


class _Change(TypedDict):
    step: int
    key: str
    new: Any


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """A default stands for what a sweep, a run that has not begun or an earlier release has not recorded."""

    _document: dict[str, Any] = field(repr=False)
    status: Status  # as last written; see `current_status`
    engine: str
    simulated: bool
    step: int
    metrics: _Scores
    best: _Best | None
    created: _Time
    heartbeat: _Time
    host: str
    kind: str = "run"
    error: str | None = None
    model: str = ""
    data: str = ""
    tier: str = ""
    tags: list[str] = field(default_factory=list)
    total_steps: int | None = None  # 0 where the length is not known
    checkpointed: bool = True  # false where the process that trains keeps its own weights
    steps_per_epoch: int | None = None
    branch_step: int | None = None  # the last step before the schedule's decay, from which a longer run goes on
    forked_from: _Origin | None = None
    monitor: str | None = None
    mode: str | None = None
    settings: str = ""  # the config in force, as JSON
    fingerprint: str | None = None  # of the data
    init_fingerprint: str | None = None  # of the file that trainer.init_from named
    source: str | None = None  # with data.folds, the checksum of what every fold is cut from
    description: str | None = None  # the checksum of data.json
    arithmetic: int = 1  # rises when mlrun corrects how it averages a loss
    versions: dict[str, str] = field(default_factory=dict)
    git: _Git | None = None
    code: Code = field(default_factory=lambda: Code(roots=[], files={}))
    changes: list[_Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # the warnings of its launch, resumes and training
    baseline: _Baseline | None = None
    positive: str | None = None  # of two classes, the one that f1 is about, quoted
    # For probabilities under class weights, and for quantiles: by the step of the checkpoint that it was fitted for.
    calibration: dict[str, dict[str, Any]] = field(default_factory=dict)
    statistics: str = "{}"  # of the training data, as JSON: the baseline's answer, and the inputs' ranges
    calibration_checksum: str | None = None
    statistics_checksum: str | None = None
    pid: int | None = None
    owner: str = ""  # differs for each process that has held the run
    signal: Annotated[int, Range(above=0, below=128)] | None = None  # the one that interrupted it
    on_worker_rank: bool = False  # whether this process was a rank other than 0; never stored
    stack: list[str] = field(default_factory=list)  # the trials that this one trains with, itself among them
    command: str = ""  # that started a sweep, or that a run has carried out
    exit_status: int | None = None  # of a run's command; minus the signal that killed it
    sources: dict[str, str] = field(default_factory=dict)  # where each of a command's metrics is read from
    winner: str | None = None  # of a sweep

    @staticmethod
    def of(document: dict[str, Any]) -> "RunRecord":
        names = field_types(RunRecord)
        return RunRecord(_document=document, **{key: value for key, value in document.items() if key in names})

    @staticmethod
    def new(**facts: Any) -> "RunRecord":
        now = time.time()
        start = {"format": FORMAT, "status": "queued", "created": now, "step": 0, "metrics": {}, "best": None}
        place = {"engine": "", "simulated": False, "heartbeat": now, "host": socket.gethostname()}
        return RunRecord.of(start | place | _with_checksums(facts))

    def document(self, *without: str) -> dict[str, Any]:
        """As run.json has it: no key that was never set, and every key of a later release."""
        return {key: value for key, value in self._document.items() if key not in without}

    def updated(self, **facts: Any) -> "RunRecord":
        return RunRecord.of(self._document | _with_checksums(facts))

    def require_intact(self, folder: Path) -> None:
        for key in _CHECKSUMMED:
            if getattr(self, f"{key}_checksum") not in (None, checksum(getattr(self, key))):
                raise damaged(folder, key)

    def current_status(self, folder: Path, job_is_live: bool | None = None) -> str:
        """The written status, corrected by what became of the run's process, and of its job where that is known."""
        status = self.status
        if status == "running":
            locked = is_locked(folder) if self.host == socket.gethostname() else None
            if locked or (locked is None and self.has_recent_heartbeat):
                return "running"
            status = "lost"
        if job_is_live and status in ("interrupted", "lost"):  # between two attempts of a requeued job
            return "queued"
        return "lost" if job_is_live is False and status == "queued" else status

    @property
    def has_recent_heartbeat(self) -> bool:
        # One from the future proves no more than an old one, and would keep a dead run running until then.
        return abs(time.time() - self.heartbeat) < LOST_AFTER_SECONDS

    @property
    def is_sweep(self) -> bool:
        return self.kind == "sweep"

    @property
    def has_begun(self) -> bool:
        return self.total_steps is not None

    @property
    def engine_label(self) -> str:
        return engine_label(self.engine, self.simulated)


def checksum(document: Any) -> str:
    """Of the content, so that it outlasts a change of line endings."""
    return hashlib.sha256(to_json(document).encode()).hexdigest()[:16]


def _with_checksums(facts: dict[str, Any]) -> dict[str, Any]:
    return {f"{key}_checksum": checksum(facts[key]) for key in _CHECKSUMMED if key in facts} | facts


def code_record(roots: Sequence[Path], files: Mapping[str, Path]) -> Code:
    return Code(roots=list(map(str, roots)), files={name: str(path) for name, path in files.items()})


def engine_label(name: str, simulated: bool) -> str:
    return f"{name} (simulated)" if simulated else name


def is_trial(folder: Path) -> bool:
    return is_file(folder.parent / "plan.json")


def pending_path(folder: Path) -> Path:
    return folder.parent / PENDING / f"{folder.name}.json"


def has_record(folder: Path) -> bool:
    # The pending record goes only once run.json has come, so in this order one of them is seen.
    return is_file(pending_path(folder)) or is_file(folder / "run.json")


def read_record(folder: Path) -> RunRecord:
    """Checks every field, so that one damaged folder cannot break a listing."""
    path = folder / "run.json"
    try:
        document = json.loads(_record_bytes(folder))
    except OSError as error:
        raise InputError(f"{folder} is not a run folder: cannot read its run.json ({error.strerror}).") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not JSON. Restore it from a copy.") from error
    if not isinstance(document, dict) or not isinstance(version := document.get("format"), int):
        raise InputError(f"{path} was not written by mlrun: it has no format number.")
    if version > FORMAT:
        raise InputError(f"{folder} has format {version}, and this mlrun reads up to {FORMAT}. Upgrade mlrun.")
    for key, kind in field_types(RunRecord).items():
        if not (conforms(document[key], kind) if key in document else key not in _REQUIRED):
            raise damaged(folder, key)
    record = RunRecord.of(document)
    if record.winner is not None and not record.winner.isalnum():  # it becomes part of a path
        raise damaged(folder, "winner")
    return record


def damaged(folder: Path, key: str) -> InputError:
    return InputError(f"{folder / 'run.json'} is damaged: its '{key}' is missing or wrong. Restore it from a copy.")


def _record_bytes(folder: Path) -> bytes:
    for path in (folder / "run.json", pending_path(folder)):
        with contextlib.suppress(FileNotFoundError):
            return read_regular(path)
    return read_regular(folder / "run.json")  # it may have come between the two looks
