"""Runs several `QuantizedLinear`s that read one input as one product, without calling them.

Nothing is kept of the layers: each call reads their buffers, and finds its plan by their facts.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..jobs.gemm import PackedProducts
from ..ops.gemm import frozen, packed
from ..ops.planning import guarded, plans
from ..torch_private import has_hooks, is_in_dual_level
from .quantized import QuantizedLinear, in_dtype
from .stacks import result_dtype
from .step.description import check_features


def can_share(layers: Sequence[Any]) -> bool:
    """Whether a call of each would multiply its input, as it is, by a packed weight, and no more.

    Past hooks do not matter, as they do to a `Linear`, because a shared product saves nothing.
    """
    for layer in layers:
        if type(layer) is not QuantizedLinear or "forward" in layer.__dict__:
            return False
        if layer.activations is not None:
            return False
    return not has_hooks(*layers)


def project_packed(x: torch.Tensor, layers: Sequence[Any]) -> list[torch.Tensor] | None:
    """Each layer's result, or `None` if they must be called. They must pass `can_share`."""
    trains = torch.is_grad_enabled()
    if (trains and x.requires_grad) or x.is_nested or is_in_dual_level():
        return None
    dtype = result_dtype(x)
    if not plans.is_eager(x):
        if not _has_product(x, layers):
            return None
        results: list[torch.Tensor] = packed.stack_op(x.to(dtype), _stack(x, layers, dtype), dtype)
        return results

    facts, tensors, weights, biases = [x.shape, dtype, trains], [x], [], []
    for layer in layers:
        buffers, bias = layer._held()
        facts += layer._form, bias is None
        tensors += buffers
        if bias is not None:
            tensors.append(bias)
        weights.append(buffers)
        biases.append(bias)
    key = tuple(facts)
    products: PackedProducts | None = guarded.find(key, tensors)
    if products is None:
        if not (plans.PLAIN_TYPES.issuperset(map(type, tensors)) and _has_product(x, layers)):
            return None
        products = guarded.keep(key, tensors, _plan(x, layers, dtype))
    return products(x, weights, biases)


def _has_product(x: torch.Tensor, layers: Sequence[Any]) -> bool:
    """Only a layer's own call has gradients, and rules for `torch.func`."""
    trains = any(frozen.wants_gradient(x, layer.bias) for layer in layers)
    return not (trains or frozen.is_transformed())


def _stack(x: torch.Tensor, layers: Sequence[Any], dtype: torch.dtype) -> packed.Stack:
    stack = []
    for layer in layers:
        weight = layer.weight
        check_features(x, layer.in_features, weight.device)
        stack.append((weight, in_dtype(layer.bias, dtype)))
    return stack


def _plan(x: torch.Tensor, layers: Sequence[Any], dtype: torch.dtype) -> PackedProducts:
    products = packed.plan_stack(x.to(dtype), _stack(x, layers, dtype), dtype)
    if x.dtype == dtype and all(m.bias is None or m.bias.dtype == dtype for m in layers):
        return products
    return lambda x, weights, biases: products(
        x.to(dtype), weights, [in_dtype(bias, dtype) for bias in biases]
    )
