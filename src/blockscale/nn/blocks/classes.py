"""Changes the class of a module that stays the same object. Pickles name this module."""

import functools
import inspect
from types import MethodType
from typing import Any

from torch.nn import Module


def _forward_slot(module: Module) -> str:
    """accelerate's hooks replace `forward`, and call what it was under another name."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def has_replaced_forward(module: Module) -> bool:
    forward = vars(module).get(_forward_slot(module))
    return forward is not None and forward != MethodType(type(module).forward, module)


def change_class(module: Module, kind: type[Module]) -> None:
    """Also where the old class's `forward` was bound to the module."""
    is_replaced = has_replaced_forward(module)
    module.__class__ = kind
    if not is_replaced:
        vars(module).pop(_forward_slot(module), None)
        if "_hf_hook" in vars(module):
            vars(module)["_old_forward"] = MethodType(kind.forward, module)


@functools.cache
def rebased(kind: Any, old: Any, new: Any) -> Any:
    """`kind` with `new` in place of `old`, which it is or which FSDP2 has derived it from."""
    if kind is old:
        return new
    bases = tuple(rebased(b, old, new) if issubclass(b, old) else b for b in kind.__bases__)
    namespace = dict(vars(kind))
    # transformers wraps the `forward` of each subclass of a layer, and will do so again.
    if inspect.unwrap(kind.forward) is inspect.unwrap(old.forward):
        namespace.pop("forward", None)
    return type(kind)(kind.__name__, bases, namespace)


@functools.cache
def with_base(base: Any, kind: Any) -> Any:
    """`kind` behind `base`. transformers and accelerate find modules by their class's name, so it
    keeps that, unless `base` has a `_prefix` for it."""
    name = getattr(base, "_prefix", "") + kind.__name__
    return type(kind)(name, (base, kind), {"_own_class": kind})


def empty_with_base(base: Any, kind: Any) -> Module:
    """Pickles name this function, since the class has no name to be imported by."""
    empty: Module = object.__new__(with_base(base, kind))
    return empty


def add_base(module: Module, base: Any) -> None:
    """Below the classes that FSDP2 and parametrizations derive, which must stay outermost."""
    kind: Any = type(module)
    own: Any = next(each for each in kind.__mro__ if not each.__module__.startswith("torch."))
    change_class(module, rebased(kind, own, with_base(base, own)))


def remove_base(module: Any, base: Any) -> None:
    kind: Any = type(module)
    change_class(module, rebased(kind, with_base(base, module._own_class), module._own_class))


def is_restored(module: Module) -> bool:
    """A copy that starts at a child which refers to its parent restores the parent first."""
    return all(map(vars, module.modules()))
