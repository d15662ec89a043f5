"""A parameter's extra bits, as an fp32 master or as an int16 remainder.

The parameter is the source. A master only refines it, and counts for nothing in an element where
it rounds to another value.
"""

import torch

from ..distributed import shards

MASTER = "master_param"
_LARGEST_REMAINDER = torch.iinfo(torch.int16).max


def new(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # A quantized tensor never equals its rounded master, so each step would look like a write.
    if type(param).dequantize is not torch.Tensor.dequantize:
        raise TypeError(
            f"a parameter is a {type(param).__name__}, and a quantized one can have no master; "
            "optimize a plain one, then quantize it"
        )
    if dtype == torch.int16:
        return torch.zeros_like(param, dtype=dtype)
    return param.detach().to(dtype, copy=True)


def convert(param: torch.Tensor, master: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same weight in the form that `dtype` names, with any write to `param` taken up.

    The two forms round a tie differently, so a tie moves towards the parameter by its last bit.
    """
    result = new(param, dtype)
    local, extra, out = shards.local([param.detach(), master, result])
    bits = local.float().view(torch.int32)
    if master.dtype == torch.int16:
        extra = (bits + extra.clamp(min=-_LARGEST_REMAINDER)).view(torch.float32)
    weight = extra.where(extra.to(local.dtype) == local, local.float())
    if dtype == torch.int16:
        weight = (weight.view(torch.int32) - bits).clamp(-_LARGEST_REMAINDER, _LARGEST_REMAINDER)
    out.copy_(weight)
    return result


def may_be_remainders(param: torch.Tensor, master: torch.Tensor) -> bool:
    """Whether an fp32 `master` holds only what an int16 can.

    `torch.distributed.checkpoint` casts what it reads to the dtype that it finds under that key.
    """
    if (param.dtype, master.dtype) != (torch.bfloat16, torch.float32) or master.is_meta:
        return False
    (values,) = shards.local([master])
    return bool((values == values.short()).all())
