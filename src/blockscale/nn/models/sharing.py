"""Chooses the peers in a model: the layers that share a GEMM here, or in serving engines."""

from collections.abc import Iterator, Sequence

from torch.nn import Module

from ...checkpoint.fused_layers import fused_groups
from ...checkpoint.loaders.vllm import VLLM
from ...names import unwrapped
from ...torch_private import parameters_of
from ..linear import Linear
from ..peers import Peers
from .fusing import stacks


def share_scales(model: Module) -> None:
    """Groups that have a layer in common become one."""
    unshare_scales(model)
    peers: dict[Module, dict[Module, None]] = {}
    for group in (*_joined_by_engines(model), *stacks(model)):
        joined = {peer: None for layer in group for peer in peers.get(layer, (layer,))}
        peers |= dict.fromkeys(joined, joined)
    for layer, joined in peers.items():
        vars(layer)["_peers"] = Peers([*map(parameters_of, joined)])


def unshare_scales(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, Linear):
            vars(module).pop("_peers", None)


def _joined_by_engines(model: Module) -> Iterator[Sequence[Module]]:
    layers, types = {}, set()
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            layers[f"{unwrapped(name).removesuffix('.base_layer')}.weight"] = module
        if isinstance(kind := getattr(vars(module).get("config"), "model_type", None), str):
            types.add(kind)
    for group in fused_groups(layers, VLLM.needs(frozenset(types), None).fused):
        yield [layers[name] for name in group]
