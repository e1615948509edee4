"""The keys of `model=tabular`."""

from dataclasses import dataclass
from typing import Annotated

from mlrun import nn
from mlrun.data.dataset import Dataset
from mlrun.data.parts import output_parts
from mlrun.models.builtin import MLP, Width
from mlrun.models.tabular.inputs import Inputs
from mlrun.models.tabular.network import Ensemble
from mlrun.settings import Range


@dataclass(frozen=True, kw_only=True)
class Tabular(MLP):
    name = "tabular"
    hidden: tuple[Width, ...] = (64, 64)
    members: Annotated[int, Range(at_least=1, at_most=256)] = 16
    """How many networks are trained together and averaged."""
    bins: Annotated[int, Range(at_least=1, at_most=256)] | None = None
    """A number's learned functions are linear between this many training quantiles. The default is 16, except in a
    table that is split by time: there numbers go in as they are, so that a trend can go on past the training rows."""

    def build_for(self, data: Dataset, num_outputs: int, built_in_loss: bool) -> nn.Module:
        # Only of mlrun's own losses is it known which outputs are logits.
        parts = output_parts(data, num_outputs) if built_in_loss else []
        inputs = Inputs(data, self.bins or (None if data.split.get("by") == "time" else 16))
        return Ensemble(inputs, self.hidden, num_outputs, self.members, self.dropout, self.batch_norm, parts)
