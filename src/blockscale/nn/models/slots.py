"""Finds the weight of a checkpoint that fills each tensor of a model, and changes neither."""

import collections
import copy
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...checkpoint import CheckpointError, experts
from ...checkpoint.files.container import StoredTensor
from ...checkpoint.held import Derived
from ...checkpoint.weights import Weight, swapped
from ...names import leaf_of, module_of
from ..packed import Packed

#: What checkpoints call the gate, up and down layers of an expert.
EXPERT_LAYERS = experts.LAYERS, ("w1", "w3", "w2"), ("fc1", "fc3", "fc2")


class Slot(NamedTuple):
    """A tensor of the model, under all its names, and what fills it."""

    names: list[str]
    tensor: torch.Tensor
    weight: Weight
    #: The checkpoint's own weights, of which `weight` is made.
    sources: list[Weight]


def as_stored(weights: Mapping[str, Weight]) -> dict[str, Derived]:
    return {name: Derived(weight, [weight]) for name, weight in weights.items()}


def spelling(model: torch.nn.Module, name: str, known: Container[str]) -> str | None:
    """The name as `known` has it. A checkpoint may be of the base model, or of one with a head."""
    prefix = getattr(model, "base_model_prefix", "")
    spellings = name, name.removeprefix(prefix + "."), f"{prefix}.{name}"
    return next((key for key in spellings if key in known), None)


def match(
    model: torch.nn.Module,
    stored: Mapping[str, Derived],
    may_lack: Callable[[str], bool] = lambda name: False,
) -> tuple[list[Slot], list[str]]:
    """A slot for each tensor of the state dict, and the names of the weights that are left over."""
    state = model.state_dict(keep_vars=True)

    def find(name: str) -> Derived | None:
        return stored.get(spelling(model, name, stored) or "")

    found = {name: d for name in state if (d := find(name) or _stacked(name, state, find))}
    slots: list[Slot] = []
    for names in _ties(model, state):
        if any(name in found for name in names):
            slots += _untie(names, found, state)
        elif not any(map(may_lack, names)):
            if isinstance(dict(model.named_modules()).get(path := module_of(names[0])), Packed):
                raise CheckpointError(f"{path} is packed already; fill a model that is not")
            raise CheckpointError(f"the checkpoint has no {names[0]!r}, which the model needs")
    for names, tensor, weight, _ in slots:
        if weight.shape != tensor.shape:
            raise CheckpointError(
                f"{names[0]!r} is {list(weight.shape)} in the checkpoint and "
                f"{list(tensor.shape)} in the model"
            )
    used = {source.name for derived in found.values() for source in derived.sources}
    offered = (source.name for derived in stored.values() for source in derived.sources)
    return slots, [name for name in dict.fromkeys(offered) if name not in used]


def _stacked(
    name: str, state: Mapping[str, Any], find: Callable[[str], Derived | None]
) -> Derived | None:
    """A 3-D tensor of experts, from a checkpoint that has a layer for each."""
    tensor, in_by_out = state[name], experts.is_in_by_out(name, state)
    if in_by_out is None:
        return None
    for gate, up, down in EXPERT_LAYERS:
        leaves = {"gate_up_proj": (gate, up), "up_proj": (up,), "down_proj": (down,)}[leaf_of(name)]
        keys = [[f"{module_of(name)}.{e}.{n}.weight" for n in leaves] for e in range(len(tensor))]
        parts = [[part for key in expert if (part := find(key))] for expert in keys]
        if all(len(expert) == len(leaves) for expert in parts):
            break
    else:
        return None
    _, rows, columns = swapped(tensor.shape, in_by_out)
    for layer, _ in (part for expert in parts for part in expert):
        if layer.shape != (shape := (rows // len(leaves), columns)):
            raise CheckpointError(
                f"{layer.name!r} is {list(layer.shape)} in the checkpoint and {list(shape)} in the "
                "model"
            )
    layers = [[part.weight for part in expert] for expert in parts]
    stack = experts.ExpertStack(name, tuple(tensor.shape), layers[0][0].parts, layers, in_by_out)
    return Derived(stack, [s for expert in parts for part in expert for s in part.sources])


def _ties(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The names of each tensor."""
    # `accelerate.init_empty_weights` undoes the ties that a transformers model declares.
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    ties = collections.defaultdict(list)
    for name, tensor in state.items():
        source = state.get(declared.get(name, name), tensor)
        ties[id(source if tensor.is_meta and source.shape == tensor.shape else tensor)].append(name)
    return list(ties.values())


def _untie(
    names: list[str], found: Mapping[str, Derived], state: Mapping[str, torch.Tensor]
) -> Iterator[Slot]:
    """Tied names stay so unless the checkpoint holds other values for one, as for some heads."""
    first, *others = (name for name in names if name in found)
    apart = [name for name in others if not _are_same(found[name].weight, found[first].weight)]
    yield Slot([name for name in names if name not in apart], state[first], *found[first])
    for name in apart:
        yield Slot([name], copy.deepcopy(state[name]), *found[name])


def _are_same(a: Weight, b: Weight) -> bool:
    return a is b or (
        a.parts.keys() == b.parts.keys()
        and all(torch.equal(_bytes(a.parts[p]), _bytes(b.parts[p])) for p in a.parts)
    )


def _bytes(part: StoredTensor) -> torch.Tensor:
    return part.load().flatten().view(torch.uint8)
