"""Sweeps on one machine: a second worker's gain, the cost of a trial, the driver's memory, and what TPE saves."""

import argparse
import statistics
import tempfile
import time
from itertools import accumulate
from typing import Any, NamedTuple

from measure import run_process

# The command, in a process that then reports its own peak memory. The usual figure would take in the workers'.
DRIVER = """
import contextlib, json, resource, sys, tempfile
from mlrun.cli import main
with contextlib.redirect_stdout(tempfile.TemporaryFile("w+")) as printed, contextlib.suppress(SystemExit):
    main()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
printed.seek(0)
print(json.dumps([json.load(printed), peak / 1e6]))
"""
SPACE = (
    "optimizer=adamw",
    "optimizer.lr=tag(log,interval(1e-5,1))",
    "optimizer.weight_decay=tag(log,interval(1e-4,1))",
    "model.dropout=interval(0,0.8)",
    "model.hidden=[16],[64],[128]",
)


class Swept(NamedTuple):
    trials: list[dict[str, Any]]
    seconds: float
    megabytes: float


def sweep(*settings: str, workers: int = 1) -> Swept:
    with tempfile.TemporaryDirectory() as runs:
        fixed = (
            "conf=digits_mlp",
            "engine.threads=1",
            "sweep.stack=false",
            f"launcher.workers={workers}",
            f"runs_dir={runs}",
        )
        start = time.perf_counter()
        (result, megabytes), _ = run_process("-c", DRIVER, "sweep", *fixed, *settings, "--json")
        seconds = time.perf_counter() - start
    if result.get("status") != "completed":
        raise SystemExit(f"The sweep did not complete: {result.get('error') or result['counts']}")
    return Swept(result["trials"], seconds, megabytes)


def parallel(repeats: int) -> None:
    settings = ("seed=range(8)", "model.hidden=[512,512]", "trainer.epochs=15")
    rounds = [[sweep(*settings, workers=workers).seconds for workers in (1, 2)] for _ in range(repeats)]
    print("\n| Workers, on 8 trials | Seconds (range) | Speed-up |\n| --- | --- | --- |")
    one, two = zip(*rounds, strict=True)
    for workers, times in enumerate((one, two), 1):
        median = statistics.median(times)
        print(
            f"| {workers} | {median:.1f} ({min(times):.1f}-{max(times):.1f}) | {statistics.median(one) / median:.2f} |"
        )


def overhead() -> None:
    """All of a one-step trial counts as overhead: start-up, its config, data, tracing, validation and checkpoints."""
    print("\n| Trials of one step | Seconds | Seconds per trial | Driver's peak MB |\n| --- | --- | --- | --- |")
    for count in (100, 1000):
        swept = sweep(f"vars.n=range({count})", "trainer.max_steps=1")
        print(f"| {count:,} | {swept.seconds:.1f} | {swept.seconds / count:.3f} | {swept.megabytes:.0f} |")


def search(seeds: int) -> None:
    """The target is the worse of the two best losses, so both reach it. Steps count up to the trial that does."""
    print("\n| 30 settings on digits: seed | Random: steps | best val/loss | steps to target ", end="")
    print("| TPE and halving: steps | best val/loss | steps to target |\n" + "| --- " * 7 + "|")
    rows = []
    for seed in range(seeds):
        shared = (*SPACE, "sweep.trials=30", "trainer.epochs=9", f"sweep.seed={seed}", f"seed={seed}")
        both = [sweep(*shared, *own).trials for own in (["sweep.sampler=random"], ["sweep.pruner=halving"])]
        courses = [list(zip(accumulate(t["step"] for t in trials), map(loss, trials), strict=True)) for trials in both]
        bests = [min(value for _, value in course) for course in courses]
        rows.append([])
        for course, best in zip(courses, bests, strict=True):
            rows[-1] += [course[-1][0], best, next(steps for steps, value in course if value <= max(bests))]
        print(line(seed, rows[-1]))
    means = [statistics.fmean(column) for column in zip(*rows, strict=True)]
    print(line("mean", means))
    print(
        f"\nTPE with halving took {means[3] / means[0]:.0%} of the steps, and {means[5] / means[2]:.0%} to the target."
    )


def loss(trial: dict[str, Any]) -> float:
    return trial["best"]["metrics"]["val/loss"] if trial["status"] == "completed" else float("inf")


def line(name: object, values: list[float]) -> str:
    return f"| {name} | " + " | ".join(f"{value:,.0f}" if value > 99 else f"{value:.4f}" for value in values) + " |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["parallel", "overhead", "search"], action="append")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    parts = {
        "parallel": lambda: parallel(options.repeats),
        "overhead": overhead,
        "search": lambda: search(options.seeds),
    }
    for part in options.part or parts:
        parts[part]()
