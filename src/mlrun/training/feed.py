"""What mlrun gives an engine for each step, where it takes the steps itself: batches, noise and hyperparameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlrun.data.source import DataSource, Draw, Microbatch, Source
from mlrun.graph import Arrays, State, UpdateProgram
from mlrun.nn.metrics import Metric
from mlrun.optim.run_schedule import RunSchedule
from mlrun.optim.update import Update
from mlrun.training.noise import at_step, with_noise
from mlrun.training.scores import Decode, MetricAccumulator, Scores


@dataclass(frozen=True)
class Feed:
    program: UpdateProgram
    source: Source
    update: Update
    run_schedule: RunSchedule
    metrics: Sequence[Metric]
    decode: Decode | None = None
    ignore_index: int | None = None

    def draw(self, step: int, state: State | None = None) -> Draw:
        """The microbatches of the update that follows `step` finished ones, with their noise."""
        draw, graphs = self.source.draw(step, state), self.program.graphs("train")
        return Draw([with_noise(batch, graphs) for batch in draw.microbatches], draw.metrics)

    def hyperparameters(self, step: int, reductions: int) -> dict[str, float]:
        """`reductions` is how often a plateau has lowered the rate."""
        return self.update.hyperparameters(step, *self.run_schedule.at(step, reductions))

    def rule_scalars(self, step: int, missed: int) -> dict[str, float]:
        return self.update.rule_scalars(step - missed, self.run_schedule.at(step, 0)[1])

    def scoring(self, split: str, max_batches: int | None = None, step: int = 0) -> Iterator[Microbatch]:
        """For weights that have had `step` updates."""
        batches = self.source.scoring(split, max_batches) if split in self.source.scored_splits else ()
        return (with_noise(at_step(batch, step), self.program.graphs("eval")) for batch in batches)

    def position(self) -> tuple[dict[str, Any], Arrays]:
        """What a checkpoint keeps of a Source that is no function of the step."""
        record, arrays = self.source.position() if isinstance(self.source, DataSource) else (None, {})
        return {"data": record} if record else {}, {f"data/{name}": array for name, array in arrays.items()}

    def resume_at(self, record: Mapping[str, Any], arrays: Arrays) -> None:
        """Takes a checkpoint's record and the Loop's arrays, which hold any `position`."""
        if isinstance(self.source, DataSource):
            own = {name.removeprefix("data/"): array for name, array in arrays.items() if name.startswith("data/")}
            self.source.resume_at(record["step"], record.get("data"), own)

    def accumulator(self) -> MetricAccumulator:
        return MetricAccumulator(self.metrics, self.decode, self.ignore_index)

    def score(self, scored: Iterable[tuple[Microbatch, Arrays]]) -> dict[str, float]:
        """The loss terms and metrics over all of a split's microbatches."""
        scores = Scores(self.accumulator())
        for batch, outputs in scored:
            scores.add(batch, outputs)
        return scores.values()
