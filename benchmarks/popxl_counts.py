"""What the popxl simulator can honestly count, for digits_mlp. It says nothing about an IPU's speed."""

from pathlib import Path

from mlrun.config.schema import load_config
from mlrun.tasks.assemble import assemble

LAYOUTS = [
    "steps_per_call=1",
    "steps_per_call=8",
    "steps_per_call=45",
    "precision=16-mixed",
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
    task = assemble(load_config("digits_mlp", settings)[0], Path("unused"))
    loop = task.start_loop(Discard())
    with task.open(task.state) as session:
        session.fit(loop)
        counts = session.counters()
    return {**counts, "epochs": loop.epoch, "accuracy": loop.progress.metrics["val/accuracy"]}


if __name__ == "__main__":
    print(
        "| `engine.` settings, simulated | Compilations | Host calls per epoch | Peak bytes per replica, on chip "
        "| Of which State | Remote | Accuracy |\n" + "| --- " * 7 + "|"
    )
    for layout in LAYOUTS:
        found = measure(layout)
        sizes = " | ".join(f"{found[f'{place}_bytes_per_replica']:,}" for place in ("on_chip", "variable", "remote"))
        calls = found["host_calls"] / found["epochs"]
        print(f"| `{layout}` | {found['compilations']} | {calls:g} | {sizes} | {found['accuracy']:.3f} |", flush=True)
