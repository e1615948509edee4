"""How a run that the first release began differs from a new one, so that it goes on as it began.

Each difference is told by its own trace in the folder. No one flag can stand for them, since the second release resumed
such runs without setting any. The rules for reading and splitting data are a setting: see `data.rules`.
"""

import json
import logging
from pathlib import Path

import numpy as np

from mlrun.config.schema import Config
from mlrun.data.source import Batches
from mlrun.errors import users_code
from mlrun.files import read_regular
from mlrun.nn.losses import IGNORE_INDEX
from mlrun.runs.checkpoint import Checkpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.tasks.task import SteppedTask, Task
from mlrun.training.loop import state_of

log = logging.getLogger(__name__)

# As run.json records it. Version 1 records none.
ARITHMETIC = 2


def collates_as_train(config: Config) -> bool:
    """Of a run that has begun. One that records no drop_last has read every split with the training collate_fn."""
    return config.trainer.drop_last is None


def counts_ignored_targets(folder: Path) -> bool:
    """Whether the run has recorded the usual `ignore_index` as one of its classes."""
    try:
        return IGNORE_INDEX in list(json.loads(read_regular(folder / "data.json"))["classes"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):  # a resume writes a damaged one again
        return False


def was_converted(expected: np.ndarray, saved: np.ndarray) -> bool:
    """Its checkpoints hold every float and complex weight as real numbers of the run's dtype."""
    return expected.shape == saved.shape and expected.dtype.kind not in "iub" and saved.dtype.kind == "f"


def corrected(task: Task, folder: Path, arithmetic: int, checkpoint: Checkpoint) -> Checkpoint:
    """For a run whose losses were logged under an earlier `arithmetic`.

    Says what changes from here on, and scores the best weights again, so that later scores compare with theirs.
    """
    settings = task.loop_settings
    if arithmetic == ARITHMETIC or not _may_differ(task):
        return checkpoint
    log.warning(
        "An earlier release began this run. From step %d on, losses are averaged over their targets and weights, and "
        "models train as in plain torch, so its numbers may change there. See CHANGELOG.md.",
        checkpoint.step + 1,
    )
    best = checkpoint.record["best"]
    if not best or "val" not in settings.scored_splits:
        return checkpoint
    state = state_of(read_checkpoint(Checkpoints(folder).best))
    with users_code("Scoring failed"), task.open(state) as session:
        scores = task.evaluate(session, "val")
    metrics = best["metrics"] | {f"val/{name}": value for name, value in scores.items()}
    record = checkpoint.record | {"best": best | {"metrics": metrics}}
    if settings.monitor and record["plateau"]["best"] is not None:
        record["plateau"] = record["plateau"] | {"best": metrics[settings.monitor]}
    return Checkpoints(folder).replace_last(Checkpoint(checkpoint.arrays, record))


def _may_differ(task: Task) -> bool:
    """Only a built-in model without BatchNorm, under a loss that counts each row once, is sure to be unaffected."""
    if not isinstance(task, SteppedTask) or not isinstance(source := task.feed.source, Batches):
        return False
    graphs = task.feed.program.graphs("train").values()
    counted = not graphs or any("divisor" in dict(graph.outputs) for graph in graphs)
    return counted or "train" not in source.filled or (source.data.positive == 0 and "f1" in task.config.metrics)
