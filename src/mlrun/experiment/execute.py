"""Has a Runner train in its run folder, and leaves the folder saying how that ended."""

import contextlib
import functools
import signal
from collections.abc import Callable, Iterator
from typing import Any

from mlrun.config.interpolation import as_written
from mlrun.errors import RunError, explain, trace
from mlrun.files import write_atomically
from mlrun.runs import notes
from mlrun.runs.run import Run
from mlrun.runs.signals import StopRequest
from mlrun.runs.trackers import tracking
from mlrun.runs.writer import RunWriter
from mlrun.tasks.runner import Listener, Runner
from mlrun.training.loop import Loop


class Observer:
    """Is told of a run's progress. This base class shows nothing."""

    def announce(self, facts: dict[str, str]) -> None:
        pass

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[Listener]:
        yield lambda record: None


def execute(runner: Runner, writer: RunWriter, observer: Observer, stop: StopRequest) -> Run:
    """Returns the run however it ended: completed, interrupted or failed."""
    listening = functools.partial(listeners, runner, writer, observer)
    return writer.finish(**ending_of(writer, stop, lambda: runner.train(writer, listening, stop)))


@contextlib.contextmanager
def listeners(runner: Runner, writer: RunWriter, observer: Observer, loop: Loop) -> Iterator[list[Listener]]:
    trackers = tracking(runner.config.trackers, writer.folder, as_written(runner.settings()))
    with observer.watching(loop) as watching, trackers as tracked:
        yield [watching, tracked]


def ending_of(writer: RunWriter, stop: StopRequest, train: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What run.json is to say of the run's ending: what `train` returns, or what it raises."""
    try:
        with notes.keeping(writer):
            return train()
    except KeyboardInterrupt:
        return {"status": "interrupted", "signal": stop.number or signal.SIGINT}
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError, RunError):
            writer.require_ownership()
            write_atomically(writer.folder / "traceback.txt", trace().encode(errors="replace"))
        return {"status": "failed", "error": explain(error)}
