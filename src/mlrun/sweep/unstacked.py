"""Why a sweep's trials trained one at a time. Whichever process decides that leaves its reason in the folder."""

import contextlib
import json
import zlib
from pathlib import Path

from mlrun.files import create_json, read_regular
from mlrun.sweep.state import SweepState
from mlrun.tasks.kinds import recorded_kind

_FOLDER = ".unstacked"


def keep_reason(sweep: Path, reason: str) -> None:
    """`reason` is a clause, such as "the model is too large to gain from it"."""
    path = sweep / _FOLDER / f"{zlib.crc32(reason.encode(errors='replace')):08x}.json"
    with contextlib.suppress(OSError):  # the trials meet the same trouble, and report it
        if not path.exists():
            create_json(path, reason)


def why_unstacked(state: SweepState) -> str | None:
    """A line for the user, unless every trial was stacked or none was meant to be."""
    alone = [number for number, trial in enumerate(state.trials) if trial.total_steps and not trial.stack]
    if not state.plan.stack or not alone:
        return None
    record, reasons = state.run(alone[0]).record, []
    if not recorded_kind(record.tier, record.data).can_stack:
        reasons.append("only a traced mlrun.nn.Module on rows of data can be stacked")
    else:
        for path in sorted((state.folder / _FOLDER).glob("*.json")):
            with contextlib.suppress(OSError, ValueError):
                reasons.append(str(json.loads(read_regular(path))))
    trials = f"{len(alone):,} of {state.plan.trials:,} trials"
    return f"{trials} trained without the speed-up of stacking, since {'; and '.join(reasons)}" if reasons else None
