"""The Runner of a `command` section. The script trains by itself, so there is no Task and no checkpoint of mlrun's."""

import contextlib
import logging
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from mlrun.config.command import PLACEHOLDER
from mlrun.config.schema import Config
from mlrun.errors import InputError
from mlrun.redaction import redact
from mlrun.runs.metric_log import read_records
from mlrun.runs.provenance import git_state, versions
from mlrun.runs.record import Code, has_record, read_record
from mlrun.runs.signals import StopRequest
from mlrun.runs.writer import RunWriter, is_code_copy
from mlrun.settings import SettingError
from mlrun.tasks.changes import find_changes, settings_text
from mlrun.tasks.command.arguments import filled
from mlrun.tasks.command.code import find_code, script_of
from mlrun.tasks.command.session import CommandSession
from mlrun.tasks.kinds import COMMAND
from mlrun.tasks.metric_names import direction, monitor_among
from mlrun.tasks.resources import Resources
from mlrun.tasks.runner import Files, Listening, OwnRunner, copies_of
from mlrun.training.loop import LoopSettings

log = logging.getLogger(__name__)

# These say how a run is carried out or read, and change nothing that the script does.
_INERT = ("trainer.*", "command.resume", "command.patterns", "command.outputs", "command.grace_s", "command.dir")


class CommandRunner(OwnRunner):
    def __init__(self, config: Config) -> None:
        assert config.command
        monitor = config.trainer.monitor
        mode = config.trainer.mode or direction(monitor or "loss")
        if mode is None:
            raise SettingError("trainer.mode", f"must say which way {monitor} is better. Set it to min or max.")
        for tracker in config.trackers:
            tracker.check()
        self.config, self.command, self.mode = config, config.command, mode
        self._directory = Path(str(config.command.dir))
        self._continues = self._takes_current_code = False  # of a resume
        self._words("run", Path("RUN_DIR"))

    @classmethod
    @contextlib.contextmanager
    def resuming(
        cls, writer: RunWriter, saved: Config, config: Config | None, current_code: bool
    ) -> Iterator[Self | None]:
        name, is_complete = writer.folder.name, writer.record.status == "completed"
        if not (config := config or saved).command:
            raise InputError(f"{name} began as a command, and cannot go on without one. Start another run.")
        runner = cls(config)
        runner.changes = changes = find_changes(saved, config, writer.folder)
        runner._continues, runner._takes_current_code = config.command.resume is not None, current_code
        for change in changes:
            if change.matches(("seed", "trainer.monitor", "trainer.mode")):
                raise InputError(f"{change.key} cannot change within a run: it is {change.old}. Start another run.")
        if is_complete and not any(change.needs_steps and not change.matches(_INERT) for change in changes):
            if changes:
                raise InputError(f"{changes[0].key} would do nothing, since {name} is already complete.")
            log.info("%s is already complete.", name)
            yield None
            return
        if is_complete and not runner._continues:
            raise InputError(
                f"{name} is complete, and starting it again would drop its results. Start another run, or say "
                "how the script goes on with command.resume."
            )
        runner.check_runnable()
        yield runner

    def describe(self, folder: Path) -> dict[str, str]:
        monitor = self.config.trainer.monitor
        resumes = "by command.resume, as exactly as the script itself manages"
        return {
            "command": redact(shlex.join(self._words("resume" if self._continues else "run", folder))),
            **({} if self._directory == Path.cwd() else {"in": str(self._directory)}),
            "best": f"{self.mode} {monitor}" if monitor else f"{self.mode} val/loss if it reports that, else the last",
            "resume": resumes if self.command.resume else "starts it again, unless command.resume says how to go on",
        }

    def facts(self) -> dict[str, Any]:
        words = self.command.words("run")
        return {
            "engine": "command",
            "tier": COMMAND.tier,
            "simulated": False,
            "checkpointed": False,
            "model": redact(os.path.basename(script_of(words) or words[0])),
            "tags": list(self.config.tags),
            "total_steps": 0,  # only the script knows its length
            "monitor": monitor_among(self.config.trainer.monitor, ()),
            "mode": self.mode,
            "versions": {"mlrun": versions()["mlrun"]},  # the script has its own libraries
            "settings": settings_text(self.config),
        }

    def rehearse(self) -> dict[str, Any]:
        self.check_runnable()
        self.code()
        return {}

    def contents(self, roots: Sequence[Path]) -> tuple[dict[str, Any], Files]:
        """If the first of `roots` is a copy of the code that a sweep, a job or a run has kept, the run takes that."""
        self.check_runnable()
        kept = roots[0] if is_code_copy(roots[0]) and roots[0].is_dir() else None  # a program has no sources
        code = self.code(kept)
        git = read_record(kept.parent).git if kept and has_record(kept.parent) else git_state(Path(code["roots"][0]))
        files: Files = {f"code/{name}": kept / name for name in code["files"]} if kept else copies_of(code)
        return {"git": git, "code": code}, files

    def rewind(self, writer: RunWriter) -> int:
        copy = writer.folder / "code"
        if self._takes_current_code:
            code = self.code()
            for path in list(copy.rglob("*")):
                if path.is_file() and str(path.relative_to(copy)) not in code["files"]:
                    path.unlink()
            self.replace_code(writer, code)
        elif self.changes and copy.is_dir():  # the originals may be elsewhere now
            writer.record = writer.record.updated(code=self.code(copy))
        return max((each["step"] for each in read_records(writer.folder)), default=0) if self._continues else 0

    def train(self, writer: RunWriter, listening: Listening, stop: StopRequest) -> dict[str, Any]:
        settings = LoopSettings(
            self.config.trainer, 1, total_steps=0, scored_splits=(), monitor=None, mode=self.mode, trainable=()
        )
        session = CommandSession(self.command, self.config.seed, settings, writer, self._continues)
        with contextlib.closing(session):
            stop.calls(session.loop.interrupt)
            with listening(session.loop) as listeners:
                return session.fit(listeners, lambda: stop.number)

    def resources(self) -> Resources:
        gpus = self.command.gpus
        return Resources(
            gpu=gpus != 0,
            gpus_each=gpus or getattr(self.config.launcher, "gpus_per_node", None) or 1,
            gpus_key="command.gpus",
            nodes_key="",
            in_process=False,
            exclusive=any(not PLACEHOLDER.search(glob) for glob in self.command.outputs),
        )

    def check_runnable(self) -> None:
        directory = self._directory
        if not directory.is_dir():
            raise SettingError("command.dir", f"is {directory}, which is no folder. Set it to where the script is now.")
        for key in ("run", "resume") if self.command.resume else ("run",):
            words = self._words(key, Path("RUN_DIR"))
            program = words[0] if words else ""
            if not shutil.which(directory / program if "/" in program else program):
                if "=" in program:
                    fix = f"To set a variable, write: env {shlex.quote(program)} ..."
                elif os.path.isfile(directory / program):
                    example = f"{'python' if program.endswith('.py') else 'bash'} {shlex.quote(program)}"
                    fix = f"Put its interpreter first, as in: {example}"
                else:
                    fix = "Check its name, and that its environment is active."
                raise SettingError(f"command.{key}", f"begins with '{program}', which is no program here. {fix}")

    def code(self, kept: Path | None = None) -> Code:
        """With `kept`, the files of which that is a copy."""
        words = self.command.words("run")
        if not kept and (script := script_of(words)) in words[1:2] and not os.path.exists(self._directory / script):
            raise SettingError("command.run", f"names {script}, which is not in {self._directory}. Check the path.")
        return find_code(words, self._directory, Path(self.config.runs_dir), kept)

    def _words(self, key: str, folder: Path) -> list[str]:
        return filled(self.command.words(key), self.command, self.config.seed, folder)
