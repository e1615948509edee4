"""The Lightning logger through which `self.log` reaches mlrun's metric log."""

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


class _WriterOnDemand:
    """Lightning fetches every logger's `experiment` before it trains, and TensorBoard need not be installed."""

    def __init__(self, lightning: Any, folder: Path) -> None:
        self._lightning, self._folder = lightning, folder
        self._writer: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._writer is None:
            self._writer = self._lightning.loggers.TensorBoardLogger(self._folder, name="", version="").experiment
        return getattr(self._writer, name)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class RunLogger:
    """Holds what is logged until a step is over, so that each split has one record for it."""

    name, version = "mlrun", ""

    def __init__(self, lightning: Any, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        # Modules written for Lightning's default logger call its SummaryWriter, for images and histograms.
        self.experiment = _WriterOnDemand(lightning, folder)
        self.trainer: Any = None
        self.pending: dict[str, dict[str, float]] = {}
        self.sources: dict[str, str] = {}  # from mlrun's name to the module's

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    log_dir = save_dir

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
        self.experiment.close()
