"""How large a layer's input channels are, estimated from weights alone, for the scale search.

In SmolLM2, attention's inputs follow the weight of the norm before it. There and in Pythia, the
layers that carry values, unlike those that score or gate them, have small columns for large inputs.
"""

import torch

from ...names import leaf_of, module_of
from ..held import values_of
from ..model import Model
from ..weights import Weight

#: Their `input_layernorm` comes right before attention, and multiplies by its weight as that is
#: stored. Other models use the name for a norm that adds 1 to it, or that is elsewhere.
LLAMA_LIKE = frozenset(
    {
        *("ernie4_5", "glm", "glm4", "glm4_moe", "granite", "llama", "ministral", "ministral3"),
        *("mistral", "mixtral", "olmoe", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        *("seed_oss", "smollm3"),
    }
)
_AFTER_NORM = {"q_proj", "k_proj", "v_proj", "qkv_proj"}
_CARRY_VALUES = {"v_proj", "up_proj", "w3", "down_proj", "w2", "dense_4h_to_h"}
#: An estimate may miss a large channel, so none counts for much less than the median.
_LEAST_NORM, _COLUMN_RANGE = 0.1, 4.0
#: More rows would tell a column's size no better.
_ROWS = 2048


def importance(model: Model, weight: Weight, device: torch.device) -> torch.Tensor | None:
    """For each column of an `[out, in]` weight, with the same bits on any device."""
    layer, factors = module_of(weight.name), []
    if leaf_of(layer) in _AFTER_NORM and str((model.config or {}).get("model_type")) in LLAMA_LIKE:
        norm = model.weights.get(f"{module_of(module_of(layer))}.input_layernorm.weight")
        if norm and norm.shape == weight.shape[1:]:
            factors.append(_relative(values_of(norm, torch.float32).float().square()) + _LEAST_NORM)
    if leaf_of(layer) in _CARRY_VALUES and len(weight.shape) == 2:
        sizes = _relative(_column_energies(weight, device).cpu().float())
        factors.append(sizes.clamp(1 / _COLUMN_RANGE, _COLUMN_RANGE).square().reciprocal())
    return torch.stack(factors).prod(0).to(device) if factors else None


def _relative(values: torch.Tensor) -> torch.Tensor:
    relative = values / values.median().expand_as(values)
    return relative if relative.isfinite().all() else torch.ones_like(values)


def _column_energies(weight: Weight, device: torch.device) -> torch.Tensor:
    """Each row counts alike. The sums are of integers, so their order does not matter."""
    total, left = torch.zeros(weight.shape[1], dtype=torch.int64, device=device), _ROWS
    for slab in weight.values(device):
        rows = slab[:left].float()
        squares = (rows / rows.abs().amax(1, keepdim=True)).nan_to_num_().mul_(255).int().square_()
        shares = (1 << 40) // squares.sum(1, keepdim=True).clamp_(min=1)
        total += (squares * shares).sum(0)
        if (left := left - len(rows)) == 0:
            break
    return total
