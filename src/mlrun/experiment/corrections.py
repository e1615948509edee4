"""Resuming a run whose losses and metrics were logged under an earlier version of mlrun's arithmetic."""

import logging
from pathlib import Path

from mlrun.data.source import Batches
from mlrun.errors import users_code
from mlrun.runs.checkpoint import Checkpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.tasks.task import SteppedTask, Task
from mlrun.training.loop import state_of

log = logging.getLogger(__name__)

# As run.json records it. Version 1 records none.
ARITHMETIC = 2


def corrected(task: Task, folder: Path, checkpoint: Checkpoint) -> Checkpoint:
    """Says what changes from here on, and scores the best weights again, so that later scores compare with theirs."""
    settings = task.loop_settings
    if not isinstance(task, SteppedTask) or not _may_differ(task):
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


def _may_differ(task: SteppedTask) -> bool:
    """Only a built-in model without BatchNorm, under a loss that counts each row once, is sure to be unaffected."""
    source, graphs = task.feed.source, task.feed.program.graphs("train").values()
    if not isinstance(source, Batches):
        return False
    counted = not graphs or any("divisor" in dict(graph.outputs) for graph in graphs)
    return counted or "train" not in source.filled or (source.data.positive == 0 and "f1" in task.config.metrics)
