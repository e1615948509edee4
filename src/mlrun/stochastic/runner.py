"""Runs rollouts concurrently, under a limit and a time-out.

The event loop lives in a thread of its own, and the caller keeps the time. So a rollout that blocks is caught as surely
as one that waits, and what a program opens on the loop lasts from step to step.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from mlrun.errors import explain
from mlrun.stochastic.ops import UNFINISHED
from mlrun.stochastic.runs import RUN, RunID

_CLEANUP_SECONDS = 1.0  # for the `finally` blocks of cancelled rollouts


class RolloutError(Exception):
    """One rollout raised, hung or returned what cannot be used."""

    def __init__(self, episode: int, problem: str) -> None:
        super().__init__(f"episode {episode}: {problem}")


def blame(run: RunID, error: BaseException, phase: str = "") -> str:
    """Says what `error` is, and in which op it arose."""
    if run.raised and run.raised[0] in (error, error.__cause__):
        return f"{phase}op '{run.raised[1].op.name}' raised {explain(error)}"
    return f"the rollout raised {explain(error)}"


class Runner:
    def __init__(self, concurrency: int, timeout: float | None) -> None:
        self._concurrency, self._timeout = concurrency, timeout
        self._loop: asyncio.AbstractEventLoop | None = None

    def gather(self, rollout: Callable[[], Awaitable[Any]], runs: Sequence[RunID]) -> list[Any]:
        """What `rollout` returns in each of `runs`, in that order. The first to fail stops the rest."""
        if self._loop is None:
            self._loop = _start_loop()
            self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        batch = _Batch(self._loop, rollout, runs)
        self._loop.call_soon_threadsafe(batch.start, self._concurrency)
        try:
            while not batch.ended.wait(self._seconds_left(batch)):
                if self._seconds_left(batch) == 0:
                    raise batch.hang(f"{self._timeout:g} s")
            if batch.failure:
                raise batch.failure
        except BaseException:
            batch.abandon()
            self._stop()  # it may be blocked for good, so another batch gets another loop
            self._loop = None
            raise
        return batch.returned

    def _seconds_left(self, batch: "_Batch") -> float | None:
        if self._timeout is None:
            return None
        now = time.monotonic()
        oldest = min((started for started, _ in batch.active.copy().values()), default=now)
        return min(max(0.0, oldest + self._timeout - now), threading.TIMEOUT_MAX)


class _Batch:
    def __init__(self, loop: asyncio.AbstractEventLoop, rollout: Callable[[], Awaitable[Any]], runs: Sequence[RunID]):
        self._loop, self._rollout, self._runs = loop, rollout, runs
        self._started, self._left = 0, len(runs)
        self.returned: list[Any] = [None] * len(runs)
        self.active: dict[int, tuple[float, asyncio.Task]] = {}
        self.failure: RolloutError | None = None
        self.ended = threading.Event()

    def start(self, count: int) -> None:
        for _ in range(min(count, len(self._runs) - self._started)):
            episode, self._started = self._started, self._started + 1
            task = self._loop.create_task(self._play(episode))
            task.add_done_callback(self._finished)  # it runs in this context, so no rollout inherits another's
            self.active[episode] = time.monotonic(), task

    async def _play(self, episode: int) -> None:
        run = self._runs[episode]
        RUN.set(run)
        try:
            self.returned[episode] = await self._rollout()
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too, which would end the loop
            if not self.ended.is_set():
                self.failure = RolloutError(episode, blame(run, error))
                self.failure.__cause__ = error
                self.ended.set()
        finally:
            run.closed = True
            del self.active[episode]

    def _finished(self, task: asyncio.Task) -> None:
        self._left -= 1
        if not self._left:
            self.ended.set()
        elif not self.ended.is_set():
            self.start(1)

    def hang(self, limit: str) -> RolloutError:
        active, running = self.active.copy(), asyncio.current_task(self._loop)
        episode = min(active, default=0)
        time.sleep(0.05)
        if running and running is asyncio.current_task(self._loop):  # it holds the loop, and the rest only wait for it
            owners = (index for index, (_, task) in active.items() if task is running)
            episode = next(owners, episode)
        calls = self._runs[episode].calls[-10_000:]
        waiting = [call for call in calls if call.value is UNFINISHED and "raised" not in (call._kept or ())]
        if waiting:
            place = f"in op '{waiting[-1].op.name}'"
        else:
            place = f"after op '{calls[-1].op.name}'" if calls else "before its first op"
        return RolloutError(episode, f"the rollout passed its limit of {limit} {place}. data.timeout sets that limit.")

    def abandon(self) -> None:
        self.ended.set()
        for run in self._runs:
            run.closed = True
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_cancel_the_rest(), self._loop).result(_CLEANUP_SECONDS)


async def _cancel_the_rest() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


class _DaemonThreads(concurrent.futures.ThreadPoolExecutor):
    """For `asyncio.to_thread`. A pool would cap the concurrency, and a hung call would keep the process from ending."""

    def submit(self, function: Callable, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future:
        future: concurrent.futures.Future = concurrent.futures.Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreads())

    def serve() -> None:
        with contextlib.closing(loop):
            loop.run_forever()

    threading.Thread(target=serve, name="rollouts", daemon=True).start()
    return loop
