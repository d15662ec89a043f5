"""transformers' expert and tensor parallelism wrap a module's `forward`, and keep the bound method.

That method would go on running the old class's code after a change of class, so it is replaced.
"""

import contextlib
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.nn import Module

from .classes import has_replaced_forward


def has_unknown_forward(module: Module) -> bool:
    """Whether its `forward` was replaced by one that a change of class would not reach."""
    return has_replaced_forward(module) and not _holders(module)


@contextlib.contextmanager
def rebinding(module: Module) -> Iterator[None]:
    """For a change of the module's class."""
    holders = _holders(module)
    yield
    for holder, name in holders:
        setattr(holder, name, MethodType(type(module).forward, module))


def _holders(module: Module) -> list[tuple[Any, str]]:
    """The cells and attributes in which transformers' wrappers hold the class's `forward`."""
    method, found = MethodType(type(module).forward, module), []
    pending, seen = [vars(module).get("forward")], set()
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            for holder, name in _members(value):
                member = getattr(holder, name)
                if isinstance(member, MethodType) and member == method:
                    found.append((holder, name))
                else:
                    pending.append(member)
    return found


def _members(value: Any) -> list[tuple[Any, str]]:
    """Other code may hold the method in ways that this search would miss."""
    is_function = isinstance(value, FunctionType)
    home = value.__globals__.get("__name__") if is_function else type(value).__module__
    if not str(home).startswith("transformers.") or isinstance(value, Module):
        return []
    if is_function:
        empty = CellType()
        return [(cell, "cell_contents") for cell in value.__closure__ or () if empty != cell]
    return [(value, name) for name in getattr(value, "__dict__", ())]
