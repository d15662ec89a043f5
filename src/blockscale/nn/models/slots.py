"""Finds the weights of a checkpoint that fill each tensor of a model, and changes neither."""

import collections
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from ...checkpoint import CheckpointError
from ...checkpoint.files.container import StoredTensor
from ...checkpoint.weights import Weight

#: transformers holds a layer's experts as one tensor. Its parts, in checkpoints by expert:
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


class Slot(NamedTuple):
    """A tensor of the model, under all its names, and the weights whose rows fill it in turn."""

    names: list[str]
    tensor: torch.Tensor
    weights: list[Weight]


def match(model: torch.nn.Module, stored: Mapping[str, Weight]) -> tuple[list[Slot], list[str]]:
    """A slot for each tensor of the state dict, and the names of the weights that are left over."""
    state, known = model.state_dict(keep_vars=True), {**_renamed(model, stored), **stored}
    prefix = getattr(model, "base_model_prefix", "")

    def find(name: str) -> Weight | None:
        # A checkpoint may be of the base model, or of one with a head.
        spellings = name, name.removeprefix(prefix + "."), f"{prefix}.{name}"
        return next((known[key] for key in spellings if key in known), None)

    def parts(name: str) -> list[Weight]:
        if whole := find(name):
            return [whole]
        module, _, leaf = name.rpartition(".")
        for leaves in _EXPERT_PARTS.get(leaf, ()) if module.endswith("experts") else ():
            experts = range(len(state[name]))
            weights = [find(f"{module}.{e}.{n}.weight") for e in experts for n in leaves]
            if all(weights):
                return [weight for weight in weights if weight]
        return []

    found = {name: parts(name) for name in state}
    ties = ({name: found[name] for name in names} for names in _ties(model, state))
    slots = [slot for tie in ties for slot in _untie(tie, state)]
    for slot in slots:
        _check_shape(slot)
    used = {weight.name for weights in found.values() for weight in weights}
    return slots, [weight.name for weight in stored.values() if weight.name not in used]


def _renamed(model: torch.nn.Module, stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """transformers 5 stores many models under older names than those of their modules."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or not isinstance(model, base):
        return {}
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ImportError:
        return {}
    renamed = dict(stored)
    for rule in get_model_conversion_mapping(model):
        if isinstance(rule, WeightRenaming):
            renamed = {rule.rename_source_key(name)[0]: weight for name, weight in renamed.items()}
    return renamed


def _ties(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The names of each tensor."""
    # `accelerate.init_empty_weights` undoes the ties that a transformers model declares.
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    ties = collections.defaultdict(list)
    for name, tensor in state.items():
        source = state.get(declared.get(name, name), tensor)
        ties[id(source if tensor.is_meta and source.shape == tensor.shape else tensor)].append(name)
    return list(ties.values())


def _untie(found: dict[str, list[Weight]], state: Mapping[str, torch.Tensor]) -> Iterator[Slot]:
    """Tied names stay so unless the checkpoint holds other values for one, as for some heads."""
    first = next((name for name, weights in found.items() if weights), None)
    if first is None:
        raise CheckpointError(f"the checkpoint has no {next(iter(found))!r}, which the model needs")
    apart = [name for name, ws in found.items() if ws and not _are_same(ws, found[first])]
    yield Slot([name for name in found if name not in apart], state[first], found[first])
    for name in apart:
        yield Slot([name], copy.deepcopy(state[name]), found[name])


def _are_same(ours: list[Weight], theirs: list[Weight]) -> bool:
    return len(ours) == len(theirs) and all(
        a is b
        or (
            a.parts.keys() == b.parts.keys()
            and all(torch.equal(_bytes(a.parts[p]), _bytes(b.parts[p])) for p in a.parts)
        )
        for a, b in zip(ours, theirs, strict=True)
    )


def _bytes(part: StoredTensor) -> torch.Tensor:
    return part.load().flatten().view(torch.uint8)


def _check_shape(slot: Slot) -> None:
    names, tensor, weights = slot
    shape = weights[0].shape
    is_by_expert = tensor.dim() == 3 and len(shape) == 2 and len(weights) >= len(tensor)
    if is_by_expert and all(weight.shape == shape for weight in weights):
        shape = len(tensor), shape[0] * len(weights) // len(tensor), shape[1]
    if shape != tensor.shape:
        raise CheckpointError(
            f"{names[0]!r} is {list(shape)} in the checkpoint and {list(tensor.shape)} in the model"
        )
