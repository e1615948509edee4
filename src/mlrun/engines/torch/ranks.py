"""This process's rank, and the collectives that mlrun uses. On one process they return their input."""

import contextlib
import io
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mlrun.autograd.context import setting
from mlrun.graph import Arrays


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    def decide(self, of_rank_zero: Sequence[bool], of_any_rank: Sequence[bool] = ()) -> list[bool]:
        """Rank 0's values of the first flags, and then for each of the others whether any rank has it set."""
        if self.size == 1:
            return [*of_rank_zero, *of_any_rank]
        flags = torch.tensor([*(flag and self.rank == 0 for flag in of_rank_zero), *of_any_rank], dtype=torch.int32)
        dist.all_reduce(flags)
        return flags.bool().tolist()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, by way of pickle."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather_arrays(self, own: Sequence[Arrays]) -> list[list[Arrays]]:
        """Each rank's arrays. Their names and shapes are pickled, and their values cross as one tensor."""
        layouts = self.gather([[(name, a.dtype, a.shape, a.nbytes) for name, a in each.items()] for each in own])
        size = max(sum(nbytes for each in layout for *_, nbytes in each) for layout in layouts)
        content = bytearray().join(array.tobytes() for each in own for array in each.values())
        parts = [torch.empty(size + 1, dtype=torch.uint8) for _ in layouts]  # `frombuffer` takes no empty buffer
        dist.all_gather(parts, torch.frombuffer(content.ljust(size + 1), dtype=torch.uint8))
        streams = (io.BytesIO(part.numpy().tobytes()) for part in parts)
        return [[_read(stream, each) for each in layout] for stream, layout in zip(streams, layouts, strict=True)]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, by way of pickle."""
        held = [value]
        dist.broadcast_object_list(held, 0)
        return held[0]

    def add_up(self, tensors: Sequence[torch.Tensor], group: Any = None) -> list[torch.Tensor]:
        """Sums tensors over the ranks, or those of a process `group`, in one message for each dtype."""
        totals = list(tensors)
        if self.size == 1:
            return totals
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            indices = [index for index, tensor in enumerate(tensors) if tensor.dtype == dtype]
            flat = torch.cat([tensors[index].reshape(-1) for index in indices])
            dist.all_reduce(flat, group=group)
            for index, part in zip(indices, flat.split([tensors[index].numel() for index in indices]), strict=True):
                totals[index] = part.view(tensors[index].shape)
        return totals


def _read(stream: io.BytesIO, layout: Sequence[Any]) -> Arrays:
    return {name: np.frombuffer(stream.read(nbytes), dtype).reshape(shape) for name, dtype, shape, nbytes in layout}


_ALONE = Ranks()
RANKS: ContextVar[Ranks] = ContextVar("ranks", default=_ALONE)


def on_local_device(local_rank: int) -> contextlib.AbstractContextManager[None]:
    """Meanwhile this process works alone, as before there is a process group, but on its own rank's device."""
    return setting(RANKS, Ranks(local_rank=local_rank))
