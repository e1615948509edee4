"""A Program and its State, open on compiled code."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.compiler.lowering import INDEX, Lowering, memory_orders
from mlrun.compiler.routine import SOUND, Executable, Routine, Workspace
from mlrun.compiler.team import Team, aligned
from mlrun.data.source import Microbatch
from mlrun.data.span import Span
from mlrun.engines.numpy.payoff import multiplications
from mlrun.graph import Arrays, Graph, Program, State, UpdateProgram
from mlrun.optim.update import scored_weights
from mlrun.training.driver import drive
from mlrun.training.engine import Outcome, Session, Step
from mlrun.training.spans import Spans, takes_spans

# A span's batches and outputs stay in the cache, and a signal does not wait long for its end.
_SPAN_BYTES, _SPAN_MULTIPLICATIONS, _SPAN_STEPS = 2**23, 2**30, 64


class CompiledSession(Session):
    """Each kind of call is compiled when it is first made. Wherever a Microbatch goes, a Span may."""

    def __init__(self, program: Program, state: State, threads: int) -> None:
        self._program, self._threads, self._orders = program, threads, memory_orders(program)
        self._state = {name: _laid_out(array, self._orders.get(name)) for name, array in state.items()}
        self._span_limit = min(map(_span_limit, program.train.values()), default=1)
        self._executables: dict[tuple[Hashable, ...], tuple[Executable, Team]] = {}
        self._teams: dict[int, Team] = {}
        self.workspace: Callable[[Routine, int], Workspace] = Workspace  # sessions that take turns may share theirs

    def fit(self, loop: Any) -> None:
        drive(self.stepping(loop), self)

    def live_state(self) -> State:
        return self._state

    def stepping(self, loop: Any, drawn: dict[Hashable, Any] | None = None) -> Any:
        """The loop as the driver is to see it: by Spans, where its batches can be read that way."""
        return Spans(loop, self._span_limit, drawn) if takes_spans(loop) else loop

    def train(self, steps: Sequence[Step]) -> list[Outcome]:
        (step,) = steps
        *outputs, reports = self._run("step", step.microbatches, step.hyper)
        return [Outcome(outputs, reports)]

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        outputs, grads = self._run("gradients", [batch], {})
        return outputs, {name.removeprefix("grad/"): grad for name, grad in grads.items()}

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        return self._run(mode, [batch], {})[0]

    def state(self) -> State:
        return {name: array.copy() for name, array in self._state.items()}

    def load(self, state: State) -> None:
        # The gradients make room for the tensor that is being read.
        self._executables = {key: each for key, each in self._executables.items() if key[0] != "step"}
        for name, array in self._state.items():
            array[...] = state[name]

    def close(self) -> None:
        for team in self._teams.values():
            team.close()

    def _run(self, kind: str, batches: Sequence[Microbatch], hyper: Mapping[str, Any]) -> list[Arrays]:
        """The outputs for each microbatch, and then those of the whole."""
        first = batches[0]
        length = first.length if isinstance(first, Span) else 1
        executable, team = self._executable(kind, tuple(batch.rows for batch in batches), tuple(first.arrays))
        given = [*(batch.arrays for batch in batches), hyper]
        for (number, name), array in executable.inputs.items():
            values = given[number][name]
            if np.shape(values)[isinstance(first, Span) :] != array.shape[1:]:
                raise ValueError(f"{name} has shape {np.shape(values)}, but was traced with {array.shape[1:]}")
            np.copyto(array[:length], values)  # which refuses fractions where whole numbers were traced
        taken = executable.run(length, team)
        results: list[Arrays] = [{} for _ in given]
        for (number, name), array in executable.outputs.items():
            if name.startswith(INDEX):
                if not executable.outputs[SOUND][taken - 1]:
                    _require_in_range(int(array[taken - 1]), int(name.split("/")[1]))
            elif (number, name) != SOUND:
                results[number][name] = (array[:taken] if isinstance(first, Span) else array[0, ...]).copy()
        return results

    def _executable(self, kind: str, sizes: tuple[int, ...], names: tuple[str, ...]) -> tuple[Executable, Team]:
        if (key := (kind, sizes, names)) not in self._executables:
            program = self._program
            graphs = tuple(program.graphs(kind if kind in ("eval", "predict") else "train")[rows] for rows in sizes)
            update = UpdateProgram(program.dtype, program.trainable, program.update, program.carried)
            routine = _routine(kind, graphs, names, update, tuple(self._orders.items()), self._scored_names())
            threads = min(self._threads, routine.threads)
            if threads not in self._teams:
                self._teams[threads] = Team(threads)
            capacity = 1 if kind == "gradients" or len(sizes) > 1 else self._span_limit
            self._executables[key] = Executable(self.workspace(routine, capacity), self._state), self._teams[threads]
        return self._executables[key]

    def _scored_names(self) -> tuple[tuple[str, str], ...]:
        """Each weight, with the State that stands for it in validation."""
        names = {id(array): name for name, array in self._state.items()}
        return tuple((name, names[id(array)]) for name, array in scored_weights(self._state).items())


@functools.lru_cache(32)
def _routine(
    kind: str, graphs: tuple[Graph, ...], names: tuple[str, ...], update: UpdateProgram, orders: Any, scored: Any
) -> Routine:
    """Kept, since the trials of a sweep often have one Program. The last two are the items of mappings."""
    lowering = Lowering(update, dict(orders), names)
    if kind == "step":
        return Routine(lowering.step(graphs))
    (graph,) = graphs
    return Routine(lowering.gradients(graph) if kind == "gradients" else lowering.forward(graph, dict(scored)))


def _require_in_range(index: int, size: int) -> None:
    if not 0 <= index < size:
        raise IndexError(f"index {index} is out of range: class numbers and embedding indices run from 0 to {size - 1}")


def _laid_out(source: np.ndarray, order: Iterable[int] | None) -> np.ndarray:
    """A copy whose axes lie in memory in this order."""
    source = np.asarray(source)
    axes = list(order or range(source.ndim))
    memory = aligned(source.nbytes).view(source.dtype).reshape([source.shape[axis] for axis in axes])
    copy = memory.transpose([axes.index(axis) for axis in range(source.ndim)])
    copy[...] = source
    return copy


def _span_limit(graph: Graph) -> int:
    passed = [index for name, index in (*graph.inputs.items(), *graph.outputs) if not name.startswith("model/")]
    size = sum(graph.nodes[index].size * np.dtype(graph.nodes[index].dtype).itemsize for index in passed)
    return math.ceil(min(_SPAN_STEPS, _SPAN_BYTES / size, _SPAN_MULTIPLICATIONS / (1 + 3 * multiplications(graph))))
