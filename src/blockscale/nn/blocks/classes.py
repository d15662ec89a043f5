"""Changes the class of a module that stays the same object."""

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
