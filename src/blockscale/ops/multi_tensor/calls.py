"""Runs a multi-tensor job: named lists whose items are read as flat memory, and named scalars."""

from __future__ import annotations

import functools
import numbers
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...checks import check_list_like
from ...jobs import Addresses
from ...jobs.multi_tensor import AdamJob, HistoryJob, MultiTensorJob, NormJob, ScaleJob, SgdJob
from ..planning import list_plans, plans
from . import kernels
from .checks import SINGLES, Lists, check_call, is_written

_JOBS: dict[str, type[MultiTensorJob]] = {
    "scale": ScaleJob,
    "norm": NormJob,
    "adam": AdamJob,
    "sgd": SgdJob,
    "update_scales": HistoryJob,
}
_PLANNERS = {name: f"plan_{name}" for name in _JOBS} | {"update_scales": "plan_histories"}
#: Telling autograd of a write costs a sixth of a tensor's host time, and it never saves an
#: optimizer's state.
_SEEN_BY_AUTOGRAD = ("tensors", "out", "params", "masters", "histories", "scales")
_Tensor = torch.Tensor


class _Call(NamedTuple):
    plan: list_plans.ListPlan
    #: The ranges of the call's tensors whose writes autograd is told of.
    written: list[slice]
    #: Each tensor that the kernel takes a copy of: its place, the copy's strides, and whether it
    #: is written.
    staged: list[tuple[int, tuple[int, ...], bool]]


class _Held(threading.local):
    #: What `all_or_nothing` has yet to launch on this thread, or `None` outside it.
    launches: list[Callable[[], None]] | None = None


_held = _Held()


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """Calls in the block are checked at once, and run when it ends, unless it raises. A norm,
    which the caller needs, is not held back."""
    outer, launches = _held.launches, list[Callable[[], None]]()
    _held.launches = launches
    try:
        yield
    finally:
        _held.launches = outer
    for launch in launches:
        _submit(launch)


def _submit(launch: Callable[[], None]) -> None:
    if _held.launches is None:
        launch()
    else:
        _held.launches.append(launch)


def check_lengths(given: Lists) -> int:
    """The length that all the lists have."""
    (leader, first), *others = given.items()
    if not isinstance(first, list_plans.SEQUENCES):
        raise TypeError(f"{leader} must be a list of tensors, got {type(first).__name__}")
    for name, items in others:
        check_list_like(name, items, leader, first)
    return len(first)


def run(
    operation: str,
    flags: tuple[bool, ...],
    given: Lists,
    scalars: dict[str, Any],
    result: torch.Tensor | None = None,
) -> None:
    """`flags` are the job's own fields. A scalar of `None` is left out, and a master of `None`
    stands for its parameter. `result` is a new tensor."""
    on_device, values = {}, {}
    for name, scalar in scalars.items():
        if type(scalar) is float and name != "found_inf":
            values[name] = scalar
        elif scalar is None:
            continue
        elif isinstance(scalar, _Tensor):
            on_device[name] = scalar
        elif isinstance(scalar, numbers.Real) and name != "found_inf":
            values[name] = float(scalar)
        else:
            allowed = "a tensor" if name == "found_inf" else "a number or a tensor"
            raise TypeError(f"{name} must be {allowed}, got {type(scalar).__name__}")
    count = check_lengths(given)
    if not count:
        return

    tensors, no_master = _flatten(given, on_device)
    if list_plans.is_eager(tensors):
        launch = _prepare(operation, flags, given, on_device, values, result, tensors, no_master)
        return _submit(launch) if result is None else launch()
    check_call(operation, given, on_device)
    groups = given | {name: [scalar] for name, scalar in on_device.items()}
    present = [(name, t) for name, items in groups.items() for t in items if t is not None]
    read = [t.detach() for name, t in present if not is_written(operation, name, given)]
    written = [t.detach() for name, t in present if is_written(operation, name, given)]
    names = ";".join([" ".join(given), " ".join(on_device), " ".join(values)])
    written += [] if result is None else [result]
    facts = [count, *no_master]
    arguments = operation, list(flags), names, facts, read, written, list(values.values())
    if torch.compiler.is_dynamo_compiling() or result is not None or _held.launches is None:
        _multi_tensor(*arguments)
    elif list_plans.is_eager(
        read + written
    ):  # a subclass of `Parameter` detaches to a plain tensor
        _submit(_prepare_op(*arguments))
    else:
        _submit(functools.partial(_multi_tensor, *arguments))


def _flatten(
    given: Lists, on_device: dict[str, torch.Tensor]
) -> tuple[list[torch.Tensor], tuple[int, ...]]:
    """The job's tensors, and the items that have no master."""
    tensors: list[Any] = []
    no_master: tuple[int, ...] = ()
    for name, items in given.items():
        if name == "masters":
            no_master = tuple([i for i, master in enumerate(items) if master is None])
            items = list(items)
            for i in no_master:
                items[i] = tensors[i]
        tensors += items
    tensors += on_device.values()
    return tensors, no_master


@torch.library.custom_op("blockscale::multi_tensor", mutates_args=("written",))
def _multi_tensor(
    operation: str,
    flags: list[bool],
    names: str,
    facts: list[int],
    read: list[torch.Tensor],
    written: list[torch.Tensor],
    values: list[float],
) -> None:
    _prepare_op(operation, flags, names, facts, read, written, values)()


_multi_tensor.register_fake(lambda *arguments: None)


def _prepare_op(
    operation: str,
    flags: list[bool],
    names: str,
    facts: list[int],
    read: list[torch.Tensor],
    written: list[torch.Tensor],
    values: list[float],
) -> Callable[[], None]:
    """`names` are those of the lists, the device scalars and the `values`. `facts` are the lists'
    length, then the items that have no master."""
    roles, scalars, numbered = (part.split() for part in names.split(";"))
    count, no_master = facts[0], set(facts[1:])
    inputs, outputs = iter(read), iter(written)

    def take(name: str) -> torch.Tensor:
        return next(outputs if is_written(operation, name, roles) else inputs)

    given: Lists = {
        name: [None if name == "masters" and i in no_master else take(name) for i in range(count)]
        for name in roles
    }
    on_device = {name: take(name) for name in scalars}
    by_name, result = dict(zip(numbered, values, strict=True)), next(outputs, None)
    flat = _flatten(given, on_device)
    return _prepare(operation, tuple(flags), given, on_device, by_name, result, *flat)


def _prepare(
    operation: str,
    flags: tuple[bool, ...],
    given: Lists,
    on_device: dict[str, torch.Tensor],
    values: dict[str, float],
    result: torch.Tensor | None,
    tensors: list[Any],
    no_master: tuple[int, ...],
) -> Callable[[], None]:
    """Make every check, and give the launch."""
    call, addresses = list_plans.find(
        (operation, flags, no_master, *given, None, *on_device, None, *values),
        tensors,
        lambda: _plan(operation, flags, given, on_device, tuple(values), tensors),
    )
    # Even a copy of a list of thousands shows in the host time, so these grow in place.
    tensors += values.values()
    if result is not None:
        tensors.append(result)
    return functools.partial(_launch, call, tensors, addresses, result)


def _launch(
    call: _Call, tensors: list[Any], addresses: Addresses, result: torch.Tensor | None
) -> None:
    if call.plan.kernel is None:
        return
    if result is not None:
        addresses.append(result.data_ptr())
    operands = tensors.copy() if call.staged else tensors
    for index, strides, _ in call.staged:
        source = tensors[index].data
        operands[index] = source.new_empty_strided(source.shape, strides).copy_(source)
        addresses[index] = operands[index].data_ptr()
    call.plan.kernel(operands, addresses)
    for index, _, is_output in call.staged:
        if is_output:
            tensors[index].data.copy_(operands[index])
    for part in call.written:
        plans.mark_written(tensors[part])


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides that matter."""
    return tuple(s for s, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _is_dense(tensor: torch.Tensor) -> bool:
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(by_stride).is_contiguous()


def _plan(
    operation: str,
    flags: tuple[bool, ...],
    given: Lists,
    on_device: dict[str, torch.Tensor],
    number_names: tuple[str, ...],
    tensors: Sequence[torch.Tensor],
) -> _Call:
    check_call(operation, given, on_device)
    count = check_lengths(given)
    leaders = tensors[:count]
    # An item's order in memory is its first tensor's, or row by row if that one has gaps.
    models = [t if _is_dense(t) else torch.empty(t.shape, device="meta") for t in leaders]
    spans: dict[str, int] = {}
    written, parts, staged, aliases = [], [], [], []
    for role, name in enumerate(given):
        is_output = is_written(operation, name, given)
        if is_output and name in _SEEN_BY_AUTOGRAD:
            parts.append(slice(role * count, (role + 1) * count))
        for item, model in enumerate(models):
            index = role * count + item
            tensor, leader = tensors[index], leaders[item]
            spans[f"{name}[{item}]"] = tensor.nbytes
            written.append(is_output)
            if name not in SINGLES and tensor.numel() and _order(tensor) != _order(model):
                staged.append((index, model.stride(), is_output))
                # It may interleave with others, so only its first element is known to be its own.
                spans[f"{name}[{item}]"] = tensor.itemsize * is_output
            is_alike = (tensor.dtype, _order(tensor)) == (leader.dtype, _order(leader))
            if name in ("out", "masters") and is_alike:
                aliases.append((item, index))
    for name, scalar in on_device.items():
        if name == "found_inf":
            parts.append(slice(len(spans), len(spans) + 1))
        spans[name] = scalar.nbytes
        written.append(name == "found_inf")

    dtypes = {
        name: tuple(tensor.dtype for tensor in tensors[role * count : (role + 1) * count])
        for role, name in enumerate(given)
    }
    sizes = tuple(leader.numel() for leader in leaders)
    scalar_dtypes = {name: scalar.dtype for name, scalar in on_device.items()}
    job = _JOBS[operation](sizes, dtypes, scalar_dtypes, number_names, *flags)
    footprint = list_plans.Footprint(spans, written, aliases)
    return _Call(
        list_plans.ListPlan(
            getattr(kernels, _PLANNERS[operation]), job, leaders[0].device, footprint
        ),
        parts,
        staged,
    )
