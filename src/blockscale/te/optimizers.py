"""Transformer Engine's `FusedAdam` and `FusedSGD`.

They call `blockscale.multi_tensor` themselves, since `blockscale.optim` keeps other state: a step
count for each parameter, and no master for an fp32 one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import multi_tensor
from ..distributed import shards
from ..ops.planning.plans import is_capturing
from ..optim import masters
from ..optim.masters import MASTER
from ..optim.options import Group
from ..optim.saved import State
from ..optim.stepping import NewState, evaluate, on_device
from ..torch_private import disable_dynamo, scaler_state
from .param_groups import FusedOptimizer, Work, check_not_capturing
from .quantized_masters import QuantizedMasters
from .tensors import QuantizedTensor
from .views import QuantizedView

__all__ = ["FusedAdam", "FusedSGD"]

_MOMENTS = ("exp_avg", "exp_avg_sq")
_BUFFER = "momentum_buffer"
#: Nearly every remainder is larger than this, and hardly any weight.
_LARGE_FOR_A_WEIGHT = 256


def _with_values(device: torch.device) -> torch.device:
    """A group's rate and count would be lost on the meta device."""
    return torch.device("cpu") if device.type == "meta" else device


def _may_have_remainders(param: Tensor) -> bool:
    return param.dtype == torch.bfloat16 and not isinstance(param, QuantizedTensor)


def _by_kind(work: Work) -> dict[bool, Work]:
    """By whether the parameters are quantized, without an empty kind."""
    if not any(issubclass(kind, QuantizedView) for kind in set(map(type, work.params))):
        return {False: work} if work.params else {}
    kinds: dict[bool, Work] = {}
    for param, grad in zip(work.params, work.grads, strict=True):
        part = kinds.setdefault(isinstance(param, QuantizedView), Work(work.group, [], []))
        part.params.append(param)
        part.grads.append(grad)
    return kinds


class FusedAdam(FusedOptimizer):
    """AdamW or, with `adam_w_mode=False`, Adam. Each parameter group counts its steps.

    Args:
        params, lr, betas, eps, weight_decay: as in `torch.optim.AdamW`. `amsgrad` must be False.
        bias_correction: divides each moment by `1 - beta**step`.
        capturable: keeps `lr` and `step` on the device, for CUDA graphs and for a `GradScaler`
            that does not wait.
        master_weights: keeps an fp32 weight for each parameter. `master_weight_dtype` is fp32.
            Quantized parameters need it, and are cast from their masters after each step.
        exp_avg_dtype, exp_avg_sq_dtype: fp32 or bf16.
        use_decoupled_grad: reads `p.decoupled_grad`, of any float dtype, instead of `p.grad`.
        store_param_remainders: the master of a bf16 parameter is only the 16 bits that it lacks.
        set_grad_none: deprecated; the default of `zero_grad`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        if amsgrad:
            raise NotImplementedError("amsgrad=True is not supported; blockscale.optim.Adam has it")
        if master_weight_dtype != torch.float32:
            raise NotImplementedError(
                f"master_weight_dtype={master_weight_dtype} is not supported; use torch.float32"
            )
        for name, dtype in zip(_MOMENTS, (exp_avg_dtype, exp_avg_sq_dtype), strict=True):
            if dtype not in (torch.float32, torch.bfloat16):
                raise NotImplementedError(
                    f"{name}_dtype={dtype} is not supported; use torch.float32 or torch.bfloat16"
                )
        self.adam_w_mode = int(adam_w_mode)
        self.capturable = self._step_supports_amp_scaling = capturable
        self.master_weights, self.master_weight_dtype = master_weights, master_weight_dtype
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.use_decoupled_grad = use_decoupled_grad
        self.store_param_remainders = store_param_remainders and master_weights
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, set_grad_none)

    @functools.cached_property
    def _quantized(self) -> QuantizedMasters:
        return QuantizedMasters()

    def _admit_quantized(self) -> None:
        """Only a step refuses one: Megatron passes them in, and then swaps in its own masters."""

    def _checked_quantized(self, param: Tensor) -> QuantizedTensor:
        if not self.master_weights:
            super()._admit_quantized()
        if not (isinstance(param, QuantizedTensor) and param._is_whole):
            raise NotImplementedError("a part of a quantized tensor cannot be a parameter")
        param._get_quantizer()
        return param

    def _state_dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        dtypes = {"exp_avg": self.exp_avg_dtype, "exp_avg_sq": self.exp_avg_sq_dtype}
        if self.master_weights:
            is_remainder = self.store_param_remainders and _may_have_remainders(param)
            dtypes[MASTER] = torch.int16 if is_remainder else torch.float32
        return dtypes

    def _prepare_group(self, group: Group) -> None:
        super()._prepare_group(group)
        if self.capturable:
            params = [param for param in group["params"] if param.requires_grad] or group["params"]
            device = _with_values(params[0].device if params else self._step_device())
            group["lr"] = torch.as_tensor(group["lr"]).to(device, torch.float32, copy=True)
            step = torch.as_tensor(group.get("step", 0))
            group["step"] = step.to(device, torch.int32, copy=True).view(1)
        elif "step" in group:
            group["step"] = int(group["step"])

    def _load_state(
        self, group: Group, saved: Group, param: Tensor, number: object, state: State
    ) -> State:
        if self.master_weights and _may_have_remainders(param) and state.get(MASTER) is not None:
            is_remainder = state[MASTER].dtype == torch.int16
            if is_remainder != bool(self.store_param_remainders):
                raise TypeError(
                    f"the saved {MASTER} of parameter {number} is {state[MASTER].dtype}, so the "
                    f"optimizer needs store_param_remainders={is_remainder}"
                )
        state = super()._load_state(group, saved, param, number, state)
        # Transformer Engine's groups do not say which form was saved, so the values must.
        has_choice = MASTER in state and _may_have_remainders(param)
        if has_choice and masters.may_be_remainders(param, state[MASTER]):
            weights, values = shards.local([param.detach(), state[MASTER]])
            if ((values.abs() > _LARGE_FOR_A_WEIGHT) & (values.bfloat16() != weights)).any():
                state[MASTER] = masters.convert(param, state[MASTER].short(), torch.float32)
        return state

    def _new_state(self, param: Tensor, name: str) -> Tensor:
        check_not_capturing(param.device)
        if name == MASTER and isinstance(param, QuantizedTensor):
            return self._quantized.new(param)
        dtype = self._state_dtype(param, name)
        return masters.new(param, dtype) if name == MASTER else torch.zeros_like(param, dtype=dtype)

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Make `param`'s state anew. `store_param_remainders` must agree with the optimizer's."""
        dtypes = self._state_dtypes(param)
        has_choice = self.master_weights and _may_have_remainders(param)
        if has_choice and store_param_remainders not in (None, self.store_param_remainders):
            raise NotImplementedError(
                f"store_param_remainders={store_param_remainders} for one parameter is not "
                f"supported; the optimizer has {self.store_param_remainders}"
            )
        self.state[param].update({name: self._new_state(param, name) for name in dtypes})

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """The stored tensor, or an fp32 copy of a bf16 one. Remainders stay int16.

        A master first takes up what has been written to its parameter.
        """
        self._state_dtype(param, state_name)
        if state_name not in self.state.get(param, ()):
            raise KeyError(f"there is no {state_name} yet; take a step or call initialize_state")
        stored: Tensor = self.state[param][state_name]
        if state_name == MASTER and isinstance(param, QuantizedTensor):
            self._quantized.take_up_writes(param, stored)
        elif state_name == MASTER and stored.is_floating_point():
            stored.copy_(masters.convert(param, stored, stored.dtype))
        return stored.float() if stored.is_floating_point() else stored

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Store what `get_unscaled_state` gives, in place if that state exists.

        An fp32 master sets its parameter too, which would otherwise win over it.
        """
        value = self._converted(param, state_name, unscaled_state)
        stored = self.state[param].setdefault(state_name, value).copy_(value)
        if state_name == MASTER and isinstance(param, QuantizedTensor):
            self._quantized.cast(param, stored)
        elif state_name == MASTER and value.is_floating_point():
            param.detach().copy_(value)

    @disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss.

        `GradScaler.step` passes itself as `grad_scaler` to a capturable optimizer.
        """
        loss = evaluate(closure)
        works, device = self._collect_work(), self._step_device()
        if not self.capturable and any(work.params for work in works) and is_capturing(device):
            raise RuntimeError("a CUDA graph would freeze the step count; pass capturable=True")
        grad_scale, skip = self._ask_scaler(grad_scaler)
        quantized: list[QuantizedTensor] = []
        with self._whole_step(device) as made:
            counts = [self._submit(work, grad_scale, skip, made, quantized) for work in works]
            self._unscale_gradients(grad_scale)
            # Every call has been checked, and none has run.
            for work, count in zip(works, counts, strict=True):
                if self.capturable:
                    count.add_(1 if skip is None else skip == 0)
                work.group["step"] = count
        for param in quantized:
            self._quantized.cast(param, self.state[param][MASTER])
        self._mark_written(works)
        return loss

    def _submit(
        self,
        work: Work,
        grad_scale: Tensor | None,
        skip: Tensor | None,
        made: NewState,
        quantized: list[QuantizedTensor],
    ) -> Any:
        """Gives the count that the update reads: this step's number, or a tensor to advance.

        The parameters that must then be cast from their masters are added to `quantized`.
        """
        group, params, _ = work
        names = [*_MOMENTS, *[MASTER] * bool(self.master_weights)]
        kinds = _by_kind(work)
        to_cast = list(map(self._checked_quantized, kinds[True].params)) if True in kinds else []
        with_state = params
        if self.use_decoupled_grad:  # a distributed checkpoint makes state by a step on `p.grad`
            with_state = params + [param for param in group["params"] if param.grad is not None]
        for param in with_state:
            state = self.state.get(param, ())
            for name in names:
                if name not in state:
                    self._add_state(param, name, self._new_state(param, name), made)
        device = params[0].device if params else self._step_device()
        count = self._count_on(group, device) if self.capturable else int(group.get("step", 0)) + 1

        def update(params: list[Tensor], grads: list[Tensor], only_masters: bool) -> None:
            kept = self._states_of(params, MASTER) if self.master_weights else None
            multi_tensor.adam(
                self._states_of(params, MASTER) if only_masters else shards.local(params),
                shards.local(grads),
                *(self._states_of(params, name) for name in _MOMENTS),
                masters=None if only_masters else kept,
                follow_params=True,
                step=count,
                lr=on_device("lr", group["lr"], device),
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                decoupled_weight_decay=bool(self.adam_w_mode),
                bias_correction=group["bias_correction"],
                grad_scale=grad_scale,
                skip=skip,
            )

        for param in to_cast:
            self._quantized.take_up_writes(param, self.state[param][MASTER])
        quantized += to_cast
        for is_quantized, kind in kinds.items():
            update(kind.params, kind.grads, is_quantized)
        return count

    @staticmethod
    def _count_on(group: Group, device: torch.device) -> Tensor:
        """A capturable group's count. Only a step shows on which device its gradients lie."""
        count, device = group["step"], _with_values(device)
        if isinstance(count, Tensor) and count.device == device:
            return count
        check_not_capturing(device)
        if isinstance(group["lr"], Tensor):
            group["lr"] = group["lr"].to(device)
        return torch.as_tensor(count).to(device, torch.int32).view(1)

    def _ask_scaler(self, scaler: Any) -> tuple[Tensor | None, Tensor | None]:
        """What the gradients are still multiplied by, and whether one of them is not finite."""
        if scaler is None or not scaler.is_enabled():
            return None, None
        if not self.capturable or self.use_decoupled_grad:
            raise NotImplementedError(
                "grad_scaler is supported only with capturable=True and without use_decoupled_grad"
            )
        scale, flags = scaler_state(scaler, self)
        return (scale, sum(flags[1:], flags[0])) if flags else (None, None)


class FusedSGD(FusedOptimizer):
    """SGD, whose momentum buffers have the parameters' dtype.

    Args:
        params, lr, momentum, dampening, weight_decay, nesterov: as in `torch.optim.SGD`.
        wd_after_momentum: adds the weight decay to the step, past the momentum.
        materialize_master_grads: must be True.
        set_grad_none: deprecated; the default of `zero_grad`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        if not materialize_master_grads:
            raise NotImplementedError("materialize_master_grads=False is not supported")
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, set_grad_none)

    def _state_dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        return {_BUFFER: param.dtype}

    def _prepare_group(self, group: Group) -> None:
        super()._prepare_group(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")

    @disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        loss = evaluate(closure)
        works = self._collect_work()
        with self._whole_step(self._step_device()) as made:
            for work in works:
                self._submit(work, made)
        self._mark_written(works)
        return loss

    def _submit(self, work: Work, made: NewState) -> None:
        group = work.group
        # A parameter's first gradient may come after those of the others.
        batches: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}
        for param, grad in zip(work.params, work.grads, strict=True):
            is_new = _BUFFER not in self.state.get(param, ())
            if is_new:
                check_not_capturing(param.device)
                self._add_state(param, _BUFFER, torch.zeros_like(param), made)
            params, grads = batches.setdefault(is_new, ([], []))
            params.append(param)
            grads.append(grad)
        for first_run, (params, grads) in batches.items():
            multi_tensor.sgd(
                shards.local(params),
                shards.local(grads),
                self._states_of(params, _BUFFER),
                lr=on_device("lr", group["lr"], params[0].device),
                momentum=group["momentum"],
                dampening=group["dampening"],
                weight_decay=group["weight_decay"],
                nesterov=group["nesterov"],
                wd_after_momentum=self.wd_after_momentum,
                first_run=first_run,
            )
