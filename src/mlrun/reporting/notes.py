"""The notes of several runs, each said once."""

import contextlib
from collections.abc import Iterable, Mapping

from mlrun.data.listing import some
from mlrun.errors import InputError
from mlrun.runs.run import Run, read_run


def notes_of(runs: Mapping[str, Run]) -> list[str]:
    """`runs` are by name. A note that some of them lack starts with the names of those that have it."""
    holders: dict[str, list[str]] = {}
    for name, run in runs.items():
        for note in run.record.notes:
            holders.setdefault(note, []).append(name)
    return [note if len(names) == len(runs) else f"{some(names, 3)}: {note}" for note, names in holders.items()]


def notes_of_sweeps(runs: Iterable[Run]) -> list[str]:
    """Those of the sweeps that these runs are trials of."""
    sweeps = {}
    for folder in dict.fromkeys(run.dir.parent for run in runs):
        with contextlib.suppress(InputError):
            if (folder / "plan.json").is_file():
                sweeps[folder.name] = read_run(folder)
    return notes_of(sweeps)
