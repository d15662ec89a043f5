"""Plans for calls on lists, where the host's cost of each tensor decides the speed.

Reading a tensor's shape, strides, dtype and device from Python takes four times as long as
letting Dynamo's C++ guard compare them. So a warm call finds its plan by addresses alone, and the
guard confirms that the same kinds of tensors lie there. When tensors have moved, as fresh gradients
do, the guards of the last few plans for lists of that length are tried.
"""

from __future__ import annotations

import operator
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..caches import Cache
from ..jobs import Job
from . import plans

SEQUENCES = (tuple, list)
#: All are weighed in tensors, with 64 more for each entry.
by_signature, by_length, by_address = Cache(1 << 17), Cache(1 << 19), Cache(1 << 18)
ENTRY_WEIGHT = 64
#: How many plans for lists of one length are tried before the signature is read.
_CANDIDATES = 4

_address = torch.Tensor.data_ptr
_Guard: Any = torch._C._dynamo.guards.TensorGuards


class Footprint:
    """The memory that named tensors take."""

    def __init__(
        self, spans: dict[str, int], written: Sequence[bool], twins: Sequence[tuple[int, int]] = ()
    ) -> None:
        """The first tensor of each of the `twins` may lie exactly where the second does."""
        self._names = list(spans)
        self._spans = np.array(list(spans.values()), np.int64)
        self._written = np.array(written, bool)
        self._twins = np.array(twins, np.int64).reshape(-1, 2).T

    @classmethod
    def of(cls, given: dict[str, torch.Tensor]) -> Footprint:
        """Those whose name starts with `out` are written."""
        spans = {name: plans.byte_span(tensor) for name, tensor in given.items()}
        return cls(spans, [name.startswith("out") for name in given])

    def check(self, addresses: ArrayLike) -> None:
        """Raise if a written tensor shares memory with any other."""
        if not self._written.any():
            return
        starts = np.asarray(addresses, np.int64)
        counted, (first, second) = self._spans > 0, self._twins
        counted[first[starts[first] == starts[second]]] = False
        order = np.flatnonzero(counted)
        order = order[starts[order].argsort(kind="stable")]
        starts, written = starts[order], self._written[order]
        ends = starts + self._spans[order]
        # In the order of addresses: a written tensor must start behind all earlier tensors, and
        # any tensor behind all earlier written ones.
        for earlier, later in ((ends, written[1:]), (np.where(written, ends, 0), True)):
            clashes = (starts[1:] < np.maximum.accumulate(earlier)[:-1]) & later
            if clashes.any():
                clash = 1 + clashes.argmax()
                pair = sorted([order[earlier[:clash].argmax()], order[clash]])
                raise plans.overlap_error(*(self._names[index] for index in pair))


class ListPlan:
    """A list job's kernel, and what must be checked when its tensors have moved."""

    def __init__(self, job: Job, device: torch.device, footprint: Footprint) -> None:
        self.kernel = plans.kernel_or_none(job, device)
        self.footprint = footprint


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
        key = options, struct.pack(f"{len(addresses)}q", *addresses)
        known = by_address.get(key)
    except plans.MISS:
        make()  # names the tensor that has no address, or the option that has no hash
        raise
    if known is not None and known[0](tensors):
        return known[1], addresses

    known = _plan_of(options, tensors, make)
    found = known[1]
    if found.plan.kernel is not None:
        starts = np.frombuffer(key[1], np.int64)
        if starts.min() < plans.LOW_ADDRESS:
            plans.check_not_freed(tensors)
        found.plan.footprint.check(starts)
    by_address.put(key, known, len(tensors) + ENTRY_WEIGHT)
    return found, addresses


def _plan_of(
    options: Hashable, tensors: Sequence[torch.Tensor], make: Callable[[], _T]
) -> tuple[Callable[..., bool], _T]:
    """A guard that passes tensors like these, wherever they lie, and their plan."""
    candidates: list[tuple[Callable[..., bool], _T]] = by_length.get((options, len(tensors)), [])
    for known in candidates:
        if known[0](tensors):
            return known

    weight = len(tensors) + ENTRY_WEIGHT
    signature: Hashable = None
    try:
        signature = (options, *[(t.shape, t.stride(), t.dtype, t.device) for t in tensors])
        found = by_signature[signature]
    except plans.MISS:
        found = None
    if found is None:
        found = by_signature.put(signature, make(), weight)
    known = _guard(tensors), found
    candidates = [known, *candidates][:_CANDIDATES]
    by_length.put((options, len(tensors)), candidates, weight * len(candidates))
    return known


def _guard(tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Dynamo's guard fails on a tensor that it is given twice, so repeats go to further guards."""
    seen: Counter[int] = Counter()
    layers = defaultdict(list)
    for place, identity in enumerate(map(id, tensors)):
        layers[seen[identity]].append(place)
        seen[identity] += 1

    def check_of(layer: Sequence[torch.Tensor]) -> Callable[..., bool]:
        guard = _Guard(*layer, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return guard.check  # type: ignore[no-any-return]

    if len(layers) == 1:
        check = check_of(tensors)
        return lambda given: check(*given)
    # An itemgetter of one place would not give a sequence.
    picks = [
        operator.itemgetter(*places if len(places) > 1 else [slice(places[0], places[0] + 1)])
        for places in layers.values()
    ]
    checks = [(check_of(pick(tensors)), pick) for pick in picks]
    return lambda given: all(check(*pick(given)) for check, pick in checks)
