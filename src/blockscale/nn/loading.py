"""`load_quantized`: fills a model from a checkpoint, one weight at a time."""

from __future__ import annotations

import collections
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch

from ..checkpoint import CheckpointError
from ..checkpoint.model import load_weight, open_model
from ..checkpoint.source import PathLike
from ..checkpoint.weights import Weight
from ..formats import Format, get_format
from ..ops import dequantize
from ..tensor import QuantizedTensor
from .linear import Linear
from .quantized import QuantizedLinear

_Model = TypeVar("_Model", bound=torch.nn.Module)
#: transformers holds a layer's experts as one tensor. These are its parts in each expert's own.
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


class _Slot(NamedTuple):
    """A tensor of the model, under all its names, and the weights whose rows fill it in turn."""

    names: list[str]
    tensor: torch.Tensor
    weights: list[Weight]


@torch.no_grad()
def load_quantized(
    model: _Model,
    source: PathLike,
    *,
    activations: Format | str | None = None,
    device: torch.device | str | None = None,
) -> _Model:
    """Fill `model` from any checkpoint that `blockscale.checkpoint` reads, and return it.

    Each `torch.nn.Linear` whose weight is quantized there becomes a `QuantizedLinear`. Build the
    model on the meta device, and no more than one weight is ever decoded in memory.

    Args:
        activations: as in `QuantizedLinear`.
        device: where the model ends up. By default tensors stay where they are, or go to the CPU.
    """
    format = None if activations is None else get_format(activations)
    checkpoint = open_model(source).check()
    slots, layers = _match(model, checkpoint.weights)

    def place(tensor: torch.Tensor) -> torch.device:
        return torch.device(device or ("cpu" if tensor.is_meta else tensor.device))

    _compute_buffers(model, {name for slot in slots for name in slot.names})
    decoded, packed = [], {}
    for names, tensor, weights in slots:
        values = (load_weight(weight, checkpoint.dtype, place(tensor)) for weight in weights)
        first = next(values)
        if names[0] in layers and getattr(first, "direction", None) == "rowwise":
            packed[names[0]] = first
            continue
        decoded += [weight.name for weight in weights if weight.format]
        _fill(model, names, tensor, itertools.chain([first], values), place(tensor))
    for name, weight in packed.items():
        path = name.removesuffix(".weight")
        assert isinstance(weight, QuantizedTensor)
        layer = QuantizedLinear(weight, model.get_submodule(path).bias, activations=format)  # type: ignore[arg-type]
        model.set_submodule(path, layer.train(model.training))
    if decoded:
        warnings.warn(
            f"{len(decoded)} quantized weights, such as {decoded[0]!r}, were decoded to the "
            "model's dtype: they are experts, or otherwise no Linear's own rowwise weight",
            stacklevel=3,
        )
    return model if device is None else model.to(device)


def _match(model: torch.nn.Module, stored: Mapping[str, Weight]) -> tuple[list[_Slot], set[str]]:
    """What fills each tensor of the state dict, and the names of its Linears' untied weights."""
    state, prefix = model.state_dict(keep_vars=True), getattr(model, "base_model_prefix", "")
    tied = collections.defaultdict(list)
    for name, tensor in state.items():
        tied[id(tensor)].append(name)

    def find(name: str) -> Weight | None:
        # A checkpoint may be of the base model, or of one with a head. Mixtral's name is older.
        bare = name.removeprefix(prefix + ".")
        spellings = name, bare, f"{prefix}.{name}", name.replace(".mlp.", ".block_sparse_moe.")
        return next((stored[own] for own in spellings if own in stored), None)

    def parts(name: str) -> list[Weight]:
        if whole := find(name):
            return [whole]
        module, _, leaf = name.rpartition(".")
        for leaves in _EXPERT_PARTS.get(leaf, ()) if module.endswith("experts") else ():
            own = [
                find(f"{module}.{e}.{n}.weight") for e in range(len(state[name])) for n in leaves
            ]
            if all(own):
                return [weight for weight in own if weight]
        return []

    slots, layers = [], set()
    for names in tied.values():
        tensor, found = state[names[0]], {name: parts(name) for name in names}
        weights = next((own for own in found.values() if own), None)
        if weights is None:
            raise CheckpointError(f"the checkpoint has no {names[0]!r}, which the model needs")
        shape = weights[0].shape
        if len(weights) > 1 and all(weight.shape == shape for weight in weights):
            shape = len(tensor), shape[0] * len(weights) // len(tensor), *shape[1:]
        if shape != tensor.shape:
            raise CheckpointError(
                f"{names[0]!r} is {list(shape)} in the checkpoint "
                f"and {list(tensor.shape)} in the model"
            )
        owner = model.get_submodule(names[0].rpartition(".")[0])
        is_linear = type(owner) in (torch.nn.Linear, Linear) and owner is not model
        if is_linear and len(names) == 1 and names[0].endswith(".weight"):
            layers.add(names[0])
        slots.append(_Slot(names, tensor, weights))
    return slots, layers


def _fill(
    model: torch.nn.Module,
    names: list[str],
    old: torch.Tensor,
    values: Iterator[torch.Tensor | QuantizedTensor],
    device: torch.device,
) -> None:
    new = old if old.device == device else torch.empty_like(old, device=device)
    first = 0
    for value in values:
        plain = dequantize(value, new.dtype) if isinstance(value, QuantizedTensor) else value
        if plain.shape == new.shape:
            new.copy_(plain)
        else:
            new.view(-1, new.shape[-1])[first : first + len(plain)] = plain
            first += len(plain)
    if isinstance(old, torch.nn.Parameter) and new is not old:
        new = torch.nn.Parameter(new, old.requires_grad)
    for name in names:
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, new)


def _compute_buffers(model: torch.nn.Module, stored: set[str]) -> None:
    """Buffers that no checkpoint holds, such as rotary frequencies, have no values on meta."""
    for path, module in model.named_modules():
        for leaf, buffer in list(module.named_buffers(recurse=False)):
            name = f"{path}.{leaf}".lstrip(".")
            if buffer.is_meta and name not in stored:
                _compute_buffer(model, module, name)


def _compute_buffer(model: torch.nn.Module, module: torch.nn.Module, name: str) -> None:
    """transformers' initialiser computes them. Two runs over other contents show that it did."""
    initialise, runs = getattr(model, "_init_weights", lambda module: None), []
    own = dict(module.named_buffers(recurse=False))
    for content in (0, 1):
        for leaf, buffer in own.items():
            if buffer.is_meta:
                setattr(module, leaf, torch.full_like(buffer, content, device="cpu"))
        initialise(module)
        runs.append(model.get_buffer(name))
    if not torch.equal(*runs):
        for leaf, buffer in own.items():
            setattr(module, leaf, buffer)
        raise ValueError(
            f"the buffer {name!r} is on the meta device, and neither stored nor computed by the "
            "model; build the model under accelerate.init_empty_weights(), which keeps buffers real"
        )
