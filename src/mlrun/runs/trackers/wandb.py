"""Weights & Biases."""

import contextlib
import json
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mlrun.files import write_json
from mlrun.runs.metric_log import Record
from mlrun.runs.trackers.tracker import Send, Tracker, measurements

_NOTE = "wandb.json"
# W&B would also record the command line and the git remote, either of which may hold a secret.
_METRICS_ONLY: dict[str, Any] = {
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "disable_git": True,
}


@dataclass(frozen=True, kw_only=True)
class WeightsAndBiases(Tracker):
    """W&B takes one record for each of its own steps, so those count three to an update. Charts go by `step`."""

    name = "wandb"
    package = "wandb"
    project: str | None = None
    """As for `wandb.init`."""
    entity: str | None = None
    """As for `wandb.init`."""
    group: str | None = None
    """As for `wandb.init`."""
    mode: Literal["online", "offline"] | None = None
    """Offline, each stretch of a run has a folder under `wandb/`, and they share one id."""

    @contextlib.contextmanager
    def open(self, folder: Path, config: Mapping[str, Any], history: Sequence[Record]) -> Iterator[Send]:
        import wandb

        path = folder / _NOTE
        note: dict[str, Any] = {"id": secrets.token_hex(8), "next": 0, "unfinished": None}
        note |= json.loads(path.read_text()) if path.exists() else {}
        # A killed process leaves an unknown part of its offline records unwritten, so they are all written again.
        for stale in (folder / "wandb").glob("offline-run-*"):
            if stale.name == note["unfinished"]:
                shutil.rmtree(stale)
        run = wandb.init(
            **vars(self),
            id=note["id"],
            name=folder.name,
            dir=folder,
            config=dict(config),
            tags=config["tags"] or None,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, **_METRICS_ONLY),
        )

        def send(record: Record) -> None:
            place = 3 * record["step"] + ("train", "val", "test").index(record["split"])
            if place >= note["next"]:
                values = {f"{record['split']}/{name}": value for name, value in measurements(record).items()}
                run.log({"step": record["step"], "epoch": record["epoch"], **values}, step=place, commit=True)
                note["next"] = place + 1

        try:
            write_json(path, note | {"unfinished": Path(run.dir).parent.name})
            if not run.offline:  # the server knows what really arrived
                note["next"] = run.step
            run.define_metric("*", step_metric="step")
            for record in history:
                send(record)
            yield send
        finally:
            try:
                run.finish()
            except ConnectionError:  # its service dies of the TERM that Slurm sends to every process
                with contextlib.suppress(ConnectionError):
                    wandb.teardown()  # or that fails at exit, with a traceback
                raise
            write_json(path, note | {"unfinished": None})


def forget_tracked_run(folder: Path) -> None:
    """W&B cannot replace a step's values, so a run that takes steps again in another way is tracked as a new one."""
    (folder / _NOTE).unlink(missing_ok=True)
