"""A job: one run or trial, carried out by a process that a launcher starts."""

import contextlib
import dataclasses
import json
import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from mlrun.errors import MlrunError
from mlrun.launchers.submissions import is_cancelled
from mlrun.runs.run import Run, read_or_unstarted
from mlrun.runs.signals import StopRequest
from mlrun.tasks.resources import Resources

if TYPE_CHECKING:
    from mlrun.config.schema import Config

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@dataclass(frozen=True, kw_only=True)
class Job:
    _in_sweep: ClassVar[bool] = False  # whether it could as well run any trial beside its folder

    folder: Path  # of the run or trial
    log: Path
    resources: Resources
    directory: str  # to work in
    threads: int = 0  # for a config that names no count
    others: Sequence[str] = ()  # the names of further trials, beside `folder`, that it trains as one stack

    @property
    def folders(self) -> list[Path]:
        return [self.folder, *map(self.folder.with_name, self.others)]

    @property
    def command(self) -> list[str]:
        """Runs the job on any machine that has this Python environment and these folders at the same paths."""
        # -P keeps the working directory, and so the user's later edits, off the import path.
        return [sys.executable, "-P", "-m", "mlrun.launchers", self.encode()]

    def encode(self) -> str:
        return json.dumps([f"{type(self).__module__}:{type(self).__name__}", dataclasses.asdict(self)], default=str)

    def run(self, stop: StopRequest, on_end: Callable[[Run], None] | None = None) -> None:
        """Trains in this process. Only the first rank calls `on_end`."""
        from mlrun.experiment.ranks import on_every_rank  # which listings need not load

        logging.basicConfig(format="%(message)s")
        logging.getLogger("mlrun").setLevel(logging.INFO)
        os.chdir(self.directory)
        # Rank 0 alone reads the folder and decides, so the ranks cannot disagree on whether to train.
        run = on_every_rank(
            self._config,
            lambda: read_or_unstarted(self.folder) if all(map(is_cancelled, self.folders)) else self._train(stop),
        )
        if run.record.on_worker_rank:
            return
        if on_end:
            on_end(run)
        with contextlib.suppress(OSError, MlrunError):  # `mlrun resume` writes the same
            self._conclude()
        if run.error:
            print(f"Error: {run.error}", flush=True)
            raise SystemExit(1)

    def _config(self) -> "Config":
        """Any that has the run's number of ranks."""
        raise NotImplementedError

    def _train(self, stop: StopRequest) -> Run:
        raise NotImplementedError

    def _conclude(self) -> None:
        pass


def decode_job(text: str) -> Job:
    """This imports the job's class, which is slow enough that the caller should be catching signals already."""
    kind, fields = json.loads(text)
    fields.update(folder=Path(fields["folder"]), log=Path(fields["log"]), resources=Resources(**fields["resources"]))
    return pkgutil.resolve_name(kind)(**fields)
