"""That the benchmark measures and judges rightly. Nothing here depends on speed."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TWO_CHILDREN = """
import subprocess, sys
holding = "import sys; held = b'x' * 100_000_000; print(flush=True); sys.stdin.read()"
children = [subprocess.Popen([sys.executable, "-c", holding], stdin=-1, stdout=-1) for _ in range(2)]
for child in children:
    child.stdout.readline()
import time; time.sleep(2)
for child in children:
    child.communicate()
"""


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    before = set(sys.modules)
    yield importlib.import_module("peers")
    for name in {"peers", "contenders", "measure", "scripts", "scripts.tasks"} - before:
        del sys.modules[name]


def test_the_summary_gives_losses_as_well_as_wins(peers):
    row = peers.define_rows(2, "", "cpu")["digits"]
    for seconds, ratio in ([1, 2, 9], "5.0x as fast"), ([20], "2.00x its time"):
        results = {peers.NUMPY: peers.Result(seconds, 1, 1), peers.LIGHTNING: peers.Result([10], 1, 1)}
        assert list(peers.summary([(row, results)]))[-1].endswith(f"| {ratio} |")


def test_jax_counts_by_its_faster_form(peers):
    results = {name: peers.Result([each], 1, 1) for name, each in ((peers.NUMPY, 1), (peers.SCAN, 8), (peers.STEPS, 4))}
    line = list(peers.summary([(peers.define_rows(2, "", "cpu")["jax-start"], results)]))[-1]
    assert line.endswith(f"| {peers.STEPS}: 4 s | 0.25x its time |")


@pytest.mark.parametrize(("theirs", "problems"), [(0.87, 0), (0.80, 1)])
def test_accuracies_that_disagree_are_a_failure(peers, theirs, problems):
    accuracies = {peers.NUMPY: 0.88, peers.LOOP: theirs, peers.FLOOR: None}
    results = {name: peers.Result([1], 1, accuracy) for name, accuracy in accuracies.items()}
    assert len(list(peers.disagreements([(peers.define_rows(2, "", "cpu")["mlp"], results)]))) == problems


@pytest.mark.long
def test_memory_is_that_of_the_whole_process_tree():
    """From a fresh process, since on Linux a child's peak starts at its parent's."""
    code = f"import measure; print(measure.run_python('-c', {TWO_CHILDREN!r}).megabytes)"
    assert 200 < float(subprocess.check_output([sys.executable, "-c", code], cwd=BENCHMARKS)) < 300


@pytest.mark.long
def test_every_contender_trains_the_digits_alike():
    command = [sys.executable, BENCHMARKS / "peers.py", "--row", "digits", "--repeats", "1"]
    assert subprocess.check_output(command, text=True).count("| 0.9") >= 4
