"""One attempt at a command: starts it, follows what it reports, and says how it ended."""

import contextlib
import fcntl
import glob
import logging
import math
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from mlrun.config.command import CommandSettings
from mlrun.errors import RunError
from mlrun.files import open_regular, write_atomically
from mlrun.redaction import redact
from mlrun.runs import metric_log
from mlrun.runs.metric_log import Record
from mlrun.runs.writer import RunWriter
from mlrun.tasks.command import output
from mlrun.tasks.command.api import LOG_VARIABLE
from mlrun.tasks.command.arguments import filled
from mlrun.tasks.command.clock import Clock
from mlrun.tasks.command.code import Workplace
from mlrun.tasks.command.history import ScriptLoop
from mlrun.tasks.command.log_files import LogFiles
from mlrun.tasks.command.output import Output
from mlrun.tasks.command.parsing import LineParser, Report
from mlrun.tasks.command.process import ProcessGroup
from mlrun.training.loop import LoopSettings
from mlrun.wording import plural

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_MOST_UNSURE = 1000
_OWN_FILES = ("run.json", "config.yaml", metric_log.NAME, output.NAME, "code", "traceback.txt")
_PASSED_ON = (signal.SIGINT, signal.SIGHUP)  # any other reason to stop becomes SIGTERM


class CommandSession:
    def __init__(
        self, command: CommandSettings, seed: int, settings: LoopSettings, writer: RunWriter, continues: bool
    ) -> None:
        self._command, self._seed, self._writer = command, seed, writer
        self._folder = folder = writer.folder.absolute()
        self._continues = continues and (folder / output.NAME).exists()  # or else the script never started
        self._config_file = (folder / "config.yaml").read_bytes()
        with contextlib.ExitStack() as exits:
            self._log = exits.enter_context(open_regular(folder / output.NAME, "a+b"))
            with contextlib.suppress(OSError):  # waits for the script of an attempt that was killed to go
                fcntl.flock(self._log, fcntl.LOCK_EX)
            self._workplace = Workplace(folder, writer.record.code, Path(str(command.dir)))
            exits.callback(self._workplace.close)
            self.loop = ScriptLoop(settings, folder, writer.record.sources if continues else None)
            exits.callback(lambda: self._set_aside(metric_log.NAME, self.loop.close()))
            self._exits = exits.pop_all()
        self._parser = LineParser(command.patterns, settings.trainer.monitor)
        self._calls = folder / ".logged.jsonl"
        self._calls.unlink(missing_ok=True)
        self._files, self._output = LogFiles(folder, self._calls), Output(self._log)
        self._earlier, self._clocks = list(self.loop.records), dict[Hashable, Clock]()
        self._unsure: list[tuple[str, Report]] = []  # which count only if the script reports nothing else
        self._has_reported, self._published = False, dict[str, Any]()

    def fit(self, listeners: Sequence[Callable[[Record], None]], received: Callable[[], int | None]) -> dict[str, Any]:
        loop, began = self.loop, time.time()
        loop.listeners = listeners
        if self._continues:
            for source, path, report in self._files.new_reports():  # what a killed attempt had no time to read
                self._take(source, path, report, only_new=True)
            self._has_reported = False
        else:
            self._files.skip_earlier()
        key = "resume" if self._continues else "run"
        status = self._run(key, received)
        if status and key == "resume" and not self._has_reported and not self._may_have_saved():
            log.warning("command.resume failed, and the script had saved nothing yet, so it starts again.")
            status = self._run(key := "run", received)
        if not loop.records:
            for source, report in self._unsure:
                self._take(source, "output", report)
        facts = loop.facts() | {"exit_status": status}
        self._writer.update(**facts)
        if status is None and not loop.stopped_early:
            return facts | {"status": "interrupted", "signal": received()}
        if status:
            return facts | {"status": "failed", "error": self._failure(key, status)}
        loop.has_ended_well = True
        self._keep_outputs(0 if self._continues else began)
        self._say_what_was_found()
        return facts | {"status": "completed"}

    def close(self) -> None:
        self._exits.close()
        self._calls.unlink(missing_ok=True)

    def _run(self, key: str, received: Callable[[], int | None]) -> int | None:
        """The exit status, or None if it was stopped. A script that has been told to stop may well exit with 0."""
        loop, command = self.loop, self._command
        if loop.stop_requested:
            return None
        words = filled(command.words(key), command, self._seed, self._folder)
        self._writer.update(command=redact(shlex.join(words)))
        self._output.mark_attempt(f"command.{key}")
        words, directory = list(map(self._workplace.word, words)), self._workplace.directory
        try:
            group = ProcessGroup(words, directory, self._environment(), command.grace_s, self._log)
        except OSError as error:
            raise RunError(f"Cannot start {words[0]}: {error.strerror}. Check command.{key}.") from error
        look_at = time.monotonic() + _LOOK_SECONDS
        with contextlib.closing(group):
            while group.is_running:
                for stream, chunk in group.read(_LOOK_SECONDS):
                    self._read_output(stream, chunk)
                if (start := time.monotonic()) >= look_at:
                    self._look_at_folder()
                    look_at = start + max(_LOOK_SECONDS, 30 * (time.monotonic() - start))  # its logs may be large
                if loop.stop_requested or loop.stopped_early:
                    group.stop(next((each for each in _PASSED_ON if each == received()), signal.SIGTERM))
        for stream in (1, 2):
            self._read_output(stream, b"")
        self._look_at_folder()
        status = group.process.returncode
        if status == -signal.SIGTERM and not group.was_stopped:
            time.sleep(1)  # Slurm signals every process of a job in turn, and this one's may be still to come
        return None if group.was_stopped or loop.interrupted else status

    def _environment(self) -> dict[str, str]:
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, LOG_VARIABLE: str(self._calls), "PAGER": "cat"}
        if not sys.stderr.isatty():  # so that nothing is redrawn for a terminal which nobody sees
            environment["TERM"] = "dumb"
        if (gpus := self._command.gpus) is not None:  # of those that a worker or a job has been given, if any
            visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:gpus])
        if environment.get("SLURM_NTASKS") == "1":  # or Lightning would wait for srun's ranks, and start none itself
            environment["SLURM_JOB_NAME"] = "interactive"
        return environment

    def _read_output(self, stream: int, chunk: bytes) -> None:
        for source, report in self._parser.reports(self._output.add(stream, chunk)):
            if report.is_sure:
                self._take(source, "output", report)
            elif len(self._unsure) < _MOST_UNSURE:
                self._unsure.append((source, report))

    def _look_at_folder(self) -> None:
        for source, path, report in self._files.new_reports():
            self._take(source, path, report)
        if (facts := self.loop.facts()) != self._published:
            self._published = facts
            self._writer.update(**facts)
        path = self._folder / "config.yaml"
        if (found := path.read_bytes() if path.is_file() else b"") != self._config_file:
            self._set_aside(path.name, found)
            write_atomically(path, self._config_file)

    def _take(self, source: str, place: Hashable, report: Report, only_new: bool = False) -> None:
        clock = self._clocks.get(place) or self._clocks.setdefault(place, Clock(self._earlier))
        clock.advance(report)
        if report.values:
            self._has_reported = True
            self.loop.report(source, clock.step, clock.epoch, report.values, only_new)

    def _set_aside(self, name: str, content: bytes) -> None:
        if content:
            with (self._folder / f"script-{name}").open("ab" if name == metric_log.NAME else "wb") as file:
                file.write(content)
            log.warning(
                "The script wrote a %s into the run's folder, which has its own, so it is now script-%s. Give the "
                "script a folder to itself, such as {run_dir}/out.",
                name,
                name,
            )

    def _may_have_saved(self) -> bool:
        """Then starting again could overwrite a checkpoint, only because command.resume has a mistake."""
        if "{run_dir}" not in str(self._command.resume):
            return bool(self.loop.records)
        paths = (path.relative_to(self._folder) for path in self._folder.rglob("*") if path.is_file())
        return any(path.parts[0] not in _OWN_FILES and not path.parts[0].startswith(".") for path in paths)

    def _failure(self, key: str, status: int) -> str:
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            how += ", as happens when memory runs out" if status == -signal.SIGKILL else ""
        lines = "".join(f"\n  {line}" for line in self._output.last_lines())
        ending = f"Its {output.NAME} ends:{lines}" if lines else "It printed nothing."
        again = "\nTo start it again instead, resume this run with command.resume=null." if key == "resume" else ""
        return redact(f"The command {how}. {ending}{again}")

    def _keep_outputs(self, since: float) -> None:
        """Files from before the run are another's, so they are left."""
        directory, runs = self._workplace.directory, self._folder.parent.resolve()
        kept = self._folder.resolve() if Path(str(self._command.dir)).resolve().is_relative_to(runs) else runs
        for pattern in filled(self._command.outputs, self._command, self._seed, self._folder):
            matches = [directory / name for name in glob.glob(pattern, root_dir=directory, recursive=True)]
            files = [each for path in matches for each in (path.rglob("*") if path.is_dir() else [path])]
            earliest = max(since, self._writer.record.created) - 0.05  # a file's time comes from a coarser clock
            files = [path for path in files if path.is_file() and path.stat().st_mtime >= earliest]
            if not files:
                log.warning("command.outputs has '%s', but the script wrote no such file.", pattern)
            for path in (path for path in files if not path.resolve().is_relative_to(kept)):
                is_inside = path.is_relative_to(directory) and ".." not in path.parts
                name = path.relative_to(directory) if is_inside else Path(path.name)
                target = self._folder / (f"script-{name}" if name.parts[0] in _OWN_FILES else name)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)

    def _say_what_was_found(self) -> None:
        loop, found = self.loop, ", ".join(self.loop.progress.metrics)
        monitor = loop.settings.monitor
        if loop.stopped_early:
            log.info("Stopped early: %s has not improved in %s.", monitor, plural(loop.progress.since_best, "report"))
        if not found:
            log.warning("No metric was found. Print lines such as `epoch 3 val_loss: 0.41`, or set command.patterns.")
        elif monitor and monitor not in loop.progress.metrics:
            log.warning("trainer.monitor is %s, which the script never reported. It reported %s.", monitor, found)
        elif monitor and loop.progress.best is None:
            log.warning("%s was never finite, so the run has no best step.", monitor)
        else:
            log.info("Found these metrics: %s.", found)
            if monitor and not math.isfinite(last := loop.progress.metrics[monitor]):
                log.warning("%s ended as %s, so its best value is from before it diverged.", monitor, last)
            if loop.repeats_a_step():
                log.warning(
                    "%s was reported more than once for a step, and the best of all counts. If those are batches or "
                    "folds, print their mean under a name of its own, and make that trainer.monitor.",
                    monitor,
                )
        if self._output.has_scored_bars and (monitor or "val/loss") not in loop.progress.metrics:
            log.warning(
                "The values in progress bars are not read, since they may be a step behind. Print them in a line of "
                "their own, or give the script a CSV or TensorBoard logger that writes under {run_dir}."
            )
