"""Getting a large CSV ready to train, beside pyarrow's bare read; and training on an .npy file without loading it."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import run_process

COLUMNS = 30
BARE = """
import json, sys, time, pyarrow.csv
start = time.perf_counter()
pyarrow.csv.read_csv(sys.argv[1])
print(json.dumps(time.perf_counter() - start))
"""
# All that a run does with its data before step 1: read, split, fit, scale and fingerprint.
READY = """
import json, sys, time, mlrun.data.table.loading
from mlrun.data.dataset import DataRequest
from mlrun.data.table.settings import Table
start = time.perf_counter()
Table(path=sys.argv[1], target="label").load(DataRequest("float32")).fingerprint()
print(json.dumps(time.perf_counter() - start))
"""


def write_csv(path: Path, rows: int) -> None:
    """Normal values to 4 decimals, and a label."""
    rng, spelt = np.random.default_rng(0), np.array([f"{each / 1e4:.4f}" for each in range(-60_000, 60_001)], object)
    with path.open("w") as file:
        file.write(",".join([*(f"x{column}" for column in range(COLUMNS)), "label"]) + "\n")
        for start in range(0, rows, 10_000):
            x = rng.normal(size=(min(10_000, rows - start), COLUMNS)).clip(-6, 6)
            labels = np.where(x[:, :3].sum(1) > 0, "a", "b")
            cells = np.column_stack([spelt[(x * 1e4).round().astype(int) + 60_000], labels])
            file.write("".join(",".join(row) + "\n" for row in cells.tolist()))


def tables(folder: Path, rows: int, repeats: int) -> None:
    print("\n| CSV | MB | pyarrow, s | Ready, s (range) | Ratio | Peak MB: pyarrow | Peak MB: a whole run |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for count in (rows // 10, rows):
        path = folder / "table.csv"
        write_csv(path, count)
        rounds = [(run_process("-c", BARE, str(path)), run_process("-c", READY, str(path))) for _ in range(repeats)]
        bare, ready = ([each[side][0] for each in rounds] for side in (0, 1))
        settings = ("data=table", "model=mlp", f"data.path={path}", "data.target=label", "trainer.epochs=1")
        _, megabytes = run_process("-m", "mlrun", "train", *settings, f"runs_dir={folder}", "--json")
        theirs, ours = statistics.median(bare), statistics.median(ready)
        print(
            f"| {count:,} x {COLUMNS} | {path.stat().st_size / 1e6:.0f} | {theirs:.2f} "
            f"| {ours:.2f} ({min(ready):.2f}-{max(ready):.2f}) | {ours / theirs:.2f} "
            f"| {max(each[0][1] for each in rounds):.0f} | {megabytes:.0f} |"
        )
        path.unlink()


def write_npy(folder: Path, rows: int, width: int) -> None:
    rng, labels = np.random.default_rng(0), []
    with (folder / "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
        for start in range(0, rows, 10_000):
            x = rng.random((min(10_000, rows - start), width), np.float32) - 0.5
            labels.append(x[:, :8].sum(1) > 0)
            x.tofile(file)
    np.save(folder / "y.npy", np.concatenate(labels).astype(np.int64))


def private_megabytes(pid: int) -> float:
    """Memory that only swap could free. Pages of a mapped file are not: the kernel drops them when it needs to."""
    fields = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(each[1]) for each in fields if each[0] in ("RssAnon:", "RssShmem:", "VmSwap:")) * 1024 / 1e6


def arrays(folder: Path, gigabytes: float) -> None:
    width = 1000
    rows = int(gigabytes * 1e9 / 4 / width)
    write_npy(folder, rows, width)
    settings = ("data=arrays", f"data.path={folder}", "data.val_fraction=0.1", "trainer.epochs=1", f"runs_dir={folder}")
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        command, start = [sys.executable, "-m", "mlrun", "train", *settings, "--json"], time.perf_counter()
        process, peak = subprocess.Popen(command, stdout=output, stderr=errors), 0.0
        while process.poll() is None:
            peak = max(peak, private_megabytes(process.pid))
            time.sleep(0.005)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(errors.read().decode())
        accuracy = json.load(output)["metrics"]["val/accuracy"]
    print("\n| .npy | GB | One shuffled epoch, whole command, s | Peak private MB | Accuracy |\n" + "| --- " * 5 + "|")
    print(f"| {rows:,} x {width:,} | {gigabytes:g} | {seconds:.1f} | {peak:.0f} | {accuracy:.3f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--gigabytes", type=float, default=4, help="0 leaves that part out; it needs Linux")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tables(Path(scratch), options.rows, options.repeats)
        if options.gigabytes:
            arrays(Path(scratch), options.gigabytes)
