"""The dtypes of an optimizer's state, and how saved state comes back into them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

STEP, MASTER = "step", "master_param"
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")

_Dict = dict[str, Any]


def has_masters(group: _Dict) -> bool:
    return bool(group["master_weights"] or group["store_param_remainders"])


def new_master(group: _Dict, param: torch.Tensor) -> torch.Tensor:
    if group["store_param_remainders"] and param.dtype == torch.bfloat16:
        return torch.zeros_like(param, dtype=torch.int16)
    return param.detach().float()


def merge_groups(own: list[_Dict], saved: list[_Dict]) -> list[_Dict]:
    """The saved groups. An option that they lack, as torch's lack ours, stays as it is."""
    sizes, saved_sizes = ([len(group["params"]) for group in groups] for groups in (own, saved))
    if sizes != saved_sizes:
        raise ValueError(f"the saved groups have {saved_sizes} parameters, and these have {sizes}")
    return [mine | theirs for mine, theirs in zip(own, saved, strict=True)]


def restore_states(
    own: list[_Dict], saved: list[_Dict], states: dict[Any, _Dict]
) -> Iterator[tuple[torch.Tensor, _Dict]]:
    """Each parameter that has saved state, and a copy of that on the parameter's device."""
    for mine, theirs in zip(own, saved, strict=True):
        for param, number in zip(mine["params"], theirs["params"], strict=True):
            if number in states:
                yield param, dict(_restore(theirs, param, number, states[number]))


def _restore(
    group: _Dict, param: torch.Tensor, number: object, state: _Dict
) -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if key == STEP:
            yield key, torch.as_tensor(value).to(param.device, torch.float32, copy=True).view(())
        elif key not in (*_MOMENTS, MASTER):
            yield key, value
        elif value is None:
            continue
        elif value.shape != param.shape:
            raise ValueError(
                f"the saved {key} of parameter {number} must have shape {tuple(param.shape)}, "
                f"got {tuple(value.shape)}"
            )
        # A master of another dtype has been through torch's optimizer, which rounded it and then
        # left it behind. The parameter is the better source.
        elif key != MASTER or value.dtype in (torch.float32, torch.int16):
            dtype = value.dtype if key == MASTER else group["moment_dtype"]
            yield key, torch.empty_like(param, dtype=dtype).copy_(value.detach())
