"""DTensors, as FSDP2 makes them: kernels see the local shards, and norms span the mesh."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .. import multi_tensor


def _dtensor() -> Any:
    """The class takes most of a second to import, and has no instances until it is imported."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def any_in(tensors: Sequence[Any]) -> bool:
    kind = _dtensor()
    return kind is not None and any(issubclass(t, kind) for t in set(map(type, tensors)))


def local(tensors: Sequence[Any]) -> Sequence[Any]:
    """This rank's shards, or the very same list if it has no DTensor."""
    if not any_in(tensors):
        return tensors
    kind = _dtensor()
    return [t.to_local() if isinstance(t, kind) else t for t in tensors]


def placed_like(tensor: Any, param: Any) -> Any:
    """`tensor`, sharded as `param` is. A gradient may come as partial sums."""
    if not isinstance(param, _dtensor()) or tensor.placements == param.placements:
        return tensor
    return tensor.redistribute(placements=param.placements)


def norm(
    tensors: Sequence[Any],
    order: float,
    scale: float | torch.Tensor | None = None,
    found_inf: torch.Tensor | None = None,
) -> torch.Tensor:
    """`multi_tensor.norm` of the whole tensors, the same on every rank. A replica counts once."""
    if not any_in(tensors):
        return multi_tensor.norm(tensors, order, scale=scale, found_inf=found_inf)

    by_groups: dict[tuple[Any, ...], list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        axes = [i for i, p in enumerate(getattr(tensor, "placements", ())) if not p.is_replicate()]
        by_groups[tuple(tensor.device_mesh.get_group(axis) for axis in axes)].append(tensor)
    is_max = order == math.inf
    operation = torch.distributed.ReduceOp.MAX if is_max else torch.distributed.ReduceOp.SUM
    parts = []
    for groups, members in by_groups.items():
        part = multi_tensor.norm(local(members), order, scale=scale)
        # As integers, magnitudes keep their order and NaN is the largest, in every backend.
        shared = part.view(torch.int32) if is_max else part.square_()
        for group in groups:
            torch.distributed.all_reduce(shared, operation, group)
        parts.append(part if is_max else part.sqrt_())
    return multi_tensor.norm(parts, order, found_inf=found_inf)
