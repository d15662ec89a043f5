"""Plans for calls on lists, where the host's cost of each tensor decides the speed.

Reading a tensor's shape, strides, dtype and device from Python takes four times as long as
letting Dynamo's C++ guard compare them. So a warm call tries the guards of the last few plans for
such a list. Addresses are no part of a plan, and fresh gradients find theirs as quickly.
"""

from __future__ import annotations

import functools
import itertools
import struct
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from ... import torch_private
from ...caches import Cache
from ...jobs import Addresses
from ...layouts import span
from . import plans

SEQUENCES = (tuple, list)
#: Plans, by the shapes, strides, dtypes and devices of all their tensors.
by_signature = Cache(1 << 17)
#: Recent plans with their guards, by a call's options, its length and its first tensor's shape.
by_outline = Cache(1 << 19)
#: The addresses that have been checked for a plan.
checked = Cache(1 << 18)
#: An entry of these caches weighs as much as it has tensors, and this much more.
_ENTRY_WEIGHT = 64
#: How many guards are tried before the signature is read.
_CANDIDATES = 8
#: Tensors to a guard: few enough to be still in the CPU's cache when their addresses are read.
_BLOCK = 256

_Job = TypeVar("_Job")
_address = torch.Tensor.data_ptr


class Strided(NamedTuple):
    """Where a tensor's elements lie, from its address on. Strides count bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Strided:
        size = tensor.itemsize
        return cls(tuple(tensor.shape), tuple(step * size for step in tensor.stride()), size)

    @property
    def span(self) -> int:
        return span(self.shape, self.strides) - 1 + self.itemsize

    def runs(self) -> tuple[int, int]:
        """The largest stride, and the bytes within each such step that hold all elements."""
        steps = zip(self.strides, self.shape, strict=True)
        period, count = max(((step, size) for step, size in steps if size > 1), default=(1, 1))
        return period, self.span - period * (count - 1)

    def at(self, address: int) -> np.ndarray[Any, Any]:
        """An array that is only for comparing places, since the memory may be a device's."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"V{self.itemsize}"}
        interface = layout | {"data": (address, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Footprint:
    """The memory that named tensors take."""

    def __init__(
        self,
        spans: dict[str, int],
        written: Sequence[bool],
        aliases: Sequence[tuple[int, int]] = (),
        strided: Mapping[int, Strided] | None = None,
    ) -> None:
        """The first tensor of each of the `aliases` may lie exactly where the second does.

        The `strided` tensors are written, and may interleave with others. Their spans are zero.
        """
        self._strided = strided or {}
        self._names = list(spans)
        self._spans = np.array(list(spans.values()), np.int64)
        self._written = np.array(written, bool)
        self._aliases = np.array(aliases, np.int64).reshape(-1, 2).T

    @classmethod
    def of(
        cls, named: dict[str, torch.Tensor], aliases: Sequence[tuple[str, str]] = ()
    ) -> Footprint:
        spans = {name: plans.byte_span(tensor) for name, tensor in named.items()}
        places = {name: place for place, name in enumerate(named)}
        pairs = [(places[a], places[b]) for a, b in aliases if a in places and b in places]
        return cls(spans, list(map(plans.is_written, named)), pairs)

    def check(self, addresses: ArrayLike) -> None:
        """Raise if a written tensor shares memory with any other."""
        if not self._written.any():
            return
        starts = np.asarray(addresses, np.int64)
        if self._strided:
            self._check_strided(starts)
        # Most often nothing overlaps at all, which two plain sorts show in a fifth of the time.
        if (np.sort(starts)[1:] >= np.sort(starts + self._spans)[:-1]).all():
            return
        counted, (first, second) = self._spans > 0, self._aliases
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

    def _check_strided(self, starts: np.ndarray[Any, Any]) -> None:
        """Element by element, against each tensor that lies within their reach."""
        spans, aliases = self._spans.copy(), set(map(tuple, self._aliases.T.tolist()))
        periods, widths = np.zeros((2, len(spans)), np.int64)
        for place, layout in self._strided.items():
            spans[place], (periods[place], widths[place]) = layout.span, layout.runs()
        ends = starts + spans

        @functools.cache
        def elements(place: int) -> np.ndarray[Any, Any]:
            layout = self._strided.get(place) or Strided((int(spans[place]),), (1,), 1)
            return layout.at(int(starts[place]))

        for place in self._strided:
            is_near = (starts < ends[place]) & (ends > starts[place]) & (spans > 0)
            # The columns of one matrix are all near each other, and too many to compare in pairs.
            period, shifts = periods[place], (starts - starts[place]) % periods[place]
            is_near &= (periods != period) | (shifts < widths[place]) | (shifts + widths > period)
            is_near[place], spans[place] = False, 0  # so that each pair is compared once
            for other in np.flatnonzero(is_near).tolist():
                i, j = sorted((place, other))
                is_alias = (i, j) in aliases and starts[i] == starts[j]
                if not is_alias and np.shares_memory(elements(i), elements(j)):
                    raise plans.overlap_error(self._names[i], self._names[j])

    def in_memory(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Without any ZeroTensor of which the kernel only reads a copy."""
        copied = np.flatnonzero((self._spans == 0) & ~self._written).tolist()
        exempt = {i for i in copied if torch_private.is_zero_tensor(tensors[i])}
        return [t for i, t in enumerate(tensors) if i not in exempt] if exempt else tensors


class ListPlan:
    """A list job's kernel, and what must be checked when its tensors have moved."""

    def __init__(
        self, planner: plans.Planner[_Job], job: _Job, device: torch.device, footprint: Footprint
    ) -> None:
        self.kernel = None if device.type == "meta" else planner(job, device)
        self.footprint = footprint


class _HasPlan(Protocol):
    @property
    def plan(self) -> ListPlan: ...


_T = TypeVar("_T", bound=_HasPlan)


def is_eager(tensors: Sequence[object]) -> bool:
    return plans.is_eager(tensors[0]) and plans.PLAIN_TYPES.issuperset(map(type, tensors))


#: `plans.cached` for keys with an entry for each tensor.
cached = functools.partial(
    plans.cached, cache=by_signature, weigh=lambda key: len(key) + _ENTRY_WEIGHT
)


def find(
    options: Hashable, tensors: Sequence[torch.Tensor], make: Callable[[], _T]
) -> tuple[_T, Addresses]:
    """The plan of a call, and its tensors' addresses. `make` checks the call and plans it."""
    found, packed = _look_up(options, tensors, make)
    if found.plan.kernel is not None:
        key = found.plan, packed
        if key not in checked:
            starts = np.frombuffer(packed, np.int64)
            if starts.min() < plans.LOW_ADDRESS:
                plans.check_not_freed(found.plan.footprint.in_memory(tensors))
            found.plan.footprint.check(starts)
            checked.put(key, None, len(tensors) + _ENTRY_WEIGHT)
    return found, array("q", packed)


def lazy_marks(tensor: torch.Tensor) -> tuple[bool, bool]:
    """With any of these, a tensor's values are not those in its memory."""
    return tensor.is_neg(), torch_private.is_zero_tensor(tensor)


def _signature(options: Hashable, tensors: Sequence[Any], make: Any) -> tuple[Hashable, ...]:
    each = [(t.shape, t.stride(), t.dtype, t.device, t.layout, lazy_marks(t)) for t in tensors]
    return options, *each


_find_by_signature = cached(_signature, lambda options, tensors, make: make())


def _look_up(
    options: Hashable, tensors: Sequence[torch.Tensor], make: Callable[[], _T]
) -> tuple[_T, bytes]:
    try:
        candidates = by_outline[options, len(tensors), tensors[0].shape]
    except plans.MISS:
        candidates = []
    for guards, found in candidates:
        packed = []
        for block, passes, pack in guards:
            part = tensors[block]
            if not passes(*part):
                break
            packed.append(pack(*map(_address, part)))
        else:
            return found, b"".join(packed)

    found = _find_by_signature(options, tensors, make)
    candidates = [(_guards(tensors), found), *candidates][:_CANDIDATES]
    weight = (len(tensors) + _ENTRY_WEIGHT) * len(candidates)
    by_outline.put((options, len(tensors), tensors[0].shape), candidates, weight)
    return found, array("q", map(_address, tensors)).tobytes()


class _Block(NamedTuple):
    place: slice
    passes: Callable[..., bool]
    pack: Callable[..., bytes]


def _guards(tensors: Sequence[torch.Tensor]) -> list[_Block]:
    """One for each block. A guard fails on a tensor that it gets twice, so a repeat ends one."""
    starts, seen = [0], set[int]()
    for place, identity in enumerate(map(id, tensors)):
        if identity in seen or len(seen) == _BLOCK:
            starts.append(place)
            seen.clear()
        seen.add(identity)
    blocks, static = [], {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    for start, end in itertools.pairwise([*starts, len(tensors)]):
        guard = torch_private.TensorGuards(*tensors[start:end], **static)
        blocks.append(_Block(slice(start, end), guard.check, struct.Struct(f"{end - start}q").pack))
    return blocks
