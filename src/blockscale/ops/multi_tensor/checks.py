"""What each list and scalar of a multi-tensor call may be."""

from collections.abc import Container, Sequence
from typing import Any

import torch

from ...checks import check_dense, check_list_like, check_not_negated, check_scalar, check_tensor
from ...formats import FLOAT_DTYPES
from ...layouts import may_overlap_itself
from ..planning.list_plans import SEQUENCES

#: By the names, and in the order, of the job's `Lists`. The first gives the others their shapes.
NamedLists = dict[str, Sequence[Any]]

#: Each of their tensors is one fp32 element.
LISTS_OF_SCALARS = ("steps", "scales")
_MOMENT_DTYPES = (torch.float32, torch.bfloat16)
_LIST_DTYPES = {
    "histories": (torch.float32,),
    "masters": (torch.float32, torch.int16),
    "exp_avgs": _MOMENT_DTYPES,
    "exp_avg_sqs": _MOMENT_DTYPES,
    "max_exp_avg_sqs": _MOMENT_DTYPES,
}
_MAY_BE_INTEGERS = ("found_inf", "skip", "first_run", "step")


def written_names(lists: NamedLists, has_result: bool) -> list[str]:
    """The lists and scalars that a call writes. Without `out`, `scale` works in place."""
    only_read = ("grads", "tensors") if has_result or "out" in lists else ("grads",)
    return [name for name in (*lists, "found_inf") if name not in only_read]


def check_lengths(lists: NamedLists) -> int:
    """The length that all the lists have."""
    others = iter(lists.items())
    first_name, first = next(others)
    if not isinstance(first, SEQUENCES):
        raise TypeError(f"{first_name} must be a list of tensors, got {type(first).__name__}")
    for name, items in others:
        check_list_like(name, items, first_name, first)
    return len(first)


def check_call(lists: NamedLists, on_device: dict[str, Any], written: Container[str]) -> None:
    """The lists have passed `check_lengths`, and are not empty."""
    first_name, models = next(iter(lists.items()))
    check_dense(f"{first_name}[0]", models[0])
    device = models[0].device
    for role, tensors in lists.items():
        for index, (tensor, model) in enumerate(zip(tensors, models, strict=True)):
            name = f"{role}[{index}]"
            if role in LISTS_OF_SCALARS:
                check_scalar(name, tensor, (torch.float32,), device)
                check_not_negated(name, tensor)
            elif role != "masters" or tensor is not None:
                check_tensor(name, tensor, _LIST_DTYPES.get(role, FLOAT_DTYPES), device)
                _check_like(name, tensor, f"{first_name}[{index}]", model)
                if role == "histories":
                    _check_history(name, tensor)
                if role in written:
                    _check_writable(name, tensor)
    for name, scalar in on_device.items():
        integers = (torch.int32,) if name in _MAY_BE_INTEGERS else ()
        check_scalar(name, scalar, (*integers, torch.float32), device)
        check_not_negated(name, scalar)


def _check_like(name: str, tensor: torch.Tensor, model_name: str, model: torch.Tensor) -> None:
    if tensor.shape != model.shape:
        raise ValueError(
            f"{name} must have shape {tuple(model.shape)}, as {model_name} has, "
            f"got {tuple(tensor.shape)}"
        )
    if tensor.dtype == torch.int16 and model.dtype != torch.bfloat16:
        raise TypeError(
            f"{name} holds int16 remainders, so {model_name} must have dtype torch.bfloat16, "
            f"got {model.dtype}"
        )


def _check_history(name: str, tensor: torch.Tensor) -> None:
    if tensor.dim() != 1 or tensor.numel() == 0:
        raise ValueError(
            f"{name} must be a vector of at least one element, got shape {tuple(tensor.shape)}"
        )


def _check_writable(name: str, tensor: torch.Tensor) -> None:
    if may_overlap_itself(tensor.shape, tensor.stride()):
        raise ValueError(
            f"{name} is written, so its elements need memory of their own, "
            f"got strides {tensor.stride()}"
        )
