"""Noticing that a script's trials save to one file outside their folders, so that only the last one's is left."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlrun.config.recorded import read_config
from mlrun.data.listing import some
from mlrun.sweep.state import SweepState
from mlrun.tasks.nearby import SOURCES, files_near

log = logging.getLogger(__name__)

_MOST_FILES = 20_000
_NOT_RESULTS = (*SOURCES, ".log", ".out", ".md", ".tmp")  # which change for other reasons while a sweep runs
_NUMBERED = re.compile(r"(?:(?<![^\W_])[^\W_]*\d[^\W_]*[-._]?)+")  # a count, a date or an id


class OverwriteWatch:
    """Looks when two trials have completed and, if it found nothing then, once more when all have."""

    def __init__(self, state: SweepState, numbers: Sequence[int]) -> None:
        self._state, self._numbers = state, numbers
        self._looked_at = len(numbers) if state.plan.layout.in_process else 1  # how many trials

    def look(self, is_last: bool = False) -> None:
        if self._looked_at > 1 and not is_last:
            return
        completed = [number for number in self._numbers if self._state.trials[number].status == "completed"]
        if len(completed) <= self._looked_at:
            return
        self._looked_at = len(completed)
        with contextlib.suppress(OSError):
            if names := _overwritten(self._state, completed):
                self._looked_at = len(self._numbers)
                log.warning(
                    "Every trial seems to write %s, outside its folder, replacing what was there. To keep each "
                    "trial's, have the script save under {run_dir}, or name the file in command.outputs.",
                    some(names, 3),
                )


def _overwritten(state: SweepState, completed: Sequence[int]) -> list[str]:
    """Trials that name their files apart leave a family of like names, in which the first to end still has one.

    So a family that the last trial wrote to is shared if it is one file, or if all of it is newer than that end.
    """
    folders = [state.trial_folder(number) for number in completed]
    starts, ends = ([(each / name).stat().st_mtime for each in folders] for name in ("config.yaml", "run.json"))
    directory = Path(read_config(folders[0]).get("command.dir") or state.plan.directory)
    words = {value for number in completed for value in state.overrides(number).values() if isinstance(value, str)}
    words = {Path(word).stem for word in words} - {""}
    families: dict[str, dict[str, float]] = {}
    for name, written in _written_since(min(starts), directory, state.folder.parent.absolute()):
        if not (folders[0] / name).exists():  # or command.outputs has kept it
            family = name.lower()
            for word in (*sorted(words, key=len, reverse=True), "true", "false", "none", "null"):
                family = family.replace(word.lower(), "0")
            families.setdefault(_NUMBERED.sub("0", family), {})[name] = written
    return [
        name
        for files in families.values()
        if max(files.values()) >= max(starts) and (len(files) == 1 or min(files.values()) > min(ends))
        for name in files
    ]


def _written_since(start: float, directory: Path, runs_dir: Path) -> Iterator[tuple[str, float]]:
    own_output = [os.fstat(stream) for stream in (1, 2)]
    for entry in itertools.islice(files_near(directory, runs_dir), _MOST_FILES):
        with contextlib.suppress(OSError):  # a running trial may have removed it
            stat = entry.stat(follow_symlinks=False)
            is_result = stat.st_mtime >= start and not entry.name.lower().endswith(_NOT_RESULTS)
            if is_result and not any(os.path.samestat(stat, each) for each in own_output):
                yield os.path.relpath(entry, directory), stat.st_mtime
