"""Tells which of a model's layers can hold their weight packed, and makes those layers."""

import dis
import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F

from ...checkpoint.model import load_weight
from ...checkpoint.rows import has_packed_rows
from ...checkpoint.weights import SavedWeight
from ...formats import Format
from ...names import leaf_of, module_of
from ...tensor import QuantizedTensor
from ..blocks.fusion import Unrecognised
from ..blocks.probes import agree, probing, stand_in
from ..blocks.settings import Settings, code_of_forward, settings_of
from ..linear import Linear
from ..quantized import QuantizedLinear
from .bypasses import MOSTLY_READ, never_called
from .slots import Slot

_LOOKUPS = "LOAD_ATTR", "LOAD_METHOD"
_PRODUCTS = frozenset({"linear", "matmul", "T", "t", "mT", "transpose"})
#: What a subclass may define, and yet offer its model nothing that a `QuantizedLinear` lacks.
_OWN_METHODS = {"__init__", "forward", "reset_parameters", "extra_repr"}


def stays_packed(model: torch.nn.Module, slot: Slot) -> bool:
    """Whether the slot is the untied, rowwise weight of a Linear that the model calls."""
    path, weight = module_of(slot.names[0]), slot.weight
    if len(slot.names) > 1 or leaf_of(slot.names[0]) != "weight" or not path:
        return False
    if isinstance(weight, SavedWeight):
        is_rowwise = weight.encoding.axis == 1
    else:
        is_rowwise = has_packed_rows(weight)
    if not (is_rowwise and _is_plain_linear(model.get_submodule(path))):
        return False
    owners: list[Any] = [*map(type, itertools.accumulate(path.split("."), getattr, initial=model))]
    if leaf_of(path) in (MOSTLY_READ, *never_called(owners[-2])):
        return False
    return not any(f".{path}".endswith(_weights_used_as_tensors(owner)) for owner in owners[:-1])


def packed_layer(
    slot: Slot, bias: torch.Tensor | None, activations: Format | None, device: torch.device
) -> QuantizedLinear:
    weight = load_weight(slot.weight, slot.tensor.dtype, device)
    assert isinstance(weight, QuantizedTensor)
    # Models cast a layer's input to the dtype of its weight.
    weight = QuantizedTensor(weight._encoding._replace(dtype=slot.tensor.dtype), weight._buffers)
    return QuantizedLinear(weight, bias, activations=activations)


@functools.cache
def _weights_used_as_tensors(owner: type[torch.nn.Module]) -> tuple[str, ...]:
    """The ends of layers' names, as ".mlp.value" if `forward` has `block.mlp.value.weight.div_`."""
    found = []
    for code in code_of_forward(owner):
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        for is_chain, chain in itertools.groupby(steps, lambda step: step.opname in _LOOKUPS):
            names = ".".join(step.argval for step in chain) if is_chain else ""
            layer, _, attribute = names.partition(".weight.")
            if attribute and attribute.partition(".")[0] not in ("dtype", "device", "shape"):
                found.append(f".{layer}")
    return tuple(found)


def _is_plain_linear(layer: torch.nn.Module) -> bool:
    kind = type(layer)
    if kind in (torch.nn.Linear, Linear):
        return True
    if not isinstance(layer, torch.nn.Linear) or layer.state_dict().keys() - {"weight", "bias"}:
        return False
    for base in kind.__mro__[: kind.__mro__.index(torch.nn.Linear)]:
        if any(callable(value) and name not in _OWN_METHODS for name, value in vars(base).items()):
            return False
    try:
        return _computes_linear(settings_of(layer, kind), layer.bias is not None)
    except Unrecognised:
        return False


@functools.lru_cache(256)
def _computes_linear(settings: Settings, has_bias: bool) -> bool:
    def layer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return stand_in(settings, {"weight": weight, "bias": bias}, training=False)(x)

    with probing() as randn:
        inputs = [randn(2, 3, 32), randn(16, 32), randn(16)][: 2 + has_bias]
        return all(
            agree(layer, F.linear, [tensor.to(dtype) for tensor in inputs], _PRODUCTS)
            for dtype in (torch.float32, torch.bfloat16)
        )
