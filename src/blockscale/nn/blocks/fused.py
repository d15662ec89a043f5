"""Makes one module a fused one, and the original again. Pickles name this module."""

import functools
from collections.abc import Iterator
from typing import Any, SupportsIndex

import torch
from torch.nn import Module

from . import forwards, loops, mlps, norms
from .classes import change_class, has_replaced_forward, is_restored, rebased
from .fusion import FUSED_FORWARD, FUSION, Finding, Fusion, Unrecognised


class Fused(Module):
    """The first base of each fused class. The second is the module's own class."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != FUSION}
        return _empty, (own_class(self),), state

    def __setstate__(self, state: Any) -> None:
        """It is recognised anew, since its class may have other code where it is loaded."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if is_restored(self):
            fuse(self)
        else:
            vars(self)[FUSION] = _Postponed(own_class(self))


class _Postponed(Fusion):
    def __init__(self, kind: type[Module]) -> None:
        self.kind, self.forward = kind, kind.forward

    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            fuse(module)
            if fusion := vars(module).get(FUSION):
                return fusion.run(module, args, kwargs)
        return self.forward(module, *args, **kwargs)

    def findings(self, module: Module) -> Iterator[Finding]:
        yield Finding(forwards.WHAT, "this copy is recognised at its first eager call")


def _empty(kind: type) -> Module:
    """Pickles name this function, since the class has no name to be imported by."""
    return object.__new__(_fused_class(kind))


@functools.cache
def _fused_class(kind: Any) -> type[Module]:
    """Under the same name, by which transformers and accelerate find layers."""

    @functools.wraps(kind.forward, updated=())
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        fusion = getattr(self, FUSION, None)
        if fusion is None or kind.forward is not fusion.forward:
            return kind.forward(self, *args, **kwargs)
        return fusion.run(self, args, kwargs)

    # Dynamo limits the compilations of each code object.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    fused: type[Module] = type(kind)(
        kind.__name__, (Fused, kind), {**names, "forward": forward, FUSED_FORWARD: forward}
    )
    return fused


def own_class(module: Module) -> Any:
    """The class that the module would have if it were not fused."""
    kind: Any = type(module)
    fused: Any = next((base for base in kind.__mro__ if Fused in base.__bases__), None)
    return kind if fused is None else rebased(kind, fused, fused.__bases__[1])


def fuse(module: Module) -> None:
    """Its children must have had their turn. A module with nothing to fuse is left unfused."""
    unfuse(module)
    fusion = next((f for f in recognise(module) if isinstance(f, Fusion)), None)
    if fusion is not None:
        change_class(module, _fused_class(own_class(module)))
        vars(module)[FUSION] = fusion


def unfuse(module: Module) -> None:
    if isinstance(module, Fused):
        vars(module).pop(FUSION, None)
        change_class(module, own_class(module))


def recognise(module: Module) -> Iterator[Fusion | Finding]:
    """For each thing that the module looks like, its fusion or why it has none. The best first."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    kind = own_class(module)
    attempts: dict[str, Any] = {}
    if norms.looks_like_norm(module, kind):
        attempts[norms.WHAT] = lambda: norms.recognise(module, kind)
    children = forwards.children_by_role(module)
    # Packed layers have no cast to take a gate in, so their MLP only shares its first product.
    if (children.linears or not children.packed) and mlps.looks_like_mlp(module, kind):
        attempts[mlps.WHAT] = lambda: mlps.recognise(module, kind)
    if not _is_torchs(kind) and loops.lists_in(module):
        attempts[loops.WHAT] = lambda: loops.recognise(module, kind)
    # torch's own modules, such as its containers, have nothing across their children.
    if (children.linears or children.blocks or children.packed) and not _is_torchs(kind):
        attempts[forwards.WHAT] = lambda: forwards.recognise(kind, children)
    for what, attempt in attempts.items():
        try:
            if has_replaced_forward(module):
                raise Unrecognised("it has a forward of its own")
            if fusion := attempt():
                _check_subclassing(kind)
                yield fusion
        except Unrecognised as refusal:
            yield Finding(what, str(refusal))


def _is_torchs(kind: type[Module]) -> bool:
    return str(getattr(kind.forward, "__module__", "")).startswith("torch.nn.")


def _check_subclassing(kind: Any) -> None:
    if (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
        raise Unrecognised("its class has its own way to be pickled")
    try:
        trial: Any = object.__new__(kind)
        trial.__class__ = _fused_class(kind)
    except Exception as error:  # `__init_subclass__` may raise anything
        raise Unrecognised("its class takes no subclass") from error
