"""Finds how many items a torch loss averages over, by watching the calls that reduce it to one number."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
_MEANS = (
    *(torch.mean, Tensor.mean, functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss),
    *(
        functional.kl_div,
        functional.huber_loss,
        functional.binary_cross_entropy,
        functional.binary_cross_entropy_with_logits,
    ),
)
_SUMS = (torch.sum, Tensor.sum)
_DIVISIONS = (torch.div, torch.true_divide, Tensor.div, Tensor.__truediv__, Tensor.div_, Tensor.__itruediv__)
_CLAMPS = (torch.clamp, torch.clip, torch.clamp_min, Tensor.clamp, Tensor.clip, Tensor.clamp_min)
_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__)
_RECIPROCALS = (torch.reciprocal, Tensor.reciprocal, Tensor.__rtruediv__)
# Where a loss combines several numbers, the count of the highest kind stands for all.
_RECIPROCAL, _SUM, _MEAN, _RATIO, _LABELS = range(5)


class _Scalar(NamedTuple):
    tensor: Tensor
    kind: int
    count: Any  # a number or a tensor; None for a sum
    parts: tuple[Any, ...] = ()  # the count of every mean that went into it


class Counting(TorchFunctionMode):
    """Follows each 0-d tensor back to the mean that made it. Without `means`, only class losses are followed."""

    def __init__(self, means: bool) -> None:
        super().__init__()
        self._means = means
        self._scalars: list[_Scalar] = []
        self._clamped: list[tuple[Tensor, Tensor]] = []
        self.predicted: Tensor | None = None  # the targets of the largest class loss

    def count_of(self, loss: Any) -> Any:
        found = self._find(loss)
        return None if found is None or found.kind == _RECIPROCAL else found.count

    def parts_of(self, loss: Any) -> tuple[Any, ...]:
        found = self._find(loss)
        return () if found is None else found.parts

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _CLASS_LOSSES:
            self._class_loss(result, *args, **(kwargs or {}))
        elif func in _CLAMPS and not result.ndim and not result.requires_grad and args:
            self._clamped.append((result, args[0]))
        elif isinstance(result, Tensor) and not result.ndim and args and result.is_floating_point():
            self._follow(result, func, args, kwargs or {})
        return result

    def _class_loss(self, result: Tensor, input: Tensor, target: Tensor, weight: Any = None, **options: Any) -> None:
        if target.is_floating_point():  # probabilities, of which torch takes the plain mean
            count: Any = input.numel() // input.shape[min(1, input.ndim - 1)]
        else:
            kept = target != options["ignore_index"]
            count = kept.sum() if weight is None else (weight[target * kept] * kept).sum()
            if self.predicted is None or target.numel() > self.predicted.numel():
                self.predicted = target
        if not result.ndim:
            is_mean = options["reduction"] == "mean"
            self._scalars.append(_Scalar(result, _LABELS, count, (count,)) if is_mean else _Scalar(result, _SUM, None))

    def _follow(self, result: Tensor, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        sources = [found for each in args if (found := self._find(each)) is not None]
        first = args[0]
        if self._means and func in _DIVISIONS and sources and sources[0].tensor is first and sources[0].kind == _SUM:
            if not (isinstance(args[1], Tensor) and args[1].requires_grad):
                count = args[1]
                for clamped, before in self._clamped:  # a mean over nothing counts for nothing
                    count = before if clamped is args[1] else count
                self._scalars.append(_Scalar(result, _RATIO, count, (count,)))
        elif self._means and func in _PRODUCTS and (count := self._reciprocal_in(sources)) is not None:
            self._scalars.append(_Scalar(result, _RATIO, count, (count,)))
        elif func in _RECIPROCALS and not first.requires_grad and (len(args) == 1 or args[1] == 1):
            self._scalars.append(_Scalar(result, _RECIPROCAL, first))
        elif sources:
            best = max(sources, key=lambda source: source.kind)
            parts = tuple(part for source in sources for part in source.parts)
            self._scalars.append(_Scalar(result, best.kind, best.count, parts))
        elif func in _SUMS or (func in _MEANS and kwargs.get("reduction") == "sum"):
            self._scalars.append(_Scalar(result, _SUM, None))
        elif self._means and func in (torch.nanmean, Tensor.nanmean):
            count = (~first.isnan()).sum()
            self._scalars.append(_Scalar(result, _RATIO, count, (count,)))
        elif self._means and func in _MEANS:
            self._scalars.append(_Scalar(result, _MEAN, first.numel(), (first.numel(),)))

    def _reciprocal_in(self, factors: list[_Scalar]) -> Any:
        """The n of `sum * (1 / n)`."""
        kinds = {factor.kind: factor for factor in factors}
        return kinds[_RECIPROCAL].count if kinds.keys() == {_SUM, _RECIPROCAL} else None

    def _find(self, value: Any) -> _Scalar | None:
        if isinstance(value, Tensor) and not value.ndim:
            for scalar in reversed(self._scalars):
                if scalar.tensor is value:
                    return scalar
        return None
