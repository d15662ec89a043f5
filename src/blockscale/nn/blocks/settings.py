"""What a module's `forward` reads of it, so that a change to any of that is noticed."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.nn import Module

from .bindings import Binding, bindings_of, is_constant, with_inner
from .fusion import FUSION, Unrecognised

_OF_EVERY_MODULE = frozenset(dir(Module()))


@dataclasses.dataclass(frozen=True)
class Partial:
    """A `functools.partial` as a value, since each layer of a model makes its own."""

    func: Callable[..., Any]
    keywords: tuple[tuple[str, Any], ...]

    def matches(self, other: object) -> bool:
        return (
            isinstance(other, functools.partial)
            and other.func is self.func
            and not other.args
            and tuple(other.keywords.items()) == self.keywords
        )


@dataclasses.dataclass(frozen=True)
class Settings:
    """All but the parameters and children. Modules with equal settings compute the same."""

    kind: type[Module]
    forward: Callable[..., Any]
    values: tuple[tuple[str, Any], ...]
    methods: tuple[tuple[str, Callable[..., Any]], ...]
    #: What it lacks, and `forward` may ask for with `hasattr` or `getattr`.
    absent: tuple[str, ...]
    #: The module's other attributes.
    unread: tuple[str, ...]
    bindings: tuple[Binding, ...]

    def hold_for(self, module: Module) -> bool:
        for name, value in self.values:
            now = getattr(module, name, None)
            if type(value) is Partial:
                if not value.matches(now):
                    return False
            elif type(now) is not type(value) or now != value:
                return False
        for name, method in self.methods:
            if getattr(self.kind, name) is not method or name in module.__dict__:
                return False
        for binding in self.bindings:
            if not binding.holds():
                return False
        return not (self.absent and any(hasattr(module, name) for name in self.absent))


def settings_of(module: Module, kind: type[Module]) -> Settings:
    if kind.__call__ is not Module.__call__ or isinstance(module, torch.jit.ScriptModule):
        raise Unrecognised(f"a call of a {kind.__name__} may run more than its forward")
    members = {name for name, _ in module.named_parameters(recurse=False)}
    members |= {name for name, _ in module.named_children()}
    read = names_in_forward(kind) - members - _OF_EVERY_MODULE
    values, methods, absent = [], [], []
    for name in sorted(read):
        if name not in vars(module) and inspect.isfunction(inspect.getattr_static(kind, name, 0)):
            methods.append((name, getattr(kind, name)))
        elif hasattr(module, name):
            values.append((name, _as_value(name, getattr(module, name))))
        elif "hasattr" in read or "getattr" in read:
            absent.append(name)
    unread = sorted(vars(module).keys() - read - _OF_EVERY_MODULE - {FUSION})
    held = (value.func if isinstance(value, Partial) else value for _, value in values)
    bindings = bindings_of([*_methods(kind), *held])
    return Settings(
        kind, kind.forward, tuple(values), tuple(methods), tuple(absent), tuple(unread), bindings
    )


def _as_value(name: str, value: object) -> object:
    if isinstance(value, functools.partial) and not value.args:
        if is_constant((value.func, *value.keywords.values())):
            return Partial(value.func, tuple(value.keywords.items()))
    elif is_constant(value):
        return value
    raise Unrecognised(f"its forward reads {name}, which is no plain value")


def names_in_forward(kind: Any) -> frozenset[str]:
    """With its strings, which `getattr` may take."""
    return _names(kind, kind.forward)


@functools.lru_cache(1024)
def _names(kind: Any, forward: object) -> frozenset[str]:
    words = (word for code in code_of_forward(kind) for word in (*code.co_names, *code.co_consts))
    return frozenset(word for word in words if isinstance(word, str) and word.isidentifier())


def code_of_forward(kind: type[Module]) -> Iterator[CodeType]:
    for method in _methods(kind):
        yield from _code_of(method)


def _methods(kind: type[Module]) -> Iterator[FunctionType]:
    """`forward` and the methods which it names, in this class and its bases."""
    names: set[str] = set()
    pending = [["forward"]]
    while pending:
        for name in set(pending.pop()) - names:
            names.add(name)
            members = (vars(base).get(name) for base in kind.__mro__ if base is not Module)
            for member in members:
                method = member.__func__ if isinstance(member, staticmethod) else member
                if inspect.isfunction(method):
                    pending += (list(code.co_names) for code in _code_of(method))
                    yield method


def _code_of(method: FunctionType) -> Iterator[CodeType]:
    return with_inner(getattr(inspect.unwrap(method), "__code__", None))


def input_name(forward: Callable[..., Any]) -> str:
    """The keyword of the first argument after `self`."""
    return [*inspect.signature(forward).parameters, "", ""][1]
