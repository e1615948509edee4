"""mlrun's command beside JAX, a tight torch loop, stock Lightning and Hydra's multirun."""

import argparse
import compileall
import platform
import re
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
from contenders import SCRIPTS, TRIALS, Measurement, Work
from measure import run_python
from scripts.tasks import TASKS

NUMPY, TORCH, UNSTACKED = "mlrun, NumPy", "mlrun, torch", "mlrun, NumPy, sweep.stack=false"
LOOP, LIGHTNING, MULTIRUN = "Tight torch loop", "Stock Lightning", "Lightning under Hydra multirun"
SCAN, STEPS = "JAX, an epoch as one scan", "JAX, single steps"
FLOOR = "Matrix products alone"
CPU_ONLY = (NUMPY, UNSTACKED, FLOOR)
USUAL, LONG = "20 epochs", "200 epochs"
USUAL_SWEEP, LONG_SWEEP = f"{TRIALS} trials of 20 epochs", f"{TRIALS} trials of 200 epochs"

Contenders = Mapping[str, Callable[[], Measurement]]


class Ratio(NamedTuple):
    """A line of the summary: one contender's figure over another's, or with None over that of the best other."""

    of: str
    to: str | None
    figure: Literal["seconds", "megabytes"] = "seconds"


class Row(NamedTuple):
    title: str
    seconds: Callable[[Measurement], float]
    contenders: Contenders
    ratios: Sequence[Ratio]
    repeats: int
    # Contenders draw their own weights and batches, so their accuracies differ as two seeds' do.
    accuracy_within: float | None = 0.03


def whole(measurement: Measurement) -> float:
    return measurement.whole


def epoch(measurement: Measurement) -> float:
    return statistics.median(measurement.epochs)


def last_epochs(measurement: Measurement) -> float:
    """As many as a usual run has. A mean, since the log keeps only milliseconds."""
    return statistics.fmean(measurement.epochs[-19:])


def mean_epoch(measurement: Measurement) -> float:
    """For epochs that are too short for the log's milliseconds. It includes the checkpoints that the clock asks for."""
    return statistics.fmean(measurement.epochs)


def jax_rows(threads: int, data: str) -> dict[str, Row]:
    """JAX runs in both of its forms, and the faster counts. Convolutions are 15 times slower inside a scan."""
    sizes = ("digits", 20), ("digits", 1000), ("mlp", 6), ("cnn", 2), ("gpt", 2)
    digits, long, mlp, cnn, gpt = (Work(task, epochs, threads, data) for task, epochs in sizes)

    def single(work: Work) -> Contenders:
        return {NUMPY: work.train, SCAN: partial(work.jax, "scan"), STEPS: partial(work.jax, "steps")}

    sweeps = {NUMPY: digits.sweep, SCAN: partial(digits.jax_sweep, "scan"), STEPS: partial(digits.jax_sweep, "steps")}
    best = [Ratio(NUMPY, None)]
    return {
        "jax-digits": Row("Epoch: digits", mean_epoch, single(long), best, 3),
        "jax-mlp": Row("Epoch: Fashion-MNIST MLP", epoch, single(mlp), best, 3),
        "jax-cnn": Row(
            "Epoch: Fashion-MNIST CNN", epoch, {NUMPY: cnn.train, STEPS: partial(cnn.jax, "steps")}, best, 2
        ),
        "jax-sweep": Row(f"Whole process: {TRIALS} digits trials", whole, sweeps, best, 3, 0.01),
        "jax-start": Row("Whole process: digits, with an empty cache", whole, single(digits), best, 5),
        "jax-gpt": Row("200 steps: text_gpt", epoch, {**single(gpt), LOOP: gpt.torch_loop}, best, 2),
    }


def define_rows(threads: int, data: str, device: str) -> dict[str, Row]:
    digits, long, mlp, cnn = (
        Work(task, epochs, threads, data) for task, epochs in (("digits", 20), ("digits", 200), ("mlp", 6), ("cnn", 3))
    )
    on_torch = ("engine=torch", f"engine.accelerator={device}")
    ours, engine = (NUMPY, ()) if device == "cpu" else (TORCH, on_torch)

    def on_device(contenders: Contenders) -> Contenders:
        return {name: each for name, each in contenders.items() if device == "cpu" or name not in CPU_ONLY}

    def single(work: Work) -> Contenders:
        torch = {TORCH: partial(work.train, *on_torch), LOOP: partial(work.torch_loop, device)}
        return on_device({NUMPY: work.train, **torch, LIGHTNING: partial(work.lightning, device), FLOOR: work.floor})

    sweeps = on_device(
        {
            ours: partial(digits.sweep, *engine),
            UNSTACKED: partial(digits.sweep, "sweep.stack=false"),
            MULTIRUN: partial(digits.multirun, device),
            FLOOR: partial(digits.floor, TRIALS),
        }
    )
    lengths = {
        USUAL: partial(digits.train, *engine),
        LONG: partial(long.train, *engine),
        USUAL_SWEEP: partial(digits.sweep, *engine),
        LONG_SWEEP: partial(long.sweep, *engine),
    }
    epochs = [Ratio(ours, LOOP), Ratio(TORCH, LIGHTNING)]
    growth = [
        Ratio(*pair, figure)
        for pair in ((LONG, USUAL), (LONG_SWEEP, USUAL_SWEEP))
        for figure in ("seconds", "megabytes")
    ]
    return {
        "digits": Row("Whole process: digits", whole, single(digits), [Ratio(ours, LIGHTNING)], 5),
        "sweep": Row(f"Whole process: {TRIALS} digits trials", whole, sweeps, [Ratio(ours, MULTIRUN)], 2, 0.01),
        "mlp": Row("Epoch: Fashion-MNIST MLP", epoch, single(mlp), [*epochs, Ratio(ours, LIGHTNING, "megabytes")], 3),
        "cnn": Row("Epoch: Fashion-MNIST CNN", epoch, single(cnn), epochs, 3),
        "flat": Row("Late epoch: digits", last_epochs, lengths, growth, 2, None),
        **(jax_rows(threads, data) if device == "cpu" else {}),
    }


class Result(NamedTuple):
    times: list[float]
    megabytes: float
    accuracy: float | None

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def measure(row: Row, repeats: int, pattern: str) -> dict[str, Result]:
    """Contenders take turns, so that a machine whose speed drifts treats them alike."""
    taken = {name: list[Measurement]() for name in row.contenders if re.search(pattern, name, re.IGNORECASE)}
    for repeat in range(repeats):
        for name, measurements in taken.items():
            measurements.append(row.contenders[name]())
            print(
                f"{row.title}, {repeat + 1}/{repeats}: {name}, {row.seconds(measurements[-1]):.3g} s", file=sys.stderr
            )
    return {
        name: Result([*map(row.seconds, each)], max(one.megabytes for one in each), each[-1].accuracy)
        for name, each in taken.items()
    }


def summary(rows: Sequence[tuple[Row, Mapping[str, Result]]]) -> Iterator[str]:
    yield "| Work | This | Against | Ratio |\n| --- | --- | --- | --- |"
    for row, results in rows:
        for of, named, figure in row.ratios:
            to = named or min(results.keys() - {of}, key=lambda name: results[name].seconds, default=None)
            if of in results and to in results:
                ours, theirs = getattr(results[of], figure), getattr(results[to], figure)
                shown, noun = ("{:.3g} s", "time") if figure == "seconds" else ("{:.0f} MB", "memory")
                ratio = f"{ours / theirs:.2f}x its {noun}"
                if named and row.seconds is whole and ours < theirs:
                    ratio = f"{theirs / ours:.1f}x as fast"
                yield f"| {row.title} | {of}: {shown.format(ours)} | {to}: {shown.format(theirs)} | {ratio} |"


def details(rows: Sequence[tuple[Row, Mapping[str, Result]]]) -> Iterator[str]:
    yield "| Work | Contender | Seconds (range) | Repeats | Peak MB | Accuracy |\n" + "| --- " * 6 + "|"
    for row, results in rows:
        for index, (name, result) in enumerate(results.items()):
            spread = f"{result.seconds:.3g} ({min(result.times):.3g}-{max(result.times):.3g})"
            accuracy = "" if result.accuracy is None else f"{result.accuracy:.3f}"
            cells = ("" if index else row.title, name, spread, len(result.times), f"{result.megabytes:.0f}", accuracy)
            yield f"| {' | '.join(map(str, cells))} |"


def disagreements(rows: Sequence[tuple[Row, Mapping[str, Result]]]) -> Iterator[str]:
    for row, results in rows:
        found = [result.accuracy for result in results.values() if result.accuracy is not None]
        if found and row.accuracy_within and not max(found) - min(found) <= row.accuracy_within:
            yield f"{row.title}: accuracies run from {min(found):.3f} to {max(found):.3f}, so the work is not the same."


def machine(threads: int, device: str) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    hardware = [f"{named[1] if named else platform.processor()}, {threads} threads on {usable_cores()} cores"]
    hardware.append(f"{psutil.virtual_memory().total / 2**30:.0f} GiB")
    if device == "cuda":
        hardware.append(run_python("-c", "import torch; print(torch.cuda.get_device_name())").printed.strip())
    blas = "import numpy, threadpoolctl as t; print(*(f\"{p['internal_api']} {p['version']} \" "
    blas += "f\"({p.get('architecture')} kernels)\" for p in t.threadpool_info()))"
    peers = ["torch", "pytorch-lightning", "hydra-core", *(["jax"] if find_spec("jax") else [])]
    packages = [f"{name} {version(name)}" for name in (*peers, "llvmlite", "numpy")]
    software = [platform.system(), f"Python {platform.python_version()}", *packages]
    return f"{', '.join(hardware)}. {', '.join(software)}, {run_python('-c', blas).printed.strip() or 'system BLAS'}."


def usable_cores() -> int:
    return psutil.cpu_count() if sys.platform == "darwin" else len(psutil.Process().cpu_affinity())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*define_rows(1, "", "cpu"), "jax"]
    parser.add_argument("--row", choices=choices, action="append", help="default: all; jax: the six beside JAX")
    parser.add_argument("--only", default="", metavar="REGEX", help="the contenders to run, such as 'numpy|loop'")
    parser.add_argument("--repeats", type=int, help="default: from 2 to 5, by the row's cost")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="mlrun's sweeps choose their own")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options, start = parser.parse_args(), time.monotonic()
    # As pip does for the peers. An editable install under PYTHONDONTWRITEBYTECODE would compile itself at every start.
    compileall.compile_dir(Path(find_spec("mlrun").origin).parent, quiet=1)
    described = machine(options.threads, options.device)
    with tempfile.TemporaryDirectory() as data:
        rows = define_rows(options.threads, data, options.device)
        asked = options.row or list(rows)
        names = [name for name in rows if name in asked or ("jax" in asked and name.startswith("jax-"))]
        if any(name.startswith("jax-") for name in names) and not find_spec("jax"):
            raise SystemExit("The rows beside JAX need it: pip install jax. Or pick others with --row.")
        tasks = (TASKS.get(name.removeprefix("jax-"), TASKS["digits"]) for name in names)
        run_python(str(SCRIPTS / "export.py"), data, *(task.data for task in tasks))
        measured = [
            (rows[name], measure(rows[name], options.repeats or rows[name].repeats, options.only)) for name in names
        ]
    command = shlex.join(["python", "benchmarks/peers.py", *sys.argv[1:]])
    print(f"`{command}`, in {(time.monotonic() - start) / 60:.0f} min. {described}")
    print("", *summary(measured), "", *details(measured), sep="\n")
    if problems := list(disagreements(measured)):
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
