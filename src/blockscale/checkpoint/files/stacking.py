"""Stored tensors under other names, and several of them as one with another axis."""

import collections
from collections.abc import Callable, Mapping

import torch

from .container import CheckpointError, StoredTensor


class _Stack(StoredTensor):
    """Its `path` and `offset` are those of the first member."""

    members: list[StoredTensor]

    def read(self, first: int, count: int) -> torch.Tensor:
        size, runs = self.members[0].numel, [self.members[0].read(0, 0)]
        while count:
            index, start = divmod(first, size)
            runs.append(self.members[index].read(start, min(count, size - start)))
            first, count = first + len(runs[-1]), count - len(runs[-1])
        return torch.cat(runs)

    def retyped(self, dtype: str, shape: tuple[int, ...]) -> StoredTensor:
        return _stack(self.name, [member.retyped(dtype, shape[1:]) for member in self.members])


def _stack(name: str, members: list[StoredTensor]) -> StoredTensor:
    first = members[0]
    stack = _Stack(*first._replace(name=name, shape=(len(members), *first.shape)))
    stack.members = members
    return stack


def stacked(
    tensors: Mapping[str, StoredTensor], place: Callable[[str], tuple[str, int | None]]
) -> dict[str, StoredTensor]:
    """`place` gives each tensor's new name, and its index if it is one of a stack."""
    groups: dict[str, dict[int | None, StoredTensor]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        key, index = place(name)
        if other := groups[key].get(index):
            raise CheckpointError(f"{other.name!r} and {name!r} both stand for {key!r}")
        groups[key][index] = tensor
    result = {}
    for key, group in groups.items():
        if group.keys() == {None}:
            result[key] = group[None]._replace(name=key)
        elif group.keys() == set(range(len(group))) and len({t.spec for t in group.values()}) == 1:
            result[key] = _stack(key, [group[index] for index in range(len(group))])
        else:
            raise CheckpointError(f"the tensors that make up {key!r} differ, or one is missing")
    return result
