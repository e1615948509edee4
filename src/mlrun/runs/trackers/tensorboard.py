"""TensorBoard's event files."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlrun.runs.metric_log import Record
from mlrun.runs.trackers.tracker import Send, Tracker, measurements


@dataclass(frozen=True, kw_only=True)
class TensorBoard(Tracker):
    name = "tensorboard"

    @contextlib.contextmanager
    def open(self, folder: Path, config: Mapping[str, Any], history: Sequence[Record]) -> Iterator[Send]:
        # Not its EventFileWriter, whose thread would lose a write's error, nor tensorboardX, which imports torch.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        home = folder / "tensorboard"
        home.mkdir(exist_ok=True)
        # Written afresh, since the old file may hold steps that a resume takes again.
        for path in home.glob("events.out.tfevents.*.mlrun"):
            path.unlink()
        with (home / f"events.out.tfevents.{time.time():.6f}.mlrun").open("wb") as file:
            writer = RecordWriter(file)
            writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            started = time.time() - (history[-1].get("time", 0) if history else 0)

            def send(record: Record) -> None:
                event = Event(wall_time=started + record.get("time", 0), step=record["step"])
                for name, value in measurements(record).items():
                    event.summary.value.add(tag=f"{record['split']}/{name}", simple_value=value)
                writer.write(event.SerializeToString())
                writer.flush()

            for record in history:
                send(record)
            yield send
