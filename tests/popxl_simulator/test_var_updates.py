import numpy as np
import pytest
import torch

from popxl_simulator.harness import PopartError, evaluate, normal, ops, popxl

updates = ops.var_updates


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (updates.accumulate_, 8.5),
        (updates.accumulate_square_, 9),
        (updates.accumulate_moving_average_, 3.5),
        (updates.accumulate_moving_average_square_, 5),
        (updates.accumulate_mean_, 3.2),
        (lambda t, x, f: updates.accumulate_(t, x), 10),
        (lambda t, x, f: updates.accumulator_scale_(t, f), 2),
        (lambda t, x, f: updates.accumulator_zero_(t), 0),
        (lambda t, x, f: updates.copy_var_update_(t, x), 2),
        (lambda t, x, f: ops.scaled_add_(t, x, f, f), 2.5),
        (lambda t, x, f: ops.scaled_add_(t, x, b=f), 8.5),
    ],
)
def test_known_answers(update, expected, as_tensor):
    results = evaluate(lambda t, x, f: [update(t, x, f if as_tensor else 0.25), t], 8.0, 2.0, 0.25)
    assert results == pytest.approx([expected, expected])


@pytest.mark.parametrize(
    "update",
    [
        lambda t, x, f: updates.accumulate_(t, x, 0.0),
        lambda t, x, f: updates.accumulate_square_(t, x, 0),
        lambda t, x, f: ops.scaled_add_(t, x, f, 1.0),
        lambda t, x, f: ops.scaled_add(t, x, 0.5, f),
        lambda t, x, f: updates.adam_var_update(t, x, f, f, 0.1, 0.0),
        lambda t, x, f: updates.adam_var_update(t, x, f, f, 0.1),
    ],
)
def test_builds_but_does_not_compile(ir, update):
    update(*(popxl.variable(1.0) for _ in range(3)))
    with pytest.raises(PopartError, match="cannot be compiled"):
        popxl.Session(ir)


def test_updates_do_not_broadcast(ir):
    with pytest.raises(PopartError, match="one shape"):
        updates.accumulate_(popxl.variable([1.0, 2.0]), popxl.constant(1.0))


def test_adam_updater_gives_adamw_and_counts_its_own_steps():
    gradients = [normal(5, seed=seed) for seed in range(1, 5)]

    def build(w, m, v, step):
        for g in map(popxl.constant, gradients):
            updates.accumulate_moving_average_(m, g, 0.9)
            updates.accumulate_moving_average_square_(v, g, 0.99)
            ops.scaled_add_(w, updates.adam_updater(m, v, w, step, 0.2, 0.9, 0.99), b=-0.1)
        return w, step

    w, step = evaluate(build, normal(5), np.zeros(5), np.zeros(5), 0.0)
    expected = torch.tensor(normal(5))
    optimizer = torch.optim.AdamW([expected], 0.1, (0.9, 0.99), 1e-7, 0.2)
    for g in gradients:
        expected.grad = torch.tensor(g)
        optimizer.step()
    np.testing.assert_allclose(w, expected, atol=1e-6)
    assert step == 4


def test_other_updaters():
    def build(m, v, step):
        return updates.lamb_updater(m, v), updates.adamax_updater(m, v, time_step=step, beta1=0.5), m, v

    assert evaluate(build, 6.0, 4.0, 0) == pytest.approx([3, 3, 6, 4])


@pytest.mark.parametrize(("limit", "expected"), [(10.0, [3, 3.5]), (2.0, [3, 3.8])])
def test_adam_var_update_applies_the_trust_ratio(limit, expected):
    def build(w, x):
        return updates.adam_var_update(w, x, ops.lamb_square(w), ops.lamb_square(x), 0.1, limit)

    assert evaluate(build, [3.0, 4.0], [0.0, 2.0]) == pytest.approx(expected)
