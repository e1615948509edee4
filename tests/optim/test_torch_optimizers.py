"""A torch model's optimizer: groups, a group's own optimizer, train() and eval(), and mlrun's newer rules."""

import numpy as np
import pytest
import torch

import mlrun
from mlrun.errors import InputError
from optim.runs import interrupted, project, saved, train  # noqa: F401 - a fixture
from support import ENGINES, assert_same_run, history

TORCH = ["model._target_=own.torch_mlp", *ENGINES["torch"], "dtype=float64"]


def assert_same_weights(one, other):
    ours, theirs = saved(one.dir), saved(other.dir)
    names = [name for name in theirs if name.startswith(("model/", "optimizer/ema/"))]
    for name in names:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-10, err_msg=name)
    for split, key in (("val", "loss"), ("train", "lr")):
        logs = ([record[key] for record in history(run.dir, split)] for run in (one, other))
        assert next(logs) == pytest.approx(next(logs), rel=1e-9)


def resumed_exactly(*settings):
    whole = train("whole", *TORCH, *settings)
    assert_same_run(whole.dir, mlrun.resume(interrupted("parts", *TORCH, *settings)).dir)
    return whole


def test_groups_act_on_a_torch_optimizer_as_on_mlruns():
    groups = '[{match: "*", lr_scale: 2}, {ndim: 1, weight_decay: 0}, {match: "3.*", frozen: true}]'
    settings = ["optimizer.lr=0.01", "optimizer.weight_decay=0.5", f"optimizer.groups={groups}"]
    run = resumed_exactly("optimizer._target_=torch.optim.AdamW", *settings)
    assert_same_weights(run, train("rule", *TORCH, "optimizer=adamw", *settings))


def test_mlruns_muon_is_torchs_muon_for_the_hidden_matrices_and_adamw_for_the_rest(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    muon = "{_target_: torch.optim.Muon, lr: 0.02, adjust_lr_fn: match_rms_adamw}"
    adamw = ["optimizer._target_=torch.optim.AdamW", "optimizer.lr=0.003", "optimizer.weight_decay=0.1"]
    run = resumed_exactly(*adamw, f'optimizer.groups=[{{match: "[13].weight", optimizer: {muon}}}]')
    ours = saved(train("rule", *TORCH, "optimizer=muon", "optimizer.lr=0.02", "optimizer.adamw_lr=0.003").dir)
    for name, expected in saved(run.dir).items():
        if name.startswith("model/"):
            np.testing.assert_allclose(ours[name], expected, rtol=0, atol=1e-10, err_msg=name)


def test_the_schedulefree_package_is_scored_and_saved_in_its_eval_mode():
    run = resumed_exactly("optimizer._target_=schedulefree.AdamWScheduleFree", "optimizer.lr=0.02")
    assert_same_weights(run, train("rule", *TORCH, "optimizer=schedule_free", "optimizer.lr=0.02"))
    settings = ["optimizer._target_=schedulefree.AdamWScheduleFree", "optimizer.lr=0.02"]
    often = train("often", *TORCH, *settings, "trainer.validate_every_steps=1")
    assert saved(often.dir)["model/1.weight"].tobytes() == saved(run.dir)["model/1.weight"].tobytes()


def test_a_users_rule_and_schedule_train_a_torch_model():
    run = resumed_exactly("optimizer._target_=own.Whitened", "optimizer.lr=0.05", "scheduler._target_=own.InverseRoot")
    assert history(run.dir, "train")[-1]["lr"] == pytest.approx(0.05 / (1 + 11 / 10) ** 0.5)
    assert saved(run.dir)["optimizer/gram/3.weight"].shape == (7, 7)


@pytest.mark.parametrize(
    ("target", "setting", "message"),
    [
        ("torch.optim.Adam", "optimizer.groups=[{ndim: 1, optimizer: lion}]", "must be a _target_ that names a torch"),
        ("torch.optim.Rprop", "optimizer.groups=[{ndim: 1, weight_decay: 0.1}]", "which Rprop does not have"),
        ("torch.optim.Adam", "optimizer.groups=[{match: nothing}]", "groups.0 matches no parameter"),
        ("own.Whitened", "optimizer.groups=[{ndim: 1, optimizer: {_target_: torch.optim.SGD}}]", "one of mlrun's"),
        ("schedulefree.AdamWScheduleFree", "trainer.ema_decay=0.9", "has its own eval"),
    ],
)
def test_what_cannot_apply_is_refused(target, setting, message):
    with pytest.raises(InputError, match=message):
        train("run", *TORCH, f"optimizer._target_={target}", setting)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        ["optimizer=muon", 'optimizer.groups=[{match: "5.*", optimizer: adafactor}]'],
        ["optimizer._target_=schedulefree.AdamWScheduleFree", "optimizer.groups=[{ndim: 1, lr_scale: 0.5}]"],
    ],
    ids=["rules", "schedulefree"],
)
def test_a_sharded_torch_model_gets_the_numbers_of_one_process(settings):
    settings = [*settings, "trainer.microbatch_size=16"]
    sharded = resumed_exactly(*settings, "engine.devices=2", "engine.shard=true")
    assert_same_weights(sharded, train("one", *TORCH, *settings))
