"""`clip_grad_norm_`."""

import math
import warnings
from collections.abc import Iterable
from types import GeneratorType

import torch

from .. import multi_tensor
from ..distributed import shards
from ..jobs.multi_tensor import CLIP_EPSILON


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float | torch.Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scale the gradients in place so that their norm is at most `max_norm`, as torch's does.

    It returns the norm before clipping, in fp32. Only `error_if_nonfinite` waits for the device.
    Norms other than 2 and inf are taken by torch. A tied weight counts once. `foreach` has no
    effect.
    """
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not params and isinstance(parameters, GeneratorType):
        warnings.warn("parameters is an empty generator, so nothing is clipped", stacklevel=3)
    params = list(dict(zip(map(id, params), params, strict=True)).values())
    grads = [grad for param in params if (grad := param.grad) is not None]
    if not grads:
        return torch.tensor(0.0)
    whole = grads
    local = shards.local(grads)
    order = float(norm_type)
    if local is not grads:
        whole = [shards.placed_like(p.grad, p) for p in params if p.grad is not None]

    if order in (2, math.inf):
        total = shards.norm(whole, order)
    else:
        total = torch.nn.utils.get_total_norm(whole, order).float()
        total = total.full_tensor() if shards.any_in([total]) else total  # type: ignore[attr-defined]
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"the gradients' norm of order {order} is non-finite, so they cannot be clipped; "
            "with error_if_nonfinite=False they are scaled all the same"
        )
    multi_tensor.scale(local, (max_norm / (total + CLIP_EPSILON)).clamp_(max=1.0).float())
    if local is not grads:
        torch.autograd.graph.increment_version(grads)
    return total
