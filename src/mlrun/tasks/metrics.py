"""Which metrics a run reports, and which value chooses its best checkpoint."""

import dataclasses
import functools
import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlrun.config.schema import Config, Target
from mlrun.config.user_code import instantiate
from mlrun.data.dataset import Dataset, nest
from mlrun.data.loader_splits import LoaderSplit
from mlrun.errors import suggest
from mlrun.graph import Arrays
from mlrun.nn.metrics import METRICS, OF_POSITIVE, Metric
from mlrun.optim.schedules import Mode, Plateau
from mlrun.settings import SettingError
from mlrun.training.calibration import median
from mlrun.training.losses import levels_of
from mlrun.training.mixed import by_target
from mlrun.training.scores import main_output
from mlrun.training.terms import RESERVED, is_column_against_vector

log = logging.getLogger(__name__)

_AUTO = {"classification": ("accuracy",), "regression": ("mae", "rmse", "r2"), None: ()}


def choose_metrics(config: Config, data: Dataset, sample: Arrays, runtime: Mapping[str, Any]) -> list[Metric]:
    """`sample` holds one microbatch with the model's outputs for it."""
    has_user_code = isinstance(config.loss, Target) or any(isinstance(each, Target) for each in config.metrics)
    if has_user_code and is_column_against_vector(nest("prediction", sample), sample.get("y")):
        log.warning(
            "The model's output has shape (rows, 1) and y has (rows,). In your own loss or metric, take output[:, 0] "
            "before combining them, or they broadcast to every pair of rows."
        )
    if data.task == "mixed":
        return _for_mixed(config, data, sample, runtime)
    if not (levels := levels_of(config.loss)):
        return _with_each_target(_chosen(config, data, sample, runtime), data)
    # The loss has checked the output's shape, and the median that these metrics read has that of the targets.
    metrics = _with_each_target(_chosen(config, data, sample | {"prediction": sample["y"]}, runtime), data)
    return [_of_median(metric, levels) if metric.task else metric for metric in metrics]


def _with_each_target(metrics: list[Metric], data: Dataset) -> list[Metric]:
    return [*metrics, *(each for metric in metrics for each in by_target(metric, data))]


def _for_mixed(config: Config, data: Dataset, sample: Arrays, runtime: Mapping[str, Any]) -> list[Metric]:
    """Each built-in metric is of one target, since none suits them all."""
    output = nest("prediction", sample)
    fits = output is not None and main_output(output).shape[1:] == (data.num_outputs,)
    if config.metrics == "auto":
        usual = ("accuracy", "auroc", "mae", "rmse", "r2") if fits else ()
        return [each for name in usual for each in by_target(METRICS[name], data, only_binary=name == "auroc")]
    own = tuple(item for item in config.metrics if isinstance(item, Target))
    metrics = _chosen(dataclasses.replace(config, metrics=own), data, sample, runtime)
    for name in dict.fromkeys(item for item in config.metrics if isinstance(item, str)):
        if not fits or not (suited := list(by_target(METRICS[name], data))):
            raise SettingError("metrics", f"has {name}, which suits none of the targets and outputs. Remove it.")
        metrics += suited
    return metrics


def _chosen(config: Config, data: Dataset, sample: Arrays, runtime: Mapping[str, Any]) -> list[Metric]:
    if config.metrics == "auto":
        usual = (_built_in(name, data, sample) for name in _usual_names(data, sample))
        return [each for each in usual if not _misfit(each, data, sample) and f"term/{each.name}" not in sample]
    metrics: list[Metric] = []
    for index, item in enumerate(config.metrics):
        key = f"metrics.{index}"
        metric = _user_metric(item, key, runtime) if isinstance(item, Target) else _built_in(item, data, sample)
        if "w" in sample and not metric.weighted:
            log.warning("The metric %s is not weighted, since it has no argument sample_weight.", metric.name)
        if reason := _misfit(metric, data, sample):
            raise SettingError(key, f"is {metric.name}, which does not suit this run: {reason}. Remove it.")
        taken = [*RESERVED, *term_names(sample), *(each.name for each in metrics)]
        if metric.name in taken or "/" in metric.name:
            raise SettingError(key, f"cannot be named '{metric.name}'. Remove it, or give it another `name`.")
        metrics.append(metric)
    return metrics


def _usual_names(data: Dataset, sample: Arrays) -> tuple[str, ...]:
    if data.preprocessing.get("kind") == "text":
        return "perplexity", *_AUTO[data.task]
    # auroc keeps every prediction of an epoch, which is too much where each pixel has a label, or in a stream.
    is_stream = isinstance(train := data.splits["train"], LoaderSplit) and train.size is None
    if len(data.classes) == 2 and "y" in sample and sample["y"].ndim == 1 and not is_stream:
        return *_AUTO[data.task], "auroc"
    return _AUTO[data.task]


def _of_median(metric: Metric, levels: Sequence[float]) -> Metric:
    def reading(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda output, *targets: function(median(output, levels), *targets)

    if metric.each:
        return dataclasses.replace(metric, each=reading(metric.each))
    return dataclasses.replace(metric, score=reading(metric.score))


def _built_in(name: str, data: Dataset, sample: Arrays) -> Metric:
    metric = METRICS[name]
    if name in OF_POSITIVE and data.positive is not None:
        return metric.about(data.positive)
    if name == "perplexity" and "count" in sample and data.task != "regression" and _misfit(metric, data, sample):
        return dataclasses.replace(metric, each=None, of_loss=True)  # the model pairs its logits and labels itself
    return metric


def describe_f1(metrics: Sequence[Metric], data: Any) -> dict[str, str]:
    """Names the positive class, where a metric is about it."""
    names = [metric.name for metric in metrics if metric.name in OF_POSITIVE and metric.task]
    if not names or len(data.classes) != 2:
        return {}
    others = f", like {', '.join(names[1:])}" if names[1:] else ""
    label = data.classes[1 if data.positive is None else data.positive]
    return {names[0]: f"of the class {label!r} (data.positive){others}"}


def term_names(outputs: Arrays) -> list[str]:
    return [name.removeprefix("term/") for name in outputs if name.startswith("term/")]


def _user_metric(target: Target, key: str, runtime: Mapping[str, Any]) -> Metric:
    score = instantiate(Target({name: v for name, v in target.keys.items() if name != "name"}), key, runtime, takes=2)
    if not callable(score):
        raise SettingError(key, f"must give a function of (predictions, y), not {type(score).__name__}.")
    its_name = None if isinstance(score, functools.partial) else getattr(score, "name", None)
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", str(target).rpartition(".")[2]).lower()
    return Metric(str(target.keys.get("name") or its_name or snake_case), score, weighted=_takes_weights(score))


def _takes_weights(score: Any) -> bool:
    try:
        return "sample_weight" in inspect.signature(score).parameters
    except (TypeError, ValueError):
        return False


def _misfit(metric: Metric, data: Dataset, sample: Arrays) -> str | None:
    """Why the metric cannot be computed, if it cannot."""
    output = nest("prediction", sample)
    if metric.of_loss or (output is not None and metric.task is None):
        return None
    if output is None:
        return "the model returns no array with a row for each example"
    if "y" not in sample:
        return "there is no y that lines up with the output, as when the model takes or shifts its labels itself"
    if metric.task != data.task:
        return f"it is for {metric.task}, and the targets are {f'for {data.task}' if data.task else 'of another kind'}"
    shape, wanted = main_output(output).shape, sample["y"].shape
    fits = shape in (wanted, (*wanted, 1)) or wanted == (*shape, 1)
    if data.classes:
        fits = (fits and len(data.classes) == 2) or (shape[:-1] == wanted and shape[-1] >= len(data.classes))
    return None if fits else f"an output of shape {shape} does not go with targets of shape {wanted}"


def choose_monitor(
    config: Config, terms: Sequence[str], metrics: Sequence[Metric], has_validation: bool
) -> tuple[str | None, Mode]:
    trainer, schedule = config.trainer, config.scheduler
    modes: dict[str, Mode | None] = {
        **dict.fromkeys(terms),
        "loss": "min",
        **{each.name: each.mode for each in metrics},
    }
    logged = [f"{split}/{name}" for split in (("train", "val") if has_validation else ("train",)) for name in modes]
    monitor = trainer.monitor or ("val/loss" if has_validation else None)
    if trainer.max_val_batches and not has_validation:
        raise SettingError("trainer.max_val_batches", "does nothing, since there is no validation split. Remove it.")
    if monitor is None:
        if trainer.early_stop_patience or trainer.mode or isinstance(schedule, Plateau):
            raise SettingError(
                "trainer.monitor",
                "is needed by early stopping, mode and plateau, and there is no validation split. "
                "Set data.val_fraction, or trainer.monitor=train/loss.",
            )
        return None, "min"
    monitor = f"val/{monitor}" if f"val/{monitor}" in logged else monitor
    if monitor not in logged:
        raise SettingError(
            "trainer.monitor", f"is '{monitor}', which this run does not log. {suggest(monitor, logged)}"
        )
    plateau_mode = schedule.mode if isinstance(schedule, Plateau) else None
    mode = trainer.mode or modes[monitor.partition("/")[2]] or plateau_mode
    if mode is None:
        raise SettingError("trainer.mode", f"must say which way {monitor} is better. Set it to min or max.")
    if plateau_mode not in (None, mode):
        raise SettingError("scheduler.mode", f"is {plateau_mode}, but {monitor} is monitored as {mode}. Remove it.")
    return monitor, mode
