"""The dtypes of an optimizer's state, and how saved state comes back into them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

STEP, MASTER = "step", "master_param"
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_MASTER_OPTIONS = ("master_weights", "store_param_remainders")
#: The dtypes of master that a parameter can use.
_MASTER_DTYPES = {torch.bfloat16: (torch.float32, torch.int16), torch.float16: (torch.float32,)}

_Dict = dict[str, Any]


def has_masters(group: _Dict) -> bool:
    return any(group[option] for option in _MASTER_OPTIONS)


def new_master(group: _Dict, param: torch.Tensor) -> torch.Tensor:
    if group["store_param_remainders"] and param.dtype == torch.bfloat16:
        return torch.zeros_like(param, dtype=torch.int16)
    return param.detach().float()


def merge_groups(own: list[_Dict], saved: list[_Dict]) -> list[_Dict]:
    """The saved groups. An option that they lack, as torch's lack ours, stays as it is."""
    sizes, saved_sizes = ([len(group["params"]) for group in groups] for groups in (own, saved))
    if sizes != saved_sizes:
        raise ValueError(f"the saved groups have {saved_sizes} parameters, and these have {sizes}")
    merged = []
    for mine, theirs in zip(own, saved, strict=True):
        if ("betas" in mine) != ("betas" in theirs):
            raise ValueError("the saved state is that of another kind of optimizer")
        # How to store state is this run's choice, but saved masters are not thrown away.
        kept = ["moment_dtype", *_MASTER_OPTIONS * has_masters(mine)]
        merged.append(mine | theirs | {key: mine[key] for key in kept})
    return merged


def restore_states(own: list[_Dict], saved: list[_Dict], states: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of each parameter's state on its device. What belongs to no parameter stays."""
    restored = dict(states)
    for mine, theirs in zip(own, saved, strict=True):
        for param, number in zip(mine["params"], theirs["params"], strict=True):
            if number in states:
                restored[param] = dict(_restore(theirs, param, number, restored.pop(number)))
    return restored


def _restore(
    group: _Dict, param: torch.Tensor, number: object, state: _Dict
) -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if key == STEP:
            if not value and (buffer := state.get("momentum_buffer")) is not None:
                value = bool(buffer.any())  # torch's SGD takes steps and leaves the count alone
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
        # Any other master would go stale, or has been rounded and left behind by torch's
        # optimizer. The parameter is the better source.
        elif key != MASTER or value.dtype in _MASTER_DTYPES.get(param.dtype, ()):
            dtype = value.dtype if key == MASTER else group["moment_dtype"]
            yield key, torch.empty_like(param, dtype=dtype).copy_(value.detach())
