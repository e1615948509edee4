"""Runs of a compute graph. A run owns the record of its calls, so nothing is left once its results are dropped."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from mlrun.data.keys import stream
from mlrun.stochastic.trees import leaves

if TYPE_CHECKING:
    from mlrun.stochastic.ops import OpResult

P = ParamSpec("P")
T = TypeVar("T")
Seed = tuple[Any, ...]  # a whole number, then whole numbers or text
StreamKey = int | str | tuple[int | str, ...] | None


class RunID:
    """Identifies one run of a graph."""

    def __init__(self, seed: Seed | None = None, is_episode: bool = False) -> None:
        self.seed, self.is_episode = seed, is_episode
        self.calls: list[OpResult] = []  # as they began, so each comes after its inputs
        self.streams: dict[tuple[str, str], _Stream] = {}
        self.task: asyncio.Task | None = None  # the one that opened it
        self.closed = False
        self.children = 0  # runs begun within it
        self.weight = 1.0  # of each score in a backward pass: the loss less its baseline, when training
        self.raised: tuple[BaseException, OpResult] | None = None  # the newest error, and the call where it arose
        self.chooser: Any = None  # stands in for chance while the outcomes of a program are enumerated

    def __repr__(self) -> str:
        return f"RunID({id(self):x})"

    def stream(self, name: str, key: StreamKey) -> "_Stream":
        place = name, "" if key is None else _key_text(key)
        found = self.streams.get(place)
        if found is None:
            found = self.streams[place] = _Stream(self.seed, place)
        elif self.seed is not None and found.task is not asyncio.current_task():
            raise RuntimeError(
                f"'{name}' draws from one random stream in two tasks, so timing would decide which gets what. "
                "Give each task's call its own key, as in key=0 and key=1."
            )
        found.draws += 1
        return found

    def close(self) -> None:
        """Frees the calls now, without waiting for the cycle collector, and stops any task still adding to them."""
        self.closed, self.calls, self.streams, self.task, self.raised = True, [], {}, None, None


class CallID(NamedTuple):
    """Identifies one call of an op."""

    run_id: RunID
    fwd_id: int


class _Stream:
    __slots__ = ("draws", "generator", "place", "task")

    def __init__(self, seed: Seed | None, place: tuple[str, str]) -> None:
        self.generator = np.random.default_rng() if seed is None else stream(*seed, *place)
        self.place, self.draws, self.task = place, 0, asyncio.current_task()


def _key_text(key: Any) -> str:
    parts = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, int | str | np.integer) for part in parts):
        raise TypeError(f"key must be a whole number, text or a tuple of those, not {key!r}")
    return repr([str(part) if isinstance(part, str) else int(part) for part in parts])


RUN: ContextVar[RunID | None] = ContextVar("run", default=None)
CALL: "ContextVar[OpResult | None]" = ContextVar("call", default=None)


def get_call_id() -> CallID:
    """The call whose `forward` is running, under which an op keeps what its `backward` needs."""
    call = CALL.get()
    if call is None:
        raise RuntimeError("get_call_id() is only for an op's forward")
    return call.call_id


def rng(key: StreamKey = None) -> np.random.Generator:
    """The random stream of the op that is running. In training it follows from the seed, the step and the episode."""
    run, call = RUN.get(), CALL.get()
    if run is None:
        raise RuntimeError("rng() is only for use within an op, a rollout or compute_graph()")
    if run.chooser:
        run.chooser.give_up()
    return run.stream(call.op.name if call and call._run is run else "rollout", key).generator


class compute_graph:
    """Makes the ops called within it one run: `async with compute_graph():`, or `@compute_graph()`.

    A graph within another joins it, unless it is in a task of its own, as gathered calls are, and is passed none of the
    outer run's results. `join` overrules that. `seed` fixes the run's random streams.
    """

    def __init__(self, seed: int | tuple[int, ...] | None = None, join: bool | None = None) -> None:
        if seed is not None and join:
            raise ValueError("a graph that joins another shares its streams, so it takes no seed")
        self._seed = None if seed is None else seed if isinstance(seed, tuple) else (seed,)
        self._join = join
        self._tokens: dict[asyncio.Task | None, list[Token]] = {}

    async def __aenter__(self) -> RunID:
        run = self._choose(())
        self._tokens.setdefault(asyncio.current_task(), []).append(RUN.set(run))
        return run

    async def __aexit__(self, *error: object) -> None:
        task = asyncio.current_task()
        RUN.reset(self._tokens[task].pop())
        if not self._tokens[task]:
            del self._tokens[task]

    def __call__(self, function: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
        if inspect.isfunction(function) and not inspect.iscoroutinefunction(function):
            raise TypeError(f"@compute_graph() is for an async function; write `async def {function.__name__}`")

        @functools.wraps(function)
        async def within(*args: P.args, **kwargs: P.kwargs) -> T:
            token = RUN.set(self._choose((args, kwargs)))
            try:
                return await function(*args, **kwargs)
            finally:
                RUN.reset(token)

        return within

    def _choose(self, arguments: Any) -> RunID:
        outer, task = RUN.get(), asyncio.current_task()
        apart = self._join is False or self._seed is not None
        if outer is not None and outer.is_episode:
            if apart:
                raise RuntimeError("a rollout is one run, or its samples would get no gradient. Remove seed and join.")
            return outer
        if outer is not None and not apart:
            passed = (getattr(leaf, "_run", None) is outer for leaf in leaves(arguments))
            if self._join or outer.task is task or any(passed):
                return outer
        seed = self._seed
        if seed is None and outer is not None and outer.seed is not None:  # numbered in the order of their starting
            outer.children += 1
            seed = (*outer.seed, outer.children)
        run = RunID(seed)
        run.task = task
        return run


_TRAINING = ContextVar("training", default=True)


def is_training() -> bool:
    """False within `eval_mode()`, for an op that acts differently there."""
    return _TRAINING.get()


class eval_mode:
    """Within `with` or `async with`, `is_training()` is false, for this task and those it starts but for no other."""

    _OUTER: ContextVar[tuple[bool, ...]] = ContextVar("outer_modes", default=())

    def __enter__(self) -> None:
        self._OUTER.set((*self._OUTER.get(), _TRAINING.get()))
        _TRAINING.set(False)

    def __exit__(self, *error: object) -> None:
        *rest, mode = self._OUTER.get()
        self._OUTER.set(tuple(rest))
        _TRAINING.set(mode)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()
