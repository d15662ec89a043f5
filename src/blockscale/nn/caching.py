"""`cached_weights`: one cast of a model's weights for several micro-batches."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..checks import check_float_dtype, is_dtensor
from ..formats import Format
from ..ops import quantize_both
from . import parallel
from .casts import Casts
from .linear import Linear


@contextlib.contextmanager
def cached_weights(model: torch.nn.Module) -> Iterator[None]:
    """Cast the weight of each `Linear` once, for all the micro-batches within this context.

    Step the optimizer outside it. Layers that FSDP shards are not cached.
    """
    layers = []
    for name, module in model.named_modules():
        if isinstance(module, Linear) and module._cached is None and not module._is_sharded:
            check_float_dtype(f"the dtype of {name or 'the layer'}'s weight", module.weight.dtype)
            layers.append(module)
    try:
        with torch.inference_mode(False):  # backward may save the casts
            _fill(layers)
        yield
    finally:
        for layer in layers:
            layer._cached = None


def _fill(layers: Sequence[Linear]) -> None:
    alike = defaultdict(list)
    for layer in layers:
        weight: Any = layer.weight
        if is_dtensor(weight):  # its maxima may have to come from other ranks
            setting = layer._setting(weight, parallel.split_of(weight, layer.recipe))
            layer._keep(weight, setting.cast_weight(weight.to_local().detach(), True, True))
        else:
            scaling = layer._setting(weight, None).scaling
            scale = None if scaling is None else scaling.weight_scale
            alike[weight.device, layer.recipe.weight, scale is None].append((layer, weight, scale))
    for (_, format, _), members in alike.items():
        own, weights, scales = zip(*members, strict=True)
        for layer, weight, casts in zip(own, weights, _cast(weights, format, scales), strict=True):
            layer._keep(weight, casts)


def _cast(weights: Sequence[torch.Tensor], format: Format, scales: Sequence[Any]) -> list[Casts]:
    """In one launch. The `scales` of delayed scaling are all tensors, or all `None`."""
    options, seen = {}, scales
    if scales[0] is not None:
        scale = torch.stack(list(scales))
        options = {"scale": scale, "amax_out": torch.zeros_like(scale)}
        seen = options["amax_out"].unbind()
    pairs = quantize_both([w.detach() for w in weights], format, transposed=True, **options)
    return [Casts(*pair, own) for pair, own in zip(pairs, seen, strict=True)]
