"""Carries packed weights through transformers' loader, which places and offloads them.

While it runs, a layer stays a Linear, since models initialise the weights of their children. Its
weight is a placeholder, and its packed bytes are parameters, since buffers are not offloaded.
The same holds for a module of experts.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps

from ..checkpoint.held import CPU
from ..formats import Format
from ..names import leaf_of, module_of
from ..nn.blocks.packed_experts import buffers_of, pack
from ..nn.models.packed_experts import read_experts
from ..nn.models.packing import packed_layer
from ..nn.models.slots import Slot
from ..nn.quantized import QuantizedLinear
from ..ops.gemm.expert_weights import ExpertWeights
from ..tensor import Encoding


def placeholder() -> torch.Tensor:
    return torch.zeros(1, 1, device=CPU)


class Staging(ConversionOps):
    def __init__(
        self,
        model: Any,
        layers: Mapping[str, Slot],
        experts: Mapping[str, Slot],
        activations: Format | None,
    ) -> None:
        self.model, self.slots, self.activations = model, {**layers, **experts}, activations
        self._linears, self._experts = layers, experts
        self._encodings: dict[str, Encoding] = {}
        #: On the meta device, by their names.
        self._layers: dict[str, QuantizedLinear] = {}

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Any]:
        """Puts the packed bytes in place of each of these weights that has any."""
        results = dict(tensors)
        for name in tensors.keys() & self.slots.keys():
            value, path = tensors[name], module_of(name)
            value = value[0] if isinstance(value, list) else value
            results[name] = placeholder().to(value)
            for part, buffer in self._read(name, value.device).items():
                empty = torch.nn.Parameter(buffer.to("meta"), requires_grad=False)
                self.model.get_submodule(path).register_parameter(part, empty)
                results[f"{path}.{part}"] = buffer
        return results

    def _read(self, name: str, device: torch.device) -> dict[str, torch.Tensor]:
        if name in self._experts:
            weights = read_experts(self.slots[name], device)
            self._encodings[name] = weights.encoding
            return buffers_of(leaf_of(name), weights)
        layer = packed_layer(self.slots[name], None, self.activations, device)
        buffers = dict(layer.named_buffers())
        self._layers[module_of(name)] = layer.to("meta")
        return buffers

    def finish(self) -> None:
        self._swap_layers()
        for path, names in itertools.groupby(self._experts, module_of):
            module = self.model.get_submodule(path)
            pack(module, {leaf_of(name): self._take_experts(module, name) for name in names})
            if hook := getattr(module, "_hf_hook", None):
                hook.offload_buffers = True

    def _take_experts(self, module: torch.nn.Module, name: str) -> ExpertWeights:
        encoding, buffers = self._encodings[name], []
        for key in (f"{leaf_of(name)}_{part}" for part in encoding.buffer_names):
            buffers.append(module.get_parameter(key).data)
            delattr(module, key)
        return ExpertWeights(encoding, buffers)

    def _swap_layers(self) -> None:
        """Each Linear for its `QuantizedLinear`."""
        for path in map(module_of, self._linears):
            layer, linear = self._layers[path], self.model.get_submodule(path)
            for part, _ in list(layer.named_buffers()):
                setattr(layer, part, linear.get_parameter(part).data)
            if linear.bias is not None:
                layer.bias = linear.bias.requires_grad_(False)
            if hook := getattr(linear, "_hf_hook", None):
                from accelerate.hooks import add_hook_to_module

                hook.offload_buffers = True
                add_hook_to_module(layer, hook)
            self.model.set_submodule(path, layer.train(linear.training))
