"""Tells which of a model's experts can stay packed, and reads their weights."""

from collections.abc import Sequence

import torch

from ...checkpoint.experts import ExpertStack
from ...checkpoint.rows import has_packed_rows
from ...checkpoint.weights import PackedWeight, Weight
from ...names import leaf_of, module_of
from ...ops.gemm.expert_weights import ExpertWeights, stack
from ...tensor import QuantizedTensor
from ..blocks.classes import has_replaced_forward
from ..blocks.experts import is_experts
from ..blocks.experts_interface import projections
from ..blocks.settings import names_in_forward
from .slots import Slot


def packed_experts(model: torch.nn.Module, slots: Sequence[Slot]) -> dict[str, Slot]:
    """By name, the slots of those modules of experts in which both projections stay packed."""
    stacks = {s.names[0]: s for s in slots if len(s.names) == 1 and s.tensor.dim() == 3}
    found: dict[str, Slot] = {}
    for path in filter(None, dict.fromkeys(map(module_of, stacks))):
        module, parent = model.get_submodule(path), model.get_submodule(module_of(path))
        if not is_experts(module) or has_replaced_forward(module):
            continue
        names = [f"{path}.{leaf}" for leaf in projections(module)]
        read_by_parent = names_in_forward(type(parent)) - set(dir(parent))
        if read_by_parent.isdisjoint(map(leaf_of, names)) and all(
            name in stacks and _has_packed_rows(stacks[name].weight, bool(module.is_transposed))
            for name in names
        ):
            found |= {name: stacks[name] for name in names}
    return found


def _has_packed_rows(weight: Weight, in_by_out: bool) -> bool:
    """Whether each expert's blocks run along its inputs, in one format."""
    if isinstance(weight, ExpertStack):
        layers = [layer for expert in weight.experts for layer in expert]
        are_alike = len({(layer.format, layer.shape) for layer in layers}) == 1
        return are_alike and weight.in_by_out == in_by_out and all(map(has_packed_rows, layers))
    is_held = isinstance(weight, PackedWeight) and weight.storage.is_of_format
    return is_held and weight.transposed == in_by_out


def read_experts(slot: Slot, device: torch.device) -> ExpertWeights:
    """They stand for a tensor of the slot's dtype."""
    weight = slot.weight
    experts = weight.experts if isinstance(weight, ExpertStack) else [[weight]]
    slabs = (q for expert in experts for layer in expert for q in layer.slabs(device, whole=True))
    casts = (q for q in slabs if isinstance(q, QuantizedTensor))
    encoding, buffers = stack(casts, weight.shape[0], len(experts[0]))
    return ExpertWeights(encoding._replace(dtype=slot.tensor.dtype), buffers)
