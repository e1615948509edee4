"""Which of a model's outputs answer which target."""

from typing import Any, NamedTuple

from mlrun.data.dataset import DataKind, Dataset


class Part(NamedTuple):
    """Neighbouring outputs: a logit for each of `classes`; else logits that each say yes or no; or quantities."""

    outputs: slice
    task: DataKind | None
    classes: tuple[Any, ...] = ()


def output_parts(data: Dataset, num_outputs: int) -> list[Part]:
    """One part for each target of mixed kinds, and else one for all."""
    if data.task != "mixed":
        return [Part(slice(0, num_outputs), data.task, data.classes if num_outputs > 1 else ())]
    parts, start = [], 0
    for target in data.preprocessing["target"]["parts"]:
        classes = tuple(target.get("classes", ()))
        parts.append(Part(slice(start, start + (len(classes) or 1)), target["task"], classes))
        start = parts[-1].outputs.stop
    return parts
