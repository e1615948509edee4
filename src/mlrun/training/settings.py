"""The `trainer` section."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from mlrun.settings import Count, Fraction, Index, Positive, Range, SettingError

LIGHTNING_KEYS = {
    "max_epochs": "trainer.epochs",
    "accumulate_grad_batches": "trainer.batch_size for the whole batch and trainer.microbatch_size for its parts",
    "gradient_clip_val": "trainer.clip_norm or trainer.clip_value",
    "gradient_clip_algorithm": "trainer.clip_norm or trainer.clip_value",
    "log_every_n_steps": "trainer.log_every_steps",
    "check_val_every_n_epoch": "trainer.validate_every_epochs",
    "val_check_interval": "trainer.validate_every_steps",
    "limit_val_batches": "trainer.max_val_batches",
    "default_root_dir": "runs_dir",
    "fast_dev_run": "--dry-run",
    "patience": "trainer.early_stop_patience",
    "lr": "optimizer.lr",
}
_ELSEWHERE = {
    **{name: f"engine.{name}" for name in ("accelerator", "devices", "num_nodes", "precision", "callbacks")},
    **{
        name: f"engine.trainer_args.{name}"
        for name in ("benchmark", "detect_anomaly", "profiler", "limit_train_batches")
    },
    "deterministic": "engine.deterministic",
    "strategy": "engine.devices and engine.num_nodes",
    "gpus": "engine.devices",
    "logger": "trackers",
    "num_workers": "data.num_workers",
}


class _Sizes(NamedTuple):
    """The defaults of `model=tabular` for up to `rows` training rows. Steps are coarse, so that folds get the same."""

    rows: float
    batch_size: int
    epochs: int  # at most
    patience: int  # epochs without a new best
    validate_every: int  # epochs
    averaged: int  # steps


_TABULAR = (
    _Sizes(400, 64, 100, 40, 4, 40),
    _Sizes(1_500, 128, 100, 30, 2, 50),
    _Sizes(10_000, 128, 100, 16, 1, 80),
    _Sizes(100_000, 256, 60, 8, 1, 200),
    _Sizes(math.inf, 1_024, 40, 4, 1, 400),
)


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    hints: ClassVar = {theirs: f"Use {ours}." for theirs, ours in (LIGHTNING_KEYS | _ELSEWHERE).items()}

    epochs: Count | None = None
    """Passes over the training rows. Without this or `max_steps`: 50 under 2,000 rows, 20 under 20,000, and else 10.
    `model=tabular` has its own defaults."""
    max_steps: Count | None = None
    """Updates to take. The run ends at this or at `epochs`, whichever comes first."""
    batch_size: Annotated[int, Range(at_least=1, at_most=2**24)] | None = None
    """Examples in one update, over all devices. By default 32 under 2,000 rows, 64 under 20,000, and else 128."""
    microbatch_size: Count | None = None
    """Examples in one forward pass; by default, an equal share of the batch for each device. It changes no number,
    except where rows affect one another, as under BatchNorm."""
    shuffle: bool | None = None
    """Takes the rows in a new order each epoch. By default true, or as a DataModule's training loader does."""
    drop_last: bool | None = None
    """Leaves out an epoch's last batch if it is short. By default false, or as a DataModule's training loader does."""
    log_every_steps: Count | None = None
    """By default 50. The end of an epoch and each validation are always logged."""
    checkpoint_every_steps: Count | None = None
    """Saves this often, besides at each validation and every five minutes."""
    keep_checkpoints: Count = 1
    """Earlier checkpoints to keep beside `last` and `best`."""
    validate_every_epochs: Count | None = None
    """By default 1. The last step is always validated."""
    validate_every_steps: Count | None = None
    """In the place of `validate_every_epochs`."""
    max_val_batches: Count | None = None
    """Scores only this many batches' worth of rows, spread over the split."""
    monitor: str | None = None
    """The score that chooses the best checkpoint, ranks a sweep, and drives early stopping and `plateau`. By default
    `val/loss`. NaN is never best. Without a validation split, the last checkpoint is the best."""
    mode: Literal["min", "max"] | None = None
    """Whether the monitored score should be low or high. By default, the metric's own direction."""
    early_stop_patience: Index | None = None
    """Stops after this many validations without a new best. 0 is off, also for `model=tabular`."""
    clip_norm: Positive | None = None
    """Clips the whole batch's gradient to this L2 norm."""
    clip_value: Positive | None = None
    """Clips each of its elements, after `clip_norm`."""
    track_grad_norm: Positive | Literal["inf"] | None = None
    """Logs each parameter's gradient norm of this order, before clipping."""
    ema_decay: Fraction | None = None
    """Keeps a moving average of the weights and buffers, which validation, test and `init_from` then use. 0 is off,
    also for `model=tabular`."""
    init_from: str | None = None
    """Starts from a run's best weights, or from a `.safetensors` or `.npz` file. A file may have any dtype that
    converts without loss, and a tied weight under any of its names."""
    init_skip: tuple[str, ...] = ()
    """Globs of the weights that `init_from` leaves out. All others must fit."""

    def __post_init__(self) -> None:
        if self.validate_every_epochs and self.validate_every_steps:
            raise SettingError("validate_every_steps", "and validate_every_epochs are both set. Set one to null.")
        if self.batch_size and (self.microbatch_size or 0) > self.batch_size:
            raise SettingError("microbatch_size", f"is larger than the batch of {self.batch_size}. Lower it.")
        if self.init_skip and not self.init_from:
            raise SettingError("init_skip", "does nothing without trainer.init_from. Set that, or remove this.")

    def sized_for(self, rows: int) -> "TrainerSettings":
        """Fills in the batch size and length: small data needs small batches and more epochs to get enough steps."""
        batch_size, epochs = (32, 50) if rows < 2_000 else (64, 20) if rows < 20_000 else (128, 10)
        batch_size = self.batch_size or max(min(batch_size, rows), self.microbatch_size or 1)
        return dataclasses.replace(
            self, batch_size=batch_size, epochs=self.epochs or (None if self.max_steps else epochs)
        )

    def sized_for_tabular(self, rows: int, validates: bool) -> "TrainerSettings":
        """As `sized_for`, for `model=tabular`, which averages its weights and trains until it stops improving."""
        sizes = next(each for each in _TABULAR if rows <= each.rows)
        sized = self._or(batch_size=max(min(sizes.batch_size, rows), self.microbatch_size or 1))
        if not self.epochs and not self.max_steps:
            # Without validation, nothing would stop it from overfitting.
            sized = sized._or(epochs=sizes.epochs if validates else sizes.epochs // 3)
            if sizes.validate_every > 1 and not self.validate_every_steps:
                sized = sized._or(validate_every_epochs=sizes.validate_every)
        per_epoch = math.ceil(rows / (sized.batch_size or 1))
        # An average that is long for its run would still hold the random weights at the end.
        averaged = min(sizes.averaged, 2 ** int(math.log2(max(sized.total_steps(per_epoch) / 5, 1))))
        patience = math.ceil(sizes.patience * per_epoch / sized.validation_period(per_epoch))
        return sized._or(ema_decay=1 - 1 / averaged, early_stop_patience=patience if validates else 0)

    def _or(self, **defaults: Any) -> "TrainerSettings":
        return dataclasses.replace(
            self, **{key: value for key, value in defaults.items() if getattr(self, key) is None}
        )

    def total_steps(self, steps_per_epoch: int) -> int:
        return min(limit for limit in (self.max_steps, (self.epochs or 0) * steps_per_epoch) if limit)

    def validation_period(self, steps_per_epoch: int) -> int:
        return self.validate_every_steps or (self.validate_every_epochs or 1) * steps_per_epoch
