"""Transformer Engine's multi-tensor functions, over `blockscale.multi_tensor`.

Each starts with `chunk_size, noop_flag, tensor_lists`. The kernels ignore `chunk_size`, which
changes no result but the order of a norm's sum.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import multi_tensor
from ..checks import check_dense, check_device, check_dtype
from ..distributed import shards
from ..formats import E4M3
from ..ops.multi_tensor.calls import all_or_nothing
from ..ops.multi_tensor.checks import check_lengths
from ..torch_private import foreach_copy

__all__ = [
    "MultiTensorApply",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_adam_fp8",
    "multi_tensor_adam_param_remainder",
    "multi_tensor_applier",
    "multi_tensor_compute_scale_and_scale_inv",
    "multi_tensor_compute_scale_inv_e8m0",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
    "multi_tensor_sgd",
    "multi_tensor_unscale_l2norm",
]

_Lists = Sequence[Sequence[Tensor]]
_Scalar = float | Tensor
_ADAM = ("grads", "params", "exp_avgs", "exp_avg_sqs", "masters")
_SGD = ("grads", "params", "momentum_buffers")


class MultiTensorApply:
    """Calls a multi-tensor function on local shards, leaving out the items that are empty."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Any, tensor_lists: _Lists, *args: Any
    ) -> Any:
        """The result of `op`, or `None` if no item is left."""
        lengths = [len(items) for items in tensor_lists]
        if len(set(lengths)) > 1:
            raise RuntimeError(f"tensor_lists must be equally long, got lengths {lengths}")
        lists = [shards.local(items) for items in tensor_lists]
        if lists and not all(map(Tensor.numel, lists[0])):
            kept = [place for place, tensor in enumerate(lists[0]) if tensor.numel()]
            lists = [[items[place] for place in kept] for items in lists]
        return op(self.chunk_size, noop_flag_buffer, lists, *args) if any(map(len, lists)) else None


#: `multi_tensor_applier(function, noop_flag, tensor_lists, *arguments)`
multi_tensor_applier = MultiTensorApply(65536)


def _named(lists: _Lists, *choices: tuple[str, ...]) -> dict[str, Any]:
    for names in choices:
        if len(names) == len(lists):
            return dict(zip(names, lists, strict=True))
    allowed = " or ".join(f"[{', '.join(names)}]" for names in choices)
    raise ValueError(f"tensor_lists must be {allowed}, got {len(lists)} lists")


def _run_flat(function: Callable[..., Any], lists: dict[str, Any], **options: Any) -> None:
    """Lets the tensors of an item differ in shape. A refused call has written nothing, so only
    the calls that need views pay for reading the shapes."""
    try:
        function(**lists, **options)
        return
    except ValueError:
        check_lengths(lists)
        items = list(zip(*lists.values(), strict=True))
        viewed = [_flat_views(item) for item in items]
        if all(new is old for new, old in zip(viewed, items, strict=True)):
            raise
    function(**dict(zip(lists, zip(*viewed, strict=True), strict=True)), **options)


def _flat_views(item: tuple[Any, ...]) -> tuple[Any, ...]:
    if not all(isinstance(tensor, Tensor) and tensor.is_contiguous() for tensor in item):
        return item
    if len({tensor.shape for tensor in item}) == 1 or len(set(map(Tensor.numel, item))) > 1:
        return item
    return tuple(tensor.detach().view(-1) for tensor in item)


def _reciprocal(factor: _Scalar) -> _Scalar:
    """The updates divide gradients, where Transformer Engine's multiply them."""
    if isinstance(factor, Tensor):
        return factor.reciprocal()
    return 1 / factor if factor else math.inf


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: _Scalar, /
) -> None:
    """Multiply by `scale`, on `[inputs, outputs]`, which may be one list. A result that is not
    finite sets the flag."""
    lists = _named(tensor_lists, ("tensors", "out"))
    _run_flat(multi_tensor.scale, lists, scale=scale, found_inf=noop_flag)


multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None, /
) -> tuple[Tensor, Tensor]:
    """The norm of `[tensors]` in shape `[1]`, and a vector of each one's norm if `per_tensor`."""
    return multi_tensor_unscale_l2norm(chunk_size, noop_flag, tensor_lists, None, per_tensor)


def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    inv_scale: Tensor | None,
    per_tensor: bool | None,
    /,
) -> tuple[Tensor, Tensor]:
    """As `multi_tensor_l2norm`, of the elements times `inv_scale`."""
    tensors = _named(tensor_lists, ("tensors",))["tensors"]
    if per_tensor:
        each = multi_tensor.norms(tensors, scale=inv_scale, found_inf=noop_flag)
        return multi_tensor.norm([each], found_inf=noop_flag).view(1), each
    total = multi_tensor.norm(tensors, scale=inv_scale, found_inf=noop_flag)
    return total.view(1), total.new_empty(0)


def _adam(lists: dict[str, Any], scalars: Sequence[Any], **options: Any) -> None:
    lr, beta1, beta2, epsilon, step, mode, bias_correction, weight_decay = scalars
    if mode not in (0, 1):
        raise ValueError(f"mode must be 0 for L2 decay or 1 for AdamW, got {mode!r}")
    options |= {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": epsilon, "step": step}
    options |= {"weight_decay": weight_decay, "decoupled_weight_decay": mode == 1}
    _run_flat(multi_tensor.adam, lists, bias_correction=bias_correction, **options)


def _check_count(scalars: tuple[Any, ...], *further: str) -> tuple[Any, ...]:
    names = ["lr", "beta1", "beta2", "epsilon", "step", "mode", "bias_correction", "weight_decay"]
    names += further
    if len(scalars) != len(names):
        raise TypeError(
            f"tensor_lists must be followed by {', '.join(names)}; got {len(scalars)} arguments"
        )
    return scalars


def multi_tensor_adam(
    chunk_size: int, noop_flag: Any, tensor_lists: _Lists, /, *scalars: Any
) -> None:
    """Adam on `[grads, params, exp_avgs, exp_avg_sqs]`, and perhaps masters. The flag is unused.

    Args:
        scalars: `lr, beta1, beta2, epsilon, step, mode, bias_correction, weight_decay`. Mode 0
            adds the decay to the gradient, and mode 1 is AdamW.
    """
    _adam(_named(tensor_lists, _ADAM[:4], _ADAM), _check_count(scalars))


def multi_tensor_adam_param_remainder(
    chunk_size: int, noop_flag: Any, tensor_lists: _Lists, /, *scalars: Any
) -> None:
    """As `multi_tensor_adam`, with the int16 remainders of bf16 parameters as the fifth list."""
    _adam(_named(tensor_lists, _ADAM), _check_count(scalars))


def multi_tensor_adam_fp8(*arguments: Any) -> NoReturn:
    """Not supported."""
    raise NotImplementedError(
        "multi_tensor_adam_fp8 is not supported; update the fp32 masters with multi_tensor_adam, "
        "then quantize them"
    )


def _unscaling_adam(lists: dict[str, Any], flag: Tensor, scalars: tuple[Any, ...]) -> None:
    *first, inv_scale = _check_count(scalars, "inv_scale")
    with all_or_nothing():
        _adam(lists, first, grad_scale=_reciprocal(inv_scale), skip=flag)
        multi_tensor.scale(lists["grads"], torch.where(flag == 0, inv_scale, 1.0).float())


def multi_tensor_adam_capturable(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, /, *scalars: Any
) -> None:
    """As `multi_tensor_adam` on four lists, with tensors for `lr` and `step`, and then `inv_scale`
    to multiply the gradients in place. A flag that is set skips both that and the update."""
    _unscaling_adam(_named(tensor_lists, _ADAM[:4]), noop_flag, scalars)


def multi_tensor_adam_capturable_master(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, /, *scalars: Any
) -> None:
    """As `multi_tensor_adam_capturable`, with fp32 masters as the fifth list."""
    _unscaling_adam(_named(tensor_lists, _ADAM), noop_flag, scalars)


def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
    /,
) -> None:
    """SGD on `[grads, params, momentum_buffers]`, and perhaps 16-bit copies of fp32 parameters.

    `scale` multiplies the gradients. A flag that is set skips the update.
    """
    _run_flat(
        multi_tensor.sgd,
        _named(tensor_lists, _SGD, ("grads", "masters", "momentum_buffers", "params")),
        lr=lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=wd,
        nesterov=nesterov,
        wd_after_momentum=wd_after_momentum,
        first_run=first_run,
        grad_scale=_reciprocal(scale),
        skip=noop_flag,
    )


def _elementwise(
    tensor_lists: _Lists,
    dtypes: dict[str, torch.dtype],
    function: Callable[[Tensor], Sequence[Tensor]],
) -> None:
    """Fills the later lists with `function` of the first, joined so that it runs only once."""
    lists = _named(tensor_lists, tuple(dtypes))
    if not check_lengths(lists):
        return
    inputs, *outputs = lists.values()
    for role, tensors in lists.items():
        for place, (tensor, model) in enumerate(zip(tensors, inputs, strict=True)):
            name = f"{role}[{place}]"
            check_dense(name, tensor)
            check_dtype(name, tensor, (dtypes[role],))
            check_device(name, tensor, inputs[0].device)
            if tensor.numel() != model.numel():
                raise ValueError(f"{name} must have {model.numel()} elements, got {tensor.numel()}")
    with torch.no_grad():
        results = function(torch.cat([tensor.reshape(-1) for tensor in inputs]))
        for tensors, result in zip(outputs, results, strict=True):
            chunks = result.split([tensor.numel() for tensor in tensors])
            shaped = [chunk.view(t.shape) for chunk, t in zip(chunks, tensors, strict=True)]
            foreach_copy(list(tensors), shaped)


def multi_tensor_compute_scale_and_scale_inv(
    chunk_size: int,
    noop_flag: Any,
    tensor_lists: _Lists,
    max_fp8: float,
    force_pow_2_scales: bool,
    epsilon: float,
    /,
) -> None:
    """`[amaxes, scales, scale_invs]`, all fp32. A scale is `max_fp8 / max(amax, epsilon)`, or 1 if
    that divisor is zero or not finite."""

    def scales(amax: Tensor) -> tuple[Tensor, Tensor]:
        amax = amax.clamp(min=epsilon)
        # With a number for a dividend, torch would multiply by a reciprocal.
        scale = (torch.full_like(amax, max_fp8) / amax).clamp_(max=torch.finfo(amax.dtype).max)
        if force_pow_2_scales:
            scale.view(torch.int32).bitwise_and_(0x7F800000)
        scale = scale.where(amax.isfinite() & (amax != 0), 1.0)
        return scale, torch.ones_like(scale) / scale

    dtypes = dict.fromkeys(("amaxes", "scales", "scale_invs"), torch.float32)
    _elementwise(tensor_lists, dtypes, scales)


def multi_tensor_compute_scale_inv_e8m0(
    chunk_size: int, noop_flag: Any, tensor_lists: _Lists, /
) -> None:
    """`[bf16 amaxes, uint8 scale_invs]`: the scale bytes of MXFP8 blocks with E4M3 elements."""

    def scale_bytes(amax: Tensor) -> tuple[Tensor]:
        bits = (amax.float() * (1 / E4M3.max)).view(torch.int32)
        rounded_up = ((bits + 0x7FFFFF) >> 23).clamp_(max=254)
        rounded_up.masked_fill_(bits <= 0x400000, 0)  # 2**-127, the least scale, is subnormal
        return (rounded_up.masked_fill_(amax.isnan(), 255).to(torch.uint8),)

    _elementwise(tensor_lists, {"amaxes": torch.bfloat16, "scale_invs": torch.uint8}, scale_bytes)
