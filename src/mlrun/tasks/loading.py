"""The data and the model that a config names, from which each kind builds its Task."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlrun.config.interpolation import refers_to
from mlrun.config.schema import Config, Target
from mlrun.data.dataset import DataRequest, Dataset
from mlrun.data.loader_splits import LoaderDataset
from mlrun.models.builtin import CNN, MLP, ResNet
from mlrun.nn.losses import IGNORE_INDEX
from mlrun.settings import SettingError
from mlrun.tasks.building import build_model
from mlrun.tasks.first_release import collates_as_train, counts_ignored_targets
from mlrun.tasks.shared import Shared
from mlrun.tasks.user_data import UserData, call_data
from mlrun.training.losses import FromModel

log = logging.getLogger(__name__)


def load_data(config: Config, runtime: Mapping[str, Any]) -> Dataset:
    user_data = call_data(config.data, runtime).unwrapped() if isinstance(config.data, Target) else None
    return read_data(config, user_data, _request(config, Path(runtime["run:dir"])))


class TaskParts:
    """A run that is not `fresh` has a checkpoint. The data and the model are built when they are first asked for."""

    def __init__(self, config: Config, folder: Path, fresh: bool, shared: Shared) -> None:
        self.config, self.fresh = config, fresh
        self.runtime: dict[str, Any] = {"run:dir": str(folder)}  # the values of `${run:...}` and `${data:...}`
        self.runs_alike = shared.runs
        section, self._begun, self._shared = config.data, None if fresh else folder, shared
        # Data that is told the run's folder is not shared with another run.
        self._origin = section, folder if isinstance(section, Target) and refers_to(section.keys, "run:") else None
        self.user_data: UserData | None = None  # called at once, since what it returns may decide the kind of task
        if isinstance(section, Target):
            self.user_data = shared.once(("call", self._origin), lambda: call_data(section, self.runtime))

    @functools.cached_property
    def unwrapped(self) -> UserData | None:
        """The user's data, with a DataModule as the Datasets behind its loaders."""
        return self._shared.once(("unwrap", self._origin), self.user_data.unwrapped) if self.user_data else None

    @functools.cached_property
    def data(self) -> Dataset:
        config, request, given = self.config, _request(self.config, self._begun), self.unwrapped
        as_train = bool(given and self._begun) and collates_as_train(config)
        given = given.collated_as_train() if given and as_train else given
        data = self._shared.once(("load", self._origin, request, as_train), lambda: read_data(config, given, request))
        if data.ignore_index is None and request.ignore_index not in (None, IGNORE_INDEX):
            log.warning("loss.ignore_index is %d, which no target is.", request.ignore_index)
        return data

    @functools.cached_property
    def config_with_loss(self) -> Config:
        """With the loss that `auto` stands for on this data, and the trainer's keys that `model=tabular` fills in."""
        config, loss = self.config, self.config.loss
        if not isinstance(config.model, Target) and config.model.name == "tabular":
            if isinstance(self.data, LoaderDataset):
                raise SettingError("model", "is tabular, which measures its rows first. Use a Dataset, or model=mlp.")
            splits = self.data.splits
            config = replace(config, trainer=config.trainer.sized_for_tabular(len(splits["train"]), "val" in splits))
        return config if isinstance(loss, Target) else replace(config, loss=loss.resolved(self.data))

    @functools.cached_property
    def model(self) -> Any:
        data, config = self.data, self.config_with_loss
        if data.preprocessing.get("kind") == "text" and isinstance(config.model, MLP | CNN | ResNet):
            raise SettingError("model", f"is {config.model.name}, which cannot predict text. Use model=gpt.")
        self.runtime |= data_values(config, data)
        return build_model(config, self.runtime, data)


def data_values(config: Config, data: Dataset) -> dict[str, Any]:
    """The values of `${data:...}`."""
    outputs = data.num_outputs if isinstance(config.loss, Target) else config.loss.num_outputs(data)
    return {"data:input_shape": data.input_shape, "data:num_outputs": outputs}


def _request(config: Config, begun: Path | None) -> DataRequest:
    """`begun` is the folder of a run that may have recorded its classes already."""
    loss = config.loss
    if isinstance(loss, Target):
        task, index = None, loss.keys.get("ignore_index", IGNORE_INDEX)
    else:
        task, index = loss.task, getattr(loss, "ignore_index", None)
    if begun and index == IGNORE_INDEX and counts_ignored_targets(begun):
        index = None
    return DataRequest(
        config.dtype, task, isinstance(loss, Target | FromModel), index if isinstance(index, int) else None
    )


def read_data(config: Config, user_data: UserData | None, request: DataRequest) -> Dataset:
    if user_data:
        return user_data.dataset(request)
    assert not isinstance(config.data, Target)
    return config.data.load(request)
