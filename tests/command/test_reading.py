"""Metrics in what scripts print, and the steps that they are given."""

import io
import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlrun.tasks.command import output
from mlrun.tasks.command.clock import Clock
from mlrun.tasks.command.parsing import LineParser
from mlrun.tasks.metric_names import direction, monitor_among


def read(text, patterns=(), monitor=None):
    """The step and the values of each line that surely has metrics."""
    clock, found = Clock(), []
    for _, report in LineParser(patterns, monitor).reports(text):
        if report.is_sure:
            clock.advance(report)
            found += [(clock.step, report.values)] if report.values else []
    return found


@pytest.mark.parametrize(
    ("line", "step", "values"),
    [
        ("epoch 3 val_loss: 0.41 acc=0.88", 3, {"val/loss": 0.41, "train/acc": 0.88}),
        ("step 40: train loss 2.5, val loss 2.75", 40, {"train/loss": 2.5, "val/loss": 2.75}),
        ("| epoch  2 | took: 3.5s | valid loss  5.5 | ppl  244.7", 2, {"val/loss": 5.5, "val/ppl": 244.7}),
        ("Epoch [2/9], Step [1,200/6000], Loss: 1e-3", 1200, {"train/loss": 0.001}),
        ("Test set: Average loss: 0.25, Accuracy: 45/50 (90%)", 1, {"test/loss": 0.25, "test/accuracy": 0.9}),
        ("2031-01-02 10:20:30,123 INFO v1.2.3 iter=7 Loss/valid=-2. 12ms", 7, {"val/loss": -2.0}),
        ("{'eval_loss': 0.5, 'eval_f1': 0.75, 'epoch': 2.0}", 2, {"val/loss": 0.5, "val/f1": 0.75}),
        ('{"step": 5, "val": {"loss": 1}, "done": true, "note": "x"}', 5, {"val/loss": 1.0}),
        ('INFO {"split": "valid", "epoch": 4, "mAP": 0.5}', 4, {"val/mAP": 0.5}),
        ("epoch 1 style loss 3.0 total loss 5.0", 1, {"train/style_loss": 3.0, "train/total_loss": 5.0}),
        ("epoch 1 kl loss 3.0 total loss 5.0", 1, {"train/kl_loss": 3.0, "train/loss": 5.0}),
        ("F1 score: 0.5, R2 score: 0.25", 1, {"train/f1_score": 0.5, "train/r2_score": 0.25}),
        ("epoch 6 loss=tensor(0.5, grad_fn=<Mean>) acc: 75%", 6, {"train/loss": 0.5, "train/acc": 75.0}),
        ("8/8 ━━━━ 1s 5ms/step - loss: 0.5 - val_loss: inf", 1, {"train/loss": 0.5, "val/loss": math.inf}),
        ("[7]\ttraining's l2: 0.5\tvalid_1's l2: 0.75", 7, {"train/l2": 0.5, "val/l2_1": 0.75}),
        ("[7]\tvalidation_0-rmse:0.5\tvalidation_1-rmse:0.75", 7, {"val/rmse_0": 0.5, "val/rmse_1": 0.75}),
        ("[7]\ttrain-auc:0.5\teval-auc:0.75", 7, {"train/auc": 0.5, "val/auc": 0.75}),
        ("epoch=2 sizes=[8, 16] shares=[0.5 0.5] loss=[0.25]", 2, {"train/loss": 0.25}),
        ("R^2: 0.5, ROC AUC = .75 (+/- 0.02)", 1, {"train/r2": 0.5, "train/roc_auc": 0.75}),
        ("Root mean squared error: 3.5", 1, {"train/root_mean_squared_error": 3.5}),
        ("Val balanced accuracy: 0.5, Top-5 Acc: 0.75", 1, {"val/balanced_accuracy": 0.5, "val/top5_acc": 0.75}),
        ("Accuracy on the validation set: 0.5", 1, {"val/accuracy": 0.5}),
        ("Accuracy of the model on the 500 test images: 55 %", 1, {"test/accuracy": 55.0}),
        ("Loss (train): 0.5, Loss (val): 0.75", 1, {"train/loss": 0.5, "val/loss": 0.75}),
        ("The validation accuracy is 0.5", 1, {"val/accuracy": 0.5}),
        ("Validation results:\n  accuracy 0.5", 1, {"val/accuracy": 0.5}),
    ],
)
def test_a_line_gives_its_step_and_metrics(line, step, values):
    assert read(line) == [(step, values)]


@pytest.mark.parametrize(
    "line",
    [
        "eval_interval = 250",
        "weight_decay: 0.1",
        "INFO [loss.py:42] ready",
        "Namespace(lr=0.1, loss_scale=2.0)",
        "number of parameters: 0.80M",
        "RuntimeError: error 2 in line 40",
        "loading 3 files from data/train/ took 0.5 seconds",
        '{"lr": 0.1, "hidden": 64}',
    ],
)
def test_settings_and_prose_are_no_metrics(line):
    assert read(line) == []


@pytest.mark.parametrize("start", ["Val: [ 3/20]", "Valid Epoch: 1 [64/900 (7%)]", "[eval] batch 3/20,"])
def test_the_score_of_one_validation_batch_is_passed_over(start):
    assert read(f"epoch 1\n{start} Loss: 0.25\n * Loss 0.5\nloss: 0.75") == [
        (1, {"val/loss": 0.5}),
        (1, {"train/loss": 0.75}),
    ]


@pytest.mark.parametrize("start", ["Val Epoch: [12/20]", "Epoch [12/20] val", "epoch 12 val batch_size=8"])
def test_the_score_of_an_epoch_is_not_taken_for_a_batch(start):
    assert [(step, values["val/loss"]) for step, values in read(f"{start} loss: 0.25")] == [(12, 0.25)]


def test_a_recalled_best_value_is_no_new_one_but_a_new_best_is():
    text = "epoch 1 val acc: 0.9123\nepoch 2 val acc: 0.5\nBest val Acc: 0.912281\nepoch 3 new best val_acc 0.9125"
    assert read(text) == [(1, {"val/acc": 0.9123}), (2, {"val/acc": 0.5}), (3, {"val/acc": 0.9125})]


def test_the_monitored_name_and_patterns_are_read_whatever_they_look_like():
    assert read("fitness 3.5", monitor="fitness") == [(1, {"train/fitness": 3.5})]
    pattern = r"^\[(?P<step>\d+)\]\s+(?P<val_gap>\S+)"
    assert read("[12]  0.5  loss: 9\nloss: 2", [pattern]) == [(12, {"val/gap": 0.5}), (12, {"train/loss": 2.0})]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("loss: 3\nval_loss: 3\nloss: 2\nval_loss: 2", [1, 1, 2, 2]),
        ("Epoch 1/2\nloss: 3\nloss: 2\nEpoch 2/2\nloss: 1", [1, 1, 2]),
        ("epoch 1 step 10 loss 1.\nepoch 1 val_loss 1.\nepoch 2 step 20 loss 1.", [10, 10, 20]),
        ("epoch 0 step 0 loss 1.\nepoch 0 step 9 loss 1.\nepoch 1 step 9 loss 1.", [0, 9, 9]),
        ("epoch 1 step 9/9 loss 1.\nepoch 2 step 9/9 loss 1.", [9, 18]),
        (
            "epoch 1 step 5 loss 1.\nepoch 1 step 9 loss 1.\nepoch 2 step 5 loss 1.\nepoch 3 step 5 loss 1.",
            [5, 9, 14, 19],
        ),
    ],
)
def test_steps_rise_however_a_script_counts(text, steps):
    assert [step for step, _ in read(text)] == steps


@given(st.floats(allow_nan=False), st.sampled_from(["{}: {}", "{}={}", "{} {}", "'{}': {}"]), st.integers(0, 10**9))
def test_any_printed_float_is_read_back(value, form, step):
    assert read(f"step {step} " + form.format("val_loss", value)) == [(step, {"val/loss": value})]


def test_a_monitor_means_validation_first_and_has_its_direction():
    assert monitor_among("acc", ["train/acc", "val/acc"]) == "val/acc"
    assert monitor_among("acc", ["train/acc"]) == "train/acc"
    assert monitor_among("valid_auc", ["val/AUC"]) == "val/AUC"
    assert monitor_among(None, ["train/loss"]) is None
    assert list(map(direction, ["val_top1_error", "val/acc_best", "rouge2", "fitness"])) == ["min", "max", "max", None]


@given(st.lists(st.integers(0, 140), max_size=6))
def test_colours_bars_and_any_cutting_leave_the_same_lines(cuts):
    printed = (
        "\x1b[32mépoque 1\x1b[0m\r\n\r  0%|   | 0/2 [00:00<?, ?it/s]\r 50%|█▌ | 1/2 [00:01<00:01, 3it/s, loss=9]"
        "val_loss: 0.5\nno end"
    ).encode()
    ends = [0, *sorted(cuts), len(printed)]
    chunks = [chunk for start, end in itertools.pairwise(ends) if (chunk := printed[start:end])]
    kept = output.Output(io.BytesIO())
    assert "".join(f"{lines}\n" for chunk in [*chunks, b""] if (lines := kept.add(1, chunk))) == (
        "époque 1\nval_loss: 0.5\nno end\n"
    )


def test_a_wrapped_bar_of_rich_is_no_report():
    printed = f"Epoch 1/9 ━━━━ 4/4 0:00:01 • 0:00:00 v_num: 0\n{' ' * 40}val/loss: 0.123\nloss: 1\n"
    assert read(output.Output(io.BytesIO()).add(1, printed.encode())) == [(1, {"train/loss": 1.0})]


def test_long_output_keeps_its_start_and_its_end(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(output, "KEPT_BYTES", 100)
    with (tmp_path / "log").open("a+b") as file:
        kept = output.Output(file)
        for number in range(1000):
            kept.add(1, f"line {number}\n".encode())
    text = (tmp_path / "log").read_text()
    assert text.startswith("line 0\n") and text.endswith("line 998\nline 999\n") and len(text) < 420
    assert text.count("left out the middle") == 1
    assert len(capsys.readouterr().err) < 200
