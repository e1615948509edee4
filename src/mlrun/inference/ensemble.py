"""What predicts: one run, or the mean over the seeds and folds of a sweep's best setting."""

import csv
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlrun.checks.progress import quietly
from mlrun.config.recorded import read_config
from mlrun.data.listing import some
from mlrun.errors import InputError
from mlrun.experiment.calibrating import PRIOR
from mlrun.files import read_regular
from mlrun.inference.heads import Answers, Head, heads_of
from mlrun.inference.inputs import read_inputs
from mlrun.launchers.queue import find_run_or_sweep
from mlrun.runs.run import Run, require_begun
from mlrun.tasks.predictor import Predictor, predictor_for
from mlrun.tasks.saved_run import SavedRun, read_saved

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ensemble:
    """Its output has the form of the first member's, and the scale of that one's targets. A run is one member."""

    members: Sequence[SavedRun]
    asked: bool = False  # whether the user asked for several, rather than getting them by default
    fitted: bool = True  # whether members have the calibration that was fitted on their validation rows

    @property
    def first(self) -> SavedRun:
        return self.members[0]

    @property
    def is_single(self) -> bool:
        return len(self.members) == 1

    @functools.cached_property
    def member_heads(self) -> list[list[Head]]:
        return [
            [head if self.fitted else _unfitted(head, member) for head in heads_of(member)] for member in self.members
        ]

    @functools.cached_property
    def heads(self) -> list[Head]:
        """What reads `combined`. Members are calibrated before they are averaged, so only class weights are left."""
        if self.is_single:
            return self.member_heads[0]
        return [_unfitted(head, self.first) for head in self.member_heads[0]]

    @functools.cached_property
    def predictors(self) -> list[Predictor]:
        """Ask for them within `first.importing_code()`."""
        return [predictor_for(member) for member in self.members]

    def outputs(
        self, source: Any, keep: Sequence[str] = (), settings: Sequence[str] = ()
    ) -> Iterator[tuple[np.ndarray, Mapping[str, Any]]]:
        """The combined output for some new rows at a time, with their cells in the columns to `keep`."""
        rows, done = min(each.rows_at_once for each in self.predictors), 0
        first, *others = (read_inputs(member, source, rows, keep, settings) for member in self.members)
        for x, kept in first:
            with quietly():  # the first member has said what there is to say of these rows
                inputs = [x, *(next(parts)[0] for parts in others)]
            output = self.combined([predict(each, done) for predict, each in zip(self.predictors, inputs, strict=True)])
            done += len(output)
            yield output, kept

    def for_split(self, name: str) -> "Ensemble":
        """What scores a split. A calibration would flatter the rows that it was fitted on."""
        return dataclasses.replace(self, fitted=False) if name == "val" and not self.is_single else self

    def combined(self, outputs: Sequence[np.ndarray], among: Sequence[int] | None = None) -> np.ndarray:
        """From the outputs of all the members, or of those whose places are `among`."""
        return outputs[0] if self.is_single else self.mean(outputs, among, weighted=True)

    def mean(self, outputs: Sequence[np.ndarray], among: Sequence[int] | None, weighted: bool) -> np.ndarray:
        """Of the calibrated outputs. Only if `weighted` do class weights tip it, as they did each member's."""
        members, parts = [self.member_heads[place] for place in among or range(len(outputs))], []
        for head, alike in zip(self.heads, zip(*members, strict=True), strict=True):
            shift = -np.array(head.calibration.get("shift", 0.0)) if weighted else 0.0
            parts.append(head.averaged(list(zip(alike, outputs, strict=True)), shift))
        return np.concatenate(parts, -1).astype(np.result_type(outputs[0], np.float32))

    def rescaled(self, y: np.ndarray, member: int) -> np.ndarray:
        """A member's targets, as the first member would have scaled them."""
        pairs = list(zip(self.heads, self.member_heads[member], strict=True))
        parts = [head.encoded(own.decoded(own.targets_of(y))) for head, own in pairs] if member else [y]
        return parts[0] if len(parts) == 1 else np.stack(parts, 1)

    def answers(self, output: np.ndarray, threshold: float | None = None) -> list[Answers]:
        return [head.answers(output, threshold) for head in self.heads]

    def check_threshold(self, threshold: float | None) -> None:
        if threshold is None:
            return
        if not 0 <= threshold <= 1:
            raise InputError(f"The threshold is a probability, from 0 to 1, not {threshold:g}.")
        if not any(head.is_binary for head in self.heads):
            classes = self.first.classes
            has = f"has {len(classes):,}" if classes else "has none"
            raise InputError(f"A threshold decides between two classes, and {self.first.run.id} {has}. Remove it.")

    def alone_unless_asked(self, obstacle: str, fix: str = "") -> "Ensemble":
        """For what cannot be done with several members: the first, unless the user asked for them all."""
        if self.is_single:
            return self
        if self.asked:
            raise InputError(f"{obstacle}. {fix or 'Leave out --ensemble.'}")
        log.warning("%s, so this is %s alone, and not the mean over the folds. %s", obstacle, self.first.run.id, fix)
        return Ensemble(self.members[:1])

    def identity(self) -> dict[str, object]:
        """For `--json`. The id and the step are those of the first member."""
        members = {} if self.is_single else {"members": [member.run.id for member in self.members]}
        return {"id": self.first.run.id, "step": self.first.checkpoint.step, **members}

    def __str__(self) -> str:
        first = self.first
        if self.is_single:
            return f"{first.run.id} at step {first.checkpoint.step:,} ({first.which})"
        return f"the mean of {len(self.members)} trials of {first.run.dir.parent.name} (each at its {first.which} step)"


def _unfitted(head: Head, member: SavedRun) -> Head:
    return dataclasses.replace(head, calibration=member.run.record.calibration.get(PRIOR, {}))


def read_ensemble(
    found: Run, which: str = "best", ensemble: bool | None = None, overrides: Sequence[str] = ()
) -> Ensemble:
    """A run, or a sweep's best setting: all its repeats if `ensemble`, and by default where they have several folds."""
    if not (winner := found.record.winner):
        run = require_begun(found)
        if ensemble:
            raise InputError(f"{run.id} is one run, and an ensemble is of a sweep's seeds and folds. Name the sweep.")
        return Ensemble([read_saved(run, which, overrides)])
    folders = [found.dir / winner]
    if ensemble or (ensemble is None and read_config(folders[0]).get("data.folds")):
        repeats = [found.dir / name for name in _repeats(found, winner)]
        if ensemble and len(repeats) == 1:
            raise InputError(f"{found.id} trained each setting once. For an ensemble, sweep seed=0,1,2 or folds too.")
        if ensemble or len({read_config(folder).get("data.fold") for folder in repeats}) > 1:
            folders = repeats
    if ensemble is False:
        log.info("%s is a sweep, so this is %s alone, a trial of its best setting.", found.id, winner)
    elif len(folders) == 1:
        log.info("%s is a sweep, so this is %s, the first trial of its best setting.", found.id, winner)
    else:
        log.info(
            "%s is a sweep, and its best setting has the trials %s.", found.id, some(each.name for each in folders)
        )
    first, *others = (require_begun(find_run_or_sweep(str(folder), found.dir.parent)) for folder in folders)
    members = [read_saved(first, which, overrides)]
    with quietly():  # a note on the config has been given once
        members += [read_saved(run, which, overrides) for run in others]
    whole = Ensemble(members, bool(ensemble))
    if members[0].data_kind == "text" or members[0].task_kind.cannot_predict:
        return whole.alone_unless_asked("Text models and stochastic programs are not averaged")
    if any(member.classes != members[0].classes for member in members):
        return whole.alone_unless_asked(f"The trials of {found.id} have different classes")
    return whole


def _repeats(sweep: Run, winner: str) -> list[str]:
    """The names of the trials that the winner was ranked with, itself first."""
    path = sweep.dir / "leaderboard.csv"
    try:
        rows = (
            row["trials"].split() for row in csv.DictReader(read_regular(path).decode("utf-8-sig").splitlines(True))
        )
        names = next(each for each in rows if winner in each and all(name.isalnum() for name in each))
    except (OSError, ValueError, KeyError, AttributeError, StopIteration, csv.Error) as error:
        raise InputError(f"{path} is missing or damaged. `mlrun resume {sweep.id}` writes it again.") from error
    return [winner, *(name for name in names if name != winner)]
