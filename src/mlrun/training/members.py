"""Any loss, taken for each member of an ensemble."""

from collections.abc import Callable, Mapping
from typing import Any

from mlrun.autograd import Tensor
from mlrun.training.terms import Weighted, apply_loss


def mean_loss(loss: Callable[[Any, Any], Any], outputs: Tensor, y: Any) -> Any:
    """What `loss` returns, averaged over the first axis of `outputs`. It is called once, on all members' rows."""
    members, rows, _ = outputs.shape

    def repeated(targets: Tensor) -> Tensor:
        return targets.unsqueeze(0).broadcast_to(members, *targets.shape).flatten(0, 1)

    def averaged(value: Any) -> Any:
        has_rows = isinstance(value, Tensor) and value.shape[:1] == (members * rows,)
        return value.to_float().reshape(members, rows, *value.shape[1:]).mean(0) if has_rows else value

    return _mapped(averaged, apply_loss(loss, outputs.flatten(0, 1), None if y is None else _mapped(repeated, y)))


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _mapped(function, each) for name, each in value.items()}
    if isinstance(value, tuple):
        items = (_mapped(function, each) for each in value)
        return Weighted(*items) if isinstance(value, Weighted) else tuple(items)
    return function(value)
