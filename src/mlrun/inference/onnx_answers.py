"""What follows the model, as ONNX nodes: calibration, the mean over members, and decisions. It mirrors heads.py."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlrun.inference.heads import Head
from mlrun.tasks.portable.onnx_graph import Builder


class Reader(NamedTuple):
    """Adds the nodes for one head. `like` is an output of the model, which shows how the head reads it."""

    b: Builder
    head: Head
    members: Sequence[tuple[Head, str]]  # each one's own head, and the name of its output
    like: np.ndarray

    def calibrated(self) -> str:
        """As Head.averaged."""
        b, head = self.b, self.head
        if head.logits(self.like) is None:
            mean = self._mean_estimate()
            if head.std is not None:
                mean = b("Div", b("Sub", mean, b.constant(head.mean)), b.constant(head.std))
        elif head.has_lone_logits(self.like):
            logs = self._mean_logs()
            mean = b("Sub", *(self._last(logs, place) for place in (1, 0)))
        else:
            return self._mean_logs()
        return b("Reshape", mean, b("Shape", self._own(*self.members[0])))

    def answers(self, threshold: float | None) -> dict[str, str]:
        """As Head.answers, with labels for class numbers."""
        b, head = self.b, self.head
        if head.logits(self.like) is not None:
            return self._decided(threshold)
        mean = self._mean_estimate()
        if not head.levels:
            fits = head.output_of(self.like)[0].size == np.prod(head.shape) and head.task != "classification"
            return {"prediction": self._shaped(mean, *head.shape) if fits else mean}
        found = self._shaped(mean, len(head.levels), *head.shape)
        asked = b.sizes([head.levels.index(level) for level in head.quantiles])
        return {"prediction": b("Gather", found, self._median, axis=1), "quantiles": b("Gather", found, asked, axis=1)}

    def _decided(self, threshold: float | None) -> dict[str, str]:
        b, head, logs = self.b, self.head, self._mean_logs()
        probabilities = b("Exp", logs)
        if threshold is not None and head.is_binary:
            positive = b.cast(self._last(probabilities, head.positive), "float64")
            reached = b("GreaterOrEqual", positive, b.constant(threshold, "float64"))
            decided = b.cast(reached if head.positive else b("Not", reached), "int64")
        elif len(self.members) == 1:
            decided = b("ArgMax", self._logits(*self.members[0]), axis=-1, keepdims=0)
        else:
            decided = b("ArgMax", b("Sub", logs, b.constant(head.calibration.get("shift", 0))), axis=-1, keepdims=0)
        if not head.classes:
            return {"prediction": decided, "probabilities": self._last(probabilities, 1)}
        labels = b.constant(head.classes, "int64" if isinstance(head.classes[0], int) else "object")
        return {"prediction": b("Gather", labels, decided), "probabilities": probabilities}

    def _own(self, head: Head, output: str) -> str:
        return output if head.outputs is None else self._sliced(output, head.outputs.start, head.outputs.stop)

    def _logits(self, head: Head, output: str) -> str:
        b, own = self.b, self._own(head, output)
        if not head.has_lone_logits(self.like):
            return self._sliced(own, 0, len(head.classes))
        lone = self._shaped(own, *head.shape, 1)
        return b("Concat", b("Sub", lone, lone), lone, axis=-1)

    def _mean_logs(self) -> str:
        """The logarithms of the members' mean calibrated probabilities."""
        b, logs = self.b, []
        for head, output in self.members:
            logits, fit = self._logits(head, output), head.calibration
            if fit:
                logits = b("Add", b("Mul", logits, b.constant(fit["scale"])), b.constant(fit["shift"]))
            logs.append(b("Unsqueeze", b("LogSoftmax", logits, axis=-1), b.sizes([0])))
        total = b("ReduceLogSumExp", b("Concat", *logs, axis=0), b.sizes([0]), keepdims=0)
        return b("Sub", total, b.constant(np.log(len(logs))))

    def _mean_estimate(self) -> str:
        b, estimates = self.b, []
        for head, output in self.members:
            found = self._quantiles(head, output) if head.levels else self._own(head, output)
            if head.std is not None:
                found = b("Add", b("Mul", found, b.constant(head.std)), b.constant(head.mean))
            estimates.append(found)
        return b("Mean", *estimates)

    def _quantiles(self, head: Head, output: str) -> str:
        b = self.b
        found = self._sorted(self._shaped(output, len(head.levels), int(np.prod(head.shape))))
        if not head.calibration:
            return found
        middle = b("Unsqueeze", b("Gather", found, self._median, axis=1), b.sizes([1]))
        stretched = b("Mul", b("Sub", found, middle), b.constant(head.calibration["stretch"]))
        return self._sorted(b("Sum", middle, stretched, b.constant(head.calibration["margin"])))

    @property
    def _median(self) -> str:
        return self.b.constant(self.head.levels.index(0.5), "int64")

    def _sorted(self, quantiles: str) -> str:
        name = self.b("TopK", quantiles, self.b.sizes([len(self.head.levels)]), axis=1, largest=0)
        self.b.nodes[-1].output.append(f"{name}_places")
        return name

    def _shaped(self, value: str, *shape: int) -> str:
        return self.b("Reshape", value, self.b.sizes([-1, *shape]))

    def _sliced(self, value: str, start: int, stop: int) -> str:
        return self.b("Slice", value, *(self.b.sizes([each]) for each in (start, stop, -1)))

    def _last(self, value: str, place: int) -> str:
        return self.b("Gather", value, self.b.constant(place, "int64"), axis=-1)
