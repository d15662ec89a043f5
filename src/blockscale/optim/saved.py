"""How saved state comes back into an optimizer's dtypes."""

from typing import Any

import torch

from . import masters, options
from .masters import MASTER
from .options import Group

STEP = "step"
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
#: The dtypes of master that a parameter can use.
_MASTER_DTYPES = {torch.bfloat16: (torch.float32, torch.int16), torch.float16: (torch.float32,)}

State = dict[str, Any]


def restore(group: Group, saved: Group, param: torch.Tensor, number: object, state: State) -> State:
    """A copy of one parameter's state on its device. `group` has the options from now on."""
    restored = {}
    for key, value in state.items():
        if key not in (STEP, MASTER, *MOMENTS):
            restored[key] = value
        elif value is None or isinstance(value, dict):  # a flattened checkpoint has {} for nothing
            continue
        elif key == STEP:
            if not value and (buffer := state.get("momentum_buffer")) is not None:
                value = bool(buffer.any())  # torch's SGD takes steps and leaves the count alone
            count = torch.as_tensor(value).to(param.device, torch.float32, copy=True)
            restored[key] = count.view(())
        elif value.shape != param.shape:
            raise ValueError(
                f"the saved {key} of parameter {number} must have shape {tuple(param.shape)}, "
                f"got {tuple(value.shape)}"
            )
        elif key != MASTER:
            restored[key] = copy_like(param, value, group["moment_dtype"])
        # Any other master has been rounded and left behind by torch's optimizer.
        elif value.dtype in _MASTER_DTYPES.get(param.dtype, ()) and options.has_masters(group):
            restored[key] = _restore_master(saved, param, number, value)
    return restored


def copy_like(param: torch.Tensor, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(param, dtype=dtype).copy_(value.detach())


def _restore_master(
    saved: Group, param: torch.Tensor, number: object, value: torch.Tensor
) -> torch.Tensor:
    """In the form in which it was saved. The other form depends on the parameter, which may not
    be loaded yet, so the next step converts it."""
    master = copy_like(param, value, value.dtype)
    if saved.get("store_param_remainders"):
        return master.short() if masters.may_be_remainders(param, master) else master
    # Release 0.1.0 saved `moment_dtype` as a dtype, and either form under either option.
    may_differ = isinstance(saved.get("moment_dtype"), torch.dtype)
    if value.dtype == torch.int16 and saved.get("master_weights") and not may_differ:
        raise ValueError(
            f"the master of parameter {number} was saved in fp32, and cut to integers when it was "
            "read into a remainder; load with master_weights=True, and then set "
            "store_param_remainders=True in each group"
        )
    return master
