"""Where parameters are made, and how they get their first values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Device = torch.device | str | int | None
Init = Callable[[Tensor], Any]
#: Lightning leaves alone a model in which some module's `__module__` has Transformer Engine's
#: name. Pickles need the class's own, so each instance gets this one.
MODULE_NAME = "blockscale.te, for transformer_engine.pytorch"


def device_or_default(device: Device) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(device)


def normal(weight: Tensor) -> None:
    torch.nn.init.normal_(weight, std=0.023)


def norm_init(zero_centered: bool) -> Init:
    return torch.nn.init.zeros_ if zero_centered else torch.nn.init.ones_


class Origin(NamedTuple):
    """What `reset_parameters` needs to make a parameter anew."""

    init: Init
    attributes: dict[str, Any]
    #: Whether a GEMM multiplies by it. Only those are drawn at random, or quantized.
    is_weight: bool = False


def materialized(parameter: torch.nn.Parameter) -> torch.nn.Parameter:
    """The parameter itself, or one on the default device if it is on meta."""
    if not parameter.is_meta:
        return parameter
    values = torch.empty_like(parameter, device=device_or_default(None))
    return torch.nn.Parameter(values, parameter.requires_grad)
