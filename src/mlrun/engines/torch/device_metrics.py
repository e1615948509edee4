"""Metrics over classes, worked out where the logits are, so that the host gets one number for each target."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.engines.torch.devices import to_tensor, wide
from mlrun.engines.torch.lowering import Tensors
from mlrun.nn.metrics import METRICS, Metric
from mlrun.training.scores import main_output


def _surprise(logits: Tensor, y: Tensor) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    targets = y.reshape(-1).clamp(0, logits.shape[-1] - 1)  # the host leaves out those that are ignored
    return functional.cross_entropy(wide(rows), targets, reduction="none").view_as(y)


# By the function that does the same on the host.
_ON_DEVICE: dict[object, Callable[[Tensor, Tensor], Tensor]] = {
    METRICS["accuracy"].each: lambda logits, y: logits.argmax(-1) == y,
    METRICS["perplexity"].each: _surprise,
}


def reduce_predictions(metrics: Sequence[Metric], batch: Microbatch, outputs: Tensors) -> Tensors:
    """The outputs with `each/<metric>` in the place of the predictions, unless some metric needs those."""
    rest = {name: each for name, each in outputs.items() if not name.startswith("prediction")}
    scored = [metric for metric in metrics if metric.each or not metric.of_loss]
    if not scored:
        return rest
    if "y" not in batch.arrays or any(metric.each not in _ON_DEVICE for metric in scored):
        return outputs
    logits, y = main_output(nest("prediction", outputs)), batch.arrays["y"]
    if y.dtype.kind != "i" or logits.shape[:-1] != y.shape or logits.shape[-1] == 1:
        return outputs  # which are no larger than the targets
    targets = to_tensor(y, logits.device)
    return rest | {f"each/{metric.name}": _ON_DEVICE[metric.each](logits.detach(), targets) for metric in scored}
