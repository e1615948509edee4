"""Partitions of the replicas into groups of equal size."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from .read_only import ReadOnly

if TYPE_CHECKING:
    from .ir import Ir


class ReplicaGrouping(ReadOnly):
    group_size: int
    num_groups: int
    is_const: bool
    _ir: Ir
    _assignment: list[int]
    _members: list[list[int]]

    def __init__(self) -> None:
        raise RuntimeError("A popxl.ReplicaGrouping cannot be constructed. Use ir.replica_grouping.")

    @classmethod
    def _strided(cls, ir: Ir, stride: int, group_size: int | None) -> ReplicaGrouping:
        replicas = ir.replication_factor
        if stride < 1 or replicas % stride:
            raise ValueError(f"The stride ({stride}) must divide the number of replicas ({replicas}).")
        size = replicas // stride if group_size is None else group_size
        if size < 1 or replicas % (size * stride):
            raise ValueError(f"Groups of size {size} and stride {stride} do not tile {replicas} replicas.")
        return cls._assigned(ir, [r // (size * stride) * stride + r % stride for r in range(replicas)])

    @classmethod
    def _assigned(cls, ir: Ir, assignment: Sequence[int]) -> ReplicaGrouping:
        if len(assignment) != ir.replication_factor:
            raise ValueError(f"The assignment has {len(assignment)} entries for {ir.replication_factor} replicas.")
        groups = list(dict.fromkeys(assignment))
        if groups != list(range(len(groups))):
            raise ValueError(f"Groups must be numbered from 0 in order of first appearance, not {groups}.")
        grouping = object.__new__(cls)
        grouping._ir, grouping._assignment = ir, [int(group) for group in assignment]
        grouping._members = [[r for r, owner in enumerate(assignment) if owner == group] for group in groups]
        if len(set(map(len, grouping._members))) > 1:
            raise ValueError(f"All groups must have the same size: {grouping._members}.")
        grouping.group_size, grouping.num_groups = len(grouping._members[0]), len(groups)
        grouping.is_const = len(grouping._strides()) == 1
        return grouping

    def _strides(self) -> set[int]:
        return {b - a for members in self._members for a, b in zip(members, members[1:])} or {1}

    def _require_const(self) -> None:
        if not self.is_const:
            raise NotImplementedError(f"{self} has no constant stride, so collectives cannot use it.")

    @property
    def assignment(self) -> list[int]:
        return list(self._assignment)

    @property
    def stride(self) -> int:
        self._require_const()
        return self._strides().pop()

    def transpose(self) -> ReplicaGrouping:
        """Groups together the replicas that hold the same position in their own groups."""
        positions = [self._members[group].index(replica) for replica, group in enumerate(self._assignment)]
        return self._assigned(self._ir, positions)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise TypeError(f"A ReplicaGrouping can be compared only with another, not {type(other).__name__}.")
        return self._ir is other._ir and self._assignment == other._assignment

    def __repr__(self) -> str:
        return f"ReplicaGrouping(assignment={self._assignment})"
