"""A run that was resumed with changes: the settings under which it earned its best score."""

import re
from collections.abc import Mapping
from typing import Any

from mlrun.runs.run import Run

# These say where a run is carried out or recorded, and change no score.
_INERT = re.compile(r"tags|trackers|launcher(\..*)?|data\.(\w*path|root)")


def changes_of(run: Run) -> list[dict[str, Any]]:
    """Those that came after training had begun. A change at `step` applies to the updates that follow it."""
    return [dict(each) for each in run.record.changes if each["step"] and not _INERT.fullmatch(each["key"])]


def at_best_step(config: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """The flat `config`, which holds the final settings, without the changes that came after the best checkpoint."""
    earlier, best = dict(config), run.best["step"] if run.best else run.step
    settled = set()
    for change in reversed(changes_of(run)):
        if change["step"] < best:
            settled.add(change["key"])
        elif change["key"] not in settled and config and not change["key"].startswith("code/"):
            earlier[change["key"]] = change.get("old")
    return earlier
