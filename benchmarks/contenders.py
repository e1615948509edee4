"""The ways to do a task, each as one whole process that starts in an empty folder."""

import json
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from measure import run_python
from scripts.tasks import GPT, LR, TASKS

SCRIPTS = Path(__file__).resolve().with_name("scripts")
RATES, SEEDS = "0.0003,0.0005,0.001,0.002,0.003,0.005,0.01,0.02", "0,1,2,3,4,5,6,7"
TRIALS = len(RATES.split(",")) * len(SEEDS.split(","))


class Measurement(NamedTuple):
    whole: float  # seconds
    epochs: list[float]  # seconds from the end of one validation to the end of the next, so without the first epoch
    megabytes: float
    accuracy: float | None  # at the last validation; of a sweep, the mean over its trials


@dataclass(frozen=True)
class Work:
    task: str
    epochs: int
    threads: int
    data: str  # the folder that scripts/export.py filled

    def train(self, *settings: str) -> Measurement:
        rate = GPT.lr if self.task == "gpt" else LR
        return self._mlrun("train", f"optimizer.lr={rate}", f"engine.threads={self.threads}", *settings)

    def sweep(self, *settings: str) -> Measurement:
        return self._mlrun("sweep", f"optimizer.lr={RATES}", f"seed={SEEDS}", *settings)

    def torch_loop(self, device: str = "cpu") -> Measurement:
        return self._script("torch_gpt.py" if self.task == "gpt" else "torch_loop.py", f"device={device}")

    def jax(self, mode: str) -> Measurement:
        """`mode` is scan or steps."""
        return self._script("jax_loop.py", f"mode={mode}")

    def jax_sweep(self, mode: str) -> Measurement:
        return self._script("jax_loop.py", f"mode={mode}", f"lr={RATES}", f"seed={SEEDS}")

    def lightning(self, device: str = "cpu") -> Measurement:
        return self._script("lightning_stock.py", f"device={device}")

    def multirun(self, device: str = "cpu") -> Measurement:
        return self._script("lightning_hydra.py", "--multirun", f"device={device}", f"lr={RATES}", f"seed={SEEDS}")

    def floor(self, trials: int = 1) -> Measurement:
        return self._script("floor.py", f"trials={trials}")

    def _settings(self) -> tuple[str, ...]:
        task = TASKS[self.task]
        if self.task == "gpt":
            return "conf=text_gpt", f"trainer.max_steps={self.epochs * GPT.steps}"
        model = ("model=mlp", f"model.hidden=[{task.hidden}]")
        if task.channels:
            model = ("model=cnn", f"model.channels=[{','.join(map(str, task.channels))}]")
        trainer = (f"trainer.epochs={self.epochs}", f"trainer.batch_size={task.batch_size}")
        return f"data={task.data}", *model, "optimizer=adam", "scheduler=constant", *trainer

    def _mlrun(self, command: str, *settings: str) -> Measurement:
        with tempfile.TemporaryDirectory() as folder:
            # Nothing has been compiled before. The other rows time no start, and the cache may hold their data.
            cache = {"XDG_CACHE_HOME": str(Path(folder, "cache"))} if self.task == "digits" else {}
            arguments = command, *self._settings(), *settings, "--json"
            finished = run_python("-m", "mlrun", *arguments, folder=folder, **cache)
            result = json.loads(finished.printed)
            runs = result.get("trials", [result])
            if any(run["status"] != "completed" for run in runs):
                raise SystemExit(f"mlrun {command} {' '.join(settings)} did not complete every run.")
            records = map(json.loads, Path(folder, runs[0]["dir"], "metrics.jsonl").read_text().splitlines())
            ends = [record["time"] for record in records if record["split"] == "val"]
        accuracy = statistics.fmean(run["metrics"]["val/accuracy"] for run in runs)
        return Measurement(finished.seconds, _gaps(ends), finished.megabytes, accuracy)

    def _script(self, name: str, *settings: str) -> Measurement:
        fixed = (f"task={self.task}", f"epochs={self.epochs}", f"threads={self.threads}", f"data={self.data}")
        with tempfile.TemporaryDirectory() as folder:
            finished = run_python(str(SCRIPTS / name), *settings, *fixed, folder=folder)
        runs = [json.loads(line) for line in finished.printed.splitlines() if line.startswith("{")]
        accuracy = runs[0]["accuracy"] and statistics.fmean(run["accuracy"] for run in runs)
        return Measurement(finished.seconds, _gaps(runs[0]["ends"]), finished.megabytes, accuracy)


def _gaps(ends: Sequence[float]) -> list[float]:
    return [after - before for before, after in pairwise(ends)]
