"""`Adam` and `AdamW`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import multi_tensor
from .base import Columns, FusedOptimizer
from .options import Group
from .saved import STEP

_Scalar = float | torch.Tensor


class Adam(FusedOptimizer):
    """A drop-in for `torch.optim.Adam`. It is always fused and capturable, so `foreach`, `fused`
    and `capturable` have no effect.

    Args:
        bias_correction: divides each moment by `1 - beta**step`, as torch always does.
        max_grad_norm: clips the gradients of all groups together, inside the step.
        master_weights: keeps an fp32 weight for each bf16 and fp16 parameter.
        store_param_remainders: as `master_weights`, but for a bf16 parameter it keeps only the
            16 bits that the parameter lacks.
        moment_dtype: fp32 or bf16, whatever the parameters' dtype. bf16 is rounded stochastically.
        stochastic_rounding: rounds bf16 parameters stochastically, so that small updates count
            without masters.

    After a step, `overflowed` is an int32 on the device that is 1 if the step was skipped. With
    `max_grad_norm`, `grad_norm` is the gradients' norm, unscaled and before clipping.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: _Scalar = 1e-3,
        betas: tuple[_Scalar, _Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        max_grad_norm: _Scalar | None = None,
        master_weights: bool = False,
        store_param_remainders: bool = False,
        moment_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "bias_correction": bias_correction,
            "master_weights": master_weights,
            "store_param_remainders": store_param_remainders,
            "moment_dtype": moment_dtype,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, defaults, max_grad_norm)

    def _state_keys(self, group: Group) -> Sequence[str]:
        return [STEP, "exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group["amsgrad"])

    def _scalars(self, group: Group) -> dict[str, Any]:
        beta1, beta2 = group["betas"]
        others = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        return others | {"beta1": beta1, "beta2": beta2}

    def _update(self, group: Group, columns: Columns, arguments: dict[str, Any]) -> None:
        multi_tensor.adam(
            columns["params"],
            columns["grads"],
            columns["exp_avg"],
            columns["exp_avg_sq"],
            step=columns[STEP],
            max_exp_avg_sqs=columns.get("max_exp_avg_sq"),
            decoupled_weight_decay=group["decoupled_weight_decay"],
            bias_correction=group["bias_correction"],
            maximize=group["maximize"],
            **arguments,
        )


class AdamW(Adam):
    """A drop-in for `torch.optim.AdamW`, with the further options of `Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: _Scalar = 1e-3,
        betas: tuple[_Scalar, _Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        bias_correction: bool = True,
        max_grad_norm: _Scalar | None = None,
        master_weights: bool = False,
        store_param_remainders: bool = False,
        moment_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            bias_correction=bias_correction,
            max_grad_norm=max_grad_norm,
            master_weights=master_weights,
            store_param_remainders=store_param_remainders,
            moment_dtype=moment_dtype,
            stochastic_rounding=stochastic_rounding,
        )

    def _load_group(self, current: Group, saved: Group) -> Group:
        """The state of an Adam does not turn an AdamW into an Adam."""
        kept = {"decoupled_weight_decay": current["decoupled_weight_decay"]}
        return super()._load_group(current, saved) | kept
