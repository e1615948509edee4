"""Aim, with the split as each metric's context."""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlrun.files import write_json
from mlrun.runs.metric_log import Record
from mlrun.runs.trackers.tracker import Send, Tracker, measurements
from mlrun.settings import FilePath, SettingError


@dataclass(frozen=True, kw_only=True)
class Aim(Tracker):
    name = "aim"
    package = "aim"
    repo: FilePath | None = None
    """The folder that holds `.aim`. By default, the one that holds the run."""
    experiment: str | None = None
    """The experiment that Aim files the run under."""

    def __post_init__(self) -> None:
        if "aim:" in Path(self.repo or "").parts:
            raise SettingError("repo", "names an Aim server, and only a folder can be tracked to. Give a folder.")

    @contextlib.contextmanager
    def open(self, folder: Path, config: Mapping[str, Any], history: Sequence[Record]) -> Iterator[Send]:
        import aim
        from aim.sdk.index_manager import RepoIndexManager

        home, note = Path(self.repo or folder.parent), folder / "aim.json"
        with _taking_turns(home):
            repo = aim.Repo.from_path(str(home), init=not aim.Repo.exists(str(home)))
            # Aim chooses its own ids, and the run may have been copied away from the repository that knows this one.
            known = json.loads(note.read_text())["hash"] if note.exists() else None
            known = known if known and repo.run_exists(known) else None
            quiet = {"system_tracking_interval": None, "capture_terminal_logs": False}
            run = aim.Run(known, repo=repo, experiment=self.experiment, force_resume=True, **quiet)
            run.name, run["config"] = folder.name, dict(config)
        identity = run.hash

        def send(record: Record) -> None:
            for name, value in measurements(record).items():  # a step that is sent again replaces itself
                run.track(value, name, record["step"], record["epoch"], context={"split": record["split"]})

        try:
            for record in history:  # all, since an earlier stretch may have had no tracker, or lost it
                send(record)
            write_json(note, {"hash": identity})
            yield send
        finally:
            with _taking_turns(home):
                run.close()
                RepoIndexManager.get_index_manager(repo).index(identity)  # until then the SDK cannot see the run


@contextlib.contextmanager
def _taking_turns(home: Path) -> Iterator[None]:
    """Runs that start together would otherwise all create the repository, or write its index, at once."""
    home.mkdir(parents=True, exist_ok=True)
    with (home / ".aim.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
