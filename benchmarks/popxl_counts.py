"""What the popxl simulator can honestly count, for digits_mlp. It says nothing about an IPU's speed."""

import time
from pathlib import Path

from mlrun.experiment.assemble import assemble
from mlrun.experiment.config.schema import load_config
from mlrun.training.loop import Loop

LAYOUTS = [
    "steps_per_call=1",
    "steps_per_call=8",
    "steps_per_call=45",
    "replicas=2 shard=true",
    "replicas=4",
    "replicas=4 shard=true",
    "replicas=8 shard=true",
    "replicas=8 shard=true group_size=2",
    "replicas=8 shard=true remote=true",
]


class Discard:
    """A journal that keeps nothing."""

    def log(self, record: object) -> None:
        pass

    save = log


def measure(layout: str) -> dict[str, float]:
    settings = ["engine=popxl", "engine.device=sim", *(f"engine.{each}" for each in layout.split())]
    experiment = assemble(load_config("digits_mlp", settings)[0], Path("unused"))
    loop, start = Loop(experiment.recipe, Discard()), time.perf_counter()
    with experiment.engine.open(experiment.recipe.program, experiment.state) as handle:
        handle.fit(loop)
        counts = handle.counters()
    seconds = time.perf_counter() - start
    return {**counts, "epochs": loop.epoch, "accuracy": loop.progress.metrics["val/accuracy"], "seconds": seconds}


if __name__ == "__main__":
    print(
        "| `engine.` settings, simulated | Compilations | Host calls per epoch | State bytes per replica, on chip "
        "| Remote | Share of the whole | Accuracy | Simulator's seconds |\n" + "| --- " * 8 + "|"
    )
    whole = 0
    for layout in LAYOUTS:
        found = measure(layout)
        on_chip, remote = found["on_chip_bytes_per_replica"], found["remote_bytes_per_replica"]
        whole = whole or on_chip
        print(
            f"| `{layout}` | {found['compilations']} | {found['host_calls'] / found['epochs']:g} | {on_chip:,} | "
            f"{remote:,} | {(on_chip + remote) / whole:.3f} | {found['accuracy']:.3f} | {found['seconds']:.1f} |",
            flush=True,
        )
