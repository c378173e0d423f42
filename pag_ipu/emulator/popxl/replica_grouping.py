"""Partitions of the replicas into groups of one size."""

from __future__ import annotations

import math
from functools import reduce
from typing import Protocol, Sequence

from .errors import PublicOnly


class _Replicated(Protocol):
    """An `Ir`, as far as a grouping needs one."""

    @property
    def replication_factor(self) -> int: ...


class ReplicaGrouping(PublicOnly):
    """Made by `Ir.replica_grouping` or `Ir.replica_grouping_from_assignments`."""

    _ir: _Replicated
    _stride: int | None
    _assignment: list[int]
    _members: list[list[int]]
    const_rg: ReplicaGrouping
    to_device_map: list[int] | None
    to_host_map: list[int] | None

    def __init__(self) -> None:
        raise RuntimeError("A popxl.ReplicaGrouping cannot be constructed; use `ir.replica_grouping`.")

    @classmethod
    def _create(cls, ir: _Replicated, assignment: list[int], stride: int | None) -> ReplicaGrouping:
        self = object.__new__(cls)
        self._ir = ir
        self._stride = stride
        self._assignment = assignment
        self._members = [[] for _ in range(max(assignment) + 1)]
        for replica, group in enumerate(assignment):
            self._members[group].append(replica)
        self.const_rg = self
        self.to_device_map = self.to_host_map = None
        return self

    @classmethod
    def _from_params(cls, ir: _Replicated, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        replicas = ir.replication_factor
        if stride < 1 or replicas % stride:
            raise ValueError(f"The stride, {stride}, must be a positive factor of the {replicas} replicas.")
        size = replicas // stride if group_size is None else int(group_size)
        if size == 1:
            stride = 1
        if size < 1 or replicas % (stride * size):
            raise ValueError(f"Groups of size {size} at stride {stride} do not divide {replicas} replicas.")
        assignment = [replica % stride + stride * (replica // (stride * size)) for replica in range(replicas)]
        return cls._create(ir, assignment, int(stride))

    @classmethod
    def _from_assignment(cls, ir: _Replicated, assignment: Sequence[int]) -> ReplicaGrouping:
        groups = [int(group) for group in assignment]
        if len(groups) != ir.replication_factor:
            raise ValueError(f"The assignment {groups} needs one entry for each of {ir.replication_factor} replicas.")
        if list(dict.fromkeys(groups)) != list(range(len(set(groups)))):
            raise ValueError(f"The groups of {groups} must be numbered from 0, in order of first appearance.")
        self = cls._create(ir, groups, None)
        if any(len(members) != self.group_size for members in self._members):
            raise ValueError(f"The groups of {groups} must all have the same size.")
        gaps = {b - a for members in self._members for a, b in zip(members, members[1:])}
        if len(gaps) <= 1:
            return cls._from_params(ir, min(gaps, default=1), self.group_size)
        # The SDK keeps an irregular grouping as the coarsest regular one that refines it.
        stride = min(gaps)
        breaks = [
            rank
            for members in self._members
            for rank in range(1, len(members))
            if members[rank] - members[rank - 1] > stride
        ]
        size = reduce(math.gcd, breaks, self.group_size)
        self.const_rg = cls._from_params(ir, stride if size > 1 else 1, size)
        self.to_device_map = [groups[members[0]] for members in self.const_rg._members]
        self.to_host_map = [self.const_rg.assignment[members[0]] for members in self._members]
        return self

    @property
    def stride(self) -> int:
        if self._stride is None:
            raise NotImplementedError(f"{self} has no single stride, so collectives cannot use it.")
        return self._stride

    @property
    def group_size(self) -> int:
        return len(self._members[0])

    @property
    def num_groups(self) -> int:
        return len(self._members)

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return self._assignment

    @property
    def is_const(self) -> bool:
        """Whether all members lie one stride apart."""
        return self._stride is not None

    def transpose(self) -> ReplicaGrouping:
        """The grouping that joins the replicas of equal rank."""
        ranks = [self._members[group].index(replica) for replica, group in enumerate(self._assignment)]
        return self._from_assignment(self._ir, ranks)

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self._assignment})"
        return (
            f"ReplicaGrouping(num_replicas={len(self._assignment)}, stride={self.stride}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise TypeError(f"A popxl.ReplicaGrouping cannot be compared with {type(other)}.")
        return self._ir is other._ir and self._assignment == other._assignment
