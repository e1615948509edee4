"""The loaders of a LightningDataModule, for a model that mlrun feeds itself."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from mlrun.data.dataset import SPLITS
from mlrun.engines.torch.trainer import package_of
from mlrun.errors import InputError


def defines(instance: Any, hook: str) -> bool:
    """Whether the user's class has a hook of its own, rather than Lightning's placeholder."""
    home = getattr(getattr(instance, hook, None), "__module__", None) or ""
    return (hasattr(instance, hook) and not home.startswith(f"{package_of(instance)}.core.")) or hook in vars(instance)


def loaders_of(datamodule: Any) -> dict[str, DataLoader[Any]]:
    """By split."""
    datamodule.prepare_data()
    datamodule.setup("fit")
    if defines(datamodule, "test_dataloader"):
        datamodule.setup("test")
    hooks = {split: f"{split}_dataloader" for split in SPLITS}
    loaders = {
        split: getattr(datamodule, hook)()
        for split, hook in hooks.items()
        if split == "train" or defines(datamodule, hook)
    }
    for split, loader in loaders.items():
        if not isinstance(loader, DataLoader):
            raise InputError(f"data: {hooks[split]} must give one DataLoader. Several need a LightningModule.")
    return loaders


def is_shuffled(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.sampler, RandomSampler)


def is_plain(loader: DataLoader[Any]) -> bool:
    """Whether it takes each row once, in batches of one size, so that mlrun can pick the rows in its place."""
    if isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
        return False
    sampler: Any = loader.sampler
    plain = type(sampler) in (RandomSampler, SequentialSampler) and not getattr(sampler, "replacement", False)
    return plain and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
