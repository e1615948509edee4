"""A `data` section that names the user's code. mlrun reads `num_workers`, `collate_fn` and `positive` itself."""

import dataclasses
import inspect
import logging
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from mlrun.config.schema import Target
from mlrun.config.user_code import instantiate, locate, seeded
from mlrun.data.dataset import SPLITS, DataRequest, Dataset
from mlrun.data.holdout import DataSettings
from mlrun.data.user_datasets import Collate, SampleSplit, from_users_code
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

    def unwrapped(self) -> "UserData":
        """A DataModule as the Datasets behind its loaders, which mlrun samples itself so that a resume is exact."""
        if not is_datamodule(self.returned):
            return self
        from mlrun.tasks.datamodules import is_shuffled, loaders_of

        with users_code(f"{self.source} cannot be set up"):
            loaders = seeded(lambda: loaders_of(self.returned), 0, "setup")
        train = loaders["train"]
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
            data = from_users_code(self.returned, request, self.source, self.collates)
        if self.workers and not isinstance(data.splits["train"], SampleSplit):
            log.warning("data.num_workers only slows arrays that are in memory already.")
        if self.positive is None:
            return data
        return dataclasses.replace(data, positive=DataSettings(positive=self.positive).positive_class(data.classes))


def arguments_of(target: Target) -> dict[str, Any]:
    """The section without the keys that only mlrun reads."""
    return {name: value for name, value in target.keys.items() if name not in _LOADING or _takes(target, name)}


def call_data(target: Target, runtime: Mapping[str, Any]) -> UserData:
    keys = arguments_of(target)
    options = {name: value for name, value in target.keys.items() if name not in keys}
    # Not by the run's seed, which must not move the data.
    returned = seeded(lambda: instantiate(Target(keys), "data", runtime), 0, "data", imports=(target, "data"))
    positive = None if options.get("positive") is None else str(options["positive"])
    options.pop("positive", None)
    if is_datamodule(returned):
        if options:
            raise SettingError(
                f"data.{next(iter(options))}", f"is not an argument of {target}, which makes its own loaders."
            )
        return UserData(returned, f"data: {target}", positive=positive)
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
    return UserData(returned, f"data: {target}", workers, dict.fromkeys(SPLITS, collate) if collate else None, positive)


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
