"""What a fused module holds, and the checks by which every kind of fusion steps back."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...checks import is_dtensor
from ...formats import FLOAT_DTYPES
from ...ops.planning.plans import PLAIN_TYPES
from ...torch_private import has_hooks, is_compiled_in_place, is_exporting
from ..linear import Linear
from ..packed_stacks import can_share
from ..projections import can_fuse, can_stack
from ..quantized import QuantizedLinear
from ..step.recomputation import is_hooked

#: The attribute in which a fused module holds its `Fusion`.
FUSION = "_blockscale_fusion"
#: The attribute in which a fused class holds the `forward` that it was made with.
FUSED_FORWARD = "_blockscale_forward"

#: Where an argument stands in a call: its position, or its keyword.
Slot = int | str


class Unrecognised(Exception):
    """Its message tells `summary` why a module is left as it is."""


class Finding(NamedTuple):
    """One thing that a module fuses, or would but for an obstacle."""

    what: str
    obstacle: str | None = None


class Fusion(abc.ABC):
    """How to run a recognised module. It names children and holds none, so modules share it."""

    #: The module's own class, and the `forward` that it had when it was recognised.
    kind: type[Module]
    forward: Callable[..., Any]
    #: The arguments that may be a `Deferred` norm.
    slots: frozenset[Slot] = frozenset()

    @abc.abstractmethod
    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def findings(self, module: Module) -> Iterator[Finding]:
        """What a call would fuse now."""

    def stacks(self, module: Module) -> Iterator[tuple[Linear, ...]]:
        """The groups of Linears that would share a GEMM now."""
        return iter(())

    def grouped(self, module: Module) -> Iterator[Linear]:
        """The Linears that would run as grouped experts now."""
        return iter(())


def direct_fusion(module: Module | None) -> Fusion | None:
    """The fusion that a call of `module` would run, if nothing else would see that call."""
    if module is None:
        return None
    fusion: Fusion | None = module.__dict__.get(FUSION)
    kind = type(module)
    if (
        fusion is None
        or kind.forward is not getattr(kind, FUSED_FORWARD, None)
        or fusion.kind.forward is not fusion.forward
        or kind.__call__ is not Module.__call__
        or is_intercepted(module)
        or is_compiled_in_place(module)
    ):
        return None
    return fusion


def is_intercepted(module: Module) -> bool:
    return is_hooked(module) or "forward" in module.__dict__


def is_plain_tensor(x: Any) -> bool:
    """Whether `project` and `feed_forward` take `x`. Export traces with a subclass."""
    is_tensor = type(x) in PLAIN_TYPES or (
        is_exporting() and isinstance(x, Tensor) and not is_dtensor(x)
    )
    return is_tensor and x.dtype in FLOAT_DTYPES


def is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def only_argument(args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """A call's input if it has no other argument, and else `None`."""
    if len(args) + len(kwargs) != 1:
        return None
    return args[0] if args else kwargs.get(name)


def why_called(name: str, child: Module | None) -> str:
    """Why a fusion must call this child, and cannot stand in for it."""
    if child is not None and has_hooks(child):
        return f"{name} has hooks"
    if child is not None and "forward" in vars(child):
        return f"{name} has a forward of its own"
    if type(child) is torch.nn.Linear:
        return f"{name} is not converted"
    if type(child) is Linear:
        return f"{name} has a weight of a tensor subclass"
    return f"{name} was replaced, wrapped or changed"


def why_apart(names: Sequence[str], layers: Sequence[Any]) -> str | None:
    """Why these layers cannot be one GEMM."""
    for name, layer in zip(names, layers, strict=True):
        if not can_fuse((layer,)):
            return why_called(name, layer)
    return None if can_stack(layers) else "they differ in recipe, bias, dtype, device or mode"


def why_unshared(names: Sequence[str], layers: Sequence[Any]) -> str | None:
    """Why these layers, of which some are packed, cannot be one product."""
    for name, layer in zip(names, layers, strict=True):
        if type(layer) in (Linear, torch.nn.Linear):
            return f"{name} is not packed"
        if type(layer) is QuantizedLinear and layer.activations is not None:
            return f"{name} casts its input"
        if not can_share((layer,)):
            return why_called(name, layer)
    return None
