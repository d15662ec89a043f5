"""Gives a model's experts the form that its loaders read: split to be quantized, or stacked."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .. import experts, roles
from ..model import Model
from ..weights import Weight
from .request import Reader
from .target import Target


class Split(NamedTuple):
    #: With a layer for each expert in place of the 3-D weights that allow it.
    model: Model
    #: For each of those layers, its 3-D weight.
    stacks: dict[str, Weight]


def split_experts(model: Model, target: Target, readers: Sequence[Reader]) -> Split:
    """Splits the 3-D weights that the dialect cannot store whole, before any is selected."""
    types = roles.model_types(model.config)
    layers = next((r.needs.expert_layers for r in readers if r.needs.expert_layers), None)
    if layers is None and "auto_map" in (model.config or {}):
        return Split(model, {})  # the model's own code reads the names that it has
    weights, stacks = {}, {}
    for name, weight in model.weights.items():
        parts = {}
        is_stack = len(weight.shape) == 3 and weight.is_matrix
        if is_stack and not ("experts" in target.storages and roles.is_stored_whole(weight, types)):
            parts = experts.split(name, model.weights, layers or experts.LAYERS)
        if parts.keys() & model.weights.keys():
            parts = {}
        weights.update(parts or {name: weight})
        stacks.update(dict.fromkeys(parts, weight))
    return Split(dataclasses.replace(model, weights=weights), stacks)


def stack_experts(
    split: Split, quantized: Collection[str], readers: Sequence[Reader]
) -> tuple[Model, Mapping[str, Weight]]:
    """Unquantized experts go back to their 3-D weights, or into new ones if a loader needs that.

    It also returns the 3-D weight of each layer that is now in one.
    """
    model, stacks = split.model, {}
    if all(reader.needs.reads_stacked_experts for reader in readers):
        stacks = {name: stack for name, stack in split.stacks.items() if name not in quantized}
        if not all(reader.needs.reads_split_experts for reader in readers):
            names = [n for n in model.weights if n not in quantized and n not in split.stacks]
            for stack in experts.stack(names, model.weights, _stacks_transposed(model, names)):
                stacks |= {layer.name: stack for expert in stack.experts for layer in expert}
    if not stacks:
        return model, {}
    arranged = (stacks.get(name, weight) for name, weight in model.weights.items())
    return dataclasses.replace(model, weights={w.name: w for w in arranged}), stacks


def _stacks_transposed(model: Model, names: Sequence[str]) -> bool:
    types = roles.model_types(model.config) & experts.IN_BY_OUT
    if types == {"qwen3_vl_moe_text"}:  # transformers transposes only within the whole model
        return False
    if "qwen3_vl_moe" in types:
        # transformers holds these as `[E, out, in]`, and transposes what has not that shape.
        shapes = (model.weights[n].shape for n in names if n.endswith("experts.0.up_proj.weight"))
        return not any(hidden in (inner, 2 * inner) for inner, hidden in shapes)
    return bool(types)
