"""The task of a `command` section."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlrun.config.command import PLACEHOLDER, CommandSettings
from mlrun.config.schema import Config
from mlrun.optim.schedules import Mode
from mlrun.redaction import redact
from mlrun.runs.record import Code
from mlrun.runs.writer import RunWriter
from mlrun.settings import SettingError
from mlrun.tasks.command.arguments import filled
from mlrun.tasks.command.code import find_code, script_of
from mlrun.tasks.command.names import direction, monitor_among
from mlrun.tasks.command.session import CommandSession
from mlrun.tasks.external import ExternalSession, ExternalTask
from mlrun.tasks.kinds import COMMAND
from mlrun.training.loop import LoopSettings


@dataclass(frozen=True)
class CommandTask(ExternalTask):
    kind = COMMAND

    command: CommandSettings
    mode: Mode

    def describe(self, folder: Path, continues: bool = False) -> dict[str, str]:
        monitor = self.config.trainer.monitor
        resumes = "by command.resume, as exactly as the script itself manages"
        return {
            "command": redact(shlex.join(self._words("resume" if continues else "run", folder))),
            **({} if self._directory == Path.cwd() else {"in": str(self._directory)}),
            "best": f"{self.mode} {monitor}" if monitor else f"{self.mode} val/loss if it reports that, else the last",
            "resume": resumes if self.can_continue else "starts it again, unless command.resume says how to go on",
        }

    def facts(self) -> dict[str, Any]:
        words = self.command.words("run")
        name = redact(os.path.basename(script_of(words) or words[0]))
        monitor = monitor_among(self.config.trainer.monitor, ())
        return {"engine": "command", "model": name, "monitor": monitor, "mode": self.mode}

    def check_runnable(self) -> None:
        directory = self._directory
        if not directory.is_dir():
            raise SettingError("command.dir", f"is {directory}, which is no folder. Set it to where the script is now.")
        for key in ("run", "resume") if self.can_continue else ("run",):
            words = self._words(key, Path("RUN_DIR"))
            program = words[0] if words else ""
            if not shutil.which(directory / program if "/" in program else program):
                if "=" in program:
                    fix = f"To set a variable, write: env {shlex.quote(program)} ..."
                elif os.path.isfile(directory / program):
                    fix = f"Put its interpreter first, as in: python {shlex.quote(program)}"
                else:
                    fix = "Check its name, and that its environment is active."
                raise SettingError(f"command.{key}", f"begins with '{program}', which is no program here. {fix}")

    def code(self, kept: Path | None = None) -> Code:
        words = self.command.words("run")
        if not kept and (script := script_of(words)) in words[1:2] and not os.path.exists(self._directory / script):
            raise SettingError("command.run", f"names {script}, which is not in {self._directory}. Check the path.")
        return find_code(words, self._directory, Path(self.config.runs_dir), kept)

    @contextlib.contextmanager
    def open(self, writer: RunWriter, continues: bool) -> Iterator[ExternalSession]:
        settings = LoopSettings(
            self.config.trainer, 1, total_steps=0, scored_splits=(), monitor=None, mode=self.mode, trainable=()
        )
        with contextlib.closing(CommandSession(self.command, self.config.seed, settings, writer, continues)) as session:
            yield session

    @property
    def can_continue(self) -> bool:
        return self.command.resume is not None

    @property
    def gpus(self) -> int | None:
        return self.command.gpus

    @property
    def is_exclusive(self) -> bool:
        return any(not PLACEHOLDER.search(glob) for glob in self.command.outputs)

    @property
    def _directory(self) -> Path:
        return Path(str(self.command.dir))

    def _words(self, key: str, folder: Path) -> list[str]:
        return filled(self.command.words(key), self.command, self.config.seed, folder)


def command_task(config: Config) -> CommandTask:
    assert config.command
    monitor = config.trainer.monitor
    mode = config.trainer.mode or direction(monitor or "loss")
    if mode is None:
        raise SettingError("trainer.mode", f"must say which way {monitor} is better. Set it to min or max.")
    for tracker in config.trackers:
        tracker.check()
    filled(config.command.words("run"), config.command, config.seed, Path("RUN_DIR"))
    return CommandTask(config, config.command, mode)
