"""Rewrites a module's loops over its list of experts, so that they run as one grouped step.

The router and all else stay the model's code. With `f` for the module's `FusedLoops`, a confirmed
span becomes `y = f.mix(self, key, x, chosen, weights, ...)`, and runs as it was if that is `None`.
A call `self.method(...)` of a method with such a span becomes `f.call(self, "method", ...)`.
"""

import ast
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList

from ...torch_private import children_of, share_storage
from ..linear import Linear
from ..stacks import result_dtype
from .expert_lists import ListedExperts, is_plain_list, listed
from .flow import Flow
from .fusion import FUSION, Finding, Fusion, Unrecognised, is_plain_tensor
from .loop_spans import Listing, Path, Place, Span, loops_over, paths_in, spans_around
from .loop_trials import Dtypes, Reading, confirm
from .mlps import FusedMLP
from .probes import remembered
from .rewrites import parse_statement
from .source import Source

WHAT = "loop over a list of experts"
_RESULT = "_blockscale_sums"
_PLAIN = bool, int, float, str, type(None)
_Values = tuple[tuple[Path, Any], ...]
_Method = Callable[..., Any]


class _Loop(NamedTuple):
    listing: Listing
    reading: Reading
    #: The attributes that it was confirmed with.
    values: _Values


class _Rewritten(NamedTuple):
    #: By name, the original and what stands for it.
    methods: dict[str, tuple[_Method, _Method]]
    loops: list[_Loop]
    #: Why each other loop is left.
    refusals: list[str]


class FusedLoops(Fusion):
    """The rewritten code calls `mix` and `call`. Each module has its own."""

    def __init__(self, kind: type[Module], rewritten: _Rewritten) -> None:
        self.kind, self.forward = kind, kind.forward
        self.methods, self.loops, self.refusals = rewritten
        #: The loops whose last eager call had tensors that were not confirmed.
        self.misfits: set[int] = set()

    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.methods["forward"][1](module, *args, **kwargs)

    def call(self, module: Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_replaced(module, name):
            return getattr(module, name)(*args, **kwargs)
        return self.methods[name][1](module, *args, **kwargs)

    def _is_replaced(self, module: Module, name: str) -> bool:
        return getattr(type(module), name) is not self.methods[name][0] or name in module.__dict__

    def mix(
        self, module: Module, key: int, x: Any, chosen: Any, weights: Any, sums: Any, width: Any
    ) -> Tensor | None:
        loop = self.loops[key]
        experts, reading = _experts(module, loop), loop.reading
        if isinstance(experts, str):
            return None
        fits = _fit(reading, experts.matrices[0], x, chosen, weights, sums, width)
        if not torch.compiler.is_compiling():
            (self.misfits.discard if fits else self.misfits.add)(key)
        if not fits:
            return None
        y = experts.run(x, chosen.reshape(weights.shape), weights)
        if reading.roles.sums is None:
            return y.to(Dtypes(x.dtype, result_dtype(x), weights.dtype).promoted(reading.sources))
        added: Tensor = sums.add_(y)
        return added

    def findings(self, module: Module) -> Iterator[Finding]:
        replaced = (n for n in self.methods if n != "forward" and self._is_replaced(module, n))
        obstacles: list[str | None] = [f"its {name} was replaced" for name in replaced]
        for key, loop in enumerate(() if obstacles else self.loops):
            experts = _experts(module, loop)
            misfit = "its last call had other shapes or devices" if key in self.misfits else None
            obstacles.append(experts if isinstance(experts, str) else misfit)
        return (Finding(WHAT, obstacle) for obstacle in dict.fromkeys([*obstacles, *self.refusals]))

    def grouped(self, module: Module) -> Iterator[Linear]:
        for loop in self.loops:
            if not isinstance(experts := _experts(module, loop), str):
                yield from experts.layers


def _read(module: Module, path: Path) -> Any:
    value: Any = module
    for name in path:
        value = getattr(value, name, ...)
    return value


def _experts(module: Module, loop: _Loop) -> ListedExperts | str:
    for path, value in loop.values:
        now = _read(module, path)
        if type(now) is not type(value) or now != value:
            return f"its {'.'.join(path)} has changed since convert"
    name, size, width = loop.listing
    experts = listed(children_of(module).get(name) if name else module, size)
    if not isinstance(experts, str) and experts.matrices[0].shape[1] != width:
        return "its list of experts has changed since convert"
    return experts


def _fit(
    reading: Reading, matrix: Tensor, x: Any, chosen: Any, weights: Any, sums: Any, width: Any
) -> bool:
    """Whether a call's variables hold what they held in the trials."""
    floats = (x, weights, sums) if reading.roles.sums else (x, weights)
    for tensor in floats:
        if not is_plain_tensor(tensor) or tensor.dim() != 2 or tensor.device != matrix.device:
            return False
    tokens, top_k = weights.shape
    return (
        x.shape == (tokens, matrix.shape[1])
        and (reading.top_k is None or top_k == reading.top_k)
        and isinstance(chosen, Tensor)
        and chosen.dtype in (torch.int64, torch.int32)
        and chosen.device == matrix.device
        and chosen.shape == ((tokens * top_k,) if reading.is_flat else (tokens, top_k))
        and (not reading.roles.sums or (sums.shape == x.shape and not share_storage(sums, x)))
        and (not reading.roles.width or (not isinstance(width, Tensor) and width == x.shape[1]))
    )


def lists_in(module: Module) -> dict[str, Module]:
    """The lists with converted layers that only this module's code can loop over."""
    children = {"": module, **children_of(module)}
    return {
        name: child
        for name, child in children.items()
        if isinstance(child, (ModuleList, ModuleDict))
        and (type(child).forward is Module.forward) == bool(name)
        and "shared" not in name
        and len(child) > 1
        and (_is_named(module, name) or _mlp_of(child))
        and any(isinstance(layer, Linear) for layer in child.modules())
    }


def _is_named(module: Module, name: str) -> bool:
    return "expert" in (name or type(module).__name__).lower()


def _mlp_of(holder: Module) -> tuple[Module, FusedMLP] | None:
    pairs = ((expert, vars(expert).get(FUSION)) for expert in holder.children())
    return next(((expert, f) for expert, f in pairs if isinstance(f, FusedMLP)), None)


def recognise(module: Module, kind: type[Module]) -> FusedLoops | None:
    """`None` if neither a trial nor a name says that the lists hold experts."""
    lists = lists_in(module)
    try:
        listings = tuple(_listing(name, holder) for name, holder in lists.items())
        methods = tuple(_methods(kind, listings))
        paths = (path for _, method in methods for path in _paths(method))
        pairs = ((path, _read(module, path)) for path in paths if path[-1:] != ("training",))
        values = tuple((path, value) for path, value in pairs if type(value) in _PLAIN)
        return FusedLoops(kind, _rewrite(methods, listings, values))
    except Unrecognised:
        if any(_is_named(module, name) for name in lists):
            raise
        return None


def _listing(name: str, holder: Any) -> Listing:
    found = _mlp_of(holder)
    if found is None:
        raise Unrecognised("its experts are not fused gated MLPs")
    if not is_plain_list(holder):
        raise Unrecognised("its experts are not in a plain ModuleList")
    expert, mlp = found
    return Listing(name, len(holder), getattr(expert, mlp.gate_up[0]).in_features)


def _methods(kind: type[Module], listings: tuple[Listing, ...]) -> Iterator[tuple[str, _Method]]:
    """Those that `forward` calls and that name a list, and then `forward`."""
    for name in _called(kind.forward):
        method = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(method):
            names = inspect.unwrap(method).__code__.co_names
            if any(not listing.name or listing.name in names for listing in listings):
                yield name, method
    yield "forward", kind.forward


def _flow(source: Source) -> Flow:
    return Flow(source.tree, source.function.__code__, frozenset())


@remembered
def _called(forward: _Method) -> list[str]:
    flow = _flow(Source(forward))
    names = set() if flow.is_opaque else {flow.child(node) for node in ast.walk(flow.tree)}
    return sorted(name for name in names if name and not hasattr(ModuleList, name))


@remembered
def _paths(method: _Method) -> tuple[Path, ...]:
    source = Source(method)
    return tuple(dict.fromkeys(paths_in(source.tree, _flow(source).owner)))


@remembered
def _rewrite(
    methods: tuple[tuple[str, _Method], ...], listings: tuple[Listing, ...], values: _Values
) -> _Rewritten:
    rewritten = _Rewritten({}, [], [])
    for name, method in methods:
        source, known = Source(method), len(rewritten.loops)
        flow = _flow(source)
        for listing in () if flow.is_opaque else listings:
            seen: set[ast.stmt] = set()
            # A rewrite moves statements, so each search starts anew.
            while place := next(loops_over(listing, flow.owner, source.tree.body, seen), None):
                seen.add(place.block[place.at])
                try:
                    span, reading = _confirmed(place, flow, listing, values, source)
                except Unrecognised as refusal:
                    where = "" if name == "forward" else f"in {name}, "
                    rewritten.refusals.append(f"{where}{refusal}")
                    continue
                _replace(span, reading, flow.owner, len(rewritten.loops))
                rewritten.loops.append(_Loop(listing, reading, tuple(span.values.items())))
        if name == "forward":
            _redirect(flow, set(rewritten.methods))
        if name == "forward" or len(rewritten.loops) > known:
            rewritten.methods[name] = method, source.rebuild()
    if not rewritten.loops:
        raise Unrecognised(
            next(iter(rewritten.refusals), "its forward has no plain loop over them")
        )
    return rewritten


def _confirmed(
    place: Place, flow: Flow, listing: Listing, values: _Values, source: Source
) -> tuple[Span, Reading]:
    for span in spans_around(place, flow, listing, dict(values), source.function.__globals__):
        if reading := confirm(span, listing):
            return span, reading
    raise Unrecognised("no trial run gave just the weighted sum of each token's experts")


def _replace(span: Span, reading: Reading, owner: str, key: int) -> None:
    original, roles = span.block[span.first : span.last + 1], reading.roles
    statements = (
        f"{_RESULT} = {owner}.{FUSION}.mix({owner}, {key}, {', '.join(map(str, roles))})",
        f"if {_RESULT} is None: pass\nelse: {roles.sums or span.result} = {_RESULT}",
        f"del {_RESULT}",
    )
    call, choice, release = (parse_statement(text, original[0]) for text in statements)
    choice.body = original
    span.block[span.first : span.last + 1] = call, choice, release


def _redirect(flow: Flow, methods: set[str]) -> None:
    """Sends the calls of these methods to their rewritten copies."""
    for node in ast.walk(flow.tree):
        if isinstance(node, ast.Call) and (name := flow.child(node)) in methods:
            node.func = parse_statement(f"{flow.owner}.{FUSION}.call", node).value
            node.args[:0] = ast.Name(flow.owner, ast.Load()), ast.Constant(name)
