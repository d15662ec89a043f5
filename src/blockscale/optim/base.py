"""What every optimizer here shares: the course of a step, and state that is made when needed."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from ..checks import check_dense, check_device, check_dtype, check_flag, check_scalar
from ..formats import FLOAT_DTYPES
from . import saved, shards
from .saved import MASTER, STEP

Group = dict[str, Any]
#: A list for each key of the state, and for "params" and "grads".
Columns = dict[str, Sequence[Any]]


class _Work(NamedTuple):
    group: Group
    columns: Columns
    scalars: dict[str, Any]
    #: The gradients, still as DTensors where they are.
    grads: list[torch.Tensor]
    #: The parameters, if `columns` has only their local shards.
    wrappers: list[torch.Tensor]


def check_range(name: str, value: Any, below: float = math.inf) -> None:
    """As the kernels see it, in fp32. A value on a GPU is not read."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
        if not value.is_cpu:
            return
    if not 0 <= array("f", [value])[0] < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be at least 0 and {limit} in fp32, got {value}")


def _new_flag(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int32, device=device)


def _reciprocal(value: float | torch.Tensor) -> float | torch.Tensor:
    """`1 / tensor` would launch two kernels."""
    return value.reciprocal() if isinstance(value, torch.Tensor) else 1 / value


def _check_param(name: str, param: torch.Tensor, device: torch.device) -> None:
    for label, tensor in ((name, param), (f"the gradient of {name}", param.grad)):
        if tensor is not None:
            check_dense(label, tensor)
            check_dtype(label, tensor, FLOAT_DTYPES)
            check_device(label, tensor, device)


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its state and scalars, and calls its update.

    Attributes:
        max_grad_norm: the limit of the norm of all groups' gradients together, or `None`.
        grad_norm: that norm in the last step, unscaled and before clipping, if there is a limit.
        overflowed: an int32 on the device, 1 if the last step was skipped and 0 if not.
    """

    _step_supports_amp_scaling = True

    def __init__(
        self, params: ParamsT, defaults: Group, max_grad_norm: float | torch.Tensor | None
    ) -> None:
        super().__init__(params, defaults)
        self.max_grad_norm = max_grad_norm
        self._check_limit()
        self.grad_norm: torch.Tensor | None = None
        self.overflowed = _new_flag(self._device())

    def _state_keys(self, group: Group) -> Sequence[str]:
        """But for the master."""
        raise NotImplementedError

    def _scalars(self, group: Group) -> dict[str, Any]:
        """The arguments of the update that are numbers or tensors."""
        raise NotImplementedError

    def _update(self, group: Group, columns: Columns, arguments: dict[str, Any]) -> None:
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        for name, value in self._scalars(group).items():
            check_range(name, value, 1 if name.startswith("beta") else math.inf)
        if group["differentiable"]:
            raise ValueError("differentiable=True is not supported: autograd cannot see a kernel")
        if group["moment_dtype"] not in (torch.float32, torch.bfloat16):
            raise TypeError(
                f"moment_dtype must be torch.float32 or torch.bfloat16, got {group['moment_dtype']}"
            )

    def _check_limit(self) -> None:
        if not isinstance(self.max_grad_norm, torch.Tensor) and self.max_grad_norm != math.inf:
            check_range("max_grad_norm", self.max_grad_norm or 0)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # else torch's own error follows
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        group, seen = self.param_groups[-1], set()
        for param in group["params"]:
            if param in seen:
                name = self._name(group, param)
                self.param_groups.pop()
                raise ValueError(f"{name} is listed twice; give a tied weight once")
            seen.add(param)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("max_grad_norm", "grad_norm", "overflowed")}
        return super().__getstate__() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but masters and moments keep their own dtypes. Takes torch's state too."""
        states: dict[Any, Any] = {}

        def withhold(_: object, given: dict[str, Any]) -> dict[str, Any]:
            groups = saved.merge_groups(self.param_groups, given["param_groups"])
            states.update(saved.restore_states(self.param_groups, groups, given["state"]))
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def init_state(self) -> None:
        """Make the state of every parameter that requires a gradient, as a first step would.

        A CUDA graph cannot make it, since each replay would then begin anew.
        """
        for group in self.param_groups:
            self._fill_state(group, [param for param in group["params"] if param.requires_grad])

    @_disable_dynamo
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grad_scale: float | torch.Tensor | None = None,
    ) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss.

        Gradients are divided by `grad_scale` and clipped on the way, and stay as they are. With
        either, or under `GradScaler`, one that is not finite skips the step and its count.
        """
        loss = evaluate(closure)
        with torch.no_grad():
            self._step(grad_scale)
        return loss

    def _step(self, grad_scale: Any) -> None:
        device = self._device()
        found_inf, amp_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if isinstance(found_inf, int):  # GradScaler's sum over no gradients
            found_inf = None
        if found_inf is not None:
            check_flag("found_inf", found_inf, device)
        if isinstance(grad_scale, torch.Tensor):
            check_scalar("grad_scale", grad_scale, (torch.float32,), device)
        elif grad_scale is not None and not 0 < grad_scale < math.inf:
            raise ValueError(f"grad_scale must be positive and finite, got {grad_scale}")
        self._check_limit()
        limit = self._on_device("max_grad_norm", self.max_grad_norm, device)
        works = [work for group in self.param_groups if (work := self._gather(group, device))]

        if self.overflowed.device != device:  # the model has moved
            self.overflowed = _new_flag(device)
        if found_inf is None:
            self.overflowed.zero_()
        else:
            self.overflowed.copy_(found_inf.reshape(()) != 0)
        # GradScaler has looked for overflows itself.
        must_look = limit is not None or grad_scale is not None
        if amp_scale is not None:
            grad_scale = amp_scale if grad_scale is None else amp_scale * grad_scale
        shared = {"grad_scale": grad_scale}
        if must_look or found_inf is not None:
            shared["skip"] = self.overflowed
        self.grad_norm = None
        if must_look:
            grads = [grad for work in works for grad in work.grads]
            factor = None if grad_scale is None else _reciprocal(grad_scale)
            total = shards.norm(grads, math.inf if limit is None else 2, factor, self.overflowed)
            if limit is not None:
                self.grad_norm = total
                shared |= {"grad_norm": total, "max_grad_norm": limit}
        for group, columns, scalars, _, wrappers in works:
            try:
                self._update(group, columns, scalars | shared | {"masters": columns.get(MASTER)})
            except (TypeError, ValueError) as error:
                first = self._name(group, (wrappers or columns["params"])[0])
                raise type(error)(f"{error} (among those with a gradient, 0 is {first})") from None
            if wrappers:
                torch.autograd.graph.increment_version(wrappers)

    def _device(self) -> torch.device:
        first = (group["params"][0].device for group in self.param_groups if group["params"])
        return next(first, torch.device("cpu"))

    def _name_at(self, group: Group, place: int) -> str:
        if "param_names" in group:
            return f"parameter {group['param_names'][place]}"
        number = next(i for i, other in enumerate(self.param_groups) if other is group)
        return f"parameter {place} of group {number}"

    def _name(self, group: Group, param: torch.Tensor) -> str:
        return self._name_at(group, [*map(id, group["params"])].index(id(param)))

    @staticmethod
    def _on_device(name: str, value: Any, device: torch.device) -> Any:
        """torch's optimizers take a tensor of any dtype, and one on the CPU for any device."""
        if type(value) is float or not isinstance(value, torch.Tensor):
            return value if value is None else float(value)
        if value.is_cpu and device.type != "cpu" and not is_capturing(device):
            return float(value)
        value = value.float()
        check_scalar(name, value, (torch.float32,), device)
        return value

    def _gather(self, group: Group, device: torch.device) -> _Work | None:
        """Bad dtypes, devices, layouts and scalars are refused before any group is updated."""
        params = group["params"]
        grads = [param.grad for param in params]
        try:
            layouts = {grad.layout for grad in grads}
        except AttributeError:
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
            grads = [grad for grad in grads if grad is not None]
            layouts = {grad.layout for grad in grads}
        if not params:
            return None
        if params[0].device != device or layouts != {torch.strided}:
            self._check_params(group, params)
        scalars = {k: self._on_device(k, v, device) for k, v in self._scalars(group).items()}
        try:
            columns = self._read_state(group, params)
        except (KeyError, TypeError):  # a key, or all of a parameter's state, is missing
            self._fill_state(group, params)
            columns = self._read_state(group, params)
        columns |= {"params": params, "grads": grads}
        wrappers = params if shards.any_in(params) else []
        if wrappers:
            grads = columns["grads"] = list(map(shards.placed_like, grads, params))
            columns = {key: shards.local(column) for key, column in columns.items()}
        return _Work(group, columns, scalars, grads, wrappers)

    def _read_state(self, group: Group, params: list[torch.Tensor]) -> Columns:
        keys, has_masters = self._state_keys(group), saved.has_masters(group)
        if not keys:  # so no first step has checked these
            if {(p.dtype in FLOAT_DTYPES, p.device) for p in params} != {(True, self._device())}:
                self._check_params(group, params)
            if not has_masters:
                return {}
        states: list[Any] = [*map(self.state.get, params)]
        columns: Columns = {key: [*map(operator.itemgetter(key), states)] for key in keys}
        if has_masters:
            columns[MASTER] = [
                None if param.dtype is torch.float32 else state[MASTER]
                for param, state in zip(params, states, strict=True)
            ]
        return columns

    def _check_params(self, group: Group, params: list[torch.Tensor]) -> None:
        device, chosen = self._device(), set(map(id, params))
        for place, param in enumerate(group["params"]):
            if id(param) in chosen:
                _check_param(self._name_at(group, place), param, device)

    def _fill_state(self, group: Group, params: list[torch.Tensor]) -> None:
        self._check_params(group, params)
        for param in params:
            state = self.state.get(param, {})
            missing = [key for key in self._state_keys(group) if key not in state]
            if saved.has_masters(group) and param.dtype != torch.float32 and MASTER not in state:
                missing.append(MASTER)
            if missing and is_capturing(param.device):
                raise RuntimeError(
                    f"{self._name(group, param)} has no optimizer state yet, and a CUDA graph "
                    "would reset it on every replay; take a step or call init_state() first"
                )
            # Momentum that came without a count, as torch's SGD saves it, is past its first step.
            earlier_steps = float("momentum_buffer" in state)
            for key in missing:
                if key == STEP:
                    value = torch.full((), earlier_steps, dtype=torch.float32, device=param.device)
                elif key == MASTER:
                    value = saved.new_master(group, param)
                else:
                    value = torch.zeros_like(param, dtype=group["moment_dtype"])
                self.state[param][key] = value
