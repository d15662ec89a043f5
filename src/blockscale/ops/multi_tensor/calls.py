"""Runs a multi-tensor call: named lists whose items are read as flat memory, and named scalars."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, Generic, NamedTuple

import torch

from ...jobs import Addresses
from ...jobs.multi_tensor import Lists, MultiTensorJob, Settings
from ..planning import list_plans, plans
from ..planning.registered import Written, register
from .checks import LISTS_OF_SCALARS, NamedLists, check_call, check_lengths, written_names

#: Telling autograd of a write costs a sixth of a tensor's host time, and it never saves an
#: optimizer's state.
_SEEN_BY_AUTOGRAD = ("tensors", "out", "params", "masters", "histories", "scales")
_Tensor = torch.Tensor
_Launch = Callable[[], None]


class _Deferred(threading.local):
    #: What `all_or_nothing` has yet to launch on this thread, or `None` outside it.
    launches: list[_Launch] | None = None


_deferred = _Deferred()


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """Calls in the block are checked at once, and run when it ends, unless it raises. A norm,
    which the caller needs, is not held back."""
    if torch.compiler.is_dynamo_compiling():  # traced calls are never deferred
        yield
        return
    outer, launches = _deferred.launches, list[_Launch]()
    _deferred.launches = launches
    try:
        yield
    finally:
        _deferred.launches = outer
    for launch in launches:
        _submit(launch)


def _submit(launch: _Launch) -> None:
    if _deferred.launches is None:
        launch()
    else:
        _deferred.launches.append(launch)


class _Call(NamedTuple):
    plan: list_plans.ListPlan
    #: The ranges of the call's tensors whose writes autograd is told of.
    versioned: list[slice]
    #: Each tensor that the kernel takes a copy of: its place, the copy's strides, and whether it
    #: is written.
    staged: list[tuple[int, tuple[int, ...], bool]]


class Operation(Generic[Settings]):
    """A function of `kernels.py`, with the checks, the plans and the registered op around it."""

    def __init__(
        self, name: str, planner: plans.Planner[MultiTensorJob[Settings]], *records: type[Settings]
    ) -> None:
        self._planner = planner
        self._op = register(f"multi_tensor_{name}", self._run_op, *records)

    def run(
        self,
        settings: Settings,
        lists: NamedLists,
        scalars: dict[str, Any],
        result: torch.Tensor | None = None,
    ) -> None:
        """A scalar of `None` is left out. `result` is a new tensor."""
        on_device, numbers = {}, {}
        for name, scalar in scalars.items():
            if type(scalar) is float and name != "found_inf":
                numbers[name] = scalar
            elif scalar is None:
                continue
            elif isinstance(scalar, _Tensor):
                on_device[name] = scalar
            elif isinstance(scalar, Real) and name != "found_inf":
                numbers[name] = float(scalar)
            else:
                allowed = "a tensor" if name == "found_inf" else "a number or a tensor"
                raise TypeError(f"{name} must be {allowed}, got {type(scalar).__name__}")
        if not check_lengths(lists):
            return
        tensors, no_master = _flatten(lists, on_device)
        if list_plans.is_eager(tensors):
            launch = self._prepare(settings, lists, on_device, numbers, result, tensors, no_master)
            return _submit(launch) if result is None else launch()

        written = written_names(lists, result is not None)
        check_call(lists, on_device, written)
        lists = {k: [t if t is None else t.detach() for t in items] for k, items in lists.items()}
        on_device = {name: scalar.detach() for name, scalar in on_device.items()}
        marked = [
            {name: Written(value) if name in written else value for name, value in named.items()}
            for named in (lists, on_device)
        ]
        if torch.compiler.is_dynamo_compiling() or result is not None or _deferred.launches is None:
            self._op(settings, *marked, numbers, Written(result))
        elif list_plans.is_eager(_flatten(lists, on_device)[0]):
            # A subclass of `Parameter` detaches to a plain tensor, whose addresses can be checked.
            self.run(settings, lists, on_device | numbers)
        else:
            _submit(functools.partial(self._op, settings, *marked, numbers, None))

    def _run_op(
        self, settings: Settings, lists: NamedLists, on_device: Any, numbers: Any, result: Any
    ) -> None:
        self._prepare(settings, lists, on_device, numbers, result, *_flatten(lists, on_device))()

    def _prepare(
        self,
        settings: Settings,
        lists: NamedLists,
        on_device: dict[str, torch.Tensor],
        numbers: dict[str, float],
        result: torch.Tensor | None,
        tensors: list[Any],
        no_master: tuple[int, ...],
    ) -> _Launch:
        """Make every check, and give the launch."""
        call, addresses = list_plans.find(
            (self, settings, no_master, *lists, None, *on_device, None, *numbers),
            tensors,
            lambda: _plan(self._planner, settings, lists, on_device, numbers, result, tensors),
        )
        # Even a copy of a list of thousands shows in the host time, so this one grows in place.
        tensors += numbers.values()
        if result is not None:
            tensors.append(result)
        return functools.partial(_launch, call, tensors, addresses, result)


def _flatten(
    lists: NamedLists, on_device: dict[str, torch.Tensor]
) -> tuple[list[torch.Tensor], tuple[int, ...]]:
    """The job's tensors, and the items whose master is `None`. Their parameter takes its place."""
    tensors: list[Any] = []
    no_master: tuple[int, ...] = ()
    for name, items in lists.items():
        if name == "masters":
            no_master = tuple([i for i, master in enumerate(items) if master is None])
            items = list(items)
            for i in no_master:
                items[i] = tensors[i]
        tensors += items
    tensors += on_device.values()
    return tensors, no_master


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
    for index, _, is_written in call.staged:
        if is_written:
            tensors[index].data.copy_(operands[index])
    for part in call.versioned:
        plans.mark_written(tensors[part])


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides of the dimensions that have more than one element."""
    return tuple(s for s, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _is_dense(tensor: torch.Tensor) -> bool:
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(by_stride).is_contiguous()


def _plan(
    planner: plans.Planner[MultiTensorJob[Settings]],
    settings: Settings,
    lists: NamedLists,
    on_device: dict[str, torch.Tensor],
    numbers: dict[str, float],
    result: torch.Tensor | None,
    tensors: Sequence[torch.Tensor],
) -> _Call:
    written = written_names(lists, result is not None)
    check_call(lists, on_device, written)
    firsts = tensors[: check_lengths(lists)]
    # An item's order in memory is its first tensor's, or row by row if that one has gaps.
    models = [t if _is_dense(t) else torch.empty(t.shape, device="meta") for t in firsts]
    spans: dict[str, int] = {}
    dtypes, writes, versioned, staged, aliases, strided = {}, [], [], [], [], {}
    for name in lists:
        part, is_written = slice(len(spans), len(spans) + len(firsts)), name in written
        dtypes[name] = tuple(tensor.dtype for tensor in tensors[part])
        writes += [is_written] * len(firsts)
        if is_written and name in _SEEN_BY_AUTOGRAD:
            versioned.append(part)
        for item, tensor in enumerate(tensors[part]):
            first, model, span = firsts[item], models[item], tensor.nbytes
            is_plain = _order(tensor) == _order(model) and not any(list_plans.lazy_marks(tensor))
            if name not in LISTS_OF_SCALARS and span and not is_plain:
                staged.append((part.start + item, model.stride(), is_written))
                span = 0
                if is_written:
                    strided[part.start + item] = list_plans.Strided.of(tensor)
            spans[f"{name}[{item}]"] = span
            is_alike = (tensor.dtype, _order(tensor)) == (first.dtype, _order(first))
            if name in ("out", "masters") and is_alike:
                aliases.append((item, part.start + item))
    for name, scalar in on_device.items():
        if name in written:
            versioned.append(slice(len(spans), len(spans) + 1))
        spans[name] = scalar.nbytes
        writes.append(name in written)

    sizes = tuple(first.numel() for first in firsts)
    scalar_dtypes = {name: scalar.dtype for name, scalar in on_device.items()}
    job = MultiTensorJob(sizes, Lists(**dtypes), scalar_dtypes, tuple(numbers), settings)
    footprint = list_plans.Footprint(spans, writes, aliases, strided)
    return _Call(list_plans.ListPlan(planner, job, firsts[0].device, footprint), versioned, staged)
