"""Queueing several steps as on a GPU, and stacks of trials."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch

import mlrun
from mlrun.autograd.stacking import stack_graphs
from mlrun.config.schema import load_config
from mlrun.engines.torch import accumulation
from mlrun.engines.torch import session as sessions
from mlrun.engines.torch.graph_network import GraphNetwork
from mlrun.engines.torch.session import MOST_STEPS, TorchSession, steps_to_queue
from mlrun.tasks.assemble import assemble
from mlrun.training.engine import Outcome
from mlrun.training.loop import NullLogger
from mlrun.training.stack import Stack, stack_states
from support import saved


def prepared(folder, *settings, count=6):
    model = "model={name:mlp,hidden:[8],dropout:0.2,batch_norm:true}"
    task = assemble(load_config(None, ["engine=torch", model, *settings])[0], folder)
    loop = task.start_loop(NullLogger())
    return task, [loop.step_after(number) for number in range(count)]


def opened(task, device="cpu"):
    engine, program, state, device = task.engine, task.feed.program, task.state, torch.device(device)
    return TorchSession(engine, program, GraphNetwork(program, state, device, engine), state, device)


def poisoned(step):
    (batch,) = step.microbatches
    return step._replace(microbatches=[batch._replace(arrays=batch.arrays | {"x": batch.arrays["x"] * np.nan})])


def assert_same(first, second):
    assert {name: each.tobytes() for name, each in first.items()} == {name: second[name].tobytes() for name in second}


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_a_call_of_several_steps_ends_at_one_that_is_not_finite(project, optimizer):
    task, steps = prepared(project, f"optimizer={optimizer}")
    together, singly = opened(task), opened(task)
    outcomes = together.train([*steps[:3], poisoned(steps[3]), *steps[4:]])
    assert [bool(each.reports["finite"]) for each in outcomes] == [True, True, True, False]
    for step, outcome in zip(steps[:3], outcomes, strict=False):
        assert_same(singly.train([step])[0].outputs[0], outcome.outputs[0])
    assert_same(together.state(), singly.state())


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_an_inactive_step_changes_nothing(project, optimizer):
    task, (step,) = prepared(project, f"optimizer={optimizer}", count=1)
    session = opened(task)
    session.train([step._replace(hyper={**step.hyper, "active": False})])
    assert_same(session.state(), task.state)


def test_steps_are_queued_without_reading_from_the_device(project, monkeypatch):
    """Torch's meta device has no values, so reading one raises. It stands in for a GPU, where that would wait."""
    waits = []
    for module in (accumulation, sessions):
        monkeypatch.setattr(module, "fetch", lambda tensor: np.ones(tensor.shape))
        monkeypatch.setattr(module, "wait", waits.append)
    settings = [
        "trainer.clip_norm=1",
        "trainer.ema_decay=0.9",
        "trainer.track_grad_norm=2",
        "trainer.microbatch_size=8",
    ]
    task, steps = prepared(project, *settings, count=3)
    session = opened(task, "meta")
    assert len(session.train(steps)) == 3 and len(waits) == 1
    session.steps_per_call = 3
    assert len(list(session.forward_all([steps[0].microbatches[0]] * 3))) == 3 and len(waits) == 2


def test_slow_or_large_steps_are_not_queued(project):
    _, (step,) = prepared(project, count=1)
    small, large = (Outcome([{"prediction": np.empty(size, np.uint8)}], {}) for size in (10, 2**26))
    assert steps_to_queue(step, small, 1e-4) == MOST_STEPS
    assert steps_to_queue(step, small, 1.0) == steps_to_queue(step, large, 1e-4) == 1


def test_lightning_is_not_imported_without_callbacks(user):
    (user / "bare.py").write_text("import torch\ndef net(): return torch.nn.Linear(4, 3)")
    overrides = ["model._target_=bare.net", "optimizer._target_=torch.optim.SGD", "engine.trainer_args.benchmark=true"]
    code = f"import mlrun, sys; mlrun.train('torch.yaml', {overrides}); sys.exit('pytorch_lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_stack_trains_each_trial_as_if_alone_though_one_diverges(project):
    settings = ["dtype=float64", "trainer.max_steps=5", "trainer.microbatch_size=16"]
    rates = ["1e-3", "1e200", "1e-2"]
    trials = [prepared(project, *settings, f"optimizer.lr={lr}", f"seed={n}")[0] for n, lr in enumerate(rates)]
    programs, loops = [each.feed.program for each in trials], [each.start_loop(NullLogger()) for each in trials]
    graphs = {mode: {16: stack_graphs([getattr(each, mode)[16] for each in programs])} for mode in ("train", "eval")}
    program = dataclasses.replace(programs[0], **graphs, update=stack_graphs([each.update for each in programs]))
    with trials[0].engine.open(program, stack_states([each.state for each in trials])) as session:
        session.fit(Stack(loops))
    assert [loop.failure is None for loop in loops] == [True, False, True]
    for seat in (0, 2):
        alone, loop = opened(trials[seat]), trials[seat].start_loop(NullLogger())
        alone.fit(loop)
        assert loops[seat].progress.metrics == pytest.approx(loop.progress.metrics, abs=1e-8)
        for name, expected in alone.state().items():
            np.testing.assert_allclose(session.state()[name][seat], expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_buffer_set_to_a_weight_keeps_its_value_from_before_the_update(project, optimizer):
    (project / "own.py").write_text("""
import numpy as np
from mlrun import nn

class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.register_buffer("before", np.zeros(10, "float32"))

    def forward(self, x):
        if self.training:
            self.before = self.bias.detach()
        return super().forward(x.flatten(1))
""")
    settings = ["engine=torch", "model={_target_:own.Remembering}", f"optimizer={optimizer}", "trainer.max_steps=1"]
    state = saved(mlrun.train(None, settings).dir)
    initial = saved(mlrun.train(None, [*settings, "optimizer.lr=0"]).dir)["model/bias"]
    assert (state["model/bias"] != initial).all() and (state["model/before"] == initial).all()
