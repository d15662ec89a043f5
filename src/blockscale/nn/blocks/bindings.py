"""What a function reads besides its arguments: globals, closures, and the helpers found there.

A trial run sees these only as they are at that moment. So each must be a constant or plain code,
and must still be the same object when a fusion stands in for the function.
"""

import contextlib
import dataclasses
import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .fusion import Unrecognised

_CONSTANTS = bool, int, float, str, type(None), torch.dtype, FunctionType, BuiltinFunctionType
#: A trial run sees what these do, apart from the functions that ask for a state. `kernels`
#: wraps a function so that a kernel for the same formula can take its place.
_LIBRARIES = frozenset({"torch", "math", "builtins", "kernels"})
_QUERIES = "is_", "get_"


@dataclasses.dataclass(frozen=True)
class Binding:
    name: str
    read: Callable[[], Any] = dataclasses.field(compare=False)
    value: Any = dataclasses.field(compare=False)
    #: Of the holder and the value, which count by identity.
    addresses: tuple[int, int]

    def holds(self) -> bool:
        return self.read() is self.value


def bindings_of(functions: Iterable[Any]) -> tuple[Binding, ...]:
    found: dict[Binding, None] = {}
    pending, seen = list(functions), set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if _is_of_library(function.__globals__.get("__name__")):
            pending += _wrapped_by(function)
            continue
        for binding in _read_by(function):
            found[binding] = None
            pending.append(binding.value)
    return tuple(found)


def _wrapped_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield cell.cell_contents


def _read_by(function: FunctionType) -> Iterator[Binding]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for code in with_inner(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            name = step.argval
            is_free = step.opname.endswith("_DEREF") and name in cells
            if step.opname == "IMPORT_NAME":
                raise Unrecognised(f"it imports {name}")
            if step.opname == "LOAD_GLOBAL" and name in ("print", "breakpoint"):
                raise Unrecognised(f"it uses {name}")
            if is_free or step.opname.endswith("_GLOBAL"):
                if not step.opname.startswith("LOAD"):
                    raise Unrecognised(f"it sets {name}")
                holder = cells[name] if is_free else function.__globals__
                # What `super()` reads is never assigned.
                if name != "__class__" and (is_free or name in function.__globals__):
                    yield from _along(holder, name, _attributes(steps[index + 1 :]))


def _attributes(steps: Iterable[dis.Instruction]) -> Iterator[str]:
    for step in steps:
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return
        yield step.argval


def _along(holder: Any, name: str, attributes: Iterator[str]) -> Iterator[Binding]:
    """Follows a dotted name through modules and classes."""
    while True:
        read = _reader(holder, name)
        try:
            value = read()
        except NameError:  # the cell is empty
            raise Unrecognised(f"it reads {name}, which has no value") from None
        binding = Binding(name, read, value, (id(holder), id(value)))
        home = value.__name__ if isinstance(value, ModuleType) else None
        if isinstance(value, (type, BuiltinFunctionType)):
            home = value.__module__
        if _is_of_library(home):
            for word in (value.__name__, *attributes):
                if word.startswith(_QUERIES):
                    raise Unrecognised(f"it asks {word}")
            if not isinstance(value, ModuleType):
                yield binding
            return
        is_namespace = isinstance(value, (ModuleType, type))
        if inspect.isbuiltin(value) or not (is_namespace or is_constant(value)):
            raise Unrecognised(f"it reads {name}, which is no plain value")
        yield binding
        if not is_namespace or (attribute := next(attributes, None)) is None:
            return
        holder, name = value, attribute


def _reader(holder: Any, name: str) -> Callable[[], Any]:
    """Of a function's globals, a cell, a module or a class."""
    if type(holder) is CellType:  # Dynamo traces a cell only as part of a closure
        return FunctionType((lambda: holder).__code__, globals(), closure=(holder,))
    if type(holder) is dict:
        return lambda: holder.get(name)
    return lambda: getattr(holder, name, None)


def _is_of_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANTS)


def with_inner(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from with_inner(constant)
