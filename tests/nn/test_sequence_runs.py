"""Whole runs of portable models over rows of unequal length."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mlrun
from support import ENGINES, history, saved

BRIEF = ["trainer.max_steps=4", "trainer.log_every_steps=1", "trainer.batch_size=16", "trainer.max_val_batches=1"]


@pytest.fixture(autouse=True)
def user(project):
    shutil.copy(Path(__file__).with_name("user_code") / "sequences.py", project)


def settings(model):
    return ["data._target_=sequences.rows", f"model._target_=sequences.{model}"]


def train(model, *overrides):
    return mlrun.train(None, [*settings(model), *overrides])


def assert_close_weights(one, other, tolerance):
    ours, theirs = saved(one), saved(other)
    for name in (name for name in ours if name.startswith("model/")):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("model", "epochs"), [("Recurrent", 4), ("Transformer", 25)])
def test_it_learns_which_token_came_last(model, epochs):
    assert train(model, f"trainer.epochs={epochs}", "optimizer.lr=0.02").metrics["val/accuracy"] > 0.95


@pytest.mark.parametrize("model", ["Recurrent", "Transformer"])
def test_padding_changes_no_number(model):
    plain, filled, wider = (
        train(model, *BRIEF, "dtype=float64", *more) for more in ([], ["data.filler=3"], ["data.width=13"])
    )
    assert history(plain.dir) == history(filled.dir)
    assert_close_weights(plain.dir, filled.dir, 0)
    assert_close_weights(plain.dir, wider.dir, 1e-12)


@pytest.mark.parametrize("engine", ["torch", pytest.param("popxl", marks=pytest.mark.long)])
def test_engines_agree(engine):
    dtype, tolerance = ("float32", 1e-5) if engine == "popxl" else ("float64", 1e-8)
    ours, theirs = (
        train("Everything", *BRIEF, "optimizer=sgd", "optimizer.lr=0.01", f"dtype={dtype}", *more)
        for more in ([], ENGINES[engine])
    )
    assert_close_weights(ours.dir, theirs.dir, tolerance)
    assert theirs.metrics["val/loss"] == pytest.approx(ours.metrics["val/loss"], rel=tolerance)


def test_onnx_gives_the_same_outputs(cli):
    import onnxruntime

    run = train("Everything", *BRIEF)
    cli("export", run.dir, "--out", "model.onnx")
    x = {"tokens": np.random.default_rng(0).integers(4, size=(5, 8)), "mask": np.arange(8) < np.c_[[0, 1, 4, 7, 8]]}
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, {f"x/{name}": x[name] for name in x})
    np.testing.assert_allclose(found, mlrun.load(run).outputs(x), atol=1e-5)


def test_a_stack_gives_each_trial_its_own_numbers():
    from mlrun.config.schema import load_config
    from mlrun.config.user_code import importing_from
    from mlrun.tasks.assemble import assemble
    from mlrun.training.stack import stack_states
    from mlrun.training.stackable import stack_programs

    with importing_from([Path.cwd()]):
        configs = (
            load_config(None, [*settings("Everything"), *BRIEF, "dtype=float64", f"seed={n}"])[0] for n in (0, 1)
        )
        tasks = [assemble(config, Path("unused")) for config in configs]
    assert tasks[0].stack_key() == tasks[1].stack_key() is not None
    batches = [task.feed.draw(0).microbatches[0] for task in tasks]
    both = batches[0]._replace(arrays=stack_states([batch.arrays for batch in batches]))
    program = stack_programs([task.stack_program() for task in tasks])
    with tasks[0].engine.open(program, stack_states([task.state for task in tasks])) as session:
        _, stacked = session.gradients(both)
    for slot, (task, batch) in enumerate(zip(tasks, batches, strict=True)):
        with task.open(task.state) as session:
            for name, gradient in session.gradients(batch)[1].items():
                np.testing.assert_allclose(stacked[name][slot], gradient, rtol=0, atol=1e-12, err_msg=name)
