"""What `blockscale.optim` and Transformer Engine's optimizers share: a step that is taken whole or
not at all, and a load that a captured step survives."""

import math
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import multi_tensor
from ..checks import check_scalar
from ..distributed import shards
from ..ops.multi_tensor.calls import all_or_nothing
from ..ops.planning.plans import is_capturing
from . import masters
from .masters import MASTER
from .options import Group
from .saved import State

#: The parameters and keys of the state that a step has made.
NewState = list[tuple[torch.Tensor, str]]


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


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def on_device(name: str, value: Any, device: torch.device) -> Any:
    """torch's optimizers take a tensor of any dtype, and one on the CPU for any device."""
    if type(value) is float or not isinstance(value, torch.Tensor):
        return value if value is None else float(value)
    if value.is_cpu and device.type != "cpu" and not is_capturing(device):
        return float(value)
    value = value.float()
    check_scalar(name, value, (torch.float32,), device)
    return value


class WholeStepOptimizer(torch.optim.Optimizer):
    #: Whether a CUDA graph has the addresses of the state and of the groups' tensors.
    _is_captured = False

    def _load_group(self, current: Group, saved: Group) -> Group:
        """The group from now on, still with the saved `params`."""
        raise NotImplementedError

    def _load_state(
        self, group: Group, saved: Group, param: torch.Tensor, number: object, state: State
    ) -> State:
        """A copy of the saved `state` of `param`, which the checkpoint calls `number`."""
        raise NotImplementedError

    def _step_device(self) -> torch.device:
        """That of the first parameter with a gradient, or else of the first that may get one."""
        tests: tuple[Callable[[torch.Tensor], object], ...] = (
            lambda param: self._gradient(param) is not None,
            lambda param: param.requires_grad,
            lambda param: True,
        )
        for passes in tests:
            for group in self.param_groups:
                params: list[torch.Tensor] = group["params"]
                for param in filter(passes, params):
                    return param.device
        return torch.device("cpu")

    def _gradient(self, param: torch.Tensor) -> torch.Tensor | None:
        return param.grad

    @contextmanager
    def _whole_step(self, device: torch.device) -> Iterator[NewState]:
        """Updates in the block run when it ends. If it raises, the state listed here goes too."""
        made: NewState = []
        with all_or_nothing():
            try:
                yield made
            except BaseException:
                for param, key in made:
                    del self.state[param][key]
                    if not self.state[param]:
                        del self.state[param]
                raise
        self._is_captured = self._is_captured or is_capturing(device)

    def _unscale_gradients(self, scale: torch.Tensor | None) -> None:
        """`GradScaler.step` leaves them unscaled. This follows the updates, which divide in fp32,
        since a small fp16 gradient would underflow."""
        if scale is not None:
            params = (param for group in self.param_groups for param in group["params"])
            grads = [grad for param in params if (grad := param.grad) is not None]
            multi_tensor.scale(shards.local(grads), scale.reciprocal())

    def _add_state(self, param: torch.Tensor, key: str, value: Any, made: NewState) -> None:
        self.state[param][key] = value
        made.append((param, key))

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Among several processes remainders are int32: collectives refuse int16."""
        state_dict = super().state_dict()
        distributed = torch.distributed
        has_group = distributed.is_available() and distributed.is_initialized()
        if has_group and distributed.get_world_size() > 1:
            states = state_dict["state"].items()
            state_dict["state"] = {k: _recast(v, torch.int16, torch.int32) for k, v in states}
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but moments and masters are not rounded to the parameters' dtype. It does
        not restore the parameters, so load the model too."""
        old_groups, old_states = self.param_groups, self.state
        states: dict[Any, Any] = {}

        def withhold(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
            saved = loaded["param_groups"]
            sizes = [[len(group["params"]) for group in groups] for groups in (saved, old_groups)]
            if sizes[0] != sizes[1]:
                raise ValueError(f"the saved groups have {sizes[0]} parameters, not {sizes[1]}")
            groups = list(map(self._load_group, old_groups, saved))
            states.update(loaded["state"])  # what belongs to no parameter stays
            for old, theirs, group in zip(old_groups, saved, groups, strict=True):
                for param, number in zip(old["params"], theirs["params"], strict=True):
                    state = _recast(states.pop(number, {}), torch.int32, torch.int16)
                    if state := self._load_state(group, theirs, param, number, state):
                        states[param] = state
            return {"state": {}, "param_groups": groups}

        def restore(_: object) -> None:
            self.state.update(states)
            if self._is_captured:
                self._move_into(old_groups, old_states)

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(restore, True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def _move_into(self, old_groups: list[Group], old_states: dict[Any, Any]) -> None:
        """Put what was loaded into the tensors that the graph reads and writes."""
        for group, old_group in zip(self.param_groups, old_groups, strict=True):
            for key in group.keys() & old_group.keys():
                group[key] = _refilled(old_group[key], group[key])
            for param in group["params"]:
                for key, old in old_states.get(param, {}).items():
                    loaded = self.state[param].get(key)
                    if loaded is None:
                        loaded = masters.new(param, old.dtype) if key == MASTER else 0
                    elif key == MASTER and loaded.dtype != old.dtype:
                        loaded = masters.convert(param, loaded, old.dtype)
                    self.state[param][key] = _refilled(old, loaded)


def _recast(state: Any, old: torch.dtype, new: torch.dtype) -> Any:
    """`state`, or a copy if its master has the `old` dtype."""
    master: Any = state.get(MASTER) if isinstance(state, dict) else None
    return state | {MASTER: master.to(new)} if getattr(master, "dtype", None) == old else state


def _refilled(old: Any, new: Any) -> Any:
    """`new`, in the tensors of `old` where that has any."""
    if isinstance(old, torch.Tensor):
        return old.copy_(new) if isinstance(new, torch.Tensor) else old.fill_(new)
    if isinstance(old, tuple) and isinstance(new, (tuple, list)) and len(old) == len(new):
        return tuple(map(_refilled, old, new))
    return new
