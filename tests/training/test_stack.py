"""Stacks under random settings, against single Loops and against themselves resumed from uneven checkpoints."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlrun.config.schema import load_config
from mlrun.experiment.stacked import slots_at
from mlrun.tasks.assemble import assemble
from mlrun.training.loop import state_of
from mlrun.training.stack import Stack, stack_states
from mlrun.training.stackable import stack_programs

COMMON = ["dtype=float64", "engine.threads=1", "trainer.max_val_batches=2", "trainer.epochs=null"]
shared_settings = st.fixed_dictionaries(
    {
        "optimizer": st.sampled_from(["sgd", "adam", "adamw", "rmsprop", "lamb"]),
        "model": st.sampled_from(["{name:mlp,hidden:[5]}", "{name:cnn,channels:[2],batch_norm:true}"]),
        "trainer.batch_size": st.sampled_from([16, 24, 400]),
        "trainer.max_steps": st.integers(5, 14),
        "trainer.validate_every_steps": st.integers(2, 6),
        "trainer.log_every_steps": st.integers(1, 9),
    },
    optional={
        "trainer.checkpoint_every_steps": st.just(3),
        "trainer.clip_value": st.just(0.1),
        "model.dropout": st.just(0.2),
    },
)
own_settings = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2),
        "scheduler": st.sampled_from(["constant", "cosine", "{name:plateau,patience:0,threshold:0.5}"]),
        "optimizer.lr": st.sampled_from([0.0, 1e-4, 1e-3]),
    },
    optional={"trainer.early_stop_patience": st.just(1)},
)


class Logger:
    def __init__(self):
        self.records, self.checkpoints = [], []
        self.log = self.records.append

    def save(self, checkpoint):
        self.checkpoints.append(copy.deepcopy(checkpoint))  # its arrays may be the live ones


def train(tasks, checkpoints, stacked):
    loggers = [Logger() for _ in tasks]
    loops = [each.start_loop(*rest) for each, *rest in zip(tasks, loggers, checkpoints, strict=True)]
    states = [state_of(saved) if saved else each.state for each, saved in zip(tasks, checkpoints, strict=True)]
    programs, engine = [each.feed.program for each in tasks], tasks[0].engine
    if stacked:
        with engine.open(stack_programs(programs), stack_states(states)) as session:
            while not all(loop.done for loop in loops):
                session.fit(Stack([None if loop.done else loop for loop in loops]))
    else:
        for loop, program, state in zip(loops, programs, states, strict=True):
            with engine.open(program, state) as session:
                session.fit(loop)
    assert all(loop.finished for loop in loops)
    return loggers


@settings(max_examples=15)
@given(shared_settings, st.lists(own_settings, min_size=2, max_size=3), st.data())
def test_a_stack_matches_single_runs_and_resumes_to_its_own_bytes(shared, own, data):
    overrides = [[*COMMON, *(f"{key}={value}" for key, value in (shared | each).items())] for each in own]
    tasks = [assemble(load_config("digits_mlp", each)[0], Path("unused")) for each in overrides]
    assert len({each.stack_key() for each in tasks} - {None}) == 1
    together, singly = (train(tasks, [None] * len(own), stacked) for stacked in (True, False))
    for found, expected in zip(together, singly, strict=True):
        assert found.records == [pytest.approx(record, abs=1e-8) for record in expected.records]
        assert [each.step for each in found.checkpoints] == [each.step for each in expected.checkpoints]
        for name, array in expected.checkpoints[-1].arrays.items():
            np.testing.assert_allclose(found.checkpoints[-1].arrays[name], array, rtol=0, atol=1e-8)

    starts = [data.draw(st.sampled_from([None, *logger.checkpoints[:-1]])) for logger in together]
    for resumed, whole, start in zip(train(tasks, starts, True), together, starts, strict=True):
        assert resumed.records == whole.records[start.record["records"] if start else 0 :]
        ours, expected = resumed.checkpoints[-1], whole.checkpoints[-1]
        assert ours.record == expected.record
        assert {name: each.tobytes() for name, each in ours.arrays.items()} == {
            name: each.tobytes() for name, each in expected.arrays.items()
        }


def test_slots_are_given_up_once_half_of_them_are_idle():
    ends = [10, math.inf, 30, 20, math.inf, 40]
    assert [slots_at(step, ends) for step in (0, 29, 30, 40)] == [[*range(6)], [*range(6)], [1, 4, 5], [1, 4, 5]]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(0, 9))
def test_the_slots_at_a_step_hold_every_trial_that_goes_on_and_depend_on_no_later_ending(ends, step):
    active = slots_at(step, ends)
    assert {slot for slot, end in enumerate(ends) if end > step} <= set(active)
    assert active == slots_at(step, [end if end <= step else math.inf for end in ends])
