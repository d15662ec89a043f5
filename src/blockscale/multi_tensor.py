"""Operations on whole lists of tensors, in the same few launches for any list.

A list's tensors share one device, and may mix fp32, fp16 and bf16 and have any shapes. A scalar is
a number, or one fp32 element on that device, which is read there. Arithmetic is fp32. Nothing waits
for the device, and autograd records nothing.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch

from .checks import check_dense
from .formats import Format, check_takes, get_format
from .jobs.multi_tensor import AdamSettings, HistorySettings, NormSettings, SgdSettings
from .ops.multi_tensor import kernels
from .ops.multi_tensor.calls import Operation
from .ops.multi_tensor.checks import NamedLists, check_lengths

__all__ = ["adam", "norm", "norms", "scale", "sgd", "update_scales"]

#: Within this, every format's largest value over `2**margin` is a normal fp32.
_LARGEST_MARGIN = 100

_Tensors = Sequence[torch.Tensor]
_Scalar = float | torch.Tensor

_SCALE = Operation("scale", kernels.plan_scale)
_NORM = Operation("norm", kernels.plan_norm, NormSettings)
_ADAM = Operation("adam", kernels.plan_adam, AdamSettings)
_SGD = Operation("sgd", kernels.plan_sgd, SgdSettings)
_UPDATE_SCALES = Operation("update_scales", kernels.plan_histories, HistorySettings)


def scale(
    tensors: _Tensors,
    scale: _Scalar,
    out: _Tensors | None = None,
    found_inf: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """Multiply each tensor by `scale`, in place or into `out`, and return the results.

    Args:
        out: tensors of the same shapes, in any of the three dtypes.
        found_inf: one int32 or fp32 element. It is set to 1 if a stored result is not finite, and
            is never cleared.
    """
    _require(scale=scale)
    lists: NamedLists = {"tensors": tensors}
    if out is not None and out is not tensors:
        lists["out"] = out
    _SCALE.run(None, lists, {"scale": scale, "found_inf": found_inf})
    results = tensors if out is None else out
    return results if isinstance(results, list) else list(results)


def norm(
    tensors: _Tensors,
    ord: float = 2,
    *,
    scale: _Scalar | None = None,
    found_inf: torch.Tensor | None = None,
) -> torch.Tensor:
    """The norm of all the elements together: fp32, of rank 0, and the same bits on every call.

    Args:
        ord: 2, or `math.inf` for the largest magnitude.
        scale: multiplies each element first. The tensors stay as they are.
        found_inf: set to 1 if the norm is not finite. Squares are summed in fp32, so that can
            happen with finite elements of about 1e19 or more.
    """
    return _norm(tensors, ord, scale, found_inf, False)


def norms(
    tensors: _Tensors,
    ord: float = 2,
    *,
    scale: _Scalar | None = None,
    found_inf: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `norm`, but a vector with the norm of each tensor."""
    return _norm(tensors, ord, scale, found_inf, True)


def _norm(
    tensors: _Tensors,
    order: float,
    factor: _Scalar | None,
    found_inf: torch.Tensor | None,
    per_tensor: bool,
) -> torch.Tensor:
    if order not in (2, math.inf):
        raise ValueError(f"ord must be 2 or math.inf, got {order!r}")
    lists: NamedLists = {"tensors": tensors}
    count = len(tensors) if type(tensors) is list else check_lengths(lists)
    shape = (count,) if per_tensor else ()
    if count:
        check_dense("tensors[0]", tensors[0])
        result = tensors[0].new_empty(shape, dtype=torch.float32)
    else:
        devices = [s.device for s in (factor, found_inf) if isinstance(s, torch.Tensor)]
        result = torch.zeros(shape, dtype=torch.float32, device=devices[0] if devices else None)
    settings = NormSettings(bool(order != 2), per_tensor)
    _NORM.run(settings, lists, {"scale": factor, "found_inf": found_inf}, result)
    return result


def adam(
    params: _Tensors,
    grads: _Tensors,
    exp_avgs: _Tensors,
    exp_avg_sqs: _Tensors,
    *,
    step: _Scalar | _Tensors,
    lr: _Scalar = 1e-3,
    beta1: _Scalar = 0.9,
    beta2: _Scalar = 0.999,
    eps: _Scalar = 1e-8,
    weight_decay: _Scalar = 0.0,
    decoupled_weight_decay: bool = False,
    bias_correction: bool = True,
    maximize: bool = False,
    max_exp_avg_sqs: _Tensors | None = None,
    masters: Sequence[torch.Tensor | None] | None = None,
    grad_scale: _Scalar | None = None,
    grad_norm: _Scalar | None = None,
    max_grad_norm: _Scalar | None = None,
    skip: bool | torch.Tensor | None = None,
    follow_params: bool = False,
    stochastic_moments: bool = False,
    stochastic_params: bool = False,
) -> None:
    """One step of Adam or, with `decoupled_weight_decay`, of AdamW. Gradients are only read.

    `lr`, the betas, `eps`, `weight_decay` and `maximize` are as in `torch.optim.Adam`.

    Args:
        exp_avgs, exp_avg_sqs: the moments, in fp32 or bf16.
        step: the number of this step, from 1, as an int or an int32 or fp32 element. Or a list
            with an fp32 count of each parameter's earlier steps, which the call advances.
        bias_correction: divides each moment by `1 - beta**step`.
        max_exp_avg_sqs: the largest second moments so far, for AMSGrad.
        masters: for each parameter its fp32 weight, or the int16 remainder that makes a bf16
            parameter one, or `None`. Both the master and the parameter are written.
        grad_scale: divides the gradients.
        grad_norm, max_grad_norm: clip the gradients as if their norm, after `grad_scale`, were
            `grad_norm`.
        skip: a bool, or an int32 or fp32 element. Unless it is zero, nothing is written.
        follow_params: where a master no longer rounds to its parameter, as after a write to the
            parameter, the step starts from the parameter. Otherwise it starts from the master.
        stochastic_moments, stochastic_params: round the bf16 ones stochastically, with bits that
            depend only on the step and on the element's place in its tensor's memory.
    """
    lists: NamedLists = {"params": params, "grads": grads}
    if masters is not None:
        lists["masters"] = masters
    lists |= {"exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    if max_exp_avg_sqs is not None:
        lists["max_exp_avg_sqs"] = max_exp_avg_sqs
    scalars = _require(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
    if isinstance(step, (list, tuple)):
        lists["steps"] = step
    elif isinstance(step, (int, float)) and not (1 <= step < 2**31 and step % 1 == 0):
        raise ValueError(f"step must be a whole number from 1 to 2**31 - 1, got {step}")
    else:
        scalars |= _require(step=step)
    scalars |= _gradient_scalars(grad_scale, grad_norm, max_grad_norm, skip)
    storage = _storage_settings(masters, follow_params, stochastic_moments, stochastic_params)
    rule = bool(maximize), bool(decoupled_weight_decay), bool(bias_correction)
    _ADAM.run(AdamSettings(*rule, *storage), lists, scalars)


def sgd(
    params: _Tensors,
    grads: _Tensors,
    momentum_buffers: _Tensors | None = None,
    *,
    lr: _Scalar = 1e-3,
    momentum: _Scalar = 0.0,
    dampening: _Scalar = 0.0,
    weight_decay: _Scalar = 0.0,
    nesterov: bool = False,
    wd_after_momentum: bool = False,
    first_run: bool | torch.Tensor | _Tensors = False,
    maximize: bool = False,
    masters: Sequence[torch.Tensor | None] | None = None,
    grad_scale: _Scalar | None = None,
    grad_norm: _Scalar | None = None,
    max_grad_norm: _Scalar | None = None,
    skip: bool | torch.Tensor | None = None,
    follow_params: bool = False,
    stochastic_moments: bool = False,
    stochastic_params: bool = False,
) -> None:
    """One step of `torch.optim.SGD`. `masters` and the arguments after it are those of `adam`.

    Args:
        momentum_buffers: needed unless `momentum` is the number 0, and left alone if it is.
        wd_after_momentum: adds the weight decay to the step, past the buffer.
        first_run: the buffers become the gradients, whatever they held. It is a bool or an int32
            or fp32 element. Or it is a list of step counts as in `adam`, of which zero means first.
            Stochastic rounding needs the list.
    """
    lists: NamedLists = {"params": params, "grads": grads}
    if masters is not None:
        lists["masters"] = masters
    scalars = _require(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
    if isinstance(momentum, torch.Tensor) or momentum != 0:
        if momentum_buffers is None:
            raise ValueError("momentum needs momentum_buffers, one for each of params")
        lists["momentum_buffers"] = momentum_buffers
    if isinstance(first_run, (list, tuple)):
        lists["steps"] = first_run
    elif stochastic_moments or stochastic_params:
        raise ValueError("stochastic rounding needs the step: give first_run a list of step counts")
    else:
        scalars["first_run"] = first_run
    scalars |= _gradient_scalars(grad_scale, grad_norm, max_grad_norm, skip)
    storage = _storage_settings(masters, follow_params, stochastic_moments, stochastic_params)
    rule = bool(maximize), bool(nesterov), bool(wd_after_momentum)
    _SGD.run(SgdSettings(*rule, *storage), lists, scalars)


def update_scales(
    histories: _Tensors,
    scales: _Tensors,
    format: Format | str,
    *,
    margin: int = 0,
    algorithm: Literal["max", "most_recent"] = "max",
) -> None:
    """The update of delayed scaling: set each scale from its history, then rotate the history.

    `[h0, h1, h2, ...]` becomes `[0, h2, ..., h0]`. An item whose `h0` is zero, because nothing was
    cast, is left alone. A scale also stays if the amax is not finite and positive.

    Args:
        histories: fp32 vectors of any lengths. Casts take `history[0]` as `amax_out=`.
        scales: one fp32 element each, which casts take as `scale=`.
        format: `fp8` or `fp8_e5m2`. A scale takes the amax to its largest value over `2**margin`.
        algorithm: the amax is the history's maximum, skipping NaN ("max"), or `h0` ("most_recent").
    """
    format = get_format(format)
    check_takes(format, "update_scales", lambda other: other.is_one_block)
    if format.scale_rule != "exact":
        raise ValueError(f"update_scales gives exact scales, so it cannot serve {format.name}")
    if not isinstance(margin, int):
        raise TypeError(f"margin must be an int, got {type(margin).__name__}")
    if abs(margin) > _LARGEST_MARGIN:
        raise ValueError(
            f"margin must be from -{_LARGEST_MARGIN} to {_LARGEST_MARGIN}, got {margin}"
        )
    if algorithm not in ("max", "most_recent"):
        raise ValueError(f"algorithm must be 'max' or 'most_recent', got {algorithm!r}")
    lists: NamedLists = {"histories": histories, "scales": scales}
    limit = format.element.max * 2.0**-margin
    _UPDATE_SCALES.run(HistorySettings(algorithm == "most_recent"), lists, {"limit": limit})


def _require(**scalars: object) -> dict[str, object]:
    for name, scalar in scalars.items():
        if scalar is None:
            raise TypeError(f"{name} must be a number or a tensor, got None")
    return scalars


def _storage_settings(
    masters: object, follow_params: bool, stochastic_moments: bool, stochastic_params: bool
) -> tuple[bool, bool, bool]:
    has_masters = masters is not None
    if stochastic_params and has_masters:
        raise ValueError("stochastic_params is for parameters without masters")
    return has_masters and bool(follow_params), bool(stochastic_moments), bool(stochastic_params)


def _gradient_scalars(
    grad_scale: object, grad_norm: object, max_grad_norm: object, skip: object
) -> dict[str, object]:
    if (grad_norm is None) != (max_grad_norm is None):
        raise ValueError("grad_norm and max_grad_norm go together: give both or neither")
    return {
        "grad_scale": grad_scale,
        "grad_norm": grad_norm,
        "max_grad_norm": max_grad_norm,
        "skip": skip,
    }
