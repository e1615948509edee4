"""What `self.log` has added up so far in an epoch. Lightning's checkpoint leaves it out; a scheduler may watch it."""

import sys
from typing import Any

import torch
from lightning_utilities import apply_to_collection

_SUMS = ("value", "cumulated_batch_size", "_forward_cache", "_update_count", "_defaults", "has_reset")


def moved(values: Any, device: torch.device | str) -> Any:
    """A copy."""
    return apply_to_collection(values, torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True))


def logged_values(trainer: Any) -> dict[str, Any]:
    """A logged torchmetric is given by its path. Its own state is among the module's attributes."""
    paths = {id(module): path for path, module in trainer.lightning_module.named_modules()}
    saved = {}
    for key, entry in _results(trainer).items():
        meta, path = entry.meta, paths.get(id(entry.value))
        if meta.sync.group is None and (entry.is_tensor or path):
            sums = {name: getattr(entry, name) for name in _SUMS[bool(path) :] if hasattr(entry, name)}
            arguments = vars(meta) | {"reduce_fx": meta.reduce_fx.__name__, "_sync": None}
            saved[key] = [arguments, [meta.sync.should, meta.sync.rank_zero_only], path, moved(sums, "cpu")]
    return saved


def restore_logged_values(trainer: Any, saved: dict[str, Any], device: torch.device) -> None:
    results = _results(trainer)
    home: Any = sys.modules[type(results).__module__]
    results.clear()
    for key, (arguments, (synced, rank_zero_only), path, sums) in saved.items():
        meta = home._Metadata(**arguments)
        meta.sync = home._Sync(trainer.strategy.reduce, synced and trainer.world_size > 1, rank_zero_only)
        entry = results[key] = home._ResultMetric(meta, path is None)
        vars(entry).update(moved(sums, device))
        if path:
            entry.value = trainer.lightning_module.get_submodule(path)


def restore_metrics(module: torch.nn.Module, states: dict[str, Any]) -> None:
    """From a Position's `torchmetrics`."""
    for path, (count, state) in states.items():
        metric: Any = module.get_submodule(path)
        vars(metric).update(moved(state, metric.device), _update_count=count)


def add_logged_sums(trainer: Any, sums: dict[str, Any]) -> None:
    """Takes from a Position's `sums` those that have been logged again, since only then is there a place for them."""
    for key, entry in _results(trainer).items():
        if key in sums:
            for name, earlier in moved(sums.pop(key), entry.value.device).items():
                extreme = entry.meta.is_max_reduction or entry.meta.is_min_reduction
                setattr(entry, name, (entry.meta.reduce_fx if extreme else torch.add)(earlier, getattr(entry, name)))


def _results(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop._results
