"""The base of tasks that train in a process of their own. mlrun has no model, data or checkpoint of such a task."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from mlrun.config.schema import Config
from mlrun.runs.metric_log import Record
from mlrun.runs.record import Code
from mlrun.runs.writer import RunWriter
from mlrun.tasks.kinds import Kind
from mlrun.training.loop import Loop


class ExternalSession(Protocol):
    @property
    def loop(self) -> Loop:
        """It follows what the process reports. Its `total_steps` is 0, since only the process knows its length."""

    def fit(self, listeners: Sequence[Callable[[Record], None]], received: Callable[[], int | None]) -> dict[str, Any]:
        """Runs until the process ends or the Loop stops it, and returns what run.json is to say of that.

        `received` gives the signal that this process has been sent, if any.
        """


@dataclass(frozen=True)
class ExternalTask:
    kind: ClassVar[Kind]

    config: Config

    def describe(self, folder: Path, continues: bool = False) -> dict[str, str]:
        """What is printed at launch."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """What run.json says of it before it has reported anything."""
        raise NotImplementedError

    def check_runnable(self) -> None:
        """Refuses what this machine cannot start."""
        raise NotImplementedError

    def code(self, kept: Path | None = None) -> Code:
        """Its source files as they are now, or those of which `kept` is a copy."""
        raise NotImplementedError

    def open(self, writer: RunWriter, continues: bool) -> AbstractContextManager[ExternalSession]:
        """Unless it `continues`, what an earlier attempt reported is dropped."""
        raise NotImplementedError

    @property
    def can_continue(self) -> bool:
        """Whether an unfinished run goes on from what the process saved, instead of starting again."""
        return False

    @property
    def gpus(self) -> int | None:
        """How many it should be given, if the user has said."""
        return None

    @property
    def is_exclusive(self) -> bool:
        """Whether two runs at once would write the same files."""
        return False
