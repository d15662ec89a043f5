"""Delayed scaling over several ranks: one all-reduce of all maxima, once backward has ended."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ... import torch_private
from ...nn.delayed import Group, Updates

_pools: weakref.WeakKeyDictionary[Any, Pool] = weakref.WeakKeyDictionary()


def pool_of(group: Any) -> Pool | None:
    """Of a process group, where `None` is the world. A single rank needs no pool."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) < 2:
        return None
    group = dist.group.WORLD if group is None else group
    if group not in _pools:
        _pools[group] = Pool(group)
    return _pools[group]


class _Pass:
    """The maxima of one backward pass, by member."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seen: dict[int, Sequence[torch.Tensor]] = {}


class Pool:
    """The GEMMs that share their maxima over one group. Each has a fixed place in the all-reduce,
    so the ranks stay in step even if one of them skips a module, or has freed it."""

    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)
        #: Each with the number of its maxima.
        self._members: list[tuple[weakref.ref[Any], int]] = []
        #: Only backward's callback holds it, so a failed pass leaves nothing.
        self._pass: Any = lambda: None

    def join(self, gemm: Any, count: int) -> Any:
        """Gives the recorder for its `Scaling`."""
        self._members.append((weakref.ref(gemm), count))
        return functools.partial(self._record, len(self._members) - 1)

    def await_backward(self, device: torch.device) -> _Pass:
        """A recomputation calls this first, so the passes that reentrant checkpoints nest in the
        running one share its all-reduce."""
        running: _Pass | None = self._pass()
        if running is None:
            running = _Pass(device)
            self._pass = weakref.ref(running)
            torch_private.after_backward(functools.partial(self._finish, running))
        return running

    def _record(self, member: int, seen: Sequence[torch.Tensor]) -> None:
        found = self.await_backward(seen[0].device).seen
        found[member] = [*map(torch.maximum, found[member], seen)] if member in found else seen

    def _finish(self, ended: _Pass) -> None:
        self._pass, device = lambda: None, ended.device
        zero = torch.zeros((), dtype=torch.float32, device=device)
        parts: list[torch.Tensor] = []
        for member, (_, count) in enumerate(self._members):
            for seen in ended.seen.get(member, [zero] * count):
                parts += seen.to(device).unbind() if seen.dim() else [seen.to(device)]
        maxima = torch.stack(parts)
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self._group())

        updates, counts = Updates(), [count for _, count in self._members]
        for (reference, _), part in zip(self._members, maxima.split(counts), strict=True):
            gemm = reference()
            if gemm is not None and (scaling := gemm._scaling) is not None and scaling.recorder:
                of_operands = part.to(scaling.scales.device).view_as(scaling.scales).unbind()
                updates.add(scaling.rows(), of_operands, Group([scaling], gemm._recipe).rules())
        updates.apply()
