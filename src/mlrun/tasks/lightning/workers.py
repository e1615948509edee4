"""Loader workers that a run can stop and resume with."""

from typing import Any

from torch.utils.data import DataLoader

from mlrun.tasks.loaders.workers import tie_workers


class KeepingWorkers:
    """A strategy whose loaders' workers last one epoch, and heed TERM only from their owner."""

    def process_dataloader(self, loader: Any) -> Any:
        if isinstance(loader, DataLoader) and loader.num_workers:
            # Workers that stay carry their generators from epoch to epoch, where no checkpoint can reach them.
            vars(loader)["persistent_workers"] = False
            tie_workers(loader)
        return loader
