"""Carries packed weights through transformers' loader, which places and offloads them.

While it runs, a layer stays a Linear, since models initialise the weights of their children. Its
weight is a placeholder, and its packed bytes are parameters, since buffers are not offloaded.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps

from ..checkpoint.held import CPU
from ..formats import Format
from ..names import module_of
from ..nn.models.packing import packed_layer
from ..nn.models.slots import Slot
from ..nn.quantized import QuantizedLinear


def placeholder() -> torch.Tensor:
    return torch.zeros(1, 1, device=CPU)


class Staging(ConversionOps):
    def __init__(self, model: Any, slots: Mapping[str, Slot], activations: Format | None) -> None:
        self.model, self.slots, self.activations = model, slots, activations
        #: On the meta device, by their names.
        self._layers: dict[str, QuantizedLinear] = {}

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Any]:
        """Puts the packed bytes in place of each of these weights that has any."""
        results = dict(tensors)
        for name in tensors.keys() & self.slots.keys():
            value, path = tensors[name], module_of(name)
            value = value[0] if isinstance(value, list) else value
            results[name] = placeholder().to(value)
            layer = packed_layer(self.slots[name], None, self.activations, value.device)
            for part, buffer in layer.named_buffers():
                empty = torch.nn.Parameter(buffer.to("meta"), requires_grad=False)
                self.model.get_submodule(path).register_parameter(part, empty)
                results[f"{path}.{part}"] = buffer
            self._layers[path] = layer.to("meta")
        return results

    def finish(self) -> None:
        """Swaps each Linear for its `QuantizedLinear`."""
        for path in map(module_of, self.slots):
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
