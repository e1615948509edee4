"""Metrics against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from mlrun.nn.metrics import METRICS


def score(name, predictions, y):
    metric, predictions, y = METRICS[name], np.asarray(predictions), np.asarray(y)
    return metric.score(predictions, y) if metric.each is None else metric.score(metric.each(predictions, y).mean())


def assert_scores(predictions, y, task, **expected):
    assert expected.keys() == {name for name, metric in METRICS.items() if metric.task == task}
    assert {name: score(name, predictions, y) for name in expected} == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", ["int64", "uint8"])
@pytest.mark.parametrize("shape", [(60,), (20, 3)])
@pytest.mark.parametrize("classes", [2, 4])
def test_one_class_of_many(classes, shape, dtype):
    rng = np.random.default_rng(classes)
    y, logits = rng.integers(classes, size=60), rng.normal(size=(15, classes)).repeat(4, 0)  # with tied scores
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert_scores(
        logits.reshape(*shape, classes),
        y.reshape(shape).astype(dtype),
        "classification",
        accuracy=sk.accuracy_score(y, p.argmax(1)),
        f1=sk.f1_score(y, p.argmax(1), average="binary" if classes == 2 else "macro"),
        precision=sk.precision_score(y, p.argmax(1), average="binary" if classes == 2 else "macro", zero_division=0),
        recall=sk.recall_score(y, p.argmax(1), average="binary" if classes == 2 else "macro"),
        average_precision=sk.average_precision_score(y, p[:, 1] if classes == 2 else p),
        auroc=sk.roc_auc_score(y, p[:, 1] if classes == 2 else p, multi_class="ovr"),
        perplexity=np.exp(sk.log_loss(y, p)),
    )


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "float32"])
@pytest.mark.parametrize("labels", [1, 3])
def test_yes_or_no(labels, dtype):
    rng = np.random.default_rng(labels)
    y, logits = rng.integers(2, size=(50, labels)).squeeze(), rng.normal(size=(50, labels)).round(1)
    assert_scores(
        logits,
        y.astype(dtype),
        "classification",
        accuracy=sk.accuracy_score(y.ravel(), logits.ravel() > 0),
        f1=sk.f1_score(y, logits.squeeze() > 0, average="binary" if labels == 1 else "macro"),
        precision=sk.precision_score(y, logits.squeeze() > 0, average="binary" if labels == 1 else "macro"),
        recall=sk.recall_score(y, logits.squeeze() > 0, average="binary" if labels == 1 else "macro"),
        average_precision=sk.average_precision_score(y, logits.squeeze()),
        auroc=sk.roc_auc_score(y, logits.squeeze()),
        perplexity=np.exp(sk.log_loss(y.ravel(), 1 / (1 + np.exp(-logits.ravel())))),
    )


@given(st.integers(0, 2**32 - 1), st.integers(2, 40), st.sampled_from([0, 1]), st.booleans())
def test_the_positive_class_with_weights_and_ties(seed, rows, positive, lone):
    rng = np.random.default_rng(seed)
    y, margins, w = rng.integers(2, size=rows), rng.normal(size=rows).round(), rng.integers(3, size=rows) / 2
    y[0], w[0] = positive, 1
    logits = margins[:, None] if lone else np.stack([np.zeros(rows), margins], 1)
    options = {"pos_label": positive, "sample_weight": w}
    *expected, _ = sk.precision_recall_fscore_support(y, margins > 0, average="binary", zero_division=0, **options)
    expected.append(sk.average_precision_score(y, margins if positive else -margins, **options))
    names = "precision", "recall", "f1", "average_precision"
    assert [METRICS[name].about(positive).score(logits, y, w) for name in names] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("outputs", [1, 3])
def test_regression(outputs):
    predictions, y = np.random.default_rng(0).normal(size=(2, 30, outputs))
    assert_scores(
        predictions,
        y.squeeze(),
        "regression",
        mae=sk.mean_absolute_error(y, predictions),
        rmse=sk.mean_squared_error(y, predictions) ** 0.5,
        r2=sk.r2_score(y, predictions),
    )


def test_classes_that_a_split_lacks_are_left_out():
    logits, y = np.eye(4)[[0, 1, 1, 2]], [0, 0, 1, 1]
    assert score("f1", logits, y) == pytest.approx(sk.f1_score(y, [0, 1, 1, 2], average="macro"))
    assert score("auroc", logits, y) == pytest.approx((0.75 + 0.5) / 2)
    assert score("f1", [-1.0, -1.0], [0, 0]) == 0


def test_confident_predictions_are_still_ranked():
    assert score("auroc", [[0.0, 50], [0, 60], [0, 70]], [0, 1, 1]) == 1


@pytest.mark.parametrize(
    ("name", "predictions", "y"),
    [
        ("auroc", [1.0, 2.0], [1, 1]),
        ("auroc", [1.0, np.nan], [0, 1]),
        ("r2", [1.0, 2.0, 3.0], [0.1] * 3),
        ("average_precision", [1.0, 2.0], [0, 0]),
    ],
)
def test_an_undefined_score_is_nan(name, predictions, y):
    assert np.isnan(score(name, predictions, y))
