"""Products with packed experts that sort the choices, and read on the host where each expert's end.

They skip idle experts. The arguments are those of `packed_experts.multiply`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...jobs.gemm import Bias
from ..planning import backends, plans
from . import packed
from .expert_weights import ExpertWeights

#: How many elements a GPU decodes at once, unless one expert has more. It is 512 MiB of bf16, and
#: takes the GPU longer than the host needs to launch it.
_DECODED_AT_ONCE = 1 << 28

#: Takes the rows of a run of experts, the first of those experts, and the expert of each row.
_Product = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]


def one_by_one(
    x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias
) -> torch.Tensor:
    """By the product of a packed layer, for each part of each expert."""

    def product(rows: torch.Tensor, expert: int, _: torch.Tensor) -> torch.Tensor:
        parts = weights.parts_of(expert)
        biases = [None] * len(parts) if bias is None else bias[expert].chunk(len(parts))
        pairs = zip(parts, biases, strict=True)
        return torch.cat([packed.multiply(rows, *pair, x.dtype) for pair in pairs], 1)

    experts, outputs, _ = weights.shape
    return _in_runs(product, x, chosen, experts, 1, outputs)


def decoded(
    x: torch.Tensor,
    chosen: torch.Tensor,
    weights: ExpertWeights,
    bias: Bias,
    is_backward: bool = False,
) -> torch.Tensor:
    """By a decode and torch's GEMM. Backward, `x` is the result's gradient, and gives the rows'."""
    experts, outputs, inputs = weights.shape
    # torch's grouped GEMM takes only rows of a multiple of 16 bytes.
    takes_groups = backends.choose(x.device).arch and outputs % 8 == inputs % 8 == 0
    run = max(_DECODED_AT_ONCE // (outputs * inputs), 1) if takes_groups else 1

    def product(rows: torch.Tensor, first: int, indexes: torch.Tensor) -> torch.Tensor:
        values = weights.between(first, first + run).decode(x.dtype)
        right = values if is_backward else values.mT
        if len(right) == 1:
            y = rows @ right[0]
        else:
            following = torch.arange(first + 1, first + 1 + len(right), device=x.device)
            y = F.grouped_mm(rows, right, offs=torch.searchsorted(indexes, following).int())
        return y if bias is None else y.add_(bias[indexes])

    return _in_runs(product, x, chosen, experts, run, inputs if is_backward else outputs)


def _in_runs(
    product: _Product, x: torch.Tensor, chosen: torch.Tensor, experts: int, run: int, width: int
) -> torch.Tensor:
    if plans.is_capturing(x.device):
        raise RuntimeError(
            "a CUDA graph holds only the forward pass of packed experts, with E2M1 or E4M3 codes "
            "and bf16 or fp16 tokens; run without graphs, or load the model with pack_experts=False"
        )
    indexes, order = chosen.sort(stable=True)
    firsts = range(0, experts, run)
    bounds = torch.arange(0, experts + run, run, device=x.device).clamp(max=experts)
    edges, tokens = torch.searchsorted(indexes, bounds).tolist(), order // (len(chosen) // len(x))
    y = x.new_zeros(len(chosen), width)
    for first, start, end in zip(firsts, edges[:-1], edges[1:], strict=True):
        if start < end:
            rows = x.index_select(0, tokens[start:end])
            y.index_copy_(0, order[start:end], product(rows, first, indexes[start:end]))
    return y
