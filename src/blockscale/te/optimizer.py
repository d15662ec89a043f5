"""What `FusedAdam` and `FusedSGD` share: their groups, gradients and saved state."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ..checks import check_dense, check_device, check_dtype
from ..formats import FLOAT_DTYPES
from ..optim import shards
from ..optim.base import Group, check_range, is_capturing
from .tensors import QuantizedTensor

_Tensor = torch.Tensor


def check_not_capturing(param: _Tensor) -> None:
    if is_capturing(param.device):
        raise RuntimeError(
            "a CUDA graph would reset new optimizer state on every replay; take a step first"
        )


class FusedOptimizer(torch.optim.Optimizer):
    use_decoupled_grad = False

    def __init__(self, params: ParamsT, defaults: Group, set_grad_none: bool | None) -> None:
        if set_grad_none is not None:
            message = "set_grad_none is deprecated; pass set_to_none to zero_grad"
            warnings.warn(message, DeprecationWarning, stacklevel=3)
        self.set_grad_none = set_grad_none
        # torch's optimizer would copy and pickle none of these.
        self._options = (*vars(self), "_options")
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._options}

    def _state_dtypes(self, param: _Tensor) -> dict[str, torch.dtype]:
        raise NotImplementedError

    def _prepare_group(self, group: Group) -> None:
        """Check a new or loaded group's options, and bring them into the form that a step takes."""
        for name in ("lr", "eps", "weight_decay", "momentum", "dampening"):
            check_range(name, group.get(name, 0))
        for beta in group.get("betas", ()):
            check_range("betas", beta, 1)
        for name in ("amsgrad", "maximize", "differentiable"):
            if group.get(name):
                raise NotImplementedError(f"{name}=True is not supported")

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # so that a refused group is not kept
        if any(isinstance(param, QuantizedTensor) for param in group["params"]):
            raise NotImplementedError(
                "quantized parameters are not supported; optimize plain ones, then quantize them"
            )
        self._prepare_group(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop the gradients or, with `set_to_none=False`, fill them with zeros."""
        choices = {choice for choice in (set_to_none, self.set_grad_none) if choice is not None}
        if len(choices) > 1:
            raise ValueError(
                f"set_to_none={set_to_none} contradicts set_grad_none={self.set_grad_none}"
            )
        if not self.use_decoupled_grad:
            super().zero_grad(all(choices))
            return
        for group in self.param_groups:
            for param in group["params"]:
                if all(choices):
                    param.decoupled_grad = None
                elif getattr(param, "decoupled_grad", None) is not None:
                    param.decoupled_grad.zero_()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, which however would round all state to the parameters' dtype."""
        states: dict[Any, Any] = {}

        def withhold(_: object, given: dict[str, Any]) -> dict[str, Any]:
            saved = given["param_groups"]
            sizes = [[len(group["params"]) for group in g] for g in (saved, self.param_groups)]
            if sizes[0] != sizes[1]:
                raise ValueError(f"the saved groups have {sizes[0]} parameters, not {sizes[1]}")
            groups = []
            for mine, theirs in zip(self.param_groups, saved, strict=True):
                group = self.defaults | theirs | {"params": mine["params"]}
                self._prepare_group(group)
                groups.append(group | {"params": theirs["params"]})
                for param, number in zip(mine["params"], theirs["params"], strict=True):
                    states[param] = {
                        name: self._converted(param, name, value)
                        for name, value in given["state"].get(number, {}).items()
                        if value is not None
                    }
            return {"state": {}, "param_groups": groups}

        def restore(_: object) -> None:
            self.state.update({param: state for param, state in states.items() if state})

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(restore, True),
        ):
            super().load_state_dict(state_dict)

    def _state_dtype(self, param: _Tensor, name: str) -> torch.dtype:
        dtypes = self._state_dtypes(param)
        if name not in dtypes:
            raise ValueError(f"this optimizer's state is {', '.join(dtypes)}; got {name!r}")
        return dtypes[name]

    def _converted(self, param: _Tensor, name: str, value: _Tensor) -> _Tensor:
        dtype = self._state_dtype(param, name)
        check_dense(name, value)
        check_dtype(name, value, FLOAT_DTYPES if dtype.is_floating_point else (dtype,))
        if value.shape != param.shape:
            raise ValueError(
                f"{name} must have shape {tuple(param.shape)}, got {tuple(value.shape)}"
            )
        return torch.empty_like(param, dtype=dtype).copy_(value.detach())

    def _gather(self) -> list[tuple[Group, list[_Tensor], list[_Tensor]]]:
        """Each group's parameters with a gradient, and those. All are checked before any update."""
        source = "decoupled_grad" if self.use_decoupled_grad else "grad"
        works = []
        for number, group in enumerate(self.param_groups):
            params, grads = [], []
            for place, param in enumerate(group["params"]):
                if (grad := getattr(param, source, None)) is None:
                    continue
                if self.use_decoupled_grad or grad.is_sparse or not self.state.get(param):
                    name = f"the {source} of parameter {place} of group {number}"
                    check_dense(name, grad)
                    check_dtype(name, grad, FLOAT_DTYPES)
                    check_device(name, grad, group["params"][0].device)
                    if grad.shape != param.shape:
                        raise ValueError(
                            f"{name} must have shape {tuple(param.shape)}, got {tuple(grad.shape)}"
                        )
                params.append(param)
                grads.append(grad)
            if shards.any_in(params):
                grads = list(map(shards.placed_like, grads, params))
            works.append((group, params, grads))
        return works

    def _column(self, params: Sequence[_Tensor], name: str) -> Sequence[_Tensor]:
        return shards.local([self.state[param][name] for param in params])
