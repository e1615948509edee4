"""Choosing what a sweep ranks by: a validation score that means the same in every trial."""

import logging
import tempfile
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlrun.checks.progress import quietly
from mlrun.config.interpolation import leaves
from mlrun.config.schema import Config, Target
from mlrun.data.dataset import Dataset
from mlrun.data.table.settings import Table
from mlrun.errors import InputError
from mlrun.experiment.comparable import differences
from mlrun.nn.metrics import METRICS
from mlrun.settings import SettingError
from mlrun.tasks.detection import has_rows, kind_of
from mlrun.tasks.loading import load_data
from mlrun.training.losses import FromModel

log = logging.getLogger(__name__)

_OF_ONE_CLASS = ("f1", "precision", "recall", "average_precision")
_FIRST_METRIC = {"classification": "accuracy", "regression": "mae", "text": "perplexity"}


def shared_monitor(configs: Sequence[Config]) -> str | None:
    """The monitor that every trial must be given, or None if their own will do. Refuses where none is shared."""
    asked = configs[0].trainer.monitor
    by_loss = asked is None or "loss" in asked
    has_own = any(isinstance(each.loss, FromModel) or _computes_loss(each) for each in configs)
    found = differences([dict(leaves(each.tree())) for each in configs], has_own)
    if found.targets and by_loss:
        raise SettingError(
            found.targets[0],
            "differs between trials, and changes what every score measures. Start a sweep for each value, or name a "
            "metric that you hold to be comparable, as in trainer.monitor=val/r2.",
        )
    if asked and asked.partition("/")[2] in _OF_ONE_CLASS and _varies_positive(configs):
        raise SettingError(
            "data.positive",
            f"differs between trials, so their {asked} is of different classes. Start a sweep for each class.",
        )
    if found.rows and asked is None:
        raise SettingError(
            found.rows[0],
            "differs between trials, so they would be ranked on different rows. Give all the same validation "
            "rows, as with data.val_path, or rank them as they are with trainer.monitor=val/loss.",
        )
    if asked is None and (moving := _moving_the_split(configs)):
        raise SettingError(
            moving,
            "changes which rows are held out, so the trials would be ranked on different rows. Fix the split with "
            "data.group_by, data.time_by or data.val_path, or rank them as they are with trainer.monitor=val/loss.",
        )
    if unlike := [*found.targets, *found.rows]:
        log.warning("%s differs between trials, so their %s is not measured alike.", unlike[0], asked)
    if not by_loss or not (found.loss or (found.own_loss and asked is None)):
        return None
    key = (found.loss or found.own_loss)[0]
    metric = None if asked or configs[0].trainer.mode else _shared_metric(configs)
    if metric is None:
        way_out = "" if found.loss else " If it leaves the loss as it is, set trainer.monitor=val/loss."
        raise SettingError(
            key,
            "differs between trials, so their losses are not comparable. Set trainer.monitor to a metric that they "
            f"all log, such as val/{_shared_metric(configs) or 'accuracy'}.{way_out}",
        )
    log.warning(
        "%s differs between trials, so their losses are not comparable, and they are ranked by val/%s. "
        "trainer.monitor chooses another metric.",
        key,
        metric,
    )
    return f"val/{metric}"


def no_validation() -> SettingError:
    return SettingError(
        "trainer.monitor",
        "is needed, since there is no val/loss, and the training loss would favour the trial that memorises most. "
        "Hold rows out with data.val_fraction or a val split, name another validation score, or set it to train/loss.",
    )


def notice_unshared(configs: Sequence[Config], monitor: str) -> None:
    """For a sweep that began without `shared_monitor`, and keeps the ranking that it has recorded."""
    found = differences([dict(leaves(each.tree())) for each in configs])
    if "loss" in monitor and (keys := [*found.loss, *found.targets]):
        log.warning(
            "%s differs between trials, so the %s that this sweep ranks by is not comparable. "
            "`mlrun compare SWEEP --sort METRIC` ranks them by a metric.",
            keys[0],
            monitor,
        )
    if monitor == "train/loss" and not configs[0].trainer.monitor and has_rows(configs[0]):
        log.warning("This sweep has no validation, so its ranking favours the trial that memorises most.")


def _moving_the_split(configs: Sequence[Config]) -> str | None:
    """A swept key that changes a table's validation rows, as leaving out a column may where mlrun splits by it."""
    first: dict[tuple[object, ...], tuple[Config, np.ndarray]] = {}
    tables = {repr(each.data): each for each in configs if isinstance(each.data, Table) and not each.data.val_path}
    alike = Counter(map(_division, tables.values()))
    for config in (each for each in tables.values() if alike[_division(each)] > 1):
        try:
            data = _load(config)
        except InputError:  # which that trial reports
            continue
        if "val" not in data.splits:
            continue
        targets = data.splits["val"].targets()
        other, others = first.setdefault(_division(config), (config, targets))
        if targets.shape != others.shape or not np.allclose(targets, others, atol=1e-5):
            return next(f"data.{key}" for key, value in vars(config.data).items() if value != vars(other.data)[key])
    return None


def _varies_positive(configs: Sequence[Config]) -> bool:
    return len({repr(each.tree()["data"].get("positive")) for each in configs}) > 1


def _computes_loss(config: Config) -> bool:
    kind = kind_of(config)
    return kind is not None and kind.computes_loss


def _division(config: Config) -> tuple[object, ...]:
    return tuple(getattr(config.data, key) for key in ("val_fraction", "folds", "fold", "split_seed"))


def _shared_metric(configs: Sequence[Config]) -> str | None:
    """The first built-in metric that every trial logs."""
    if any(map(_computes_loss, configs)):
        return None
    listed = [each.metrics for each in configs if each.metrics != "auto"]
    if len(listed) < len(configs):
        listed.append((_FIRST_METRIC.get(_task(configs) or ""),))
    shared = (name for name in listed[0] if isinstance(name, str) and all(name in each for each in listed))
    unshared = _OF_ONE_CLASS if _varies_positive(configs) else ()
    return next((name for name in shared if METRICS[name].mode and name not in unshared), None)


def _task(configs: Sequence[Config]) -> str | None:
    """From the settings where they tell, and else from the data, unless only the user's code can load that."""
    data = configs[0].data
    if not isinstance(data, Target) and data.name == "text":
        return "text"
    for loss in (each.loss for each in configs if not isinstance(each.loss, Target)):
        if getattr(loss, "class_weights", None) or getattr(loss, "label_smoothing", None):
            return "classification"
        if loss.task:
            return loss.task
    if isinstance(data, Target):
        return None
    return _load(configs[0]).task


def _load(config: Config) -> Dataset:
    with quietly(), tempfile.TemporaryDirectory() as scratch:
        return load_data(config, {"run:dir": scratch})
