"""Listing many runs, a report of long ones, and the memory that predicting takes. Each is a whole process."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import run_process

_READ_WHOLE = "import sys, pyarrow.csv; print(len(pyarrow.csv.read_csv(sys.argv[1])))"
_PLAIN_READ = "import json, glob, sys; print(len([json.load(open(p)) for p in glob.glob(sys.argv[1] + '/*/run.json')]))"
_TABLE = """
import contextlib, io, sys
from mlrun.cli.app import app
with contextlib.redirect_stdout(io.StringIO()) as shown:
    app(sys.argv[1:], standalone_mode=False)
assert "torch" not in sys.modules
print(shown.getvalue().count("\\n") - 1)
"""


def timed(*arguments: object, repeats: int = 1) -> tuple[object, float, float]:
    """What the process printed, its median seconds, and its peak MB."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        printed, megabytes = run_process(*map(str, arguments))
        seconds.append(time.perf_counter() - began)
    return printed, statistics.median(seconds), megabytes


def write_table(path: Path, rows: int) -> None:
    generator = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("id,a,b,c,d,e,f,soil,label\n")
        for start in range(0, rows, 1000):
            for row, x in enumerate(generator.normal(size=(1000, 6)).round(4).tolist(), start):
                file.write(f"{row},{','.join(map(str, x))},{('clay', 'sand')[row % 2]},{('no', 'yes')[x[0] > x[1]]}\n")


def copies(run: Path, folder: Path, count: int) -> list[Path]:
    record, config = json.loads((run / "run.json").read_text()), (run / "config.yaml").read_text()
    made = [folder / f"r{number:05d}" for number in range(count)]
    for number, each in enumerate(made):
        each.mkdir(parents=True)
        (each / "run.json").write_text(json.dumps(record | {"created": record["created"] + number}, indent=2))
        (each / "config.yaml").write_text(config.replace("  lr: 0.001", f"  lr: {0.001 * (number + 1):.3f}"))
    return made


def write_log(path: Path, seed: int) -> None:
    """Noisy, so that thinning finds nothing easy."""
    generator = np.random.default_rng(seed)
    with path.open("w") as file:
        for step in range(1, 100_001):
            loss, accuracy, norm = generator.random(3).tolist()
            values = {"loss": loss, "accuracy": accuracy} | ({"lr": 1 / step, "grad_norm": norm} if step % 10 else {})
            position = {"step": step, "epoch": 1, "split": "train" if step % 10 else "val", "time": step / 100}
            file.write(json.dumps(position | values) + "\n")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main(folder: Path) -> bool:
    write_table(folder / "train.csv", 2000)
    data = [
        "data=table",
        f"data.path={folder}/train.csv",
        "data.target=label",
        "data.ignore=id",
        "trainer.epochs=3",
        "model=mlp",
    ]
    run = Path(run_process("-m", "mlrun", "train", *data, f"runs_dir={folder}/runs", "--json")[0]["dir"])
    row("Task", "Measured", "Target", "Beside it")
    row(*["---"] * 4)
    met = []
    for count, limit, options in ((1000, 1, []), (10_000, 3, ["--json"])):
        runs = copies(run, folder / str(count), count)[0].parent
        program = ["-m", "mlrun"] if options else ["-c", _TABLE]
        listed, seconds, _ = timed(*program, "ls", "--runs-dir", runs, *options, repeats=3)
        assert (len(listed) if options else listed) == count
        floor = timed("-c", _PLAIN_READ, runs, repeats=3)[1]
        beside = f"{seconds / floor:.1f} times a script that only loads each run.json"
        row(f"`{' '.join(['ls', *options])}`, {count:,} runs", f"{seconds:.2f} s", f"under {limit} s", beside)
        met.append(seconds < limit)

    peaks = []
    for rows in (100_000, 1_000_000):
        write_table(new := folder / "new.csv", rows)
        arguments = ["predict", run, new, "--keep", "id", "--out", folder / "out.csv", "--json"]
        written, seconds, megabytes = timed("-m", "mlrun", *arguments)
        assert written["rows"] == rows
        peaks.append(megabytes)
        beside = f"{timed('-c', _READ_WHOLE, new)[2]:.0f} MB only to read the file whole with pyarrow"
        row(f"`predict`, {rows:,} rows", f"{megabytes:.0f} MB at peak, {seconds:.1f} s", "flat", beside)
    met.append(peaks[1] < 1.15 * peaks[0])

    long_runs = copies(run, folder / "long", 100)
    for number, each in enumerate(long_runs):  # five different logs, linked to spare the disk; each run's is read
        if number < 5:
            write_log(each / "metrics.jsonl", number)
        else:
            os.link(long_runs[number % 5] / "metrics.jsonl", each / "metrics.jsonl")
    arguments = ["report", "--runs-dir", folder / "long", "--out", folder / "report.html", "--json"]
    report, seconds, _ = timed("-m", "mlrun", *arguments)
    logs = sum((each / "metrics.jsonl").stat().st_size for each in long_runs)
    size = f"{report['bytes'] / 1e6:.1f} MB, {seconds:.0f} s"
    row("`report`, 100 runs of 100,000 records", size, "under 20 MB", f"the logs are {logs / 1e6:,.0f} MB")
    return all(met) and report["bytes"] < 20e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else "A target was missed.")
