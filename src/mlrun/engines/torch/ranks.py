"""The processes of one run, and what they say to each other. A process on its own says nothing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from mlrun.errors import RunError


class LostRank(RunError):
    pass


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    # Why another rank has gone, where that is known, and its traceback.
    cause_of_loss: Callable[[], tuple[str, str] | None] = lambda: None

    def owns(self, microbatch: int) -> bool:
        return microbatch % self.size == self.rank

    def decide(self, leaders: Sequence[bool], anyones: Sequence[bool] = ()) -> list[bool]:
        """Rank 0's flags, then for each of `anyones` whether any rank has it set."""
        if self.size == 1:
            return [*leaders, *anyones]
        flags = torch.tensor([*(flag and self.rank == 0 for flag in leaders), *anyones], dtype=torch.int32)
        with self.talking():
            dist.all_reduce(flags)
        return flags.bool().tolist()

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        with self.talking():
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, value: Any) -> Any:
        held = [value]
        with self.talking():
            dist.broadcast_object_list(held, 0)
        return held[0]

    def add_up(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Sums tensors over the ranks, in one message for each dtype."""
        totals = list(tensors)
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors if self.size > 1):
            places = [place for place, tensor in enumerate(tensors) if tensor.dtype == dtype]
            flat = torch.cat([tensors[place].reshape(-1) for place in places])
            with self.talking():
                dist.all_reduce(flat)
            for place, part in zip(places, flat.split([tensors[place].numel() for place in places]), strict=True):
                totals[place] = part.view(tensors[place].shape)
        return totals

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self.lost() from error

    def lost(self) -> LostRank:
        cause, remote = self.cause_of_loss() or ("Another rank has died or cannot be reached.", "")
        error = LostRank(f"{cause}\nAll ranks have stopped, and the last checkpoint is whole.")
        error.add_note(remote)
        return error


_ALONE = Ranks()
RANKS: ContextVar[Ranks] = ContextVar("ranks", default=_ALONE)
