"""The NumPy engine is the reference. It shares no kernel or derivative with this one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mlrun
from engines.torch.runs import assert_close_runs, line_of, start, stopped_at
from mlrun import nn
from mlrun.autograd import Tensor, concat, maximum, where
from mlrun.autograd.primitives import PRIMITIVES
from mlrun.autograd.tracing import trace
from mlrun.config.schema import load_config
from mlrun.engines.numpy.plan import Plan
from mlrun.engines.torch.lowering import KERNELS, Lowered
from mlrun.engines.torch.update.graph_update import GraphUpdate
from mlrun.tasks.assemble import assemble
from mlrun.training.loop import NullLogger

pytestmark = pytest.mark.usefixtures("user")

MODELS = {
    "mlp": ["model={name:mlp,hidden:[16,8],dropout:0.2,batch_norm:true}"],
    "cnn": ["model={name:cnn,channels:[4,8],hidden:[8],dropout:0.2,batch_norm:true}"],
    "resnet": ["model={name:resnet,channels:[4,8]}"],
}
OPTIMIZERS = {
    "sgd": "{name:sgd,lr:0.01,momentum:0.9,weight_decay:0.01}",
    "adam": "{name:adam,amsgrad:true}",
    "adamw": "adamw",
    "rmsprop": "{name:rmsprop,lr:0.001,momentum:0.5,centered:true}",
    "lamb": "lamb",
}
SCHEDULES = {
    "constant": "{name:constant,warmup_steps:20}",
    "step": "{name:step,step_size:1}",
    "multistep": "{name:multistep,milestones:[1,2]}",
    "exponential": "{name:exponential,gamma:0.5}",
    "cosine": "cosine",
    "onecycle": "onecycle",
    "plateau": "{name:plateau,patience:0,threshold:0.9}",
}
EVERY = [(model, optimizer, schedule) for model in MODELS for optimizer in OPTIMIZERS for schedule in SCHEDULES]
# Each model, optimizer and schedule at least once.
SOME = list(zip([*MODELS, *["mlp"] * len(SCHEDULES)], [*OPTIMIZERS] * 2, SCHEDULES, strict=False))
SOME.append(("cnn", "rmsprop", "onecycle"))  # the most sensitive to the last bit of a square root
CASES = [each if each in SOME else pytest.param(*each, marks=pytest.mark.long) for each in EVERY]


def settings(model, optimizer, schedule):
    chosen = [*MODELS[model], f"optimizer={OPTIMIZERS[optimizer]}", f"scheduler={SCHEDULES[schedule]}"]
    return [*chosen, "trainer.max_steps=200", "trainer.batch_size=16"]


def distance(ours, theirs):
    first, second = (np.concatenate([side[name].ravel() for name in ours]).astype(float) for side in (ours, theirs))
    return np.linalg.norm(first - second) / np.linalg.norm(first)


@pytest.mark.parametrize(("model", "optimizer", "schedule"), CASES)
def test_200_steps_in_float64_end_within_1e_8(model, optimizer, schedule):
    common = [*settings(model, optimizer, schedule), "dtype=float64"]
    assert_close_runs(*(mlrun.train(None, [*common, f"engine={engine}"]) for engine in ("numpy", "torch")))


@pytest.mark.parametrize(("model", "optimizer", "schedule"), CASES)
def test_float32_gradients_and_updates_agree(user, model, optimizer, schedule):
    common = settings(model, optimizer, schedule)
    reference, ours = (assemble(load_config(None, [*common, f"engine={e}"])[0], user) for e in ("numpy", "torch"))
    program, loop = reference.feed.program, reference.start_loop(NullLogger())
    with reference.engine.open(program, reference.state) as first, ours.engine.open(program, ours.state) as second:
        for number in range(10):
            step, state = loop.step_after(number), first.state()
            second.load(state)
            (outputs, grads), (our_outputs, our_grads) = (h.gradients(step.microbatches[0]) for h in (first, second))
            assert our_outputs["objective"] == pytest.approx(outputs["objective"], rel=1e-5)
            assert distance(grads, our_grads) < 1e-5
            inputs = {f"grad/{name}": grad for name, grad in grads.items()} | {"objective": outputs["objective"]}
            inputs |= {f"written/{name}": value for name, value in outputs.items()}
            updated, inputs = ({name: torch.tensor(each) for name, each in side.items()} for side in (state, inputs))
            GraphUpdate(program.update, updated, torch.device("cpu")).apply(updated, {**step.hyper, **inputs})
            first.train([step])
            for name, expected in first.state().items():
                np.testing.assert_allclose(updated[name], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("first", "second"), [("numpy", "torch"), ("torch", "numpy")])
def test_a_run_stopped_on_one_engine_finishes_on_the_other(first, second):
    common = ["dtype=float64", "trainer.ema_decay=0.9", "trainer.clip_norm=1", "trainer.microbatch_size=6"]
    common += ["trainer.track_grad_norm=1.5", "trainer.clip_value=0.2", f"engine={first}"]
    moved = mlrun.resume(stopped_at(7, "portable.yaml", common), [f"engine={second}"])
    assert moved.record.engine == second
    assert_close_runs(moved, mlrun.train("portable.yaml", common))


def test_the_loss_scale_stays_behind_when_a_run_moves_to_numpy():
    run = mlrun.resume(stopped_at(7, "portable.yaml", ["engine.precision=16-mixed"]), ["engine=numpy"])
    assert run.status == "completed"


def test_every_primitive_is_lowered():
    assert KERNELS.keys() == PRIMITIVES.keys()


def everything(x):
    flat, image, index = x.reshape(4, 9), x.reshape(1, 4, 3, 3), x.reshape(4, 9).argmax(1)
    smooth = x.sin() + x.cos() * x.tanh() - x.sigmoid() / x.exp() + (x.abs() + 1).log().sqrt().detach() ** 3
    kinked = maximum(x, -x * 2) + where((x < 0) | ~(x <= 1) & x.isfinite() | (x == 2), x.relu(), (x * 15).softplus())
    moved = concat([flat[:, ::2], flat.transpose(0, 1)[index].transpose(0, 1)], 1)
    return [
        smooth + kinked + nn.GELU()(x),
        moved + flat.gather(1, index.reshape(4, 1)) + flat.max(1).reshape(4, 1).broadcast_to(4, 9),
        (flat @ flat.transpose(0, 1)).log_softmax() + flat.var(1) + (x > 0).to("float64").sum().sum(),
        flat._op("layer_norm", flat[0], flat[1], eps=1e-3),
        image._op("conv2d", x.reshape(2, 2, 3, 3), x[:2], stride=(2, 1), padding=(2, 2), dilation=(2, 1), groups=2),
        nn.MaxPool2d(2, 1, 1)(image) + nn.AvgPool2d(2, 1, 1)(image),
    ]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.sampled_from([-2.0, -0.5, 0.0, 0.25, 1.0, 2.0]), min_size=36, max_size=36))
def test_values_and_gradients_agree_at_ties_and_kinks(values):
    x = np.array(values)

    def record(tracer):
        parts = everything(tracer.declare("x", Tensor(x)))
        weighted = [(part * np.cos(np.arange(part.size)).reshape(part.shape)).sum() for part in parts]
        return {"objective": sum(weighted[1:], weighted[0]), **{str(n): part for n, part in enumerate(parts)}}

    graph, leaf = trace(record), torch.tensor(x, requires_grad=True)
    (expected, grads), outputs = Plan(graph, ["x"]).run({"x": x}), Lowered(graph, leaf.device)({"x": leaf})
    outputs["objective"].backward()
    for name in expected:
        np.testing.assert_allclose(outputs[name].detach(), expected[name], atol=1e-10, rtol=0)
    np.testing.assert_allclose(leaf.grad, grads["x"], atol=1e-9, rtol=0)


@pytest.mark.parametrize("channels", [2, 5, 16])
@pytest.mark.parametrize(("stride", "padding"), [((2, 2), (0, 0)), ((1, 2), (0, 0)), ((3, 2), (2, 1))])
def test_a_strided_1x1_convolution_of_few_channels_has_the_right_gradients(channels, stride, padding):
    rng, layout = np.random.default_rng(0), {"stride": stride, "padding": padding, "dilation": (1, 1), "groups": 1}
    arrays = [rng.normal(size=shape) for shape in ((32, channels, 32, 32), (16, channels, 1, 1))]
    found = []
    for convolve, dtype in ((KERNELS["conv2d"], torch.float32), (torch.nn.functional.conv2d, torch.float64)):
        leaves = [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]
        out = convolve(*leaves, **layout)
        found.append([out.detach(), *torch.autograd.grad(out.square().sum(), leaves)])
    for ours, exact in zip(*found, strict=True):
        assert (ours - exact).norm() < 1e-5 * exact.norm()


def test_a_source_that_needs_the_weights_gets_those_of_each_step(user):
    task = assemble(load_config("digits_mlp", ["engine=torch", "trainer.max_steps=3"])[0], user)
    source, seen = task.feed.source, []
    draw, source.needs_state = source.draw, True
    source.draw = lambda step, state: seen.append((step, state["model/head.0.bias"].tobytes())) or draw(step)
    with task.open(task.state) as session:
        session.fit(task.start_loop(NullLogger()))
    assert [step for step, _ in seen] == [0, 1, 2] and len({weights for _, weights in seen}) == 3


def test_faults_of_a_portable_model_name_the_users_line(user):
    (user / "own.py").write_text("""
import numpy as np
from mlrun import nn
from mlrun.autograd import Function

class Double(Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)

class Custom(nn.Linear):
    def forward(self, x):
        return Double.apply(super().forward(x))

class Words(nn.Embedding):
    def forward(self, x):
        return super().forward(x)

def words():
    return {"train": (np.arange(67) // 15 % 4, np.arange(67) % 3)}
""")
    with pytest.raises(mlrun.InputError, match=line_of("own.py", "Double.apply")):
        mlrun.train("portable.yaml", ["model={_target_:own.Custom,_args_:[4,3]}"])
    run = start(
        "portable.yaml", ["model={_target_:own.Words,_args_:[3,3]}", "data._target_=own.words", "trainer.shuffle=false"]
    )
    assert run.status == "failed" and line_of("own.py", "return super().forward(x)") in run.error
