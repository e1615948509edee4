"""Whatever the settings, and wherever a run is stopped or killed, it ends on the same bytes."""

import contextlib
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from faults.harness import FOLDER, press_ctrl_c, train
from support import ENGINES, after_step, assert_same_run


class Killed(BaseException):
    """Passes every handler."""


def setting(key, *values):
    return st.sampled_from([[f"{key}={value}"] for value in values])


def perhaps(key, *values):
    return st.just([]) | setting(key, *values)


SCHEDULES = ["constant", "cosine", "onecycle", "exponential", "{name:step,step_size:2}", "{name:cosine,warmup_steps:2}"]
SCHEDULES += ["{name:multistep,milestones:[2,5],interval:step}", "{name:plateau,patience:0,threshold:0.5,cooldown:1}"]
OPTIMIZERS = ["{name:sgd,momentum:0.9,nesterov:true}", "{name:adam,amsgrad:true}", "adamw", "lamb"]
OPTIMIZERS += ["{name:rmsprop,momentum:0.5,centered:true}"]
SETTINGS = st.tuples(
    setting("scheduler", *SCHEDULES),
    setting("optimizer", *OPTIMIZERS),
    setting("seed", 0, 1, 2),
    setting("trainer.batch_size", 4, 6, 8),
    perhaps("dtype", "float64"),
    perhaps("trainer.microbatch_size", 2),
    perhaps("trainer.shuffle", "false"),
    perhaps("trainer.log_every_steps", "null", 3),
    perhaps("trainer.checkpoint_every_steps", "null", 1, 5),
    perhaps("trainer.keep_checkpoints", 2),
    perhaps("trainer.validate_every_steps", 1, 5) | setting("trainer.validate_every_epochs", 2),
    perhaps("trainer.max_val_batches", 1),
    perhaps("trainer.monitor", "val/accuracy", "val/auroc", "train/loss"),
    perhaps("trainer.early_stop_patience", 1, 3),
    perhaps("trainer.clip_norm", 0.1) | setting("trainer.clip_value", 0.01),
    perhaps("trainer.track_grad_norm", 2),
    perhaps("trainer.ema_decay", 0.7),
).map(lambda parts: ["trainer.epochs=4", *(each for part in parts for each in part), "optimizer.lr=0.05"])
STOPS = st.dictionaries(st.integers(1, 12), st.booleans(), min_size=1, max_size=3)  # whether each is a kill


def kill():
    raise Killed


@pytest.mark.parametrize(
    ("engine", "examples"),
    [
        ("numpy", 15),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [("numpy", 300), ("torch", 40), ("popxl", 20)]),
    ],
)
def test_a_run_ends_on_the_same_bytes(engine, examples):
    @settings(max_examples=examples, suppress_health_check=[HealthCheck.too_slow])
    @given(SETTINGS, STOPS)
    def check(chosen, stops):
        shutil.rmtree("runs", ignore_errors=True)
        chosen = [*ENGINES[engine], *chosen, *["dtype=float32"] * (engine == "popxl")]
        for step, killed in sorted(stops.items()):
            with after_step(step, kill if killed else press_ctrl_c), contextlib.suppress(Killed, KeyboardInterrupt):
                train(*chosen, "run_id=a")
        resumed, unbroken = train(*chosen, "run_id=a"), train(*chosen)
        assert (resumed.metrics, resumed.best) == (unbroken.metrics, unbroken.best)
        assert_same_run(FOLDER, unbroken.dir)

    check()
