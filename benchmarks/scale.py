"""Memory, saving and the time of a step with large models, beside a plain torch loop.

python benchmarks/scale.py [ROW ...]     where a row is memory, frozen, sharded, save, step or embedding

Peak memory is the largest resident size of any one process, with the interpreter and its libraries. mlrun's covers a
run with validations, saves and a test, and then a resume. The batches are small, so that activations hide no copy.
"""

import functools
import itertools
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from measure import Finished, run_python

SCRIPTS = Path(__file__).with_name("scripts")


class Work(NamedTuple):
    size: str
    frozen: bool = False
    batch: int = 4
    length: int = 32
    steps: int = 3
    every: int = 2  # steps from one validation and save to the next

    def overrides(self) -> list[str]:
        rows = f"rows:{self.batch * self.steps},length:{self.length},scored:{self.batch}"
        return [
            f"data={{_target_:gpt.tokens,size:{self.size},{rows}}}",
            f"model={{_target_:gpt.GPT,size:{self.size},frozen:{self.frozen}}}",
            *(
                "loss=cross_entropy",
                "optimizer=adamw",
                "engine.accelerator=cpu",
                "run_id=run",
                "trainer.log_every_steps=1",
            ),
            f"trainer.batch_size={self.batch}",
            f"trainer.max_steps={self.steps}",
            f"trainer.validate_every_steps={self.every}",
        ]


class Row(NamedTuple):
    work: str
    ours: float
    against: str
    theirs: float
    unit: str
    target: float


def scratch() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    shutil.copytree(SCRIPTS, folder.name, dirs_exist_ok=True)
    return folder


def plain(work: Work) -> Finished:
    with scratch() as folder:
        return run_python("gpt_loop.py", json.dumps(work), folder=folder)


@functools.cache
def peak(steps: int, *overrides: str) -> float:
    with scratch() as folder:
        first = run_python("-m", "mlrun", "train", *overrides, folder=folder)
        resumed = run_python("-m", "mlrun", "resume", "run", f"trainer.max_steps={steps + 1}", folder=folder)
    return max(first.largest, resumed.largest)


def memory(frozen: bool = False) -> Iterator[Row]:
    for size in ("25M", "100M"):
        work = Work(size, frozen)
        name = f"Peak memory, {size} parameters, {'99% frozen' if frozen else 'AdamW'}"
        yield Row(name, peak(work.steps, *work.overrides()), "a plain loop", plain(work).largest, "MB", 1.2)


def sharded() -> Iterator[Row]:
    work = Work("100M")
    each = peak(work.steps, *work.overrides(), "engine.devices=4", "engine.shard=true")
    yield Row(
        "Peak memory of each of 4 ranks, 100M, sharded",
        each,
        "one process",
        peak(work.steps, *work.overrides()),
        "MB",
        0.6,
    )


def save() -> Iterator[Row]:
    work = Work("25M", length=128, steps=12, every=3)
    with scratch() as folder:
        waits = json.loads(run_python("save_waits.py", *work.overrides(), folder=folder).printed)
    ours, theirs = (1000 * statistics.median(each) for each in (waits, json.loads(plain(work).printed)["saves"]))
    yield Row("Time that training waits for a save, 25M", ours, "torch.save", theirs, "ms", 1.0)


def step() -> Iterator[Row]:
    work = Work("10M", length=128, steps=25, every=25)
    with scratch() as folder:
        run_python("-m", "mlrun", "train", *work.overrides(), folder=folder)
        records = map(json.loads, Path(folder, "runs/run/metrics.jsonl").read_text().splitlines())
    times = [record["time"] for record in records if record["split"] == "train"]
    ours = statistics.median(after - before for before, after in itertools.pairwise(times[2:]))
    theirs = statistics.median(json.loads(plain(work).printed)["steps"][3:])
    yield Row("A step of a 10M-parameter GPT", 1000 * ours, "a plain loop, fused AdamW", 1000 * theirs, "ms", 1.05)


def embedding() -> Iterator[Row]:
    model = "model={_target_:embedding.model}", "data={_target_:embedding.data}", "optimizer=adamw"
    ours = peak(8, *model, "trainer.batch_size=64", "trainer.max_steps=8", "run_id=run")
    needed = 4 * 200_000 * 64 * 4 / 1e6
    yield Row("Peak memory, a 200,000 x 64 embedding on NumPy", ours, "weights, gradient and slots", needed, "MB", 2.0)


ROWS = {
    "memory": memory,
    "frozen": functools.partial(memory, frozen=True),
    "sharded": sharded,
    "save": save,
    "step": step,
    "embedding": embedding,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - ROWS.keys():
        raise SystemExit(f"There is no row {min(unknown)}. The rows are: {', '.join(ROWS)}.")
    print("| Work | mlrun | Against | That takes | Ratio | Target |\n| --- | --- | --- | --- | --- | --- |")
    for name in names or ROWS:
        for work, ours, against, theirs, unit, target in ROWS[name]():
            cells = work, f"{ours:,.0f} {unit}", against, f"{theirs:,.0f} {unit}", f"{ours / theirs:.2f}x", f"{target}x"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
