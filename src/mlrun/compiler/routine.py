"""Assignments to arrays, compiled: a list of calls to kernels, and the memory that those work on."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mlrun.compiler.fusion import Assignments, fuse
from mlrun.compiler.kernels import Operand, to_kernel
from mlrun.compiler.native import compile_kernels
from mlrun.compiler.team import Team, aligned
from mlrun.compiler.values import Value
from mlrun.graph import Constant, State

# An array is a Constant, or is named by ("state", name), or by "in" or "out" and a Place.
Place = tuple[int, str]  # the number of a microbatch, or WHOLE for what belongs to the step, and a name
WHOLE = -1
SOUND = WHOLE, "sound"  # an output that is false after a step at which a call is to stop
_SHARED_FROM_CYCLES = 6_000  # handing out a shorter kernel takes longer than it saves
_CYCLES_FOR_A_THREAD = 60_000  # of a step
# Arrays that begin a multiple of 4 KiB apart would compete for the same places in the cache.
_LINE_BYTES, _GAP_BYTES = 64, 320


class Routine:
    """It holds no data, so any number of runs can share it."""

    def __init__(self, groups: Sequence[Assignments]) -> None:
        loops, stored = fuse(groups)
        kernels, operands = zip(*(to_kernel(loop, stored) for loop in loops), strict=True)
        natives = compile_kernels(kernels)
        self.cycles = sum(native.tiling.cycles for native in natives)
        self.threads = max(1, int(self.cycles // _CYCLES_FOR_A_THREAD))  # the most that are of use
        places, self.scratch_bytes = _lay_out(operands)
        flat = [operand for each in operands for operand in each]
        self.arrays = {value.attr: value for value, _ in flat if value.op == "array"}
        numbers = {name: number for number, name in enumerate(self.arrays, 1)}
        # For each operand: which array it lies in, with 0 for the scratch memory, and at which byte.
        self.homes = np.array([0 if value in places else numbers[value.attr] for value, _ in flat])
        self.offsets = np.array([places.get(value, 0) + start for value, start in flat])
        firsts = np.cumsum([0, *map(len, operands)])
        self.calls = np.array(
            [
                (address, 16 * first, tiling.passes, tiling.passes > 1 and tiling.cycles > _SHARED_FROM_CYCLES)
                for (address, tiling), first in zip(natives, firsts, strict=False)
            ],
            np.int64,
        )


class Workspace:
    """A Routine's scratch memory, and its inputs and outputs, which have a leading axis of `capacity` steps.

    Nothing in it lasts from one call to the next, so runs that take turns can share it and keep it in the cache.
    """

    def __init__(self, routine: Routine, capacity: int) -> None:
        self.routine, self.capacity, self.scratch = routine, capacity, aligned(routine.scratch_bytes)
        self.inputs, self.outputs = dict[Place, np.ndarray](), dict[Place, np.ndarray]()
        for name, value in routine.arrays.items():
            if not isinstance(name, Constant) and name[0] != "state":
                array = aligned(capacity * value.size * _itemsize(value)).view(value.dtype).reshape(-1, *value.shape)
                (self.inputs if name[0] == "in" else self.outputs)[name[1]] = array


class Executable:
    """A Routine in a Workspace, on a State."""

    def __init__(self, workspace: Workspace, state: State) -> None:
        routine, self.capacity = workspace.routine, workspace.capacity
        self.inputs, self.outputs = workspace.inputs, workspace.outputs
        self._held = [workspace.scratch]
        bases = [(workspace.scratch.ctypes.data, 0)]
        for name, value in routine.arrays.items():
            if isinstance(name, Constant) or name[0] == "state":
                array, stride = name.array if isinstance(name, Constant) else state[name[1]], 0
                if (array.shape, array.dtype) != (value.shape, value.dtype):  # native code checks no bounds
                    raise ValueError(f"{name} is {array.dtype}{array.shape}, not {value.dtype}{value.shape}")
            else:
                array = (self.inputs if name[0] == "in" else self.outputs)[name[1]]
                stride = value.size * _itemsize(value)
            self._held.append(array)
            bases.append((array.ctypes.data, stride))
        self._table = np.array(bases, np.int64)[routine.homes]
        self._table[:, 0] += routine.offsets
        self._calls = routine.calls + np.array([0, self._table.ctypes.data, 0, 0])
        self._addresses = self._calls.ctypes.data, self.outputs[SOUND].ctypes.data

    def run(self, steps: int, team: Team) -> int:
        """Returns how many were taken, the last of which may not be sound."""
        if not 0 < steps <= self.capacity:
            raise ValueError(f"there is memory for {self.capacity} steps, not {steps}")
        return team.run(self._addresses[0], len(self._calls), steps, self._addresses[1])


def _itemsize(value: Value) -> int:
    return np.dtype(value.dtype).itemsize


def _lay_out(operands: Sequence[Sequence[Operand]]) -> tuple[dict[Value, int], int]:
    """The first byte of each stored Value, and the bytes of all. One takes the place of the last that was let go."""
    values = [list(dict.fromkeys(value for value, _ in each if value.op != "array")) for each in operands]
    last_use = {value: number for number, each in enumerate(values) for value in each}
    sizes = {value: -(-value.size * _itemsize(value) // _LINE_BYTES) * _LINE_BYTES for value in last_use}
    places, free, end = dict[Value, int](), defaultdict[int, list[int]](list), 0
    for number, each in enumerate(values):
        for value in (value for value in each if value not in places):
            if not free[sizes[value]]:
                free[sizes[value]].append(end)
                end += sizes[value] + (_GAP_BYTES if sizes[value] >= 4096 else 0)
            places[value] = free[sizes[value]].pop()
        for value in (value for value in each if last_use[value] == number):
            free[sizes[value]].append(places[value])
    return places, end
