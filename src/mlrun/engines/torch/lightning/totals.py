"""What an epoch has added up so far, which Lightning's checkpoint leaves out. A scheduler may be watching it."""

from collections.abc import Iterator
from typing import Any

import torch
from torchmetrics import Metric


def metric_states(module: torch.nn.Module) -> dict[str, Any]:
    """Of the torchmetrics that have been updated since their last reset."""
    states = {}
    for path, metric in _metrics(module):
        state = metric.metric_state
        parts = [part for value in state.values() for part in (value if isinstance(value, list) else [value])]
        if metric.update_called and all(map(torch.is_tensor, parts)):
            states[path] = metric.update_count, _moved(state, torch.device("cpu"))
    return states


def restore_metrics(module: torch.nn.Module, states: dict[str, Any]) -> None:
    for path, metric in _metrics(module):
        if path in states:
            metric._update_count, state = states[path]
            for name, value in _moved(state, metric.device).items():
                setattr(metric, name, value)


def _metrics(module: torch.nn.Module) -> Iterator[tuple[str, Metric]]:
    return ((path, each) for path, each in module.named_modules() if isinstance(each, Metric))


def _moved(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    def move(value: Any) -> Any:
        return list(map(move, value)) if isinstance(value, list) else value.detach().to(device, copy=True)

    return {name: move(value) for name, value in state.items()}


def logged_sums(trainer: Any) -> dict[str, Any]:
    """Of the values logged with `on_epoch=True`."""
    return {key: _moved(entry.metric_state, torch.device("cpu")) for key, entry in _entries(trainer).items()}


def add_logged_sums(trainer: Any, sums: dict[str, Any]) -> None:
    """Takes from `sums` those that have been logged again, since only then has Lightning a place for them."""
    for key, entry in _entries(trainer).items():
        for name, earlier in _moved(sums.pop(key, {}), entry.value.device).items():
            extreme = entry.meta.is_max_reduction or entry.meta.is_min_reduction
            setattr(entry, name, (entry.meta.reduce_fx if extreme else torch.add)(earlier, getattr(entry, name)))


def _entries(trainer: Any) -> dict[str, Any]:
    results = trainer.fit_loop.epoch_loop._results
    return {key: each for key, each in results.items() if each.is_tensor and each.meta.on_epoch and not each.has_reset}
