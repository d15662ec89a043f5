"""Runs a rewritten `forward`: shared projections, deferred norms and the rotary embedding."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ...torch_private import children_of
from ..linear import Linear
from ..packed_stacks import can_share, project_packed
from ..projections import can_stack, project
from ..quantized import QuantizedLinear
from . import rotations
from .fusion import (
    FUSION,
    Finding,
    Fusion,
    Slot,
    Unrecognised,
    direct_fusion,
    is_intercepted,
    is_plain_tensor,
    why_apart,
    why_called,
    why_unshared,
)
from .mlps import NORM_IN_CAST, FusedMLP
from .norms import Deferred, FusedNorm, can_defer, defer
from .probes import remembered
from .rewrites import Children, Deferral, Sites, rewrite
from .source import Source

WHAT = "projections, norms and rotation across children"
#: The modules whose decorators pass the arguments on and do not look at their values.
_TRANSPARENT = "transformers.utils.deprecation", "kernels."


class _Rewritten(NamedTuple):
    function: Callable[..., Any]
    sites: Sites
    globals: dict[str, Any]
    is_transparent: bool


class FusedForward(Fusion):
    """The rewritten code calls the public methods. Each does what the original did, if it must."""

    def __init__(
        self,
        kind: type[Module],
        forward: Callable[..., Any],
        rewritten: _Rewritten,
        outcomes: tuple[rotations.Rotation | str, ...],
    ) -> None:
        self.kind, self.forward = kind, forward
        self.function, self.sites, self.globals, is_transparent = rewritten
        if is_transparent:
            self.slots = frozenset(self.sites.inputs)
        self.rotations: dict[str, rotations.Rotation] = {}
        self.refusals: dict[str, str] = {}
        for name, outcome in zip(self.sites.rotations, outcomes, strict=True):
            if isinstance(outcome, str):
                self.refusals[name] = outcome
            else:
                self.rotations[name] = outcome

    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(module, *args, **kwargs)

    def project(self, module: Module, names: tuple[str, ...], x: Any) -> tuple[Any, dict[int, Any]]:
        """The input for the layers that must be called, and the results of the others by place."""
        children = children_of(module)
        layers = [children.get(name) for name in names]
        if can_share(layers) and is_plain_tensor(x):  # first, since each generated token asks
            return x, dict(enumerate(project_packed(x, layers) or ()))
        if type(x) is Deferred:
            if x.fits_cast() and can_stack(layers):
                return x, dict(enumerate(project(x.x, layers, x.norm)))
            x = x.compute()
        results = {}
        if len(names) > 1 and is_plain_tensor(x) and (places := _stacked(layers)):
            stack = [layers[place] for place in places]
            run = project if type(stack[0]) is Linear else project_packed
            for place, y in zip(places, run(x, stack) or (), strict=False):
                results[place] = y
        return x, results

    def linear(self, module: Module, name: str, x: Any) -> Any:
        x, results = self.project(module, (name,), x)
        return results[0] if results else getattr(module, name)(x)

    def defer(self, module: Module, norm: str, x: Any) -> Any:
        return defer(children_of(module).get(norm), x) or getattr(module, norm)(x)

    def defer_to(self, module: Module, norm: str, block: str, slot: Slot, x: Any) -> Any:
        if not torch.compiler.is_compiling():
            fusion = direct_fusion(children_of(module).get(block))
            if fusion is not None and slot in fusion.slots:
                return self.defer(module, norm, x)
        return getattr(module, norm)(x)

    def spare(self, x: Any) -> Any:
        """A fused norm keeps its input for backward, where the model's may keep a wider copy."""
        return x.clone() if isinstance(x, torch.Tensor) and torch.is_grad_enabled() else x

    def rotate(self, name: str, function: Callable[..., Any], *tensors: Any) -> Any:
        if not torch.compiler.is_compiling():
            rotation = self.rotations.get(name)
            if rotation is not None and rotation.stands_for(function):
                return rotation.run(*tensors)
        return function(*tensors)

    def findings(self, module: Module) -> Iterator[Finding]:
        children = children_of(module)
        for names in self.sites.groups:
            layers = [children.get(name) for name in names]
            stacked = tuple(names[place] for place in _stacked(layers))
            if stacked:
                yield Finding(f"one GEMM for {', '.join(stacked)}")
            if stacked != names:
                why = why_unshared if QuantizedLinear in map(type, layers) else why_apart
                yield Finding(f"one GEMM for {', '.join(names)}", why(names, layers))
        for deferral in self.sites.deferrals:
            yield Finding(NORM_IN_CAST, _why_computed(module, deferral))
        for name in self.sites.rotations:
            obstacle = self.refusals.get(name)
            if obstacle is None and not self.rotations[name].stands_for(self.globals.get(name)):
                obstacle = f"{name} was replaced, wrapped or changed"
            yield Finding(rotations.WHAT, obstacle)

    def stacks(self, module: Module) -> Iterator[tuple[Linear, ...]]:
        for names in self.sites.groups:
            layers = [children_of(module).get(name) for name in names]
            if (places := _stacked(layers)) and type(layers[places[0]]) is Linear:
                yield tuple(children_of(module)[names[place]] for place in places)


def _stacked(layers: Sequence[Any]) -> Sequence[int]:
    """The places of the layers that share a GEMM: all, or those of one kind among plain layers."""
    if can_stack(layers):
        return range(len(layers))
    # Anything else might write into the input, which the layers after it must then see.
    for layer in layers:
        if type(layer) not in (Linear, QuantizedLinear, torch.nn.Linear) or is_intercepted(layer):
            return ()
    for first in layers:
        fit = can_share if type(first) is QuantizedLinear else can_stack
        places = [place for place, layer in enumerate(layers) if fit((first, layer))]
        if len(places) > 1:
            return places
    return ()


def _why_computed(module: Module, deferral: Deferral) -> str | None:
    norm, names, slot = deferral
    children = children_of(module)
    if not can_defer(children.get(norm)):
        return why_called(norm, children.get(norm))
    if slot is not None:
        block: Any = children.get(names[0])
        fusion = direct_fusion(block)
        if fusion is None and (block is None or FUSION in vars(block) or is_intercepted(block)):
            return why_called(names[0], block)
        if fusion is None or slot not in fusion.slots:
            return f"{names[0]} may need the norm's values"
        if isinstance(fusion, FusedMLP):
            return fusion.obstacle(block)
        assert isinstance(fusion, FusedForward)
        children, names = children_of(block), fusion.sites.inputs[slot]
    return why_apart(names, [children.get(name) for name in names])


def children_by_role(module: Module) -> Children:
    linears, packed, norms, blocks = set(), set(), set(), set()
    for name, child in children_of(module).items():
        if child is None:
            continue
        # Within peft's layer it keeps its role, or a copy would fuse less than its original.
        layer = getattr(child, "base_layer", child)
        if isinstance(layer, torch.nn.Linear):
            linears.add(name)
        elif isinstance(layer, QuantizedLinear):
            packed.add(name)
        elif isinstance(vars(child).get(FUSION), FusedNorm):
            norms.add(name)
        elif any(isinstance(inner, Linear) for inner in child.modules()):
            blocks.add(name)
    return Children(*map(frozenset, (linears, packed, norms, blocks)))


def recognise(kind: type[Module], children: Children) -> FusedForward | None:
    """`None` if its `forward` has nothing to fuse."""
    rewritten = _rewrite(kind.forward, children)
    if not any(rewritten.sites):
        return None
    outcomes = tuple(_rotation(rewritten.globals.get(name)) for name in rewritten.sites.rotations)
    fusion: FusedForward = _fusion(kind, kind.forward, children, outcomes)
    return fusion


def _rotation(function: Any) -> rotations.Rotation | str:
    """Or why it is none."""
    try:
        return rotations.recognise(function if isinstance(function, Hashable) else None)
    except Unrecognised as refusal:
        return str(refusal)


@remembered
def _fusion(
    kind: type[Module], forward: Callable[..., Any], children: Children, outcomes: tuple[Any, ...]
) -> FusedForward:
    return FusedForward(kind, forward, _rewrite(forward, children), outcomes)


@remembered
def _rewrite(forward: Callable[..., Any], children: Children) -> _Rewritten:
    source = Source(forward)
    sites = rewrite(source.tree, source.function.__code__, children)
    homes = (decorator.__globals__.get("__name__", "") for decorator in source.decorators)
    is_transparent = all(home.startswith(_TRANSPARENT) for home in homes)
    function = source.rebuild() if any(sites) else forward
    return _Rewritten(function, sites, source.function.__globals__, is_transparent)
