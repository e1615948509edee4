"""What the benchmarks share: running a whole process, and comparing interleaved repeats."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple


class Measurement(NamedTuple):
    seconds: float  # per epoch, validation included
    megabytes: float
    accuracy: float


def run_process(*arguments: str) -> tuple[Any, float]:
    """The JSON that a Python process prints, and its peak resident memory in MB."""
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=errors)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            errors.seek(0)
            raise SystemExit(errors.read().decode())
    return json.loads(output), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def per_epoch(ends: Sequence[float]) -> float:
    """The median time between the ends of epochs, which leaves out the first and its warming up."""
    return statistics.median(after - before for before, after in pairwise(ends))


def measure_mlrun(*settings: str) -> Measurement:
    """Through the command, so logging and a checkpoint each epoch are counted."""
    with tempfile.TemporaryDirectory() as runs:
        run, megabytes = run_process("-m", "mlrun", "train", *settings, f"runs_dir={runs}", "--json")
        records = map(json.loads, Path(run["dir"], "metrics.jsonl").read_text().splitlines())
        ends = [record["time"] for record in records if record["split"] == "val"]
    return Measurement(per_epoch(ends), megabytes, run["metrics"]["val/accuracy"])


def measure_peer(script: str, *arguments: object) -> Measurement:
    result, megabytes = run_process(str(Path(__file__).with_name(script)), *map(str, arguments))
    return Measurement(per_epoch(result["ends"]), megabytes, result["accuracy"])


def compare(title: str, contenders: Mapping[str, Callable[[], Measurement]], repeats: int) -> None:
    """Prints a Markdown table. Ratios are to the last contender."""
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(repeats)]
    seconds = {name: [each[name].seconds for each in rounds] for name in contenders}
    baseline = statistics.median(seconds[list(contenders)[-1]])
    print(f"\n| {title} | Seconds per epoch (range) | Ratio | Peak MB | Accuracy |\n| --- | --- | --- | --- | --- |")
    for name, times in seconds.items():
        median, megabytes = statistics.median(times), max(each[name].megabytes for each in rounds)
        spread = f"{median:.3f} ({min(times):.3f}-{max(times):.3f})"
        print(f"| {name} | {spread} | {median / baseline:.2f} | {megabytes:.0f} | {rounds[-1][name].accuracy:.3f} |")
