"""Peers are layers whose weights share the scale of a whole tensor, even when each is called.

Serving engines join q, k and v under one such scale. A shared GEMM has it anyway. A layer that
runs without all its peers is given their maximum, so its cast is the same on either path.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..checks import is_dtensor
from ..ops import amax


class Peers:
    """Not a tuple, whose dicts `torch.export` would replace with copies. Pickles name it."""

    def __init__(self, parameters: Sequence[Mapping[str, Any]] = ()) -> None:
        #: The dict of each layer. It follows a weight that is replaced, and unlike the layer itself
        #: it makes no cycle of references, which would keep a deleted model's memory.
        self.parameters = parameters


def peer_weights(layers: Sequence[Any]) -> list[torch.Tensor]:
    """The weights whose maximum sets the scale of these layers' stack, unless that is its own."""
    first = layers[0]
    format = first._recipe.weight
    if len(first._peers.parameters) <= len(layers) or format is None or not format.takes_amax:
        return []
    # Where FSDP2 shards each layer on its own, a peer is whole only at times.
    if hasattr(type(first), "unshard"):
        return []
    weights: list[Any] = [parameters.get("weight") for parameters in first._peers.parameters]
    device = first.weight.device
    for weight in weights:  # they may be sharded, offloaded or parametrized
        if weight is None or is_dtensor(weight) or weight.dim() != 2 or weight.device != device:
            return []
    return weights


def shared_amax(layers: Sequence[Any]) -> torch.Tensor | None:
    """As a vector of one element."""
    weights = peer_weights(layers)
    if not weights:
        return None
    return torch.stack([amax(weight.detach()) for weight in weights]).amax(0, keepdim=True)
