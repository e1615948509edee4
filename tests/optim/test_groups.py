"""Parameter groups, and the state that an update starts from."""

import numpy as np
import pytest

from mlrun.optim.rules import SGD, Adam, Group
from mlrun.optim.update import Update, assign_groups, scored_weights
from mlrun.settings import SettingError

PARAMETERS = {"body.weight": 2, "body.bias": 1, "head.weight": 2, "head.bias": 1}


def test_later_groups_override_only_what_they_set():
    groups = [
        Group(ndim=1, weight_decay=0.0),
        Group(match="body.*", lr_scale=0.1, frozen=True),
        Group(match="body.*", ndim=1, frozen=False),
    ]
    assigned = assign_groups(groups, PARAMETERS)
    assert {path: (group.lr_scale, group.weight_decay, group.frozen) for path, group in assigned.items()} == {
        "body.weight": (0.1, None, True),
        "body.bias": (0.1, 0.0, False),
        "head.weight": (None, None, None),
        "head.bias": (None, 0.0, None),
    }


@pytest.mark.parametrize("group", [Group(match="bias"), Group(ndim=0), Group(match="*.bias", ndim=2)])
def test_a_group_that_matches_nothing_is_refused(group):
    with pytest.raises(SettingError, match=r"optimizer\.groups\.1 matches no parameter.*body\.weight"):
        assign_groups([Group(ndim=1), group], PARAMETERS)


def test_a_group_must_pick_something():
    with pytest.raises(SettingError, match="by match, by ndim"):
        Group(frozen=True)


def test_only_what_changes_gets_slots_and_averages():
    weights = {"model/w": np.ones(2), "model/frozen": np.ones(1), "model/count": np.array(3)}
    state = Update(Adam(), {"w": Group(match="*")}, written=["count"], ema_decay=0.9).initial_state(weights)
    added = {name: value.tolist() for name, value in state.items() if name not in weights}
    assert added == {"optimizer/exp_avg/w": [0, 0], "optimizer/exp_avg_sq/w": [0, 0], "optimizer/ema/w": [1, 1]}
    state["optimizer/ema/w"] = np.full(2, 5.0)
    np.testing.assert_equal(scored_weights(state), {"model/w": [5, 5], "model/frozen": [1], "model/count": 3})


def test_a_cycled_momentum_is_used_or_refused():
    assert Update(SGD(momentum=0.5), {}).hyperparameters(0, 0.1, momentum=0.9)["hyper/momentum"] == 0.9
    with pytest.raises(ValueError, match="cycled momentum needs its slot"):
        Update(SGD(), {}).hyperparameters(0, 0.1, momentum=0.9)
