"""Makes a module of experts one that holds them packed, and the original again.

It stays the same object, so it keeps its gate, its biases and its hooks. Pickles name this module.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ...ops.gemm.expert_weights import ExpertWeights
from ...ops.gemm.packed_experts import multiply
from ...tensor import Encoding
from ..packed import Packed, as_held
from ..quantized import in_dtype
from ..stacks import result_dtype
from .classes import add_base, empty_with_base, remove_base
from .experts import drop_recipe
from .experts_interface import Experts, check_routing, projections


def buffers_of(name: str, weights: ExpertWeights) -> dict[str, Tensor]:
    """What the module holds in place of its parameter `name`."""
    pairs = zip(weights.encoding.buffer_names, weights.buffers, strict=True)
    return {f"{name}_{part}": as_held(buffer) for part, buffer in pairs}


class PackedExperts(Packed, Experts):
    """The first base of each packed class. The second is the module's own."""

    _prefix = "Packed"
    _own_class: Any
    #: By the name of the parameter. Their dtype follows `Module.to`.
    _encodings: dict[str, Encoding]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        check_routing(hidden_states, top_k_index, top_k_weights)
        (up, down), chosen = projections(self), top_k_index.reshape(-1).long()
        y = self._project(up, hidden_states, chosen)
        y = self._project(down, self._gate_or_activate(y), chosen)
        if self._has_norm:
            y = self._apply_post_expert_norm(y, chosen)
        y = y.view(*top_k_index.shape, y.shape[-1]) * top_k_weights[..., None]
        return y.sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, chosen: Tensor) -> Tensor:
        bias, dtype = self._bias_of(name), result_dtype(x)
        return multiply(x.to(dtype), chosen, self.packed(name), in_dtype(bias, dtype))

    def packed(self, name: str) -> ExpertWeights:
        encoding = self._encodings[name]
        buffers = [getattr(self, f"{name}_{part}") for part in encoding.buffer_names]
        return ExpertWeights(encoding, buffers)

    def as_parameter(self, weights: ExpertWeights, dtype: torch.dtype | None = None) -> Tensor:
        """Decoded, in the orientation of the module's own class."""
        values = weights.decode(dtype or weights.encoding.dtype)
        return values.mT.contiguous() if self.is_transposed else values

    def _packed_buffers(self) -> dict[str, Tensor]:
        starts = tuple(self._encodings)
        return {key: b for key, b in super()._packed_buffers().items() if key.startswith(starts)}

    def packed_elements(self) -> int:
        return sum(math.prod(self.packed(name).shape) for name in self._encodings)

    def _describe(self) -> str:
        weights = map(self.packed, self._encodings)
        return "_".join(f"{w.format.name}_{'x'.join(map(str, w.shape))}" for w in weights)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={each.format.name}" for name, each in self._encodings.items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name, encoding in self._encodings.items():
            probe = self.packed(name).buffers[0].new_empty(0, dtype=encoding.dtype)
            self._encodings[name] = encoding._replace(dtype=fn(probe).dtype)
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if all(prefix + name in state_dict for name in self._encodings):
            unpack(self, None, trains=True)  # no codes hold a plain model's values
            self._load_from_state_dict(state_dict, prefix, *arguments)
        else:
            super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return empty_with_base, (PackedExperts, self._own_class), state


def pack(module: Any, weights: Mapping[str, ExpertWeights]) -> None:
    """Puts `weights` in the place of the parameters of those names. The biases are frozen."""
    drop_recipe(module)
    for name, each in weights.items():
        delattr(module, name)
        for key, buffer in buffers_of(name, each).items():
            module.register_buffer(key, buffer)
    module._encodings = {name: each.encoding for name, each in weights.items()}
    add_base(module, PackedExperts)
    module._name_format()
    _set_training(module, False)


def unpack(module: PackedExperts, dtype: torch.dtype | None, trains: bool) -> None:
    """Gives the module its own class back, with decoded parameters."""
    values = {name: module.as_parameter(module.packed(name), dtype) for name in module._encodings}
    for key in (*module.packed_keys(), "_encodings"):
        delattr(module, key)
    remove_base(module, PackedExperts)
    for name, tensor in values.items():
        module.register_parameter(name, torch.nn.Parameter(tensor))
    _set_training(module, trains)


def _set_training(module: torch.nn.Module, trains: bool) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if name.startswith(projections(module)):
            parameter.requires_grad_(trains)
