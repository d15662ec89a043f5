"""The options that torch's optimizers lack, and which of them a group spells out.

`torch.distributed.checkpoint` wants every key of a group in the checkpoint that it reads. So that
torch's checkpoints fit, a group has such a key only where it differs from the default.
"""

from typing import Any

import torch

Group = dict[str, Any]

#: The values under which an optimizer does what torch's does.
_AS_TORCH: Group = {
    "bias_correction": True,
    "wd_after_momentum": False,
    "master_weights": False,
    "store_param_remainders": False,
    "stochastic_rounding": False,
}
_MASTERS = ("master_weights", "store_param_remainders")
#: How this run stores its numbers. A checkpoint has no say in it.
_STORAGE = ("moment_dtype", "stochastic_rounding")


def complete(group: Group, defaults: Group) -> Group:
    """A copy of `group` with every option."""
    return _AS_TORCH | defaults | group


def trim(group: Group, defaults: Group) -> None:
    """Drop what `complete` gives back. The two options of masters stay or go together, because
    in a checkpoint they tell which form the masters have."""
    implied = [key for key in _STORAGE if group.get(key) == defaults.get(key)]
    implied += [
        key
        for key, value in _AS_TORCH.items()
        if group.get(key) == defaults.get(key) == value
        and not (key in _MASTERS and has_masters(group))
    ]
    for key in implied:
        group.pop(key, None)


def has_masters(group: Group) -> bool:
    return bool(group["master_weights"] or group["store_param_remainders"])


def master_dtype(group: Group, param: torch.Tensor) -> torch.dtype:
    is_remainder = group["store_param_remainders"] and param.dtype == torch.bfloat16
    return torch.int16 if is_remainder else torch.float32


def state_form(group: Group) -> tuple[Any, ...]:
    """All that decides the dtypes of a group's state."""
    return group["moment_dtype"], group["master_weights"], group["store_param_remainders"]


def merge(current: Group, saved: Group, defaults: Group) -> Group:
    """The saved group. An option that it lacks, as torch's lack ours, stays as it is."""
    if ("betas" in current) != ("betas" in saved):
        raise ValueError("the saved state is that of another kind of optimizer")
    ours, merged = complete(current, defaults), current | saved
    merged.pop("max_grad_norm", None)  # whoever saved one in a group did not apply it
    merged.pop("step", None)  # Transformer Engine's count goes to each parameter
    # Saved masters are not thrown away, unless this run has chosen how to keep small updates.
    has_chosen = has_masters(ours) or ours["stochastic_rounding"]
    kept = _STORAGE + _MASTERS * has_chosen
    return merged | {key: ours[key] for key in kept if key in merged}


def check(group: Group) -> None:
    if group["differentiable"]:
        raise ValueError("differentiable=True is not supported: autograd cannot see a kernel")
    if group["moment_dtype"] not in (torch.float32, torch.bfloat16):
        raise TypeError(
            f"moment_dtype must be torch.float32 or torch.bfloat16, got {group['moment_dtype']}"
        )
    if group["stochastic_rounding"] and has_masters(group):
        raise ValueError(
            "stochastic_rounding is for parameters without masters; turn it off, or turn off "
            "master_weights and store_param_remainders"
        )
    if group.get("max_grad_norm") is not None:
        raise ValueError(
            "max_grad_norm limits all groups together, so give it to the optimizer; to clip one "
            "group, call clip_grad_norm_ on its parameters"
        )
