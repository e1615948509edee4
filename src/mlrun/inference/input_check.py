"""Calling out new arrays that lie far from the training inputs, as raw data does where the user's code scaled it."""

import logging
import math
from dataclasses import dataclass, field

import numpy as np

from mlrun.config.schema import Target
from mlrun.graph import Arrays
from mlrun.outputs.writing import score_text
from mlrun.tasks.saved_run import SavedRun

log = logging.getLogger(__name__)

# Each is a distance beyond the training range, in widths of that range, and the share of values that may lie so far.
# The range is that of a sample, so some honest values fall outside it.
_ALLOWED = ((0.0, 0.25), (1.0, 0.1), (30.0, 0.0))
_ENOUGH_ROWS = 20
# A spread below this share of training's is called out: the first for enough rows, the second even for one.
_NARROW, _TINY = 0.4, 0.02


@dataclass
class _Input:
    low: np.ndarray
    high: np.ndarray
    std: float
    sampled_rows: int
    rows: int = 0
    count: int = 0  # of each column's values
    beyond: np.ndarray = field(default_factory=lambda: np.zeros(()))  # by distance, then by column
    sums: np.ndarray = field(default_factory=lambda: np.zeros(2))  # of all values less `low[0]`, and of their squares
    least: np.ndarray = field(default_factory=lambda: np.array(np.inf))
    most: np.ndarray = field(default_factory=lambda: np.array(-np.inf))

    def add(self, array: np.ndarray) -> None:
        values = array.reshape(-1, len(self.low)).astype(np.float64)
        # A column that never varied, such as a rare flag, is measured by the range of the whole input.
        width = np.where(self.high > self.low, self.high - self.low, self.high.max() - self.low.min())
        distance = np.maximum(self.low - values, values - self.high)
        self.beyond = self.beyond + np.stack([(distance > widths * width).sum(0) for widths, _ in _ALLOWED])
        self.sums += (values - self.low[0]).sum(), np.square(values - self.low[0]).sum()
        self.least, self.most = np.minimum(self.least, values.min(0)), np.maximum(self.most, values.max(0))
        self.rows, self.count = self.rows + len(array), self.count + len(values)

    def finding(self, name: str) -> str | None:
        shares = np.array([share for _, share in _ALLOWED])
        # Of n sampled rows' range, a new value falls outside with a chance of 2 / (n + 1).
        shares[0] = shares[0] + 8 / (self.sampled_rows + 1) if self.rows >= _ENOUGH_ROWS else 1
        shares[1] = max(shares[1], 0.5) if min(self.rows, self.sampled_rows) < _ENOUGH_ROWS else shares[1]
        far = np.flatnonzero((self.beyond > shares[:, None] * self.count).any(0))
        if len(far):
            first = far[np.argmax(self.beyond[:, far].sum(0))]
            where = f"column {first} of {name}" if len(self.low) > 1 else name
            here, there = (
                f"{score_text(low[first])} to {score_text(high[first])}"
                for low, high in ((self.least, self.most), (self.low, self.high))
            )
            others = f", and {len(far)} columns in all are off" if len(far) > 1 else ""
            return f"{where} runs from {here}, where training's ran from {there}{others}"
        values = self.count * len(self.low)
        std = math.sqrt(max(0, self.sums[1] / values - (self.sums[0] / values) ** 2))
        if values >= _ENOUGH_ROWS and 0 < std < self.std * (_NARROW if self.rows >= _ENOUGH_ROWS else _TINY):
            return f"{name} has a standard deviation of {score_text(std)}, where training's had {score_text(self.std)}"
        return None


class InputCheck:
    def __init__(self, saved: SavedRun) -> None:
        self._saved = saved
        self._inputs = {
            name: _Input(np.array(each["low"]), np.array(each["high"]), each["std"], each["rows"])
            for name, each in saved.statistics.get("inputs", {}).items()
        }

    def add(self, x: Arrays) -> None:
        """Takes inputs as the model gets them."""
        for name, array in x.items():
            seen = self._inputs.get(name)
            if seen and array.size and (len(seen.low) == 1 or array.shape[1:] == seen.low.shape):
                seen.add(array)

    def warn(self, source: object) -> None:
        findings = [found for name, seen in self._inputs.items() if seen.rows and (found := seen.finding(name))]
        if not findings:
            return
        advice = "Check that they are in the same units and order."
        if isinstance(self._saved.config.data, Target):
            advice = f"mlrun does not apply what {self._saved.config.data} does to its data. Prepare these likewise."
        elif self._saved.data_kind == "standardise":
            advice = "Those figures are after mlrun's own scaling, so give unscaled pixels."
        log.warning("%s lies far from the training inputs: %s. %s", source, "; ".join(findings), advice)
