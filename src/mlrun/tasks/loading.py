"""The data that a config names, read as its loss needs it."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlrun.config.interpolation import is_waiting, leaves
from mlrun.config.schema import Config, Target
from mlrun.data.dataset import DataRequest, Dataset
from mlrun.nn.losses import IGNORE_INDEX
from mlrun.tasks.shared import Shared
from mlrun.tasks.user_data import UserData, call_data
from mlrun.training.losses import FromModel

log = logging.getLogger(__name__)


def load_data(config: Config, known: Mapping[str, Any]) -> Dataset:
    own = call_data(config.data, known).unwrapped() if isinstance(config.data, Target) else None
    return _understand(config, own, _wanted(config, Path(known["run:dir"])))


class DataLoading:
    """Calls the user's data function at once, since what it returns may decide the kind of task."""

    def __init__(self, config: Config, folder: Path, fresh: bool, shared: Shared, known: Mapping[str, Any]) -> None:
        section = config.data
        self._config, self._begun, self._shared = config, None if fresh else folder, shared
        # Data that is told the run's folder is that run's own.
        self._origin = section, folder if isinstance(section, Target) and waits_for("run:", section) else None
        self.own: UserData | None = None
        if isinstance(section, Target):
            self.own = shared.once(("call", self._origin), lambda: call_data(section, known))

    def dataset(self) -> tuple[Dataset, UserData | None]:
        """The data, and the user's own with any DataModule unwrapped."""
        config, wanted = self._config, _wanted(self._config, self._begun)
        own = self._shared.once(("unwrap", self._origin), self.own.unwrapped) if self.own else None
        # A run that records no drop_last has read every split with the training loader's collate_fn.
        as_train = bool(own and self._begun) and config.trainer.drop_last is None
        own = own.collated_as_train() if own and as_train else own
        data = self._shared.once(("load", self._origin, wanted, as_train), lambda: _understand(config, own, wanted))
        if data.ignore_index is None and wanted.ignore_index not in (None, IGNORE_INDEX):
            log.warning("loss.ignore_index is %d, which no target is.", wanted.ignore_index)
        return data, own


def _wanted(config: Config, begun: Path | None) -> DataRequest:
    """`begun` is the folder of a run that may have recorded its classes already."""
    loss = config.loss
    if isinstance(loss, Target):
        task, index = None, loss.keys.get("ignore_index", IGNORE_INDEX)
    else:
        task, index = loss.task, getattr(loss, "ignore_index", None)
    if begun and index == IGNORE_INDEX and index in _recorded_classes(begun):
        index = None
    return DataRequest(
        config.dtype, task, isinstance(loss, Target | FromModel), index if isinstance(index, int) else None
    )


def _recorded_classes(folder: Path) -> list[Any]:
    try:
        return list(json.loads((folder / "data.json").read_bytes())["classes"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):  # a resume writes a damaged one again
        return []


def waits_for(resolver: str, section: Target) -> bool:
    return any(is_waiting(value) and resolver in value for _, value in leaves(section.keys))


def _understand(config: Config, own: UserData | None, wanted: DataRequest) -> Dataset:
    if own:
        return own.dataset(wanted)
    assert not isinstance(config.data, Target)
    return config.data.load(wanted)
