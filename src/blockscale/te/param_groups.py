"""What `FusedAdam` and `FusedSGD` share: their groups, gradients and saved state."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..checks import check_dense, check_device, check_dtype
from ..distributed import shards
from ..formats import FLOAT_DTYPES
from ..ops.planning.plans import is_capturing
from ..optim.options import Group
from ..optim.saved import State, copy_like
from ..optim.stepping import WholeStepOptimizer, check_range
from .views import QuantizedView


class Work(NamedTuple):
    """The parameters of a group that have a gradient, and their gradients."""

    group: Group
    params: list[Tensor]
    grads: list[Tensor]


def check_not_capturing(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "a CUDA graph would reset new optimizer state on every replay; take a step first"
        )


def _check_shape(name: str, value: Tensor, param: Tensor) -> None:
    if value.shape != param.shape:
        raise ValueError(f"{name} must have shape {tuple(param.shape)}, got {tuple(value.shape)}")


class FusedOptimizer(WholeStepOptimizer):
    use_decoupled_grad = False

    def __init__(self, params: ParamsT, defaults: Group, set_grad_none: bool | None) -> None:
        if set_grad_none is not None:
            message = "set_grad_none is deprecated; pass set_to_none to zero_grad"
            warnings.warn(message, DeprecationWarning, stacklevel=3)
        self.set_grad_none = set_grad_none
        # torch's optimizer would copy and pickle none of the attributes that are set so far.
        self._options = (*vars(self), "_options")
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._options}

    def _state_dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        raise NotImplementedError

    def _prepare_group(self, group: Group) -> None:
        """Check a new or loaded group's options, and bring them into the form that a step takes."""
        for name in ("lr", "eps", "weight_decay", "momentum", "dampening"):
            check_range(name, group.get(name, 0))
        for beta in group.get("betas", ()):
            check_range("betas", beta, 1)
        self._check_options(group)

    def _check_options(self, group: Group) -> None:
        """Refuse the options that a step would ignore."""
        for name in ("amsgrad", "maximize", "differentiable", "max_grad_norm"):
            if group.get(name):
                raise NotImplementedError(f"{name}={group[name]} is not supported")
        for name in self._options:
            if name in group and group[name] != getattr(self, name):
                raise NotImplementedError(
                    f"{name}={group[name]} for one group is not supported; the optimizer has "
                    f"{getattr(self, name)}"
                )

    def _admit_quantized(self) -> None:
        raise NotImplementedError(
            "quantized parameters need FusedAdam with master_weights=True, since a step is "
            "smaller than their rounding"
        )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # so that a refused group is not kept
        if any(isinstance(param, QuantizedView) for param in group["params"]):
            self._admit_quantized()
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

    def _load_group(self, current: Group, saved: Group) -> Group:
        group = self.defaults | saved | {"params": current["params"]}
        for name in ("max_grad_norm", *self._options):  # whoever saved these did not apply them
            group.pop(name, None)
        self._prepare_group(group)
        return group | {"params": saved["params"]}

    def _load_state(
        self, group: Group, saved: Group, param: Tensor, number: object, state: State
    ) -> State:
        return {k: self._converted(param, k, v) for k, v in state.items() if v is not None}

    def _state_dtype(self, param: Tensor, name: str) -> torch.dtype:
        dtypes = self._state_dtypes(param)
        if name not in dtypes:
            raise ValueError(f"this optimizer's state is {', '.join(dtypes)}; got {name!r}")
        return dtypes[name]

    def _converted(self, param: Tensor, name: str, value: Tensor) -> Tensor:
        dtype = self._state_dtype(param, name)
        check_dense(name, value)
        check_dtype(name, value, FLOAT_DTYPES if dtype.is_floating_point else (dtype,))
        _check_shape(name, value, param)
        return copy_like(param, value, dtype)

    def _gradient(self, param: Tensor) -> Tensor | None:
        return getattr(param, "decoupled_grad", None) if self.use_decoupled_grad else param.grad

    def _collect_work(self) -> list[Work]:
        source = "decoupled_grad" if self.use_decoupled_grad else "grad"
        works = []
        for number, group in enumerate(self.param_groups):
            self._check_options(group)
            params: list[Tensor] = []
            grads: list[Tensor] = []
            for place, param in enumerate(group["params"]):
                if (grad := getattr(param, source, None)) is None:
                    continue
                if self.use_decoupled_grad or grad.is_sparse or not self.state.get(param):
                    name = f"the {source} of parameter {place} of group {number}"
                    check_dense(name, grad)
                    check_dtype(name, grad, FLOAT_DTYPES)
                    check_device(name, grad, (params or [param])[0].device)
                    _check_shape(name, grad, param)
                params.append(param)
                grads.append(grad)
            if shards.any_in(params):
                grads = list(map(shards.placed_like, grads, params))
            works.append(Work(group, params, grads))
        return works

    @staticmethod
    def _mark_written(works: list[Work]) -> None:
        """Kernels see only the local shards of DTensors."""
        for work in works:
            if shards.any_in(work.params):
                torch.autograd.graph.increment_version(work.params)

    def _states_of(self, params: Sequence[Tensor], name: str) -> Sequence[Tensor]:
        return shards.local([self.state[param][name] for param in params])
