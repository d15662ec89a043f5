"""Runs a list of gated MLPs as grouped experts, without calling them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from ...ops.blocks.choices import route
from ...torch_private import children_of
from ..grouped import projection_of
from ..projections import can_stack
from ..stacks import result_dtype, weight_and_bias
from ..step.experts import ExpertNeeds, ExpertsStep
from ..step.listed_experts import run_listed_step
from .fusion import direct_fusion, is_intercepted, is_plain_tensor, why_apart, why_called
from .mlps import FusedMLP, changed_child


class ListedExperts(NamedTuple):
    mlp: FusedMLP
    #: The gate and `up` of each expert in turn, and then the `down` of each.
    layers: list[Any]
    matrices: list[Tensor]

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum, for `chosen` and `weights` of `[tokens, top_k]`."""
        count, first = len(self.layers) // (len(self.mlp.gate_up) + 1), self.matrices[0]
        parts = (x,), (weights,), self.matrices[:-count], self.matrices[-count:]
        trains = torch.is_grad_enabled()
        needs = ExpertNeeds(*[trains and any(t.requires_grad for t in part) for part in parts])
        projection = projection_of(self.layers[0].recipe, first[None], None, is_delayed=False)
        projection = projection._replace(widths=(first.shape[0] * len(self.mlp.gate_up),))
        step = ExpertsStep(projection, self.mlp.activation, needs, result_dtype(x), False)
        return run_listed_step(step, x, weights.float(), route(chosen, count), self.matrices)


def is_plain_list(holder: Module | None) -> bool:
    """Whether an index, a loop and `len` find its children in their order."""
    kind: Any = type(holder)
    return isinstance(holder, ModuleList) and (
        kind.__getitem__ is ModuleList.__getitem__
        and kind.__iter__ is ModuleList.__iter__
        and kind.__len__ is ModuleList.__len__
        # An index goes by name, and `delattr` with `setattr` moves a child to the end.
        and all(name == str(index) for index, name in enumerate(children_of(holder)))
    )


def listed(holder: Any, count: int) -> ListedExperts | str:
    """The `count` experts of `holder` as they are now, or why each must be called."""
    if not is_plain_list(holder) or len(children_of(holder)) != count:
        return "its list of experts has changed since convert"
    experts: list[Any] = list(children_of(holder).values())
    mlp = direct_fusion(experts[0])
    gate_up, down = [], []
    for index, expert in enumerate(experts):
        fusion = direct_fusion(expert)
        if not isinstance(fusion, FusedMLP) or fusion.norm is not None:
            if expert is not None and is_intercepted(expert):
                return why_called(f"expert {index}", expert)
            return f"expert {index} is not a fused gated MLP"
        if fusion is not mlp:
            return "its experts differ in class, size or attributes"
        if changed_child(expert, fusion.others) or not fusion.settings.hold_for(expert):
            return f"in expert {index}, {fusion.obstacle(expert)}"
        children = children_of(expert)
        gate_up += [children.get(name) for name in fusion.gate_up]
        down.append(children.get(fusion.down))
    assert isinstance(mlp, FusedMLP)
    layers: list[Any] = gate_up + down
    if not can_stack(layers):
        names = [f"{name} of expert {index}" for index in range(count) for name in mlp.gate_up]
        names += [f"{mlp.down} of expert {index}" for index in range(count)]
        return str(why_apart(names, layers))
    if layers[0].recipe.history:
        return "its scales are delayed"
    if weight_and_bias(layers[0])[1] is not None:
        return "its experts have biases"
    matrices = [weight_and_bias(layer)[0] for layer in layers]
    if not _fit(matrices[:-count], matrices[-count:]):
        return "its experts' weights differ in shape, type or device"
    return ListedExperts(mlp, layers, matrices)


def _fit(gate_up: Sequence[Tensor], down: Sequence[Tensor]) -> bool:
    (rows, width), device = gate_up[0].shape, gate_up[0].device
    inner = rows * len(gate_up) // (2 * len(down))
    for matrices, shape in (gate_up, (rows, width)), (down, (width, inner)):
        for matrix in matrices:
            if not is_plain_tensor(matrix) or matrix.shape != shape or matrix.device != device:
                return False
    return True
