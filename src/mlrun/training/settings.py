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
    max_steps: Count | None = None
    batch_size: Annotated[int, Range(at_least=1, at_most=2**24)] | None = None
    microbatch_size: Count | None = None
    # Unless they are set, both follow a DataModule's training loader.
    shuffle: bool | None = None
    drop_last: bool | None = None
    log_every_steps: Count | None = None
    checkpoint_every_steps: Count | None = None
    keep_checkpoints: Count = 1
    validate_every_epochs: Count | None = None
    validate_every_steps: Count | None = None
    max_val_batches: Count | None = None
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    early_stop_patience: Index | None = None
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    track_grad_norm: Positive | Literal["inf"] | None = None
    ema_decay: Fraction | None = None
    init_from: str | None = None
    init_skip: tuple[str, ...] = ()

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
