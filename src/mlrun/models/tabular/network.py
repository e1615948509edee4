"""Small networks that share their hidden matrices and train as one, after TabM (Gorishniy and others, 2025).

Values within are (members, rows, features).
"""

import math
from collections.abc import Sequence

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor, concat
from mlrun.data.parts import Part
from mlrun.models.tabular.inputs import Inputs


class _Layer(nn.Module):
    """A matrix for all members, and a bias for each."""

    def __init__(self, features: int, width: int, members: int, dropout: float, batch_norm: bool) -> None:
        self.linear = nn.Linear(features, width, bias=False, init="torch")
        self.norm = nn.BatchNorm1d(width, affine=False) if batch_norm else nn.Identity()
        self.bias = nn.Parameter(nn.init.uniform((members, 1, width), 1 / math.sqrt(features)))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        members, rows, _ = x.shape
        x = (self.norm(self.linear(x.flatten(0, 1))).reshape(members, rows, -1) + self.bias).relu()
        if not self.training or not self.dropout.p:
            return x
        # One mask for all members, since noise is drawn by rows.
        return x * self.dropout(np.ones(x.shape[1:], x.dtype))


class Ensemble(nn.Module):
    """Each member has its own loss in training, and the prediction is their mean."""

    def __init__(
        self,
        inputs: Inputs,
        hidden: Sequence[int],
        outputs: int,
        members: int,
        dropout: float,
        batch_norm: bool,
        parts: Sequence[Part],
    ) -> None:
        self.inputs, self._parts, features = inputs, parts, inputs.width
        # Random signs make each member see other inputs, and so err in other ways.
        self.signs = nn.Parameter(np.sign(nn.init.normal((members, 1, features))))
        self.layers = nn.Sequential()
        for width in hidden:
            self.layers.append(_Layer(features, width, members, dropout, batch_norm))
            features = width
        self.weight = nn.Parameter(nn.init.uniform((members, features, outputs), 0.1 / math.sqrt(features)))
        self.bias = nn.Parameter(np.zeros((members, 1, outputs), self.weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.mean(self.by_member(x))

    def by_member(self, x: Tensor) -> Tensor:
        return self.layers(self.inputs(x) * self.signs) @ self.weight + self.bias

    def mean(self, outputs: Tensor) -> Tensor:
        if len(self._parts) < 2:
            return _mean(outputs, *self._parts)
        return concat([_mean(outputs[..., part.outputs], part) for part in self._parts], 1)


def _mean(outputs: Tensor, part: Part | None = None) -> Tensor:
    """Logits give those of the mean probability, which is better calibrated than their own mean."""
    if part is None or part.task != "classification":
        return outputs.mean(0)
    if part.classes:
        return outputs.log_softmax(2).logsumexp(0) - math.log(len(outputs))
    log_no = -outputs.softplus()
    return (outputs + log_no).logsumexp(0) - log_no.logsumexp(0)
