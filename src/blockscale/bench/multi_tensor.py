"""Multi-tensor operations and whole optimizer steps, repeated on one list, beside torch's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import multi_tensor, optim
from ..testing import use_backend
from ..torch_private import foreach_norm, foreach_unscale
from .cases import Case, Contest, HostCalls, Rival, copy_roofs
from .timing import Call

OPERATIONS = ("scale", "norm", "adamw", "adamw-clip", "sgd")
TAKES_LISTS, TAKES_GROUPS, HAS_FORMAT = True, False, False
OPTIONS = ()
#: For each element: how often one of the list's dtype moves, and how often one of fp32 state.
_MOVES = {"scale": (2, 0), "norm": (1, 0), "adamw": (3, 4), "adamw-clip": (4, 4), "sgd": (3, 2)}
_REPEATS = {"cuda": 10, "cpu": 2}


def workload(
    operation: str,
    sizes: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    ours: bool,
    offset: int = 0,
) -> tuple[Call, list[torch.Tensor]]:
    """Our call or torch's on the same random list, and the tensors that it writes.

    Each tensor starts `offset` elements past an aligned address.
    """
    generator = torch.Generator(device).manual_seed(0)

    def random_list() -> list[torch.Tensor]:
        draw = functools.partial(torch.randn, dtype=dtype, device=device, generator=generator)
        return [draw(offset + size)[offset:] for size in sizes]

    tensors, found_inf = random_list(), torch.zeros((), device=device)
    factor = torch.full((), -1.0 if operation == "scale" else 2.0, device=device)
    if operation == "scale":
        if ours:
            return lambda: multi_tensor.scale(tensors, factor, found_inf=found_inf), tensors
        return lambda: foreach_unscale(tensors, found_inf, factor), tensors
    if operation == "norm":
        return functools.partial(multi_tensor.norm if ours else foreach_norm, tensors), []

    grads = random_list()
    for param, grad in zip(tensors, grads, strict=True):
        param.grad = grad
    family: Any = optim if ours else torch.optim
    if operation == "sgd":
        return family.SGD(tensors, momentum=0.9, fused=True).step, tensors
    adamw = family.AdamW(tensors, fused=True, capturable=device.type == "cuda")
    if operation == "adamw":
        return adamw.step, tensors
    if ours:
        adamw.max_grad_norm = 1.0
        return functools.partial(adamw.step, grad_scale=factor), tensors

    def in_three_passes() -> None:
        foreach_unscale(grads, found_inf, factor.reciprocal())
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        adamw.step()

    return in_three_passes, tensors


def _result(call: Call, written: list[torch.Tensor]) -> torch.Tensor:
    returned: Any = call()
    return torch.cat(written or [returned.view(1)])


def contest(case: Case, device: torch.device) -> Contest:
    sizes = case.sizes or [case.shape[0] * case.shape[1]] * (case.count or 1)
    make = functools.partial(workload, case.operation, sizes, case.dtype, device)
    call, written = make(True)
    with use_backend("reference"):
        expected = _result(*make(True))
    tolerance = max(1e-5, 2 * torch.finfo(case.dtype).eps)
    torch.testing.assert_close(_result(call, written), expected, rtol=tolerance, atol=1e-6)
    repeats, (narrow, wide) = _REPEATS[device.type], _MOVES[case.operation]

    def peer() -> Rival:
        rival, _ = make(False)
        rival()
        return Rival([rival] * repeats, None)

    nbytes = sum(sizes) * (narrow * case.dtype.itemsize + wide * 4)
    copy, kernels, moved = copy_roofs(nbytes, device)
    return Contest([call] * repeats, nbytes, [[r] * repeats for r in (copy, *kernels)], moved, peer)


def host_calls(case: Case, device: torch.device) -> HostCalls:
    sizes = [16] * (case.count or 1)
    call, _ = workload(case.operation, sizes, case.dtype, device, True)
    return HostCalls(call, call, repeats=20)
