"""The update Graph of each newer rule, over 100 steps, against an implementation from another project."""

import lion_pytorch
import numpy as np
import pytest
import schedulefree
import torch

from mlrun import nn, optim
from mlrun.engines.numpy.in_place import InPlaceUpdate
from mlrun.optim.adafactor import Adafactor
from mlrun.optim.muon import Muon
from mlrun.optim.rules import SGD, Adagrad, AdamW, Group, Lion
from mlrun.optim.schedule_free import ScheduleFree
from mlrun.optim.update import scored_weights
from mlrun.training.settings import TrainerSettings
from mlrun.training.updating import plan_update, update_program

SHAPES = {"tall": (7, 3), "square": (4, 4), "wide": (2, 9), "kernel": (4, 2, 3, 3), "vector": (5,), "number": ()}
MATRICES = ["tall", "square", "wide"]
STEPS = 100


def draw(seed, names):
    return {name: np.asarray(np.random.default_rng([seed, *SHAPES[name]]).normal(size=SHAPES[name])) for name in names}


def gradient(weight, noise):
    """It depends on the weight, so that an error in one step reaches the later ones."""
    return noise + weight / 2


def ours(rule, names=SHAPES, rate=lambda step: 1, **trainer):
    """The State after the last step."""
    weights = {f"model/{name}": each for name, each in draw(0, names).items()}
    update = plan_update(rule, TrainerSettings(**trainer), weights, dict.fromkeys(weights, True), [])
    running = InPlaceUpdate(*update_program(update, weights, "float64"))
    for step in range(STEPS):
        inputs = {name: np.float64(each) for name, each in update.hyperparameters(step, rule.lr * rate(step)).items()}
        for name, noise in draw(step + 1, names).items():
            inputs[f"grad/model/{name}"] = gradient(running.state[f"model/{name}"], noise)
        running.apply(inputs | {"objective": np.float64(0), "active": np.True_}, step)
    return running.state


def theirs(make, names=SHAPES, rate=lambda step: 1):
    """The parameters after the last step, and the optimizer."""
    parameters = {name: torch.tensor(each) for name, each in draw(0, names).items()}
    optimizer = make(list(parameters.values()))
    getattr(optimizer, "train", list)()
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate(step)
        for name, noise in draw(step + 1, names).items():
            parameters[name].grad = gradient(parameters[name], torch.tensor(noise))
        optimizer.step()
    return parameters, optimizer


def assert_close(state, parameters, bound=1e-10):
    for name, parameter in parameters.items():
        np.testing.assert_allclose(state[f"model/{name}"], parameter.numpy(), rtol=0, atol=bound, err_msg=name)


def falling(step):
    return 1 - step / 150


@pytest.mark.parametrize(
    ("rule", "reference", "options"),
    [
        (Adagrad, torch.optim.Adagrad, {}),
        (Adagrad, torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 2, "weight_decay": 0.1}),
        (Adafactor, torch.optim.Adafactor, {}),
        (Adafactor, torch.optim.Adafactor, {"lr": 0.3, "beta2_decay": -0.3, "eps": (0.9, 1), "weight_decay": 0.1}),
        (Adafactor, torch.optim.Adafactor, {"d": 1.2}),
        (Lion, lion_pytorch.Lion, {}),
        (Lion, lion_pytorch.Lion, {"lr": 0.01, "betas": (0.5, 0.8), "weight_decay": 0.3}),
    ],
)
def test_it_equals_its_reference(rule, reference, options):
    expected, _ = theirs(lambda parameters: reference(parameters, **options), rate=falling)
    assert_close(ours(rule(**options), rate=falling), expected)


@pytest.mark.parametrize(
    "options", [{}, {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.1, "r": 0.5, "weight_lr_power": 1}]
)
def test_schedule_free_trains_and_scores_the_weights_that_the_package_does(options):
    def rate(step):
        return min((step + 1) / 10, falling(step))

    expected, optimizer = theirs(lambda parameters: schedulefree.AdamWScheduleFree(parameters, **options), rate=rate)
    state = ours(ScheduleFree(**options), rate=rate)
    assert_close(state, expected)
    optimizer.eval()
    assert_close(scored_weights(state), expected)
    assert not np.allclose(scored_weights(state)["model/tall"], state["model/tall"])


def test_an_ema_follows_the_weights_that_a_rule_evaluates():
    plain, averaged = ours(ScheduleFree(lr=0.1)), ours(ScheduleFree(lr=0.1), ema_decay=1e-12)
    np.testing.assert_allclose(scored_weights(averaged)["model/tall"], scored_weights(plain)["model/tall"], atol=1e-10)


MUON = [
    {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"},
    {"lr": 0.02, "adjust_lr_fn": "original", "nesterov": False, "momentum": 0.8, "ns_steps": 3, "weight_decay": 0},
]


@pytest.mark.parametrize("options", MUON)
@pytest.mark.parametrize(("widened", "bound"), [(True, 1e-10), (False, 2e-2)])
def test_muon_equals_torchs_which_iterates_in_bfloat16_unless_stopped(options, widened, bound, monkeypatch):
    if widened:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    expected, _ = theirs(lambda parameters: torch.optim.Muon(parameters, **options), MATRICES, falling)
    assert_close(ours(Muon(**options), MATRICES, falling), expected, bound)


def test_muon_flattens_kernels_and_leaves_the_rest_to_adamw(monkeypatch):
    state = ours(Muon(**MUON[0], adamw_lr=0.005, adamw_betas=(0.8, 0.9)), rate=falling)
    options = {"lr": 0.005, "betas": (0.8, 0.9), "weight_decay": 0.1}
    assert_close(state, theirs(lambda each: torch.optim.AdamW(each, **options), ["vector", "number"], falling)[0])

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    flat = torch.tensor(draw(0, ["kernel"])["kernel"]).flatten(1)
    optimizer = torch.optim.Muon([flat], **MUON[0])
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.02 * falling(step)
        flat.grad = gradient(flat, torch.tensor(draw(step + 1, ["kernel"])["kernel"]).flatten(1))
        optimizer.step()
    assert_close(state, {"kernel": flat.reshape(SHAPES["kernel"])})


def test_each_group_has_its_own_rule_and_its_rate_follows_the_schedule():
    groups = (
        Group(ndim=2, optimizer=AdamW(lr=0.03), lr_scale=0.5),
        Group(match="wide", optimizer=AdamW(lr=0.01), weight_decay=0.2),  # it differs only in its rate
        Group(match="kernel", optimizer=Adagrad(lr=0.2)),
    )
    state = ours(SGD(lr=0.05, momentum=0.5, groups=groups), rate=falling)
    for names, make in [
        (["tall", "square"], lambda each: torch.optim.AdamW(each, 0.015)),
        (["wide"], lambda each: torch.optim.AdamW(each, 0.005, weight_decay=0.2)),
        (["kernel"], lambda each: torch.optim.Adagrad(each, 0.2)),
        (["vector", "number"], lambda each: torch.optim.SGD(each, 0.05, momentum=0.5)),
    ]:
        assert_close(state, theirs(make, names, falling)[0])


@pytest.mark.parametrize(("name", "rule"), [("Lion", Lion), ("Muon", Muon)])
def test_a_hand_written_loop_takes_the_steps_of_a_run(name, rule):
    parameters = {name: nn.Parameter(each) for name, each in draw(0, SHAPES).items()}
    options = {"lr": 0.01} | ({"adamw_lr": 0.003} if rule is Muon else {})
    optimizer = getattr(optim, name)(parameters.values(), **options)
    for step in range(STEPS):
        for key, noise in draw(step + 1, SHAPES).items():
            parameters[key].grad = gradient(parameters[key].data, noise)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_close(ours(rule(**options)), parameters)
