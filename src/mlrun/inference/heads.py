"""How a model's outputs answer its targets. There is one head, or one for each target where their kinds are mixed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mlrun.data.parts import Part, output_parts
from mlrun.experiment.calibrating import PRIOR
from mlrun.nn.metrics import log_probabilities
from mlrun.tasks.saved_run import SavedRun
from mlrun.training.calibration import (
    Calibration,
    as_logits,
    calibrated_logits,
    calibrated_quantiles,
    has_lone_logits,
)
from mlrun.training.losses import levels_of

log = logging.getLogger(__name__)


class Answers(NamedTuple):
    values: np.ndarray  # class numbers where there are classes
    probabilities: np.ndarray | None = None  # the last axis is the class, or the yes-or-no label
    quantiles: np.ndarray | None = None  # the second axis is the level


@dataclass(frozen=True, kw_only=True)
class Head:
    task: str | None
    names: Sequence[str]  # of a table's target columns
    shape: tuple[int, ...]  # of one row's targets
    classes: tuple[Any, ...] = ()  # none with classification means that each target is a yes or no
    positive: int = 1
    mean: Any = None  # with `std`, what turns a scaled quantity into the user's units
    std: Any = None
    quantiles: tuple[float, ...] = ()  # those that the user asked for
    levels: tuple[float, ...] = ()  # those that the model gives
    calibration: Calibration = field(default_factory=dict)
    labels_tokens: bool = False  # a language model, or another that learns a label for each token by its own loss
    # Of mixed targets: this head's columns of the output, and its column of y.
    outputs: slice | None = None
    target: int | None = None

    @property
    def is_binary(self) -> bool:
        return self.task == "classification" and len(self.classes) in (0, 2)

    def output_of(self, output: np.ndarray) -> np.ndarray:
        return output if self.outputs is None else output[:, self.outputs]

    def targets_of(self, y: np.ndarray) -> np.ndarray:
        return y if self.target is None else y[:, self.target]

    def logits(self, output: np.ndarray) -> np.ndarray | None:
        """Before calibration, with a last axis of classes, or of no and yes. None unless the output is read so."""
        own = self.output_of(output)
        return as_logits(own, self.shape, len(self.classes)) if self.task == "classification" else None

    def has_lone_logits(self, output: np.ndarray) -> bool:
        return has_lone_logits(self.output_of(output), self.shape, len(self.classes))

    def decoded(self, scaled: np.ndarray) -> np.ndarray:
        return scaled if self.std is None else scaled.astype(np.float64) * np.array(self.std) + np.array(self.mean)

    def encoded(self, values: np.ndarray) -> np.ndarray:
        return values if self.std is None else (values - np.array(self.mean)) / np.array(self.std)

    def answers(self, output: np.ndarray, threshold: float | None = None) -> Answers:
        own, rows = self.output_of(output), len(output)
        if (logits := self.logits(output)) is not None:
            return self._decided(logits, own.dtype, threshold)
        if self.levels:
            found = self._estimate(output).reshape(rows, len(self.levels), *self.shape)
            asked = [self.levels.index(level) for level in self.quantiles]
            return Answers(found[:, self.levels.index(0.5)], None, found[:, asked])
        if self.labels_tokens and own.ndim == 3 and own.shape[-1] > 1:
            return Answers(own.argmax(-1))
        elementwise = self.task != "classification" and own.size == rows * np.prod(self.shape)
        return Answers(self.decoded(own.reshape(rows, *self.shape) if elementwise else own))

    def labelled(self, answers: Answers) -> np.ndarray:
        named = self.classes and answers.probabilities is not None
        return np.array(self.classes)[answers.values] if named else answers.values

    def _decided(self, logits: np.ndarray, dtype: np.dtype, threshold: float | None) -> Answers:
        """Without a threshold, class weights still tip the decision as they were meant to, as in the metrics."""
        probabilities = np.exp(log_probabilities(calibrated_logits(logits, self.calibration))).astype(dtype)
        decided = logits.argmax(-1)
        if threshold is not None and self.is_binary:
            reached = probabilities[..., self.positive].astype(np.float64) >= threshold
            decided = np.where(reached, self.positive, 1 - self.positive)
        return Answers(decided, probabilities if self.classes else probabilities[..., 1])

    def _estimate(self, output: np.ndarray) -> np.ndarray:
        """The calibrated quantities or quantiles, in the user's units."""
        own = self.output_of(output)
        return self.decoded(calibrated_quantiles(own, self.levels, self.calibration) if self.levels else own)

    def averaged(self, members: Sequence[tuple["Head", np.ndarray]], shift: Any = 0.0) -> np.ndarray:
        """This head's part of an output that stands for the mean of the members' calibrated answers.

        Probabilities are averaged, and come back as their logarithms plus `shift`.
        """
        like = self.output_of(members[0][1])
        if self.logits(members[0][1]) is None:
            mean = np.array([head._estimate(output) for head, output in members], np.float64).mean(0)
            return self.encoded(mean).reshape(like.shape)
        found = [(head.logits(output), head.calibration) for head, output in members]
        logs = [log_probabilities(calibrated_logits(logits, fit)) for logits, fit in found if logits is not None]
        mean = np.logaddexp.reduce(logs) - np.log(len(logs)) + shift
        return np.diff(mean).reshape(like.shape) if self.has_lone_logits(members[0][1]) else mean


def heads_of(saved: SavedRun) -> list[Head]:
    target, described, loss = saved.preprocessing.get("target", {}), saved.described, saved.config.loss
    if "parts" in target:
        parts = zip(target["parts"], output_parts(saved.dataset(), 0), strict=True)
        return [_mixed_head(place, each, part) for place, (each, part) in enumerate(parts)]
    head = Head(
        task=described["task"],
        names=target.get("names", ()),
        shape=tuple(described["arrays"].get("y", {}).get("shape", ())),
        classes=saved.classes,
        positive=described.get("positive", 1),
        mean=target.get("mean"),
        std=target.get("std"),
        quantiles=tuple(sorted(getattr(loss, "quantiles", ()))),
        levels=levels_of(loss),
        calibration=calibration_of(saved),
        labels_tokens=described["task"] is None and _has_token_labels(described["arrays"]),
    )
    return [head]


def _has_token_labels(arrays: dict[str, Any]) -> bool:
    """Whether both an input and the targets are sequences of whole numbers. transformers calls the targets `labels`."""
    sequences = {name for name, spec in arrays.items() if spec["dtype"] == "int64" and len(spec["shape"]) == 1}
    return 0 < len(sequences & {"y", "x/labels"}) < len(sequences)


def _mixed_head(place: int, target: dict[str, Any], part: Part) -> Head:
    known = {key: target[key] for key in ("positive", "mean", "std") if key in target}
    return Head(names=[target["name"]], shape=(), target=place, **part._asdict(), **known)


def calibration_of(saved: SavedRun) -> Calibration:
    recorded = saved.run.record.calibration
    return recorded.get(str(saved.checkpoint.step)) or recorded.get(PRIOR, {})


def warn_if_uncalibrated(saved: SavedRun) -> None:
    if calibration_of(saved):
        return
    if len(levels_of(saved.config.loss)) > 1:
        cause = "has not completed" if saved.described.get("rows", {}).get("val") else "has no validation rows"
        log.warning("%s %s, so its quantiles are not calibrated, and may lie too close together.", saved.run.id, cause)
    elif getattr(saved.config.loss, "class_weights", None):
        message = "An earlier release trained %s, so its probabilities follow its class weights. Train it again for "
        log.warning(message + "calibrated ones.", saved.run.id)
