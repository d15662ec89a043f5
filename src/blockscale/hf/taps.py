"""Sees what a running model multiplies its weights by, and what its attention would cache."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from ..checkpoint.weights import Weight
from ..names import leaf_of, module_of, split_expert_name
from ..torch_private import TorchDispatchMode
from .hollow import HollowModel

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm.default, _aten.bmm.default, _aten.addmm.default, _aten.baddbmm.default}
#: transformers has renamed the argument.
_CACHE_ARGUMENTS = "cache", "past_key_values"
_KEY_PROJECTIONS = "k_proj", "qkv_proj"


class Product(NamedTuple):
    """`inputs @ matrix.T`, where `matrix` is `[out, in]` and lies in one of the parameters."""

    inputs: torch.Tensor
    matrix: torch.Tensor
    #: The checkpoint's weights that it may be made of.
    weights: list[Weight]
    #: Which matrix of a 3-D parameter it is.
    expert: int | None


class ProductTap(TorchDispatchMode):
    """In its thread, `multiply` computes each product that has a weight for an operand.

    Below the dispatcher, a Linear, a Conv1D and every form of experts are the same few operations.
    """

    def __init__(self, model: HollowModel, multiply: Callable[[Product], torch.Tensor]) -> None:
        super().__init__()
        self._model, self._multiply = model, multiply

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in _PRODUCTS or kwargs or not any(map(self._model.slot_of, args[-2:])):
            return op(*args, **kwargs or {})
        *bias, a, b = args
        result = self._times(a, b) if self._model.slot_of(b) else self._times(b.mT, a.mT).mT
        return (result + bias[0] if bias else result).contiguous()

    def _times(self, inputs: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
        if operand.dim() == 3 and operand.stride(0) == 0:  # one weight for all
            return self._times(inputs.flatten(0, 1), operand[0]).view(*inputs.shape[:2], -1)
        if operand.dim() == 3:
            return torch.stack([self._times(x, w) for x, w in zip(inputs, operand, strict=True)])
        slot, expert = self._model.slot_of(operand), None
        assert slot is not None
        weights = slot.sources
        if len(shape := slot.weight.shape) == 3 and shape[1] * shape[2] == operand.numel():
            expert = int(operand.storage_offset()) // operand.numel()
            weights = [w for w in weights if _expert_number(w.name) in (None, expert)]
        return self._multiply(Product(inputs, operand.T, weights, expert))


@functools.lru_cache(4096)
def _expert_number(name: str) -> int | None:
    return split_expert_name(name)[1]


def cached_attention(model: HollowModel) -> dict[str, torch.nn.Module]:
    """The modules that project keys and hand them to a cache, by their names in the checkpoint."""
    found = {}
    for slot in model.slots:
        layer = module_of(slot.names[0])
        if leaf_of(layer) in _KEY_PROJECTIONS:
            module = model.module.get_submodule(module_of(layer))
            if _cache_argument(module):
                found[module_of(module_of(slot.sources[0].name))] = module
    return found


def cache_readers(model: HollowModel) -> list[str]:
    """The modules that project queries and no keys, since they attend to another layer's."""
    layers = dict.fromkeys(module_of(slot.names[0]) for slot in model.slots)
    with_keys = {module_of(layer) for layer in layers if leaf_of(layer) in _KEY_PROJECTIONS}
    with_queries = (module_of(layer) for layer in layers if layer.endswith(".self_attn.q_proj"))
    return [module for module in with_queries if module not in with_keys]


def _cache_argument(module: torch.nn.Module) -> str | None:
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), None)


#: From an attention module's name, "k" or "v", and those states: what it gets back from a cache.
CacheTap = Callable[[str, str, torch.Tensor], torch.Tensor]


class _Cache(transformers.DynamicCache):
    """For one call of one module."""

    def __init__(self, config: Any, tap: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
        super().__init__(config=config)
        self._tap = tap

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(self._tap("k", keys), self._tap("v", values), *args, **kwargs)


@contextlib.contextmanager
def tapped_caches(
    model: HollowModel, modules: Mapping[str, torch.nn.Module], tap: CacheTap
) -> Iterator[None]:
    """`modules` are some of `cached_attention`."""

    def give_cache(name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        others = {key: value for key, value in kwargs.items() if key not in _CACHE_ARGUMENTS}
        cache = _Cache(model.module.config, functools.partial(tap, name))
        return args, others | {_cache_argument(module): cache}

    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            hook = functools.partial(give_cache, name)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
