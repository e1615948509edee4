"""Merging what a step's microbatches, on all ranks, have written to the model's buffers."""

from collections.abc import Sequence

import torch

from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.ranks import Ranks
from mlrun.errors import RunError


def merged_buffers(
    before: Tensors, written: Sequence[Tensors], carried: Sequence[str], count: int, ranks: Ranks
) -> Tensors:
    """The buffers after all `count` microbatches, given what this rank's have written."""
    if count == 1 and ranks.size == 1:
        return written[0]
    last = {name: (written[-1] if written else before)[name] for name in carried}
    if ranks.size > 1 and (changed := changed_tensors(before, last)):
        raise RunError(cannot_carry(changed[0]))
    return last | _means({name: each for name, each in before.items() if name not in last}, written, count, ranks)


def changed_tensors(before: Tensors, after: Tensors) -> list[str]:
    return [name for name, each in after.items() if not ((each == before[name]) | each.isnan()).all()]


def cannot_carry(name: str) -> str:
    return (
        f"The model changes {name.removeprefix('model/')} as it runs, and several processes cannot pass that from "
        "each microbatch to the next. Use engine.devices=1, with trainer.microbatch_size to save memory."
    )


def _means(before: Tensors, written: Sequence[Tensors], count: int, ranks: Ranks) -> Tensors:
    floats = [name for name, buffer in before.items() if buffer.is_floating_point()]
    # The mean of the changes, so that a buffer that nothing wrote keeps its every bit.
    changes = [torch.zeros_like(before[name]) for name in floats]
    for each in written:
        for name, change in zip(floats, changes, strict=True):
            change += torch.where(each[name] == before[name], 0, each[name] - before[name])
    means = {name: before[name] + total / count for name, total in zip(floats, ranks.add_up(changes), strict=True)}
    if counters := [name for name in before if name not in means]:  # they have no mean
        first = [written[0][name].long() if ranks.rank == 0 else before[name].long() * 0 for name in counters]
        means |= {name: each.to(before[name]) for name, each in zip(counters, ranks.add_up(first), strict=True)}
    return means
