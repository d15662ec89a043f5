"""Casts of groups that a layer needs, and that `quantize_grouped` alone cannot give."""

from collections.abc import Hashable
from dataclasses import replace

import torch

from ...formats import HADAMARD_POINTS, WHOLE, Format
from ...jobs import Groups
from ...jobs.casts import TRANSPOSED_ROWS, Blocking, GroupedJob, present
from ...layouts import Direction, group_edges
from ...reference.scaling import encoding_scale
from ...tensor import Encoding, QuantizedTensor
from ..planning import backends, plans
from . import kernels, requests
from .allocate import empty
from .groups import group_of_rows
from .matrix import needs_copy
from .options import TensorOptions, gather, signature
from .quantize import quantize_grouped
from .requests import Request

_TRANSFORMED = Blocking(0, "linear", hadamard=True)
_TRANSPOSED = Blocking(0, "linear", transposed=True)


def cast_delayed(
    x: torch.Tensor,
    sizes: torch.Tensor,
    format: Format,
    direction: Direction,
    stored: torch.Tensor,
    seed: torch.Tensor | None,
) -> tuple[QuantizedTensor, torch.Tensor, torch.Tensor]:
    """The cast, the scale that each group took, and its maximum.

    A `stored` zero says that a group has no history, and then it takes the scale of its values.
    The pass that finds those is skipped on the device, unless such a group has rows.
    """
    q = empty(
        x.shape, format, direction=direction, dtype=x.dtype, device=x.device, group_sizes=sizes
    )
    seen, is_new = torch.zeros_like(stored), stored == 0
    skip = (is_new & (sizes > 0)).any().logical_not().int()
    quantize_grouped(
        x, sizes, format, direction=direction, out=q, skip=skip, scale=stored, amax_out=seen
    )
    scale = torch.where(is_new, encoding_scale(seen, format, x.dtype), stored)
    quantize_grouped(
        x, sizes, format, direction=direction, out=q, scale=scale, amax_out=seen,
        rounding="nearest" if seed is None else "stochastic", seed=seed,
    )  # fmt: skip
    return q, scale, seen


def transformed_rows(rows: int, groups: int) -> int:
    """Enough for any sizes, once each is padded to whole transforms."""
    return rows + (HADAMARD_POINTS - 1) * groups


def cast_transformed(
    x: torch.Tensor, sizes: torch.Tensor, format: Format, seed: torch.Tensor | None
) -> QuantizedTensor:
    """The columnwise cast of each group's Hadamard transform, for which zeros pad the group.

    The result is a plain cast of those values in their padded groups. Its product with another
    such result is that of the inputs.
    """
    rows, count = len(x), len(sizes)
    edges = group_edges(sizes, rows)
    padded_sizes = (edges.diff() + (HADAMARD_POINTS - 1)) & -HADAMARD_POINTS
    padded = x.new_zeros(transformed_rows(rows, count), x.shape[1])
    # Each row moves down by the padding of the groups before it.
    moves = group_edges(padded_sizes, len(padded)) - edges
    places = torch.arange(rows, device=x.device) + moves[group_of_rows(edges, rows)]
    padded.index_copy_(0, places, x.detach())
    options = gather(x, rounding="nearest" if seed is None else "stochastic", seed=seed)
    return _cast(padded, format, options._replace(group_sizes=padded_sizes), _TRANSFORMED)


def can_transpose(experts: torch.Tensor, format: Format) -> bool:
    """Whether `cast_transposed` takes them. Only a GPU's product would copy a columnwise cast."""
    has_kernel = not experts.is_meta and backends.choose(experts.device).arch is not None
    has_whole_words = experts.numel() > 0 and experts.shape[1] % TRANSPOSED_ROWS == 0
    return has_kernel and has_whole_words and format.block_length == WHOLE


def cast_transposed(experts: torch.Tensor, sizes: torch.Tensor, format: Format) -> QuantizedTensor:
    """The rowwise cast `[G, K, N]` of the transposes of `[G, N, K]`. Each of `sizes` must be N."""
    (count, rows, columns), options = experts.shape, gather(experts)._replace(group_sizes=sizes)
    q, shape = _cast(experts, format, options, _TRANSPOSED), (count, columns, rows)
    data, scales, own_sizes = q._buffers
    encoding = Encoding.of(shape, format, 1, "linear", experts.dtype, False, q._encoding.groups)
    scales = scales.view(encoding.specs(shape)["scales"].shape)
    return QuantizedTensor(encoding, (data.view(shape), scales, own_sizes.fill_(columns)))


def _cast(
    x: torch.Tensor, format: Format, options: TensorOptions, result: Blocking
) -> QuantizedTensor:
    plan, allocations = _cached_plan(x, format, options, result)
    (q,) = requests.allocate_results(allocations)
    plan.run((x, *q._buffers, *present(options)))
    return q


def _key(x: torch.Tensor, format: Format, options: TensorOptions, result: Blocking) -> Hashable:
    return format, result, x.is_neg(), signature((x, *options))


def _plan(
    x: torch.Tensor, format: Format, options: TensorOptions, result: Blocking
) -> tuple[plans.Plan, requests.Allocations]:
    """The public cast refuses these jobs, since it cannot see that the sizes suit them."""
    assert options.group_sizes is not None
    job, allocations, *_ = requests.describe(x, Request(format, "linear", (0,)), None, options)
    job = replace(job, results=(result,))
    grouped = GroupedJob(**vars(job), groups=Groups.of(options.group_sizes))
    return plans.Plan(kernels.plan_grouped, grouped, x.device, None, needs_copy(x)), allocations


_cached_plan = plans.cached(_key, _plan)
