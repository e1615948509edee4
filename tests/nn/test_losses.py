"""Losses against torch's."""

import numpy as np
import pytest
import torch

from mlrun import nn
from mlrun.autograd import Tensor

RNG = np.random.default_rng(0)
OUTPUT = np.concatenate([RNG.normal(size=(4, 3)), [[-200, 0, 200], [0.5, 1, 0]]])
CLASSES, WEIGHTS = np.array([0, 2, 2, 1, 0, 2]), [0.2, 1.0, 3.0]
TARGETS = np.concatenate([RNG.random((4, 3)), [[1, 0, 0], [0, 0, 0]]])  # the last row sits on the kinks


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-6), ("float64", 1e-13)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CrossEntropyLoss", {}),
        ("CrossEntropyLoss", {"weight": WEIGHTS}),
        ("CrossEntropyLoss", {"label_smoothing": 0.2}),
        ("CrossEntropyLoss", {"weight": WEIGHTS, "label_smoothing": 0.2}),
        ("BCEWithLogitsLoss", {}),
        ("BCEWithLogitsLoss", {"pos_weight": WEIGHTS}),
        ("MSELoss", {}),
        ("L1Loss", {}),
        ("HuberLoss", {}),
        ("HuberLoss", {"delta": 0.5}),
    ],
)
def test_value_and_gradient(name, options, reduction, dtype, bound):
    target = CLASSES if name == "CrossEntropyLoss" else TARGETS
    ours, theirs = Tensor(OUTPUT, True, dtype), torch.tensor(OUTPUT, requires_grad=True)
    given = {key: torch.tensor(np.array(value)) if key.endswith("weight") else value for key, value in options.items()}
    loss = getattr(nn, name)(reduction=reduction, **options)(ours, target)
    expected = getattr(torch.nn, name)(reduction=reduction, **given)(theirs, torch.tensor(target))
    loss.sum().backward()
    expected.sum().backward()
    for mine, other in ((loss.data, expected.detach()), (ours.grad, theirs.grad)):
        np.testing.assert_allclose(mine, other.numpy().astype(dtype), rtol=bound, atol=bound, strict=True)


def test_classes_lie_on_the_last_axis_of_a_sequence():
    losses = nn.cross_entropy(OUTPUT.reshape(2, 3, 3), CLASSES.reshape(2, 3).astype("uint8"), reduction="none")
    expected = np.logaddexp.reduce(OUTPUT, 1) - OUTPUT[range(6), CLASSES]
    np.testing.assert_allclose(losses.data, expected.reshape(2, 3), rtol=1e-13)


def test_a_class_that_is_masked_out_costs_nothing():
    logits = Tensor([[0, 0, -np.inf]], requires_grad=True)
    nn.cross_entropy(logits, [0], weight=WEIGHTS).backward()
    np.testing.assert_allclose(logits.grad, [[-0.5, 0.5, 0]], rtol=1e-6)


def test_a_column_is_matched_row_by_row_and_never_broadcast():
    assert nn.mse_loss([[1], [2]], [1, 4], "none").tolist() == [0, 4]
    assert nn.l1_loss([1, 2], [[1], [4]]).item() == 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nn.cross_entropy(OUTPUT, TARGETS), "whole-number targets"),
        (lambda: nn.cross_entropy(OUTPUT, CLASSES + 1), "1 to 3 do not fit an axis of 3"),
        (lambda: nn.cross_entropy(OUTPUT, CLASSES - 100), "do not fit an axis of 3"),
        (lambda: nn.cross_entropy(OUTPUT, CLASSES, [1, 2]), "2 class weights for 3 classes"),
        (lambda: nn.cross_entropy(OUTPUT, CLASSES, label_smoothing=2), "label_smoothing must be"),
        (lambda: nn.mse_loss(OUTPUT, TARGETS[0]), r"shape \(6, 3\), but the targets have \(3,\)"),
        (lambda: nn.mse_loss(OUTPUT, TARGETS, "average"), "reduction must be"),
        (lambda: nn.huber_loss(OUTPUT, TARGETS, 0), "delta must be"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((ValueError, IndexError), match=message):
        misuse()
