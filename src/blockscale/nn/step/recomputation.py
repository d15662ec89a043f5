"""Lets a forward that activation checkpointing runs again see the state that its first run saw.

A checkpointed region has one object that lives from its first run to its last recomputation: the
autograd node of a reentrant checkpoint or of a compiled graph, or the frame behind the saved-tensor
hooks of a non-reentrant one. The first run leaves a copy of the state with that object.
"""

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from ... import torch_private
from ...ops.planning import plans

#: For each region, the copies by the address of their owner.
_copies: weakref.WeakKeyDictionary[Any, dict[int, torch.Tensor]] = weakref.WeakKeyDictionary()
#: For each non-reentrant checkpoint, the groups of modules that had hooks in its first run.
_hooked: weakref.WeakKeyDictionary[Any, set[tuple[int, ...]]] = weakref.WeakKeyDictionary()


def is_hooked(*modules: torch.nn.Module) -> bool:
    """Whether any has a hook, or had one when this forward first ran: both runs must save the
    same tensors, and a hook that records activations is often removed before backward."""
    has_hooks = torch_private.has_hooks(*modules)
    if torch.compiler.is_compiling():
        return has_hooks
    if has_hooks:
        for frame in torch_private.checkpoint_frames():
            _hooked.setdefault(frame, set()).add(tuple(map(id, modules)))
        return True
    if torch_private.current_graph_task() < 0 or not _hooked:
        return False
    group = tuple(map(id, modules))
    return any(group in _hooked.get(frame, ()) for frame in torch_private.checkpoint_frames())


def as_in_first_run(state: torch.Tensor, owner: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """`state`, or a copy of what it held when this forward first ran. `owner` tells whose it is.

    It is zeros for a forward that no backward will follow, which would never update the state.
    """
    if plans.is_eager(state):
        return _as_in_first_run(state, owner, requires_grad, torch.is_grad_enabled())
    copy: torch.Tensor = _as_in_first_run_op(state, owner, requires_grad, torch.is_grad_enabled())
    return copy


def _as_in_first_run(
    state: torch.Tensor, owner: torch.Tensor, requires_grad: bool, has_grad_mode: bool
) -> torch.Tensor:
    functions: list[Any] = [*_running_functions()]
    # A reentrant checkpoint's first run is without gradients, and its second has the backward.
    trains = requires_grad if has_grad_mode else any(any(f.needs_input_grad) for f in functions)
    regions = _regions(functions)
    if not regions:
        return state if trains else torch.zeros_like(state)
    address, kept = owner.data_ptr(), [_copies.setdefault(region, {}) for region in regions]
    copy = next((copies[address] for copies in kept if address in copies), None)
    if copy is None:
        copy = state.clone() if trains else torch.zeros_like(state)
    for copies in kept:  # a recomputation may be the first run of regions nested in it
        copies.setdefault(address, copy)
    return copy


def current_regions() -> list[Any]:
    """The object of each region that this call may be a first run or a recomputation of."""
    return _regions([*_running_functions()])


def _regions(functions: list[Any]) -> list[Any]:
    regions = [*functions, *torch_private.checkpoint_frames()]
    if isinstance(node := torch_private.current_autograd_node(), FunctionCtx):
        regions.append(node)
    return regions


def _running_functions() -> Iterator[FunctionCtx]:
    """The nodes of the `autograd.Function`s whose forward this call is in."""
    # They turn forward-mode gradients off, which saves every other call the walk up the stack.
    if torch_private.is_forward_grad_enabled() or torch.is_inference_mode_enabled():
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if frame.f_globals.get("__name__") == torch_private.CUDA_GRAPH_MODULE:
            return  # it refuses to record a graph that leaves a tensor behind
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, FunctionCtx):
                yield first
        frame = frame.f_back


@torch.library.custom_op("blockscale::as_in_first_run", mutates_args=())
def _as_in_first_run_op(
    state: torch.Tensor, owner: torch.Tensor, requires_grad: bool, has_grad_mode: bool
) -> torch.Tensor:
    return _as_in_first_run(state, owner, requires_grad, has_grad_mode).clone()


_as_in_first_run_op.register_fake(lambda state, *flags: torch.empty_like(state))
