"""The `data` section of a stochastic program."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated

from mlrun.data.holdout import DataSettings
from mlrun.settings import Count, Positive, Range, SettingError
from mlrun.stochastic.estimators import Baseline


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(DataSettings):
    name = "rollouts"
    concurrency: Count = 64
    """The most rollouts in progress at once."""
    timeout: Positive | None = 60.0
    """Seconds that one rollout may take, or null for no limit."""
    baseline: Baseline = "leave_one_out"
    """What is subtracted from a rollout's loss to lower the variance: the mean loss of the batch's other rollouts."""
    steps_per_epoch: Count = 25
    """An epoch sets how often the run logs and saves."""
    gradcheck_batches: Annotated[int, Range(at_least=2048, at_most=10**8)] | None = None
    """The sample size of the test for bias, at least 2,048. By default, a pilot chooses it."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(DataSettings):
            if getattr(self, field.name) != field.default:
                raise SettingError(field.name, "does not apply to rollouts, which have no rows to split. Remove it.")
