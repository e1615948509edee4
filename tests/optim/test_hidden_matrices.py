"""Muon gets the hidden matrices, whatever they are called and in whatever order they are defined."""

import numpy as np
import pytest
import torch

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.optim.matrices import outer_on_tape
from mlrun.tasks.torch.matrices import outer_in_graph

TOKENS = np.arange(6).reshape(2, 3)


def model_of(layers, zeros):
    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.first_head, self.second_head = layers.Linear(4, 5), layers.Linear(4, 2)
            self.table, self.places = layers.Embedding(6, 4), layers.Parameter(zeros((5, 4)))
            self.inner, self.residual, self.raw = (
                layers.Linear(4, 4),
                layers.Linear(4, 4),
                layers.Parameter(zeros((4, 4))),
            )

        def forward(self, x, tied):
            hidden = self.inner(self.table(x) + self.places[:3]).tanh()
            hidden = hidden + self.residual(hidden) + hidden @ self.raw.T
            first = hidden @ self.table.weight.T if tied else self.first_head(hidden)
            second = self.second_head(hidden)
            return first.sum() + (second @ second.swapaxes(1, 2)).sum()

    return Model()


@pytest.mark.parametrize("case", ["plain", "tied", "frozen"])
@pytest.mark.parametrize(
    ("layers", "zeros", "tensor", "find"),
    [(nn, np.zeros, Tensor, outer_on_tape), (torch.nn, torch.zeros, torch.tensor, outer_in_graph)],
    ids=["portable", "torch"],
)
def test_embeddings_and_every_output_layer_are_left_out(layers, zeros, tensor, find, case):
    model = model_of(layers, zeros)
    for parameter in model.first_head.parameters():
        parameter.requires_grad = case != "frozen"
    outer = find(model(tensor(TOKENS), case == "tied"), dict(model.named_parameters()))
    first_head = {"first_head.weight"} if case == "plain" else set()
    assert outer == {"table.weight", "places", "second_head.weight"} | first_head


def test_convolutions_recurrences_and_attention_are_hidden_in_torch():
    layers = torch.nn.ModuleDict(
        {
            "conv": torch.nn.Conv1d(4, 4, 1),
            "lstm": torch.nn.LSTM(4, 4),
            "gru": torch.nn.GRU(4, 4),
            "block": torch.nn.TransformerEncoderLayer(4, 2, 8),
            "head": torch.nn.Linear(4, 3, bias=False),
        }
    )
    hidden = layers.gru(layers.lstm(layers.conv(torch.ones(2, 4, 4)))[0])[0]
    with torch.autocast("cpu"):
        loss = layers.head(layers.block(hidden)).sum()
    assert outer_in_graph(loss, dict(layers.named_parameters())) == {"head.weight"}
