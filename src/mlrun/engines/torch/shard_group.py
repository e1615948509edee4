"""The ranks among which each sharded tensor's rows are divided, as `fully_shard` divides them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from mlrun.engines.torch.ranks import Ranks


@dataclass(frozen=True)
class ShardGroup:
    place: int  # this rank's, in the group
    size: int
    process_group: Any = None

    def rows(self, count: int) -> slice:
        """This rank's part of that many rows. The last ranks may have fewer, or none."""
        each = math.ceil(count / self.size)
        return slice(min(count, self.place * each), min(count, (self.place + 1) * each))

    def own_rows(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.rows(len(whole))]

    def gather_rows(self, own: torch.Tensor, rows: int) -> torch.Tensor:
        """The whole tensor, which has that many rows."""
        padded = own.new_zeros(math.ceil(rows / self.size), *own.shape[1:])
        padded[: len(own)] = own
        whole = own.new_empty(self.size * len(padded), *own.shape[1:])
        dist.all_gather(list(whole.split(len(padded))), padded, self.process_group)
        return whole[:rows]

    def add_up(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return Ranks(self.place, self.size).add_up(tensors, self.process_group)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself. It does not import DTensor, which takes a second."""
    return getattr(tensor, "_local_tensor", tensor)


def group_of(tensor: Any) -> ShardGroup | None:
    """None unless the tensor's rows are divided."""
    if local(tensor) is tensor or not tensor.placements[-1].is_shard(0):
        return None
    mesh, axis = tensor.device_mesh, tensor.device_mesh.ndim - 1
    return ShardGroup(mesh.get_local_rank(axis), mesh.size(axis), mesh.get_group(axis))
