"""The update's fused and foreach kernels, against the same Graph on NumPy."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mlrun.engines.numpy.plan import Plan
from mlrun.engines.torch.update import graph_update
from mlrun.engines.torch.update.graph_update import GraphUpdate
from mlrun.optim.adafactor import Adafactor
from mlrun.optim.rules import LAMB, SGD, Adagrad, Adam, AdamW, Group, Lion, RMSprop
from mlrun.optim.schedule_free import ScheduleFree
from mlrun.optim.update import Update

SHAPES = {"a": (5, 3), "b": (5,), "c": (4, 5), "d": ()}
FUSED = [
    Adam(),
    AdamW(),
    Adam(amsgrad=True, weight_decay=0.1),
    AdamW(amsgrad=True, betas=(0.3, 0.9)),
    SGD(),
    SGD(momentum=0.9, weight_decay=0.1),
    SGD(momentum=0.9, nesterov=True),
    SGD(momentum=0.5, dampening=0.3),
]
OTHERS = [LAMB(), RMSprop(momentum=0.5, centered=True), Lion(), Adagrad(), Adafactor(), ScheduleFree()]
EXTRAS = {"clip_norm": 1.0, "clip_value": 0.3, "ema_decay": 0.9, "grad_norm": 2.0}


class OwnIntake(Adam):
    """Its arithmetic is Adam's, but with a number that torch's kernel cannot be given."""

    def scalars(self, step):
        return super().scalars(step) | {"intake2": 0.5}


def planned(rule, shapes=SHAPES, dtype="float32", **extras):
    groups = dict.fromkeys(shapes, Group(match="*"))
    if extras:
        groups["b"] = Group(match="b", lr_scale=2.0, weight_decay=0.0)
    update, random = Update(rule, groups, **extras), np.random.default_rng(0)
    weights = {f"model/{path}": np.array(random.normal(size=shape), dtype) for path, shape in shapes.items()}
    state = update.initial_state(weights)
    return update, update.graph(state, dtype), state


def tensors(arrays, device="cpu"):
    return {name: torch.tensor(each, device=device) for name, each in arrays.items()}


def gradients(seed, shapes=SHAPES, dtype="float32"):
    random = np.random.default_rng(seed)
    grads = {f"grad/model/{path}": np.array(random.normal(size=shape), dtype) for path, shape in shapes.items()}
    return grads | {"objective": np.ones((), dtype)}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-13)])
@pytest.mark.parametrize("extras", [{}, EXTRAS], ids=["plain", "extras"])
@pytest.mark.parametrize("rule", [*FUSED, *OTHERS, OwnIntake()], ids=lambda rule: type(rule).__name__)
def test_the_kernels_make_the_graphs_update(rule, extras, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(graph_update, "_CPU_BUCKET", 25)
    update, graph, state = planned(rule, dtype=dtype, **extras)
    lowered = GraphUpdate(graph, tensors(state), torch.device("cpu"))
    assert rule not in FUSED or sum(map(len, lowered._fusions.values())) == len(SHAPES)
    for step in range(4):
        hyper, given, live = update.hyperparameters(step, 0.1), gradients(step, dtype=dtype), tensors(state)
        reports = lowered.apply(live, hyper | tensors(given))
        arrays = {name: np.array(each, dtype) for name, each in hyper.items()} | {"active": np.array(True)}
        expected = Plan(graph).run(state | given | arrays)[0]
        assert expected.keys() == reports.keys() | state.keys()
        for name, array in expected.items():
            np.testing.assert_allclose((live | reports)[name], array, rtol=tolerance, atol=tolerance, err_msg=name)
        state = {name: np.array(expected[name]) for name in state}


@pytest.mark.parametrize("rule", [AdamW(), SGD(momentum=0.9), LAMB()], ids=lambda rule: rule.name)
def test_a_gradient_that_is_not_finite_changes_nothing(rule):
    update, graph, state = planned(rule, **EXTRAS)
    live, given = tensors(state), tensors(gradients(0))
    given["grad/model/c"][1, 1] = torch.inf
    assert not GraphUpdate(graph, live, torch.device("cpu")).apply(live, update.hyperparameters(0, 0.1) | given)[
        "finite"
    ]
    assert all(np.array_equal(live[name], array) for name, array in state.items())


class Kernels(TorchDispatchMode):
    """Lists the calls that a GPU would launch: all but views and arithmetic on the host."""

    def __init__(self):
        super().__init__()
        self.launched = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        first = args[0][0] if args and isinstance(args[0], list) and args[0] else args[0] if args else None
        if isinstance(first, torch.Tensor) and first.is_meta and not func.is_view:
            self.launched.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("rule", "extras", "most"),
    [(AdamW(), {}, 16), (AdamW(), {"clip_norm": 1.0, "ema_decay": 0.9}, 36), (RMSprop(), {}, 30), (Lion(), {}, 30)],
    ids=["adamw", "clipped and averaged", "rmsprop", "lion"],
)
def test_160_tensors_take_a_few_kernels_on_a_mock_gpu(rule, extras, most):
    """Torch's meta device is the mock. It has no values, so reading one, which on a GPU would wait, raises."""
    shapes = {"b": (3,)} | {str(number): (4, 3) for number in range(159)}
    update, graph, state = planned(rule, shapes, **extras)
    live, given = tensors(state, "meta"), tensors(gradients(0, shapes), "meta")
    lowered = GraphUpdate(graph, live, torch.device("meta"))
    with Kernels() as kernels:
        lowered.apply(live, update.hyperparameters(0, 0.1) | given)
    assert len(kernels.launched) <= most, kernels.launched
