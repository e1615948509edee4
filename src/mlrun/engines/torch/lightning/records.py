"""The Lightning logger through which `self.log` reaches mlrun's metric log."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PREFIX = re.compile(r"(train|val|test)(?:ing|id|idation)?[/_](?=.)")
_TAKEN = ("step", "epoch", "split", "time")


def filed_as(name: str, stage: str) -> tuple[str, str]:
    """The split and the name within it: `val_loss`, `val/loss` and a `loss` logged in validation are all val/loss."""
    prefix = _PREFIX.match(name)
    split, rest = (prefix[1], name[prefix.end() :]) if prefix and prefix[1] in (stage, "val") else (stage, name)
    return split, f"{rest}_logged" if rest in _TAKEN else rest


class Records:
    """Holds what is logged until a step is over, so that each split has one record for it."""

    name, version = "mlrun", ""

    def __init__(self, lightning: Any, folder: Path) -> None:
        super().__init__()
        self._lightning, self._folder = lightning, folder
        self.trainer: Any = None
        self.pending: dict[str, dict[str, float]] = {}
        self.sources: dict[str, str] = {}  # from mlrun's name to the module's

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    log_dir = save_dir

    @functools.cached_property
    def _tensorboard(self) -> Any:
        return self._lightning.loggers.TensorBoardLogger(self._folder, name="", version="")

    @property
    def experiment(self) -> Any:
        """Modules written for Lightning's default logger call its SummaryWriter, for images and histograms."""
        return self._tensorboard.experiment

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        trainer = self.trainer
        if trainer.sanity_checking:
            return
        stage = "test" if trainer.testing else "val" if trainer.validating else "train"
        for name, value in metrics.items():
            if name != "epoch":
                split, filed = filed_as(name, stage)
                self.pending.setdefault(split, {})[filed] = float(value)
                self.sources[f"{split}/{filed}"] = name

    def log_hyperparams(self, *arguments: Any, **options: Any) -> None:
        """The run's config.yaml has them."""

    def finalize(self, status: str) -> None:
        if "_tensorboard" in vars(self):
            self._tensorboard.experiment.close()
