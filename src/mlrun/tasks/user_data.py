"""A `data` section that names the user's code. mlrun reads `num_workers`, `collate_fn` and `positive` itself."""

import dataclasses
import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from mlrun.config.schema import Target
from mlrun.config.user_code import instantiate, locate, seeded
from mlrun.data.dataset import SPLITS, DataRequest, Dataset
from mlrun.data.holdout import DataSettings
from mlrun.data.user_datasets import (
    EXTRAS,
    Collate,
    SampleSplit,
    from_users_code,
    is_pair,
    packs,
    splits_in,
    with_extras,
)
from mlrun.errors import InputError, users_code
from mlrun.settings import Range, SettingError, check
from mlrun.tasks.detection import is_datamodule

log = logging.getLogger(__name__)

_LOADING = ("num_workers", "collate_fn", "positive")


class UserData(NamedTuple):
    returned: Any
    source: str  # for messages
    workers: int = 0
    collates: Mapping[str, Collate] | None = None  # by split
    positive: str | None = None
    # Of a DataModule's training loader.
    batch_size: int | None = None
    shuffle: bool = True
    drop_last: bool = False
    again: Callable[[], "UserData"] | None = None  # calls the user's code anew

    @property
    def has_loaders(self) -> bool:
        """Whether it is a dict of splits, with a DataLoader or a stream among them."""
        return isinstance(self.returned, Mapping) and any(map(_is_loader_or_stream, self.returned.values()))

    def unwrapped(self) -> "UserData":
        """A DataModule as its loaders or, where those are plain, as their Datasets, which mlrun can resume at once."""
        if not is_datamodule(self.returned):
            return self
        from mlrun.tasks.datamodules import is_plain, is_shuffled, loaders_of

        with users_code(f"{self.source} cannot be set up"):
            loaders = seeded(lambda: loaders_of(self.returned), 0, "setup")
        train = loaders["train"]
        if not all(map(is_plain, loaders.values())):
            return self._replace(returned=loaders)
        if any(_packs(loader.dataset, loader.collate_fn) for loader in loaders.values()):
            return self._with_loaders_again()
        splits = {split: loader.dataset for split, loader in loaders.items()}
        return self._replace(
            returned=splits,
            workers=train.num_workers,
            collates={split: loader.collate_fn for split, loader in loaders.items()},
            batch_size=train.batch_size,
            shuffle=is_shuffled(train),
            drop_last=train.drop_last,
        )

    def collated_as_train(self) -> "UserData":
        return self._replace(collates=dict.fromkeys(SPLITS, self.collates["train"])) if self.collates else self

    def dataset(self, request: DataRequest) -> Dataset:
        with users_code(f"{self.source} cannot be read"):
            data = self._read(request)
        data = with_extras(data, self.source, **{name: self.returned[name] for name in EXTRAS if name in self.returned})
        if self.workers and not isinstance(data.splits["train"], SampleSplit):
            log.warning("data.num_workers only slows arrays that are in memory already.")
        if self.positive is None:
            return data
        return dataclasses.replace(data, positive=DataSettings(positive=self.positive).positive_class(data.classes))

    def _read(self, request: DataRequest) -> Dataset:
        given = self
        if not self.has_loaders:
            if not any(_packs(*split) for split in self._splits().values()):
                return from_users_code(self._without_extras(), request, self.source, self.collates)
            given = self._with_loaders_again()
        from mlrun.tasks.loaders.splits import loader_dataset

        return loader_dataset(
            given._splits(), lambda: self._with_loaders_again()._splits(), self.workers, request, self.source
        )

    def _splits(self) -> dict[str, tuple[Any, Collate | None]]:
        collates, splits = self.collates or {}, splits_in(self._without_extras(), self.source)
        return {name: (split, collates.get(name)) for name, split in splits.items()}

    def _without_extras(self) -> Any:
        if not isinstance(self.returned, Mapping):
            return self.returned
        return {name: each for name, each in self.returned.items() if name not in EXTRAS}

    def _with_loaders_again(self) -> "UserData":
        """Made anew, since a collate_fn that has been tried may keep what was left over."""
        assert self.again
        fresh = self.again()
        if not is_datamodule(fresh.returned):
            return fresh
        from mlrun.tasks.datamodules import loaders_of

        return fresh._replace(returned=seeded(lambda: loaders_of(fresh.returned), 0, "setup"))


def _is_loader_or_stream(split: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(split, data.DataLoader | data.IterableDataset)


def _packs(split: Any, collate: Collate | None) -> bool:
    """Only torch's DataLoader can batch such a split."""
    data = sys.modules.get("torch.utils.data")
    if data is None or collate in (None, data.default_collate) or is_pair(split) or not hasattr(split, "__len__"):
        return False
    return collate is not None and packs(split, collate)


def arguments_of(target: Target) -> dict[str, Any]:
    """The section without the keys that only mlrun reads."""
    return {name: value for name, value in target.keys.items() if name not in _LOADING or _takes(target, name)}


def call_data(target: Target, runtime: Mapping[str, Any]) -> UserData:
    keys = arguments_of(target)
    options = {name: value for name, value in target.keys.items() if name not in keys}
    # Not by the run's seed, which must not move the data.
    returned = seeded(lambda: instantiate(Target(keys), "data", runtime), 0, "data", imports=(target, "data"))
    positive = None if (label := options.pop("positive", None)) is None else str(label)
    data = UserData(returned, f"data: {target}", positive=positive, again=lambda: call_data(target, runtime))
    if is_datamodule(returned):
        if options:
            raise SettingError(
                f"data.{next(iter(options))}", f"is not an argument of {target}, which makes its own loaders."
            )
        return data
    workers = check(
        Annotated[int, Range(at_least=0, at_most=256)], target.keys.get("num_workers") or 0, "data.num_workers", {}
    )
    collate = _collate(options["collate_fn"], runtime) if options.get("collate_fn") else None
    if isinstance(returned, Mapping) and "collate_fn" in returned:
        if collate:
            raise InputError(f"data.collate_fn is set, and {target} returns one too. Keep one of them.")
        collate, returned = returned["collate_fn"], {name: returned[name] for name in returned if name != "collate_fn"}
    if collate is not None and not callable(collate):
        raise SettingError("data.collate_fn", f"must be a function of a list of samples, not {type(collate).__name__}.")
    splits = [returned[name] for name in returned if name not in EXTRAS] if isinstance(returned, Mapping) else []
    if (options or collate) and splits and all(hasattr(each, "batch_sampler") for each in splits):
        key = "collate_fn" if collate else next(iter(options))
        raise SettingError(f"data.{key}", f"does not act on the DataLoaders of {target}. Give it to them.")
    collates = dict.fromkeys(SPLITS, collate) if collate else None
    return data._replace(returned=returned, workers=workers, collates=collates)


def _takes(target: Target, name: str) -> bool:
    function = locate(str(target), "data._target_")
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    passes_on = inspect.isclass(function) and any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return name in parameters or (passes_on and name != "positive")


def _collate(given: Any, runtime: Mapping[str, Any]) -> Any:
    if isinstance(given, dict) and "_target_" in given:
        return instantiate(Target(given), "data.collate_fn", runtime, takes=1)
    return locate(given, "data.collate_fn") if isinstance(given, str) else given
