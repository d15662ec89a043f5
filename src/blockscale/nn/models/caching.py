"""`cached_weights`: one cast of a model's weights for several micro-batches."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...checks import check_float_dtype, is_dtensor
from ...formats import Format
from ...ops import quantize_both
from ...ops.casts.delayed import choose_scale
from ..grouped import GroupedLinear
from ..layer import RecipeLayer
from ..peers import peer_weights
from ..stacks import Stack
from ..step.casts import Casts
from ..step.description import WEIGHT
from ..step.tensor_parallel import split_of
from ..step.weight_cache import WeightCache
from .fusing import grouped_layers, stacks


@contextlib.contextmanager
def cached_weights(model: torch.nn.Module) -> Iterator[None]:
    """Cast the weight of each `Linear` once, for all the micro-batches within this context.

    The step of any optimizer ends the caching. Layers that FSDP shards are not cached, and nor are
    a `GroupedLinear` and grouped experts.
    """
    layers: list[Any] = []
    grouped = grouped_layers(model)
    for name, module in model.named_modules():
        if isinstance(module, GroupedLinear) or module in grouped:
            continue
        is_cast = isinstance(module, RecipeLayer) and module.recipe.weight is not None
        if is_cast and module._cached is None and not module._is_sharded:
            check_float_dtype(f"the dtype of {name or 'the layer'}'s weight", module.weight.dtype)
            if not module.weight.is_meta:  # accelerate brings an offloaded one for each call
                layers.append(module)

    def drop(*_: object) -> None:
        for layer in layers:
            layer._cached = None

    # Fused optimizers write without a new version, and wrappers step on copies of the weights.
    hook = register_optimizer_step_pre_hook(drop)
    try:
        with torch.inference_mode(False):  # backward may save the casts
            alone = dict.fromkeys(layers)
            for stack in stacks(model):
                if all(layer in alone for layer in stack):
                    _fill_stack(Stack.of(stack))
                    for layer in stack:
                        alone.pop(layer, None)
            _fill(alone)
        yield
    finally:
        hook.remove()
        drop()


def _fill(layers: Iterable[RecipeLayer]) -> None:
    alike = defaultdict(list)
    for layer in layers:
        stack = Stack.of((layer,))
        matrix: Any = stack.weights[0].detach()
        if is_dtensor(matrix):  # its maxima may have to come from other ranks
            _fill_stack(Stack((layer,), [matrix.to_local()], [], split_of(matrix, layer.recipe)))
        elif layer.recipe.gradient is None or peer_weights((layer,)):
            _fill_stack(stack)  # the cast of a list would add a transpose, or miss the peers
        else:
            assert layer.recipe.weight is not None
            stored = _stored_scale(stack)
            alike[matrix.device, layer.recipe.weight, stored is None].append(
                (layer, matrix, stored)
            )
    for (_, format, _), members in alike.items():
        group, matrices, scales = zip(*members, strict=True)
        for layer, casts in zip(group, _cast(matrices, format, scales), strict=True):
            layer._cached = WeightCache([layer.weight], casts)


def _stored_scale(stack: Stack) -> torch.Tensor | None:
    group = stack.delayed_group()
    return None if group is None else group.scales()[WEIGHT]


def _fill_stack(stack: Stack) -> None:
    casts = stack.cast_weights(_stored_scale(stack))
    cache = WeightCache([layer.weight for layer in stack.layers], casts, peer_weights(stack.layers))
    for layer in stack.layers:
        layer._cached = cache


def _cast(weights: Sequence[torch.Tensor], format: Format, stored: Sequence[Any]) -> list[Casts]:
    """In one launch. The `stored` scales of delayed scaling are all tensors, or all `None`."""
    scales, maxima, seen = None, None, stored
    if stored[0] is not None:
        chosen = (
            choose_scale(weight, format, scale)
            for weight, scale in zip(weights, stored, strict=True)
        )
        scales, maxima = map(torch.stack, zip(*chosen, strict=True))
        seen = maxima.unbind()
    pairs = quantize_both(list(weights), format, transposed=True, scale=scales, amax_out=maxima)
    return [
        Casts(rowwise._buffers, transposed._buffers, maximum)
        for (rowwise, transposed), maximum in zip(pairs, seen, strict=True)
    ]
