"""Plans for calls on lists, where the host's cost of each tensor decides the speed.

Reading a tensor's shape, strides, dtype and device from Python takes four times as long as
letting Dynamo's C++ guard compare them. So a warm call finds its plan by addresses alone, and the
guard confirms that the same kinds of tensors lie there.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from ..caches import Cache
from ..jobs import Job
from . import plans

SEQUENCES = (tuple, list)
#: Both are weighed in tensors, with 64 more for each entry.
by_signature, by_address = Cache(1 << 17), Cache(1 << 17)
ENTRY_WEIGHT = 64

_address = torch.Tensor.data_ptr
_Guard: Any = torch._C._dynamo.guards.TensorGuards


class Footprint:
    """The memory that named tensors take. Those whose name starts with `out` are written."""

    def __init__(self, given: dict[str, torch.Tensor]) -> None:
        self._names = list(given)
        self._spans = np.array([plans.byte_span(tensor) for tensor in given.values()], np.int64)
        self._written = np.array([name.startswith("out") for name in given], bool)

    def check(self, addresses: Sequence[int]) -> None:
        """Raise if a written tensor shares memory with any other."""
        if not self._written.any():
            return
        starts = np.array(addresses, np.int64)
        order = np.flatnonzero(self._spans)
        order = order[starts[order].argsort(kind="stable")]
        starts, written = starts[order], self._written[order]
        ends = starts + self._spans[order]
        # In the order of addresses: a written tensor must start behind all earlier tensors, and
        # any tensor behind all earlier written ones.
        for earlier, later in ((ends, written), (np.where(written, ends, 0), True)):
            clashes = np.flatnonzero((starts < np.roll(np.maximum.accumulate(earlier), 1)) & later)
            for clash in clashes[clashes > 0][:1]:
                pair = sorted([order[earlier[:clash].argmax()], order[clash]])
                raise plans.overlap_error(*(self._names[index] for index in pair))


class ListPlan:
    """A list job's kernel, and what must be checked when its tensors have moved."""

    def __init__(self, job: Job, device: torch.device, given: dict[str, torch.Tensor]) -> None:
        self.kernel = plans.kernel_or_none(job, device)
        self.footprint = Footprint(given)


class _HasPlan(Protocol):
    @property
    def plan(self) -> ListPlan: ...


_T = TypeVar("_T", bound=_HasPlan)


def is_eager(tensors: Sequence[object]) -> bool:
    return plans.is_eager(tensors[0]) and plans.PLAIN_TYPES.issuperset(map(type, tensors))


def find(
    options: Hashable, tensors: Sequence[torch.Tensor], make: Callable[[], _T]
) -> tuple[_T, list[int]]:
    """The plan of a call, and its tensors' addresses. `make` checks the call and plans it."""
    try:
        addresses = [*map(_address, tensors)]
        unchanged, found = by_address[(options, *addresses)]
        if unchanged(*tensors):
            return found, addresses
    except plans.MISS:
        pass

    weight = len(tensors) + ENTRY_WEIGHT
    signature: Hashable = None
    try:
        signature = (options, *[(t.shape, t.stride(), t.dtype, t.device) for t in tensors])
        found = by_signature[signature]
    except plans.MISS:
        found = None
    if found is None:
        found = by_signature.put(signature, make(), weight)

    addresses = [*map(_address, tensors)]
    if found.plan.kernel is not None:
        if min(addresses) < plans.LOW_ADDRESS:
            plans.check_not_freed(tensors)
        found.plan.footprint.check(addresses)
    guard = _Guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    by_address.put((options, *addresses), (guard.check, found), weight)
    return found, addresses
