"""From what a loss returns to a sum and a count for each row, which add up however a batch is cut.

The arithmetic here works on mlrun's Tensors and on torch's alike.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlrun.training.scores import main_output

RESERVED = ("step", "epoch", "split", "time", "lr")
COUNT = "loss_count"


class Weighted(NamedTuple):
    """A loss whose mean is the sum of `losses` over the sum of `counts`. Each has a value for every target."""

    losses: Any
    counts: Any


@dataclass(frozen=True)
class Reducer:
    tensor_type: type
    dtype: Any
    where: Callable[[Any, Any, Any], Any]
    ignore_index: int | None = None

    def outputs(self, returned: Any, inputs: Mapping[str, Any], observed: Any = None) -> dict[str, Any]:
        """`term/<name>`, and `count` unless each row counts once. `observed` is what a mean was seen to divide by."""
        zeros = inputs["weight"] * 0
        rows = len(zeros)
        if isinstance(returned, Weighted):
            sums, count = {"loss": _by_row(returned.losses)}, _by_row(returned.counts)
        else:
            terms = dict(named_terms(returned))
            count = terms.pop(COUNT, None)
            terms = {name: self._checked(name, value, rows) for name, value in terms.items()}
            if "w" in inputs and not terms["loss"].ndim:
                raise ValueError(
                    "the data has sample weights, which cannot act on one mean. Return a loss for each row "
                    '(reduction="none"), or remove the weights.'
                )
            if count is None:
                count = self._count(terms["loss"], inputs, observed)
            counts = None if count is None else self._spread(count, zeros)
            count = None if counts is None else _by_row(counts)
            sums = {name: self._sum(value, counts, count, rows) for name, value in terms.items()}
        if "w" in inputs:
            sums = {name: each * inputs["w"] for name, each in sums.items()}
            count = inputs["w"] if count is None else count * inputs["w"]
        return {f"term/{name}": each for name, each in sums.items()} | ({} if count is None else {"count": count})

    def _checked(self, name: str, value: Any, rows: int) -> Any:
        if not isinstance(value, self.tensor_type):
            library = self.tensor_type.__module__.partition(".")[0]
            raise TypeError(f"'{name}' must be a Tensor of {library}, not {type(value).__name__}")
        tensor: Any = value
        if tensor.ndim and tensor.shape[0] != rows:
            raise ValueError(
                f"'{name}' has shape {tuple(tensor.shape)}. It must be one mean, or have a row for each of the "
                f"{rows} examples."
            )
        return tensor.to(self.dtype)

    def _count(self, loss: Any, inputs: Mapping[str, Any], observed: Any) -> Any:
        labels = inputs.get("y", inputs.get("x/labels"))
        if labels is None or self.ignore_index is None or "int" not in str(labels.dtype):
            labels = None
        if loss.ndim:
            return labels != self.ignore_index if labels is not None and labels.shape == loss.shape else None
        if observed is not None:
            return observed
        return len(inputs["weight"]) if labels is None else (labels != self.ignore_index).sum()

    def _spread(self, count: Any, zeros: Any) -> Any:
        """With a first axis of rows."""
        tensor: Any = count
        if not isinstance(count, self.tensor_type):
            return zeros + float(count) / len(zeros)
        if tensor.ndim and tensor.shape[0] != len(zeros):
            raise ValueError(f"{COUNT} must be one number, or one for each row, but has shape {tuple(tensor.shape)}")
        tensor = tensor.detach().to(self.dtype)
        return tensor if tensor.ndim else zeros + tensor / len(zeros)

    def _sum(self, value: Any, counts: Any, count: Any, rows: int) -> Any:
        if counts is None or value.shape != counts.shape:
            means = value.reshape(rows, -1).mean(1) if value.ndim > 1 else value.broadcast_to((rows,))
            value, counts = means, count
        # Not a plain product, since a mean over nothing is NaN.
        return value if counts is None else _by_row(self.where(counts > 0, value, 0) * counts)


def objective(outputs: Mapping[str, Any], weight: Any) -> dict[str, Any]:
    """What training differentiates, and what the summed gradients are then divided by."""
    total = {"objective": (outputs["term/loss"] * weight).sum()}
    return total | ({"divisor": (outputs["count"] * weight).sum()} if "count" in outputs else {})


def is_plain_mean(returned: Any) -> bool:
    """Whether the loss is one number that does not say what it averages over."""
    if isinstance(returned, Weighted):
        return False
    terms = named_terms(returned)
    return COUNT not in terms and not terms["loss"].ndim


def _by_row(values: Any) -> Any:
    return values.reshape(values.shape[0], math.prod(values.shape[1:])).sum(1) if values.ndim > 1 else values


def is_column_against_vector(output: Any, y: Any) -> bool:
    """Shapes (n, 1) and (n,), which arithmetic broadcasts to every pair of rows."""
    rows: Any = getattr(y, "shape", ())
    return len(rows) == 1 and rows[0] > 1 and tuple(getattr(main_output(output), "shape", ())) == (rows[0], 1)


def apply_loss(loss: Callable[[Any, Any], Any], output: Any, y: Any) -> Any:
    returned = loss(output, y)
    if isinstance(returned, Weighted) or not is_column_against_vector(output, y):
        return returned
    for name, value in named_terms(returned).items():
        if tuple(getattr(value, "shape", ())) == (len(y), len(y)):
            raise paired_rows(name, len(y))
    return returned


def paired_rows(name: str, rows: int) -> ValueError:
    return ValueError(
        f"'{name}' pairs every row's output with every row's target, since the output has shape ({rows}, 1) and y "
        f"has ({rows},). Use output[:, 0]."
    )


def named_terms(returned: Any) -> Mapping[str, Any]:
    """What a loss returned, by name. `loss` is minimised and the rest are logged."""
    terms = returned if isinstance(returned, Mapping) else {"loss": getattr(returned, "loss", returned)}
    if "loss" not in terms:
        raise ValueError(f"the loss returned {list(terms)}, and needs one named 'loss' to minimise")
    for name in terms:
        if name in RESERVED or not isinstance(name, str) or "/" in name:
            raise ValueError(f"a loss term cannot be named {name!r}: the metric log uses {RESERVED} and '/' itself")
    return {"loss": terms["loss"], **terms, **_stated_count(returned)}


def split_own_loss(returned: Any) -> tuple[Any, Any]:
    """The loss terms and the predictions in what a model returns when it computes its own loss."""
    if isinstance(returned, tuple | list) and not hasattr(returned, "loss"):
        return returned[-1], returned[0] if len(returned) == 2 else tuple(returned[:-1])
    if isinstance(returned, Mapping):
        terms = {
            name: value for name, value in returned.items() if name in ("loss", COUNT) or getattr(value, "ndim", 1) == 0
        }
        return terms | _stated_count(returned), {name: value for name, value in returned.items() if name not in terms}
    if hasattr(returned, "loss"):
        return {"loss": returned.loss, **_stated_count(returned)}, getattr(returned, "logits", None)
    return returned, None


def _stated_count(returned: Any) -> dict[str, Any]:
    count = getattr(returned, COUNT, None)
    return {} if count is None else {COUNT: count}
