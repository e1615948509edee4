import json
import sys

import numpy as np
import pytest
import torch

import mlrun
from engines.torch.runs import line_of, start, stopped_at
from mlrun.config.schema import load_config
from mlrun.config.user_code import importing_from
from mlrun.tasks.assemble import assemble
from support import assert_same_run, history, saved

pytestmark = pytest.mark.usefixtures("user")

BY_HAND = ["dtype=float64", "data._target_=rows.plain", "model.dropout=0", "trainer.shuffle=false"]


@pytest.mark.parametrize(
    ("overrides", "optimizer", "scheduler"),
    [
        (
            ["optimizer=adamw"],
            torch.optim.AdamW,
            lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15),
        ),
        (
            ["optimizer._target_=torch.optim.Adagrad", "optimizer.lr=0.1"],
            lambda parameters: torch.optim.Adagrad(parameters, 0.1),
            lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15),
        ),
        (
            ["scheduler._target_=torch.optim.lr_scheduler.LinearLR", "scheduler.interval=step"],
            torch.optim.Adam,
            torch.optim.lr_scheduler.LinearLR,
        ),
        (
            [
                "optimizer._target_=torch.optim.NAdam",
                "scheduler={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:0.01,total_steps:15}",
            ],
            torch.optim.NAdam,
            lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 15),
        ),
    ],
)
def test_a_resumed_run_equals_a_hand_written_loop(user, overrides, optimizer, scheduler):
    settings = [
        *BY_HAND,
        *overrides,
        "trainer.clip_norm=0.5",
        "trainer.track_grad_norm=2",
        "trainer.keep_checkpoints=9",
    ]
    run = mlrun.resume(stopped_at(7, "torch.yaml", settings))
    with importing_from([user]):
        import nets
        import rows

        model, (x, y) = nets.Net(0).double(), rows.plain()["train"]
    initial = saved(run.dir, "step-000000000")
    model.load_state_dict({name: torch.tensor(initial[f"model/{name}"]) for name in model.state_dict()})
    optimizer = optimizer(model.parameters())
    scheduler, records = scheduler(optimizer), iter(history(run.dir, "train"))
    for inputs, labels in list(zip(x.double().split(16), torch.tensor(y).split(16), strict=True)) * 3:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        expected = {"grad_norm/4.bias": model[4].bias.grad.norm().item(), "loss": loss.item()}
        expected["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        expected["lr"] = optimizer.param_groups[0]["lr"]
        record = next(records)
        assert {name: record[name] for name in expected} == pytest.approx(expected, abs=1e-9)
        optimizer.step()
        scheduler.step()
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(saved(run.dir)[f"model/{name}"], tensor, atol=1e-9, rtol=0)
    assert json.loads((run.dir / "run.json").read_text())["tier"] == "torch"


@pytest.mark.parametrize("tier", ["portable", "torch"])
@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.ema_decay=0.9", "trainer.microbatch_size=8"],
        ["data.train=8", "trainer.batch_size=1", "MODEL"],
        ["engine.precision=bf16-mixed"],
        ["engine.precision=16-mixed"],
        ["engine.callbacks=[{_target_:nets.Counter}]"],
    ],
)
def test_a_stopped_run_resumes_to_the_same_bytes(tier, overrides):
    without_norm = "model.norm=false" if tier == "torch" else "model.batch_norm=false"
    overrides = [without_norm if each == "MODEL" else each for each in overrides]
    whole = mlrun.train(f"{tier}.yaml", overrides)
    for step in (3, 5):
        assert_same_run(mlrun.resume(stopped_at(step, f"{tier}.yaml", overrides)).dir, whole.dir)


@pytest.mark.parametrize("tier", ["portable", "torch"])
def test_loader_workers_change_nothing(tier):
    resumed = mlrun.resume(stopped_at(7, f"{tier}.yaml", ["data.num_workers=2"]))
    assert_same_run(resumed.dir, mlrun.train(f"{tier}.yaml").dir)


@pytest.mark.parametrize(
    "scheduler",
    [
        "cosine",
        "onecycle",
        "{name:step,step_size:2}",
        "{name:multistep,milestones:[1,4]}",
        "{name:exponential,gamma:0.5}",
        "{name:plateau,patience:0,threshold:0.9}",
        "{_target_:torch.optim.lr_scheduler.MultiStepLR,milestones:[1,4]}",
        "{_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0,threshold:0.9}",
    ],
)
def test_the_rates_after_a_restart_are_those_of_an_unbroken_run(scheduler):
    overrides = [f"scheduler={scheduler}", "trainer.epochs=6", "trainer.validate_every_epochs=2"]
    whole = mlrun.train("torch.yaml", overrides)
    assert_same_run(mlrun.resume(stopped_at(15, "torch.yaml", overrides)).dir, whole.dir)
    assert len({record["lr"] for record in history(whole.dir, "train")}) > 1


@pytest.mark.parametrize("kind", ["name:plateau", "_target_:torch.optim.lr_scheduler.ReduceLROnPlateau"])
@pytest.mark.parametrize(("setting", "period"), [("validate_every_epochs=2", 8), ("validate_every_steps=1", 1)])
def test_plateau_patience_counts_validations(kind, setting, period):
    scheduler = f"scheduler={{{kind},patience:1,threshold:0.9}}"
    run = mlrun.train("torch.yaml", [scheduler, "data.train=64", "trainer.epochs=7", f"trainer.{setting}"])
    assert next(each["step"] for each in history(run.dir, "train") if each["lr"] < 1e-3) == 3 * period + 1


def test_a_short_last_window_counts_as_a_whole_step(user):
    (user / "c.yaml").write_text(
        "data: {_target_: rows.ones, rows: 5}\nmodel: {_target_: nets.Weight}\nloss: model\nscheduler: constant\n"
        "optimizer: {name: sgd, lr: 1}\ntrainer: {epochs: 1, batch_size: 4, microbatch_size: 1}"
    )
    assert saved(mlrun.train("c.yaml").dir)["model/weight"] == -2


def test_groups_spare_biases_and_norms_from_decay():
    # Tracking norms keeps both runs off the fused kernel, so that what does not decay is equal to the bit.
    common = ["trainer.max_steps=1", "trainer.epochs=null", "optimizer=adamw", "trainer.track_grad_norm=2"]
    free = saved(mlrun.train("torch.yaml", [*common, "optimizer.weight_decay=0"]).dir)
    grouped = saved(mlrun.train("torch.yaml", [*common, "optimizer.groups=[{ndim:1,weight_decay:0}]"]).dir)
    assert {name for name in free if (free[name] != grouped[name]).any()} == {"model/0.weight", "model/4.weight"}
    with pytest.raises(mlrun.InputError, match="matches no parameter"):
        mlrun.train("torch.yaml", ["optimizer.groups=[{match:head*,frozen:true}]"])


@pytest.mark.parametrize("overrides", [[], ["optimizer._target_=torch.optim.Adam"], ["engine.precision=16-mixed"]])
def test_a_diverging_run_stops_with_finite_weights(user, overrides):
    (user / "armed").touch()
    faults = ["model._target_=nets.Failing", "model.how=diverges"]
    run = start("torch.yaml", [*faults, *overrides])
    if "16-mixed" in str(overrides):  # the step is taken again at a lower scale, and the fault has passed
        assert run.status == "completed"
    else:
        assert run.status == "failed" and "not finite at step 7" in run.error
    assert all(np.isfinite(array).all() for array in saved(run.dir).values())


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("tier", ["portable", "torch"])
def test_mixed_precision_is_near_float32_but_not_it(tier, precision):
    full, mixed = mlrun.train(f"{tier}.yaml"), mlrun.train(f"{tier}.yaml", [f"engine.precision={precision}"])
    assert 0 < abs(full.metrics["val/loss"] - mixed.metrics["val/loss"]) < 0.02
    assert (b"loss_scale" in saved(mixed.dir).get("engine/tree", np.empty(0)).tobytes()) == (precision == "16-mixed")


@pytest.mark.long
@pytest.mark.parametrize("tier", ["portable", "torch", "lightning"])
def test_compiling_changes_only_rounding(tier):
    overrides = ["model.dropout=0", "dtype=float64"]
    eager, compiled = (mlrun.train(f"{tier}.yaml", [*overrides, f"engine.compile={on}"]) for on in ("false", "true"))
    assert compiled.metrics == pytest.approx(eager.metrics, abs=1e-8)


@pytest.mark.long
def test_the_compiler_is_given_the_model(monkeypatch):
    graphs, real = [], torch.compile
    backend = lambda graph, inputs: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda model, **options: real(model, backend=backend, **options))
    overrides = ["dtype=float64", "trainer.epochs=1"]
    for tier in ("portable", "torch", "lightning"):
        graphs.clear()
        torch.compiler.reset()
        compiled = mlrun.train(f"{tier}.yaml", [*overrides, "engine.compile=true"])
        assert graphs
        assert compiled.metrics == pytest.approx(mlrun.train(f"{tier}.yaml", overrides).metrics, abs=1e-8)


@pytest.mark.parametrize(
    "overrides", [["data.collate_fn=rows.pad"], ["data.collate_fn._target_=rows.pad_with_labels", "loss=model"]]
)
def test_dict_batches_of_any_length_come_from_a_collate_function(overrides):
    common = ["data._target_=rows.sentences", "model._target_=nets.Bag", "metrics=auto", "optimizer.lr=0.3"]
    run = mlrun.train("torch.yaml", [*common, "trainer.epochs=8", "data.num_workers=1", *overrides])
    assert run.metrics["val/loss"] < 0.05


def test_a_torch_module_trains_on_a_datamodule_and_takes_its_batch_size():
    overrides = ["data._target_=lit.Data", "data.batch_size=32", "trainer.batch_size=null", "model._target_=nets.Lazy"]
    run = mlrun.train("torch.yaml", overrides)
    assert run.step == 9 and "test/accuracy" in run.metrics


def test_loss_terms_are_logged():
    metrics = mlrun.train("torch.yaml", ["loss._target_=nets.shaped"]).metrics
    assert metrics["val/loss"] > metrics["val/entropy"] > 0


def test_callbacks_see_every_step_and_can_log_and_stop():
    run = mlrun.train("torch.yaml", ["engine.callbacks=[{_target_:nets.Counter}]"])
    assert [run.metrics[f"train/{name}"] for name in ("steps", "epochs", "rows")] == [15, 3, 15]
    assert run.metrics["val/twice"] == pytest.approx(2 * run.metrics["val/loss"])
    for asked, ended in ((5, 5), (7, 8)):
        run = mlrun.train("torch.yaml", [f"engine.callbacks=[{{_target_:nets.Counter,stop_after:{asked}}}]"])
        assert (run.status, run.step, history(run.dir, "val")[-1]["step"]) == ("completed", ended, ended)


def test_a_handle_works_outside_fit(user):
    with importing_from([user]):
        task = assemble(load_config("torch.yaml", ["dtype=float64"])[0], user / "run")
        batch = task.feed.source.draw(0).microbatches[0]
        start = {name: array.copy() for name, array in task.state.items()}
        with task.open(start) as session:
            slope = session.gradients(batch)[1]["model/0.weight"][0, 0]
            assert all((array == start[name]).all() for name, array in session.state().items())
            objectives = []
            for shift in (1e-6, -1e-6):
                state = {name: array.copy() for name, array in start.items()}
                state["model/0.weight"][0, 0] += shift
                session.load(state)
                objectives.append(session.gradients(batch)[0]["objective"])
            assert session.forward(batch, "predict")["prediction"].shape == (16, 3)
    assert slope == pytest.approx((objectives[0] - objectives[1]) / 2e-6, rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["engine=numpy"], "Use engine=torch"),
        (["trainer.max_epochs=3"], "Use trainer.epochs"),
        (["trainer.devices=2"], "Use engine.devices"),
        (["engine=torch", "engine.trainer_args.max_epochs=3"], "is set by mlrun. Use trainer.epochs"),
        (["engine.trainer_args.accumulate_grad_batches=3"], "trainer.microbatch_size"),
        (["engine.precision=bf16-mixed", "dtype=float64"], "mixes with float32"),
        (["engine.accelerator=cuda", "engine.devices=4096"], "Set it to cpu|set engine.accelerator=cpu"),
        (["engine.num_nodes=2"], "torchrun or srun"),
        (["engine.devices=2", "trainer.microbatch_size=16"], "too few parts for 2 devices"),
        (["engine.callbacks=[{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:a}]"], "early_stop_patience"),
        (["engine.callbacks=[{_target_:nets.Net}]"], "must give a Lightning Callback"),
        (["engine.callbacks=[{_target_:nets.Counter,stop_afer:1}]"], "Did you mean 'stop_after'"),
        (["loss={_target_:torch.nn.CrossEntropyLoss,reduction:sum}", "trainer.microbatch_size=4"], "is a sum"),
        (["optimizer._target_=torch.optim.LBFGS"], "needs a closure"),
        (["model.features=5"], "cannot run on a batch.*16x4 and 5x8"),
        (["data.num_workers=-1"], "data.num_workers must be"),
        (["data._target_=rows.plain", "data.collate_fn=rows.pad"], "no samples to collate"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_exists(user, overrides, message):
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train("torch.yaml", overrides)
    assert not (user / "runs").exists()


def test_a_torch_optimizers_settings_cannot_change_on_resume():
    run = stopped_at(3, "torch.yaml", ["optimizer._target_=torch.optim.Adam", "optimizer.lr=0.1"])
    with pytest.raises(mlrun.InputError, match="Fork the run"):
        mlrun.resume(run, ["optimizer.lr=0.01"])


def test_without_torch_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(mlrun.InputError, match=r"pip install '\.\[torch\]'") as caught:
        mlrun.train("digits_mlp", ["engine=torch"])
    assert caught.value.exit_status == 2


def test_an_error_in_the_model_names_the_line_and_keeps_the_traceback(user):
    (user / "armed").touch()
    run = start("torch.yaml", ["model._target_=nets.Failing", "model.how=raises"])
    assert run.status == "failed" and line_of("nets.py", "planted") in run.error
    assert 'raise ArithmeticError("planted")' in (run.dir / "traceback.txt").read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "rows.py, line"), ("dies", "loader worker has died"), ("shape", "samples differ in shape")],
)
def test_a_fault_in_a_loader_worker_is_explained(fault, message):
    overrides = ["data._target_=rows.faulty", f"data.fault={fault}", "data.num_workers=2", "trainer.shuffle=false"]
    run = start("torch.yaml", overrides)
    assert run.status == "failed" and message in run.error
