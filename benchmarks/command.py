"""What mlrun adds to each trial of a sweep of a command, and how fast it takes in a script's output."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

from measure import run_python

TRIVIAL = ["echo", "val_loss={x}"]
OUTPUTS = {
    "plain lines": "x" * 99,
    "a progress bar": "\r 50%|#####     | 500/1000 [00:05<00:05, 99.5it/s, loss=0.5]",
    "a metric in every line": "epoch 1 loss: 0.53125 acc=0.875",
}


def mlrun(folder: str, verb: str, *arguments: str) -> float:
    finished = run_python("-m", "mlrun", verb, "--json", *arguments, folder=folder)
    if (status := json.loads(finished.printed)["status"]) != "completed":
        raise SystemExit(f"It is {status}.")
    return finished.seconds


def overhead(trials: int, sources: int) -> float:
    """Milliseconds for each trial, start-up included, beyond running the same commands one after another."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(sources):
            Path(folder, f"module{number}.py").write_text("x = 1\n" * 1000)
        start = time.perf_counter()
        for _ in range(trials):
            subprocess.run(TRIVIAL, stdout=subprocess.DEVNULL, check=True)
        bare = time.perf_counter() - start
        swept = mlrun(folder, "sweep", f"x=range({trials})", "launcher.workers=1", "--", *TRIVIAL)
    return 1000 * (swept - bare) / trials


def throughput(line: str, megabytes: int) -> float:
    """Megabytes a second."""
    ending = "" if line.startswith("\r") else "\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "block").write_text((line + ending) * (10**6 // len(line + ending)))
        idle = mlrun(folder, "train", "--", "true")
        return megabytes / (mlrun(folder, "train", "--", "cat", *["block"] * megabytes) - idle)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--megabytes", type=int, default=200, help="of output; a fiftieth where each line is a metric")
    options = parser.parse_args()
    print(f"| A sweep of {options.trials} trials on one worker | ms added to each |\n| --- | --- |")
    for sources in (0, 100):
        print(
            f"| `echo`, in a project of {sources} source files | {overhead(options.trials, sources):.1f} |", flush=True
        )
    print("\n| Output | MB a second |\n| --- | --- |")
    for name, line in OUTPUTS.items() if options.megabytes else ():
        megabytes = max(1, options.megabytes // 50) if "metric" in name else options.megabytes
        print(f"| {name} | {throughput(line, megabytes):.1f} |", flush=True)
