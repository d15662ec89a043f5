"""Decide once, launch many times.

A plan is what remains of a call after its arguments are checked and its kernel is chosen. It is
cached under a key that holds every fact those steps read, so a warm call only looks at addresses.
"""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from ... import torch_private
from ...caches import Cache
from ...jobs import Kernel
from ...layouts import span
from ...torch_private import (
    dispatch_mode_count,
    has_func_transforms,
    is_jit_tracing,
    is_zero_tensor,
)

#: A view of freed storage has its offset for an address, so only such low ones need a closer look.
LOW_ADDRESS = 1 << 40
#: What building or looking up a key raises for a new signature or for a bad argument. Either
#: way the checks run next, and they name the fault.
MISS = (KeyError, TypeError, AttributeError, RuntimeError)

cache = Cache(4096)

_Job = TypeVar("_Job")
_Arguments = ParamSpec("_Arguments")
_Planned = TypeVar("_Planned")
#: A function of a family's `kernels.py`. It gives `None` if the job has nothing to write.
Planner = Callable[[_Job, torch.device], Kernel | None]

PLAIN_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])
_is_compiling = torch.compiler.is_dynamo_compiling
_address = torch.Tensor.data_ptr
#: Tells autograd that a kernel has written a sequence of tensors.
mark_written = torch_private.mark_written


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_eager(tensor: object) -> bool:
    """Whether a call may skip the dispatcher: nothing traces it, and the tensor is a plain one."""
    if _is_compiling():
        return False
    if is_jit_tracing():
        raise RuntimeError("torch.jit.trace cannot record blockscale; use torch.compile or export")
    return type(tensor) in PLAIN_TYPES and not (dispatch_mode_count() or has_func_transforms())


def cached(
    key_of: Callable[_Arguments, Any],
    plan: Callable[_Arguments, _Planned],
    cache: Cache = cache,
    weigh: Callable[[Any], int] = lambda key: 1,
) -> Callable[_Arguments, _Planned]:
    """`plan`, which checks a call and plans it, run once for each key.

    `key_of` gives all that `plan` reads of the same arguments, and may raise for bad ones. Call the
    result with positional arguments.
    """

    def look_up(*arguments: Any) -> Any:
        try:
            return cache[plan, key_of(*arguments)]  # type: ignore[call-arg]
        except MISS:
            pass
        planned, key = plan(*arguments), key_of(*arguments)  # type: ignore[call-arg]
        return cache.put((plan, key), planned, weigh(key))

    return look_up  # type: ignore[return-value]


def check_not_freed(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.untyped_storage().nbytes() and tensor.numel():
            raise ValueError("a tensor of this call has no memory: its storage was freed")
        if is_zero_tensor(tensor) and tensor.numel():
            raise ValueError(
                "a tensor of this call has no memory: it is one of autograd's ZeroTensors, such "
                "as the gradient of sgn; clone() gives a plain tensor"
            )


def byte_span(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.element_size()


def is_written(name: str) -> bool:
    return name.startswith("out") or name.endswith("_out")


def overlap_error(first: str, second: str) -> ValueError:
    return ValueError(f"{second} overlaps {first} in memory; every output needs memory of its own")


class Plan:
    """A job's kernel, behind the checks that depend on addresses."""

    __slots__ = ("_apart", "_checked", "_copies", "_kernel", "_names")

    def __init__(
        self,
        planner: Planner[_Job],
        job: _Job,
        device: torch.device,
        named: dict[str, torch.Tensor] | None = None,
        copies: bool = False,
        aliases: Sequence[tuple[str, str]] = (),
    ) -> None:
        """`named` names all the job's tensors when the caller brings outputs, as `out...`
        or `..._out`. Each pair of `aliases` gets the same value, and so may be one tensor.

        With `copies`, the job describes a contiguous copy of the first tensor.
        """
        self._kernel = None if device.type == "meta" else planner(job, device)
        self._copies = copies
        self._checked: list[int] = []
        self._names = list(named or ())
        spans = [byte_span(tensor) for tensor in (named or {}).values()]
        written = list(map(is_written, self._names))
        self._apart = [
            (i, j, -spans[j], spans[i], (self._names[i], self._names[j]) in aliases)
            for j in range(len(spans))
            for i in range(j)
            if (written[i] or written[j]) and spans[i] and spans[j]
        ]

    def run(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._kernel is None:
            return
        addresses = [*map(_address, tensors)]
        if addresses != self._checked:  # a training loop brings the same ones again and again
            if min(addresses) < LOW_ADDRESS:
                check_not_freed(tensors)
            for i, j, low, high, are_aliases in self._apart:
                distance = addresses[j] - addresses[i]
                if low < distance < high and (distance or not are_aliases):
                    raise overlap_error(self._names[i], self._names[j])
            self._checked = addresses
        if self._copies:
            copy = tensors[0].detach().clone(memory_format=torch.contiguous_format)
            tensors, addresses = [copy, *tensors[1:]], [copy.data_ptr(), *addresses[1:]]
        self._kernel(tensors, addresses)
