"""The Runner: all that starting, resuming and executing ask of a run, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from mlrun.config.files import to_yaml
from mlrun.config.interpolation import as_written
from mlrun.config.schema import Config
from mlrun.errors import InputError
from mlrun.runs.metric_log import Record
from mlrun.runs.record import Code
from mlrun.runs.signals import StopRequest
from mlrun.runs.writer import RunWriter, write_files
from mlrun.tasks.changes import Change
from mlrun.tasks.resources import Resources
from mlrun.training.loop import Loop

Listener = Callable[[Record], None]
Listening = Callable[[Loop], AbstractContextManager[list[Listener]]]  # opens the display and the trackers
Files = dict[str, bytes | Path]  # by their names in a run's folder


class Runner(ABC):
    """experiment/ has the one that trains any Task. A kind whose training mlrun only watches brings its own."""

    config: Config
    changes: Sequence[Change] = ()  # that a resume makes

    @classmethod
    @abstractmethod
    def resuming(
        cls, writer: RunWriter, saved: Config, config: Config | None, current_code: bool
    ) -> AbstractContextManager[Self | None]:
        """Checks that a run can go on under `config`, or its own. Gives None if it is complete, and stays so."""

    @abstractmethod
    def describe(self, folder: Path) -> dict[str, str]:
        """What is printed at launch."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What run.json says of how the run is being carried out, from each start or resume on."""

    @abstractmethod
    def rehearse(self) -> dict[str, Any]:
        """A dry run. Returns any metrics."""

    @abstractmethod
    def contents(self, roots: Sequence[Path]) -> tuple[dict[str, Any], Files]:
        """The further facts and the files that a new run begins with. Refuses what cannot start here."""

    @abstractmethod
    def rewind(self, writer: RunWriter) -> int:
        """Brings a resumed run's folder and record to the step that training goes on from, and returns that."""

    @abstractmethod
    def train(self, writer: RunWriter, listening: Listening, stop: StopRequest) -> dict[str, Any]:
        """Returns what run.json is to say of how that ended."""

    def settings(self) -> dict[str, Any]:
        """The config as the run records it: what took effect, and no name."""
        return self.config.tree() | {"run_id": None}

    def config_file(self) -> bytes:
        return to_yaml(as_written(self.settings())).encode()

    def replace_code(self, writer: RunWriter, code: Code) -> None:
        """Each file that differs from the run's copy is one more of the `changes`."""
        for name, content in copies_of(code).items():
            if not (copy := writer.folder / name).is_file() or copy.read_bytes() != content:
                write_files(writer.folder, {name: content})
                original = code["files"][name.removeprefix("code/")]
                self.changes = [*self.changes, Change(name, "the run's copy", original)]
        writer.record = writer.record.updated(code=code)


class OwnRunner(Runner):
    """One that a kind brings. It needs only the config, so launchers can ask it before there is a run."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def resources(self) -> Resources: ...

    @abstractmethod
    def check_runnable(self) -> None:
        """Refuses what this machine cannot start."""

    @abstractmethod
    def code(self) -> Code:
        """Its source files as they are now."""


def copies_of(code: Code) -> Files:
    try:
        return {f"code/{name}": Path(original).read_bytes() for name, original in code["files"].items()}
    except OSError as error:
        raise InputError(f"Cannot copy {error.filename} for the run: {error.strerror}.") from error
