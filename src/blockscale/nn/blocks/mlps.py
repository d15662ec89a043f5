"""Gated MLPs: gate and up in one GEMM, and the activation inside the casts around it."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import wrap_torch_function

from ...jobs.casts import FunctionName
from ...torch_private import children_of
from ..linear import Linear
from ..projections import can_fuse, can_stack, feed_forward
from .fusion import (
    FUSION,
    Finding,
    Fusion,
    Unrecognised,
    is_intercepted,
    is_plain_tensor,
    only_argument,
    why_apart,
    why_called,
)
from .norms import Deferred, FusedNorm, can_defer, computed, defer
from .probes import agree, probing, remembered, stand_in
from .settings import Settings, input_name, settings_of

WHAT = "gated MLP"
NORM_IN_CAST = "RMS norm inside the next cast"
ACTIVATIONS: dict[FunctionName, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
OPERATIONS = frozenset(
    {"silu", "gelu", "sigmoid", "tanh", "erf", "chunk", "split", "narrow", "getitem", "child"}
)
#: Of a stand-in for a Linear, which then costs little at the model's own widths.
_RANK = 8


class _Parts(NamedTuple):
    """The children of a module, before it is known what each does."""

    #: The name, `in_features` and `out_features` of each.
    linears: tuple[tuple[str, int, int], ...]
    norm: str | None
    #: Those with no tensors, such as the activation.
    others: tuple[tuple[str, Settings], ...]


class FusedMLP(Fusion):
    """`down(act(gate(x)) * up(x))`, where `x` may pass through a norm first."""

    def __init__(
        self,
        settings: Settings,
        parts: _Parts,
        gate_up: tuple[str, ...],
        down: str,
        activation: FunctionName,
    ) -> None:
        self.kind, self.forward, self.settings = settings.kind, settings.forward, settings
        self.input = input_name(settings.forward)
        self.gate_up, self.down, self.activation = gate_up, down, activation
        self.norm, self.others = parts.norm, parts.others
        if self.norm is None:
            self.slots = frozenset({0, self.input})

    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, children = only_argument(args, kwargs, self.input), children_of(module)
        gate_up, down = [children.get(name) for name in self.gate_up], children.get(self.down)
        if not (
            (type(x) is Deferred or is_plain_tensor(x))
            and can_stack(gate_up)
            and can_fuse((down,))
            and changed_child(module, self.others) is None
            and self.settings.hold_for(module)
        ):
            kwargs = {name: computed(value) for name, value in kwargs.items()}
            return self.forward(module, *[computed(value) for value in args], **kwargs)
        if self.norm is not None:
            x = defer(children.get(self.norm), x) or getattr(module, self.norm)(x)
        if type(x) is Deferred and x.fits_cast():
            return feed_forward(x.x, gate_up, down, self.activation, x.norm)
        return feed_forward(computed(x), gate_up, down, self.activation)

    def obstacle(self, module: Module) -> str | None:
        children = children_of(module)
        if not self.settings.hold_for(module):
            return "an attribute or a global has changed since convert"
        if name := changed_child(module, self.others):
            return why_called(name, children.get(name))
        groups = self.gate_up, (self.down,)
        reasons = (why_apart(names, [children.get(name) for name in names]) for names in groups)
        return next(filter(None, reasons), None)

    def findings(self, module: Module) -> Iterator[Finding]:
        obstacle = self.obstacle(module)
        yield Finding(WHAT, obstacle)
        if self.norm is not None and obstacle is None:
            norm = children_of(module).get(self.norm)
            yield Finding(NORM_IN_CAST, None if can_defer(norm) else why_called(self.norm, norm))

    def stacks(self, module: Module) -> Iterator[tuple[Linear, ...]]:
        if len(self.gate_up) > 1 and self.obstacle(module) is None:
            yield tuple(children_of(module)[name] for name in self.gate_up)


def changed_child(module: Module, children: tuple[tuple[str, Settings], ...]) -> str | None:
    """The first of these children that no longer computes what a trial run saw."""
    for name, settings in children:
        child = children_of(module).get(name)
        if (
            type(child) is not settings.kind
            or settings.kind.forward is not settings.forward
            or is_intercepted(child)
            or not settings.hold_for(child)
        ):
            return name
    return None


def looks_like_mlp(module: Module, kind: type[Module]) -> bool:
    """Whether its Linears have the widths of a gated MLP's, and it takes one input."""
    # Three square projections for q, k and v have those widths too.
    if "attention" in kind.__name__.lower() or not any(_arrangements(_linears(module))):
        return False
    try:
        inspect.signature(kind.forward).bind(module, None)
    except (TypeError, ValueError):
        return False
    return True


def _linears(module: Module) -> tuple[tuple[str, int, int], ...]:
    """With what wraps a Linear and tells its widths, so that `summary` names the wrapper."""
    children = children_of(module).items()
    widths = (
        (name, getattr(child, "in_features", None), getattr(child, "out_features", None))
        for name, child in children
    )
    return tuple((name, k, n) for name, k, n in widths if type(k) is int and type(n) is int)


def _arrangements(
    linears: tuple[tuple[str, int, int], ...],
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each choice of gate and up, and of down, that the widths allow."""
    if len(linears) in (2, 3):
        for *gate_up, (down, inner, _) in itertools.permutations(linears):
            shapes = {(k, n * len(gate_up)) for _, k, n in gate_up}
            if shapes == {(gate_up[0][1], 2 * inner)}:
                yield tuple(name for name, _, _ in gate_up), down


def recognise(module: Module, kind: type[Module]) -> FusedMLP:
    linears, norm, others = _linears(module), None, []
    if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
        raise Unrecognised("it has tensors besides those of its Linears")
    for name, child in children_of(module).items():
        if name in (linear[0] for linear in linears):
            if type(child) is not Linear:
                raise Unrecognised(why_called(name, child))
        elif child is None:
            continue
        elif norm is None and isinstance(vars(child).get(FUSION), FusedNorm):
            norm = name
        elif [*child.parameters(), *child.buffers(), *child.children()]:
            raise Unrecognised(f"its {name} has tensors or children")
        else:
            others.append((name, settings_of(child, type(child))))
    fusion: FusedMLP = _confirm(settings_of(module, kind), _Parts(linears, norm, tuple(others)))
    return fusion


@remembered
def _confirm(settings: Settings, parts: _Parts) -> FusedMLP:
    refusal = Unrecognised("it computes something else")
    for (gate_up, down), name in itertools.product(_arrangements(parts.linears), ACTIVATIONS):
        fusion = FusedMLP(settings, parts, gate_up, down, name)
        try:
            if _is_gated_mlp(fusion, parts):
                return fusion
        except Unrecognised as error:
            # An input of the wrong width only shows that this arrangement is the wrong one.
            refusal = refusal if isinstance(error.__cause__, RuntimeError) else error
    raise refusal


def _is_gated_mlp(fusion: FusedMLP, parts: _Parts) -> bool:
    def formula(layers: dict[str, Any], x: Tensor) -> Any:
        x = layers[parts.norm](x) if parts.norm else x
        gate, up = torch.cat([layers[name](x) for name in fusion.gate_up], -1).chunk(2, -1)
        return layers[fusion.down](ACTIVATIONS[fusion.activation](gate) * up)

    cases = (  # the dtype of the input, and the one that autocast would give the Linears
        (torch.float32, None, 1, (2, 3)),
        (torch.float32, None, 1e-3, (5,)),
        (torch.float32, None, 1e6, (2, 3, 2)),
        (torch.float32, torch.bfloat16, 1, (2, 3)),
        (torch.bfloat16, None, 1, (2, 3)),
        (torch.float16, None, 1, (2, 3)),
    )
    width = next(k for name, k, _ in parts.linears if name == fusion.gate_up[0])
    with probing() as randn:
        factors = {
            name: (randn(k, _RANK) / k**0.5, randn(_RANK, n) / _RANK**0.5, randn(n) / 8)
            for name, k, n in parts.linears
        }
        scale = randn(width)
        for (dtype, autocast, magnitude, rows), training in itertools.product(cases, (True, False)):
            layers = {name: _linear(*factors[name], autocast) for name in factors}
            if parts.norm:
                layers[parts.norm] = _child(lambda x: (x * scale + 1).to(x.dtype))
            others = {name: stand_in(settings, {}, training) for name, settings in parts.others}
            module = stand_in(fusion.settings, layers | others, training)
            x = (magnitude * randn(*rows, width)).to(dtype)
            if not agree(module, functools.partial(formula, layers), [x], OPERATIONS):
                return False
    return True


def _linear(a: Tensor, b: Tensor, bias: Tensor, dtype: torch.dtype | None) -> Any:
    return _child(lambda x: (x.double() @ a.double() @ b.double() + bias).to(dtype or x.dtype))


def _child(function: Callable[[Tensor], Tensor]) -> Any:
    """To a probe, all of `function` is one operation."""

    @wrap_torch_function(lambda x: (x,))
    def child(x: Tensor) -> Tensor:
        return function(x)

    return child
