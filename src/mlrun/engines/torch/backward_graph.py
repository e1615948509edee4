"""Looks into the graph that torch's autograd has recorded behind a loss."""

from collections.abc import Iterator
from typing import Any

import torch


def nodes_of(loss: torch.Tensor) -> Iterator[Any]:
    """A parameter's node is one that has a `variable`."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def mute(loss: torch.Tensor) -> None:
    """Makes its backward pass give zeros. Detaching would give no gradient, and optimizers skip such a parameter."""
    for node in nodes_of(loss):
        if not hasattr(node, "variable"):
            _mute_once(node)


def _mute_once(node: Any) -> None:
    """A node may serve later passes too, as that of a view of a weight does if the model keeps it."""

    def zeros(grads: Any, _: Any) -> tuple[torch.Tensor | None, ...]:
        handle.remove()
        return tuple(each if each is None else _zeroed(each) for each in grads)

    handle = node.register_hook(zeros)


def _zeroed(grad: torch.Tensor) -> torch.Tensor:
    """A sparse gradient keeps its rows, which are those that a sparse optimizer updates."""
    return grad * 0 if grad.is_sparse else torch.zeros_like(grad)
