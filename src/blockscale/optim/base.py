"""What every optimizer here shares: the course of a step, and state that is made when needed."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT

from ..checks import check_dense, check_device, check_dtype, check_flag, check_scalar
from ..distributed import shards
from ..formats import FLOAT_DTYPES
from ..ops.planning.plans import is_capturing
from ..torch_private import disable_dynamo
from . import masters, options
from .masters import MASTER
from .options import Group
from .saved import MOMENTS, STEP, State, restore
from .stepping import NewState, WholeStepOptimizer, check_range, evaluate, on_device

#: A list for each key of the state, and for "params" and "grads".
Columns = dict[str, Sequence[Any]]


class _Work(NamedTuple):
    """What a step takes from one group."""

    #: As `options.complete` gives it.
    group: Group
    columns: Columns
    scalars: dict[str, Any]
    #: The gradients, still as DTensors where they are.
    grads: list[torch.Tensor]
    #: The parameters, if `columns` has only their local shards.
    dtensors: list[torch.Tensor]


def _new_flag(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int32, device=device)


def _new_count(param: torch.Tensor, state: State) -> torch.Tensor:
    """Momentum that came without a count, as torch's SGD saves it, is past its first step."""
    earlier_steps = float("momentum_buffer" in state)
    return torch.full((), earlier_steps, dtype=torch.float32, device=param.device)


def _reciprocal(value: float | torch.Tensor) -> float | torch.Tensor:
    """`1 / tensor` would launch two kernels."""
    return value.reciprocal() if isinstance(value, torch.Tensor) else 1 / value


def _check_param(name: str, param: torch.Tensor, device: torch.device) -> None:
    for label, tensor in ((name, param), (f"the gradient of {name}", param.grad)):
        if tensor is not None:
            check_dense(label, tensor)
            check_dtype(label, tensor, FLOAT_DTYPES)
            check_device(label, tensor, device)


class FusedOptimizer(WholeStepOptimizer):
    """A subclass names its state and scalars, and calls its update. The groups that it is given
    have every option. `Adam` describes the public attributes."""

    _step_supports_amp_scaling = True
    #: The `options.state_form` of each group when its state was last converted.
    _forms: Sequence[tuple[Any, ...]] = ()

    def __init__(
        self, params: ParamsT, defaults: Group, max_grad_norm: float | torch.Tensor | None
    ) -> None:
        super().__init__(params, defaults)
        self.max_grad_norm = max_grad_norm
        self._check_limit()
        self.grad_norm: torch.Tensor | None = None
        self.overflowed = _new_flag(self._step_device())

    def _state_keys(self, group: Group) -> Sequence[str]:
        """The keys of a parameter's state, apart from its master."""
        raise NotImplementedError

    def _scalars(self, group: Group) -> dict[str, Any]:
        """The arguments of the update that are numbers or tensors."""
        raise NotImplementedError

    def _rounds_moments(self, group: Group) -> bool:
        """Whether there are bf16 moments. Rounded to nearest, they would lose small changes."""
        return group["moment_dtype"] is torch.bfloat16

    def _update(self, group: Group, columns: Columns, arguments: dict[str, Any]) -> None:
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        for name, value in self._scalars(group).items():
            check_range(name, value, 1 if name.startswith("beta") else math.inf)
        options.check(group)

    def _check_limit(self) -> None:
        if not isinstance(self.max_grad_norm, torch.Tensor) and self.max_grad_norm != math.inf:
            check_range("max_grad_norm", self.max_grad_norm or 0)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # else torch's own error follows
            self._check_group(options.complete(param_group, self.defaults))
        super().add_param_group(param_group)
        group, seen = self.param_groups[-1], set()
        for param in group["params"]:
            if param in seen:
                name = self._name(group, param)
                self.param_groups.pop()
                raise ValueError(f"{name} is listed twice; give a tied weight once")
            seen.add(param)
        options.trim(group, self.defaults)

    def _complete_groups(self) -> list[Group]:
        return [options.complete(group, self.defaults) for group in self.param_groups]

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("max_grad_norm", "grad_norm", "overflowed")}
        return super().__getstate__() | kept

    def state_dict(self) -> dict[str, Any]:
        """torch's keys, and "master_param" for a master or a remainder. It loads into torch's
        optimizer, and holds only tensors and plain values, as a distributed checkpoint must."""
        self._convert_state(self._complete_groups())
        state_dict = super().state_dict()
        for group in state_dict["param_groups"]:
            if "moment_dtype" in group:
                group["moment_dtype"] = str(group["moment_dtype"]).removeprefix("torch.")
        return state_dict

    def _load_group(self, current: Group, saved: Group) -> Group:
        group = options.merge(current, saved, self.defaults)
        options.check(options.complete(group, self.defaults))
        self._forms = ()
        return group

    def _load_state(
        self, group: Group, saved: Group, param: torch.Tensor, number: object, state: State
    ) -> State:
        group = options.complete(group, self.defaults)
        if state and STEP in saved:  # Transformer Engine counts the steps of a group
            state = {STEP: saved[STEP]} | state
        state = restore(group, saved, param, number, state)
        if "momentum_buffer" in state and STEP in self._state_keys(group):
            state.setdefault(STEP, _new_count(param, state))
        return state

    @torch.no_grad()
    def init_state(self) -> None:
        """Make the state of every parameter that requires a gradient, as a first step would.

        A CUDA graph cannot make it, since each replay would then begin anew.
        """
        groups = self._complete_groups()
        self._convert_state(groups)
        for group in groups:
            for place, param in enumerate(group["params"]):
                if param.requires_grad:
                    _check_param(self._name_at(group, place), param, param.device)
                    self._fill_state(group, param, [])

    @disable_dynamo
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grad_scale: float | torch.Tensor | None = None,
    ) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss.

        Gradients are divided by `grad_scale` and clipped on the way, and stay as they are. With
        either, or under `GradScaler`, one that is not finite skips the step and its count.
        `GradScaler.step` leaves them divided by its own scale, as with torch's optimizers.
        """
        loss = evaluate(closure)
        device, groups = self._step_device(), self._complete_groups()
        with torch.no_grad():
            for group in groups:  # they may have been edited
                options.check(group)
            self._convert_state(groups)
            with self._whole_step(device) as made:
                works = [work for group in groups if (work := self._gather(group, device, made))]
                shared = self._measure(works, grad_scale, device)
                for work in works:
                    self._submit(work, shared)
                self._unscale_gradients(getattr(self, "grad_scale", None))  # GradScaler's
        for work in works:
            if work.dtensors:
                torch.autograd.graph.increment_version(work.dtensors)
        return loss

    def _measure(self, works: list[_Work], grad_scale: Any, device: torch.device) -> dict[str, Any]:
        """Look for overflows and take the norm. Gives the arguments that all groups share."""
        found_inf, amp_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if isinstance(found_inf, int):  # GradScaler's sum over no gradients
            found_inf = None
        if not works and isinstance(grad_scale, torch.Tensor):  # no gradient names the device
            device = grad_scale.device
        if found_inf is not None:
            check_flag("found_inf", found_inf, device)
        if isinstance(grad_scale, torch.Tensor):
            check_scalar("grad_scale", grad_scale, (torch.float32,), device)
        elif grad_scale is not None and not 0 < grad_scale < math.inf:
            raise ValueError(f"grad_scale must be positive and finite, got {grad_scale}")
        self._check_limit()
        limit = self.max_grad_norm
        if works:
            limit = on_device("max_grad_norm", limit, device)

        if self.overflowed.device != device:  # the model has moved
            self.overflowed = _new_flag(device)
        if found_inf is None:
            self.overflowed.zero_()
        else:
            self.overflowed.copy_(found_inf.reshape(()) != 0)
        # The norm shows overflows too. GradScaler has already looked under its own scale.
        needs_norm = limit is not None or grad_scale is not None
        if amp_scale is not None:
            grad_scale = amp_scale if grad_scale is None else amp_scale * grad_scale
        shared = {"grad_scale": grad_scale}
        if needs_norm or found_inf is not None:
            shared["skip"] = self.overflowed
        self.grad_norm = None
        if needs_norm:
            grads = [grad for work in works for grad in work.grads]
            factor = None if grad_scale is None else _reciprocal(grad_scale)
            total = shards.norm(grads, math.inf if limit is None else 2, factor, self.overflowed)
            if limit is not None:
                self.grad_norm = total
                shared |= {"grad_norm": total, "max_grad_norm": limit}
        return shared

    def _submit(self, work: _Work, shared: dict[str, Any]) -> None:
        group, columns = work.group, work.columns
        storage = {
            "masters": columns.get(MASTER),
            "follow_params": True,
            "stochastic_moments": self._rounds_moments(group),
            "stochastic_params": group["stochastic_rounding"],
        }
        try:
            self._update(group, columns, work.scalars | shared | storage)
        except (TypeError, ValueError) as error:
            first = self._name(group, (work.dtensors or columns["params"])[0])
            raise type(error)(f"{error} (among those with a gradient, 0 is {first})") from None

    def _name_at(self, group: Group, place: int) -> str:
        if "param_names" in group:
            return f"parameter {group['param_names'][place]}"
        number = [id(other["params"]) for other in self.param_groups].index(id(group["params"]))
        return f"parameter {place} of group {number}"

    def _name(self, group: Group, param: torch.Tensor) -> str:
        return self._name_at(group, [*map(id, group["params"])].index(id(param)))

    def _gather(self, group: Group, device: torch.device, made: NewState) -> _Work | None:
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
            self._check_params(group, params, device)
        if group["stochastic_rounding"]:
            self._check_no_fp16(group, params)
        scalars = {k: on_device(k, v, device) for k, v in self._scalars(group).items()}
        try:
            columns = self._read_state(group, params, device)
        except (KeyError, TypeError):  # a key, or all of a parameter's state, is missing
            self._check_params(group, params, device)
            for param in params:
                self._fill_state(group, param, made)
            columns = self._read_state(group, params, device)
        columns |= {"params": params, "grads": grads}
        dtensors = params if shards.any_in(params) else []
        if dtensors:
            grads = columns["grads"] = list(map(shards.placed_like, grads, params))
            columns = {key: shards.local(column) for key, column in columns.items()}
        return _Work(group, columns, scalars, grads, dtensors)

    def _read_state(
        self, group: Group, params: list[torch.Tensor], device: torch.device
    ) -> Columns:
        keys, has_masters = self._state_keys(group), options.has_masters(group)
        if not keys:  # so no first step has checked these
            if {(p.dtype in FLOAT_DTYPES, p.device) for p in params} != {(True, device)}:
                self._check_params(group, params, device)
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

    def _check_params(self, group: Group, params: list[torch.Tensor], device: torch.device) -> None:
        chosen = set(map(id, params))
        for place, param in enumerate(group["params"]):
            if id(param) in chosen:
                _check_param(self._name_at(group, place), param, device)

    def _check_no_fp16(self, group: Group, params: list[torch.Tensor]) -> None:
        for param in params:
            if param.dtype is torch.float16:
                raise TypeError(
                    f"stochastic_rounding is for bf16 parameters, and {self._name(group, param)} "
                    "is fp16; put it in a group with master_weights=True instead"
                )

    def _fill_state(self, group: Group, param: torch.Tensor, made: NewState) -> None:
        state = self.state.get(param, {})
        missing = [key for key in self._state_keys(group) if key not in state]
        if options.has_masters(group) and param.dtype != torch.float32 and MASTER not in state:
            missing.append(MASTER)
        if missing and is_capturing(param.device):
            raise RuntimeError(
                f"{self._name(group, param)} has no optimizer state yet, and a CUDA graph "
                "would reset it on every replay; take a step or call init_state() first"
            )
        count = _new_count(param, state) if STEP in missing else None
        for key in missing:
            if key == STEP:
                value = count
            elif key == MASTER:
                value = masters.new(param, options.master_dtype(group, param))
            else:
                value = torch.zeros_like(param, dtype=group["moment_dtype"])
            self._add_state(param, key, value, made)

    def _convert_state(self, groups: list[Group]) -> None:
        """Give the state the dtypes that its group asks for, after a load or a change of option."""
        forms = list(map(options.state_form, groups))
        if forms == self._forms:
            return
        for group in groups:
            options.check(group)
            for param in group["params"]:
                state = self.state.get(param, {})
                dtypes: dict[str, Any] = dict.fromkeys(MOMENTS, group["moment_dtype"])
                if options.has_masters(group):
                    dtypes[MASTER] = options.master_dtype(group, param)
                for key, dtype in dtypes.items():
                    if key not in state or state[key].dtype == dtype:
                        continue
                    if is_capturing(param.device):
                        raise RuntimeError(
                            f"the {key} of {self._name(group, param)} must change its dtype, which "
                            "a CUDA graph would do on every replay; call init_state() first"
                        )
                    if key == MASTER:
                        state[key] = masters.convert(param, state[key], dtype)
                    else:
                        state[key] = state[key].to(dtype)
        self._forms = forms
