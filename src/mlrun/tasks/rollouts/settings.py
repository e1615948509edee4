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
    timeout: Positive | None = 60.0  # seconds for one rollout
    baseline: Baseline = "leave_one_out"
    steps_per_epoch: Count = 25
    gradcheck_batches: Annotated[int, Range(at_least=2048, at_most=10**8)] | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(DataSettings):
            if getattr(self, field.name) != field.default:
                raise SettingError(field.name, "does not apply to rollouts, which have no rows to split. Remove it.")
