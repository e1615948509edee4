import logging

from mlrun.checks import progress
from mlrun.checks.progress import quietly
from mlrun.tasks.rollouts import bias
from mlrun.verify import gradcheck


def test_a_long_check_says_what_is_left_ever_less_often(monkeypatch, caplog):
    clock = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with caplog.at_level(logging.INFO, "mlrun"), quietly():
        for _ in progress.with_progress(range(20), "Waiting"):
            clock[0] += 1
    told = [(10, 18), (30, 14), (70, 6)]
    assert caplog.messages == [f"Waiting: {share}%, about {left} s left." for share, left in told]


def test_the_bias_test_logs_its_progress(project, monkeypatch, caplog):
    monkeypatch.setattr(progress, "FIRST_SECONDS", 0)
    for name, value in {"_CHUNK": 2, "PILOT_BATCHES": 4, "MIN_BATCHES": 4, "MAX_CALLS": 0}.items():
        monkeypatch.setattr(bias, name, value)
    with caplog.at_level(logging.INFO, "mlrun"):
        gradcheck("variational")
    assert {"Choosing the sample size", "Testing for bias"} <= {each.partition(":")[0] for each in caplog.messages}
