"""Who views the codes of a `GroupedTensor`. A write by any of them must leave all readable."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from .buffers import QuantizedTensorStorage


class Group(Protocol):
    def _check_write(
        self,
        member: QuantizedTensorStorage,
        axes: Sequence[int],
        swizzled: bool,
        flags: dict[str, Any],
    ) -> None: ...

    def _rejoin(self, indexes: Iterable[int]) -> None: ...


class Sharers:
    """A group, its shallow copies, and the members that were taken from any, by their index."""

    def __init__(self, group: Group) -> None:
        self.groups = WeakSet([group])
        self.members: defaultdict[int, WeakSet[QuantizedTensorStorage]] = defaultdict(WeakSet)


class Membership(NamedTuple):
    sharers: Sharers
    place: int

    def enrol(self, member: QuantizedTensorStorage) -> None:
        member._membership = self
        self.sharers.members[self.place].add(member)

    def before_write(
        self,
        member: QuantizedTensorStorage,
        axes: Sequence[int],
        swizzled: bool,
        flags: dict[str, Any],
    ) -> None:
        """Refuses a form that the group cannot read."""
        for group in self.sharers.groups:
            group._check_write(member, axes, swizzled, flags)
        for group in self.sharers.groups:
            group._rejoin([self.place])
