"""Where a LightningModule's run stands, which Lightning's own checkpoint does not say exactly."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Position:
    epoch: int = 0  # finished ones
    batch: int = 0  # finished ones, in this epoch
    batches: int = 0  # in all epochs
    global_step: int = 0
    steps_per_epoch: int | None = None
    window: list[Any] = field(default_factory=list)  # the losses since the last training record
    # Set if the last batch is still to be followed by its validation: the Trainer's and the Bridge's state then.
    owed: dict[str, Any] | None = None
    # Only in checkpoints that have no part for each rank.
    metrics: dict[str, float] = field(default_factory=dict)
    torchmetrics: dict[str, Any] = field(default_factory=dict)
    sums: dict[str, Any] = field(default_factory=dict)

    @property
    def place(self) -> tuple[int, int]:
        """The epoch and batch at which the Trainer goes on. An epoch's last validation is a part of that epoch."""
        return (self.owed["epoch"], self.owed["batch"]) if self.owed else (self.epoch, self.batch)
