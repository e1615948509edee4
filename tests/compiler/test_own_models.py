"""Models that mlrun does not ship, on awkward data: compiled code beside the plain executor and torch."""

from pathlib import Path

import numpy as np
import pytest

import mlrun
from mlrun.errors import MlrunError
from support import history, saved

EXECUTORS = {"compiled": "engine.compile=true", "plain": "engine.compile=false", "torch": "engine=torch"}
MODELS = """
import numpy as np
from mlrun import nn
from mlrun.autograd import concat, minimum, stack, where

class Words(nn.Module):
    def __init__(self):
        self.table, self.drop, self.out = nn.Embedding(11, 7), nn.Dropout(0.3), nn.Linear(7, 3)

    def forward(self, x):
        seen = (x > 0).to_float().unsqueeze(-1)
        mean = (self.drop(self.table(x)) * seen).sum(1) / seen.sum(1).clip(1, None)
        return self.out(mean.tanh()) + (mean @ self.table.weight.T)[:, 2:9:3]

class Recurrent(nn.Module):
    def __init__(self):
        self.table, self.out = nn.Embedding(11, 3), nn.Linear(5, 3)
        self.first, self.second = nn.LSTM(3, 2, batch_first=True, bidirectional=True), nn.GRU(4, 5, batch_first=True)

    def forward(self, x):
        return self.out(self.second(self.first(self.table(x), mask=(x > 0) | (np.arange(5) < 2))[0])[0][:, -1])

class Attending(nn.Module):
    def __init__(self):
        self.table, self.norm, self.out = nn.Embedding(11, 6), nn.RMSNorm(6), nn.Linear(6, 3)
        self.attend = nn.MultiheadAttention(6, 3, dropout=0.1, bias=False, causal=True, rotary=True)

    def forward(self, x):
        return self.out(self.attend(self.norm(self.table(x)), mask=x > 2).logsumexp(1))

class Narrow(nn.Module):
    def __init__(self):
        self.first, self.second, self.out = nn.Linear(45, 1), nn.Linear(1, 1), nn.Linear(1, 3)
        self.scale = nn.Parameter(np.array(1.5))

    def forward(self, x):
        return self.out(self.second(self.first(x.flatten(1)).sin()) * self.scale)

class Gaps(nn.Module):
    def __init__(self):
        self.first, self.norm, self.out = nn.Linear(90, 13, bias=False), nn.BatchNorm1d(13), nn.Linear(4, 3)

    def forward(self, x):
        x = where(x > 1.5, x / 0, x.sqrt())  # NaN and infinity, which the data may not hold
        known = x.isfinite()
        h = self.norm(self.first(concat([where(known, x, 0), known.to_float()], 1).flatten(1)))
        h = h + nn.randn(h.shape) * 0.1 if self.training else h
        return self.out(stack([h.std(1), h.min(1), minimum(h, h[:, ::-1]).mean(1), (h.abs() ** 1.5).mean(1)], 1))

class Images(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(
            nn.ConvTranspose2d(1, 6, 3, stride=2, padding=1, output_padding=1), nn.GroupNorm(2, 6), nn.SiLU(),
            nn.MaxPool2d(3, 2, 1), nn.Conv2d(6, 3, (1, 2), groups=3), nn.ELU(), nn.AvgPool2d(2), nn.Flatten(2),
            nn.Conv1d(3, 1, 3, padding="same", padding_mode="reflect"), nn.Flatten(), nn.Linear(8, 3),
        )

    def forward(self, x):
        return self.layers(x.unsqueeze(1))
"""
PLATEAU = "scheduler={name: plateau, patience: 0, threshold: 0.5, factor: 0.9}"


@pytest.fixture(autouse=True)
def files(project):
    """83 rows to train on, so that batches of 16 end with one of 3."""
    Path("own_models.py").write_text(MODELS)
    rng = np.random.default_rng(0)
    words, numbers, y = rng.integers(11, size=(100, 5)), rng.normal(size=(100, 5, 9)), rng.integers(3, size=100)
    wrong, huge = words.copy(), numbers.copy()
    wrong[40, 2], huge[40] = 12, 1.7e308
    for name, x in {"words": words.astype("uint8"), "numbers": numbers, "huge": huge, "wrong": wrong}.items():
        np.savez(name, x_train=x[:83], y_train=y[:83], x_val=x[83:], y_val=y[83:])


def train(model, data, *settings):
    chosen = [f"model._target_=own_models.{model}", "data=arrays", f"data.path={data}.npz", "dtype=float64"]
    return mlrun.train(None, [*chosen, "trainer={max_steps: 200, batch_size: 16}", *settings])


def long(*case):
    return pytest.param(*case, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        ("Words", "words", [PLATEAU, "loss=cross_entropy", "loss.class_weights=[1,0.2,3]", "loss.label_smoothing=0.1"]),
        long("Words", "words", ["optimizer=muon", "optimizer.lr=1e-3", "trainer.microbatch_size=5"]),
        long("Recurrent", "words", ["optimizer=muon", "optimizer.lr=1e-3", "trainer.clip_norm=0.1"]),
        long("Attending", "words", ["optimizer=adamw", "trainer.ema_decay=0.9"]),
        long("Narrow", "numbers", ["trainer.batch_size=41", "trainer.early_stop_patience=2", "optimizer=lamb"]),
        long("Gaps", "numbers", ["optimizer=rmsprop", "optimizer.lr=1e-3", "scheduler=onecycle"]),
        long("Images", "numbers", ["optimizer=adafactor", "optimizer.lr=1e-3"]),
    ],
)
def test_200_steps_in_float64_end_within_1e_8(model, data, settings):
    ours, *others = (train(model, data, *settings, each) for each in EXECUTORS.values())
    for other in others:
        for name, array in saved(ours.dir).items():
            np.testing.assert_allclose(array, saved(other.dir)[name], rtol=1e-8, atol=1e-10, err_msg=name)
        for record, expected in zip(history(ours.dir), history(other.dir), strict=True):
            assert record.pop("split") == expected.pop("split") and record == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    ("model", "data", "said"), [("Words", "wrong", r"index 12 is out of .*1[01]"), long("Narrow", "huge", "not finite")]
)
def test_bad_data_ends_both_executors_alike(model, data, said):
    steps = set()
    for executor in ("compiled", "plain"):
        with pytest.raises(MlrunError, match=said) as raised:
            train(model, data, EXECUTORS[executor], "trainer.batch_size=2")
        steps.add(str(raised.value).partition("at step")[2])
    assert len(steps) == 1
