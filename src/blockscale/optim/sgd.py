"""`SGD`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import multi_tensor
from .base import Columns, FusedOptimizer
from .options import Group
from .saved import STEP


class SGD(FusedOptimizer):
    """A drop-in for `torch.optim.SGD`, with the further options of `Adam`.

    Args:
        wd_after_momentum: adds the weight decay to the step, past the momentum.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        wd_after_momentum: bool = False,
        max_grad_norm: float | torch.Tensor | None = None,
        master_weights: bool = False,
        store_param_remainders: bool = False,
        moment_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
            "wd_after_momentum": wd_after_momentum,
            "master_weights": master_weights,
            "store_param_remainders": store_param_remainders,
            "moment_dtype": moment_dtype,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, defaults, max_grad_norm)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["nesterov"] and (not _may_be_set(group["momentum"]) or group["dampening"]):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")

    def _rounds_moments(self, group: Group) -> bool:
        return _may_be_set(group["momentum"]) and super()._rounds_moments(group)

    def _is_stochastic(self, group: Group) -> bool:
        return group["stochastic_rounding"] or self._rounds_moments(group)

    def _state_keys(self, group: Group) -> Sequence[str]:
        has_buffer = _may_be_set(group["momentum"])
        # Random bits depend on the count. And dampening sets the first step apart from one on a
        # buffer of zeros, while the device alone knows whether that step was skipped.
        has_count = self._is_stochastic(group) or (has_buffer and _may_be_set(group["dampening"]))
        return ["momentum_buffer"] * has_buffer + [STEP] * bool(has_count)

    def state_dict(self) -> dict[str, Any]:
        """As `Adam`'s. It leaves out "step" where a momentum buffer says as much, since torch's
        SGD has none and a distributed checkpoint must hold every key of the state it loads into."""
        state_dict = super().state_dict()
        states = state_dict["state"]
        for group, packed in zip(self._complete_groups(), state_dict["param_groups"], strict=True):
            for number in () if self._is_stochastic(group) else packed["params"]:
                state = states.get(number, {})
                if "momentum_buffer" in state and state.get(STEP):
                    states[number] = {key: value for key, value in state.items() if key != STEP}
        return state_dict

    def _scalars(self, group: Group) -> dict[str, Any]:
        return {name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay")}

    def _update(self, group: Group, columns: Columns, arguments: dict[str, Any]) -> None:
        multi_tensor.sgd(
            columns["params"],
            columns["grads"],
            columns.get("momentum_buffer"),
            first_run=columns.get(STEP, False),
            nesterov=group["nesterov"],
            wd_after_momentum=group["wd_after_momentum"],
            maximize=group["maximize"],
            **arguments,
        )


def _may_be_set(value: float | torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) or bool(value)
