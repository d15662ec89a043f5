"""Puts plain layers in the place of packed ones, for a merge and for `model.dequantize()`."""

from typing import Any

import torch

from ..nn.blocks.packed_experts import PackedExperts, unpack
from ..nn.models.bypasses import set_fast_paths
from ..nn.models.fusing import unfuse_blocks
from ..nn.packed import Packed
from ..nn.quantized import QuantizedLinear
from ..ops import dequantize


def decoded_layer(layer: QuantizedLinear, dtype: torch.dtype | None) -> torch.nn.Linear:
    """It is frozen, and shares the layer's bias."""
    linear = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(dequantize(layer.weight, dtype), requires_grad=False)
    bias: Any = layer.bias
    linear.bias = bias
    return linear.train(layer.training)


def decode_layers(model: Any, dtype: torch.dtype) -> None:
    """One at a time, so that each packed weight is freed before the next is decoded."""
    paths = [path for path, m in model.named_modules() if isinstance(m, Packed)]
    for path in paths:
        if any(buffer.is_meta for buffer in model.get_submodule(path).buffers()):
            raise ValueError(
                f"{path} is offloaded, and cannot be dequantized; load the model without "
                'offloading, or convert its checkpoint to "bf16"'
            )
    trains = next(model.parameters()).requires_grad  # the base of an adapter stays frozen
    for path in paths:
        layer = model.get_submodule(path)
        if isinstance(layer, PackedExperts):
            unpack(layer, dtype, trains)
            continue
        linear = decoded_layer(layer, dtype).requires_grad_(trains)
        if hook := getattr(layer, "_hf_hook", None):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(linear, hook)
        model.set_submodule(path, linear)
    for module in model.modules():
        if hasattr(type(module), "decode_unmerged"):  # a `LoraLinear`, which would import peft
            module.decode_unmerged(dtype)
    unfuse_blocks(model)
    set_fast_paths(model)
