"""What a stochastic graph costs: time per op, growth with size, memory over many rollouts, and overlap of waits."""

import asyncio
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from measure import run_process

from mlrun.models.programs import PoissonTarget
from mlrun.stochastic import FxnOp, compute_graph

WAIT = 0.05


class Waiting(PoissonTarget):
    def __init__(self):
        super().__init__(5.0, 10)
        self.service = FxnOp(asyncio.sleep)

    async def rollout(self):
        await self.service(WAIT)
        return await super().rollout()


@compute_graph()
async def chain(length):
    step, last = FxnOp(lambda x: x + 1), 0
    for _ in range(length):
        last = await step(last)
    return last


@compute_graph()
async def diamonds(count):
    side, join, last = FxnOp(lambda x: x), FxnOp(lambda a, b: (a + b) / 2), 1.0
    for _ in range(count):
        last = await join(await side(last), await side(last))
    return last


async def per_op(build, size, ops, repeats):
    """Microseconds of CPU time for an op forward and backward, collection of garbage included: the median of 7."""
    forward, backward = [], []
    for _ in range(7):
        spent = [0.0, 0.0]
        for _ in range(repeats):
            start = time.process_time()
            root = await build(size)
            middle = time.process_time()
            root.compute_grads()
            spent = [spent[0] + middle - start, spent[1] + time.process_time() - middle]
        forward.append(spent[0])
        backward.append(spent[1])
    return [statistics.median(each) / repeats / ops * 1e6 for each in (forward, backward)]


def train(*settings):
    """Through the command. Returns the time of each record, and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as runs:
        run, megabytes = run_process("-m", "mlrun", "train", *settings, f"runs_dir={runs}", "--json")
        lines = Path(run["dir"], "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["time"] for line in lines], megabytes


def graph_table():
    print("\n| Graph | Forward, µs per op | Backward, µs per op |\n| --- | --- | --- |")
    graphs = [(f"chain of {n:,}", chain, n, n, max(1, 10_000 // n)) for n in (100, 10_000, 100_000)]
    graphs += [(f"{n} stacked diamonds", diamonds, n, 3 * n, 2_500 // n) for n in (5, 50, 500)]
    for name, *arguments in graphs:
        forward, backward = asyncio.run(per_op(*arguments))
        print(f"| {name} | {forward:.1f} | {backward:.1f} |", flush=True)


def training_table():
    print("| Training | Measured |\n| --- | --- |")
    for steps in (100, 1000):
        _, megabytes = train(
            "conf=poisson", "trainer.batch_size=100", "trainer.epochs=null", f"trainer.max_steps={steps}"
        )
        print(f"| peak memory over {100 * steps:,} rollouts | {megabytes:.1f} MB |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "measure.py").write_text(Path(__file__).with_name("measure.py").read_text())
        Path(folder, "waiting.py").write_text(Path(__file__).read_text())
        Path(folder, "waiting.yaml").write_text("data: rollouts\nmodel: {_target_: waiting.Waiting}\n")
        steps = ("trainer.batch_size=64", "trainer.max_steps=40", "trainer.log_every_steps=1")
        times, _ = train(f"conf={folder}/waiting.yaml", *steps)
    median = statistics.median(after - before for before, after in pairwise(times))
    print(f"| a step of 64 rollouts that each await {WAIT * 1000:.0f} ms | {median:.3f} s |")


if __name__ == "__main__":
    training_table()  # first, since a child's peak memory starts from its parent's
    graph_table()
