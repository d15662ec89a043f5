"""A hash of a value and of all the code and globals that it reaches, whatever their line numbers.

Triton's own key will not do: it has line numbers and comments, and knows a constant by its `repr`.
"""

import ast
import dataclasses
import dis
import enum
import hashlib
import sys
import uuid
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import triton.language as tl

#: Code of these packages counts by its name alone. The compiler's version is hashed elsewhere.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "triton", "typing_extensions"}
_ATOMS = (type(None), type(...), int, float, str, bytes, range, torch.dtype, tl.dtype)


def fingerprint(value: object, known: dict[Any, str]) -> str:
    """`known` keeps the hashes of functions and classes, for as long as no global changes.

    What it cannot look into gets a new hash each time, and so is never taken for unchanged.
    """
    return _hash(_words(value, known, inside=False))


def _hash(words: Iterator[str]) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()


def _words(value: Any, known: dict[Any, str], inside: bool) -> Iterator[str]:
    """`inside` a definition, `known` numbers those already met, since they may form a circle."""
    parts: Any = ()
    if isinstance(value, _ATOMS):
        yield repr(value)
    elif isinstance(value, tl.constexpr):
        parts = "constexpr", value.value
    elif isinstance(value, (tuple, list)):
        parts = type(value), len(value), *value
    elif isinstance(value, dict):
        parts = dict, len(value), *value.items()
    elif isinstance(value, (set, frozenset)):
        parts = set, sorted(value, key=repr)
    elif isinstance(value, enum.Enum):
        parts = str(value), value.value
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_consts, value.co_names, value.co_varnames
    elif name := _name_in_library(value):
        yield name
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = type(value), vars(value)
    elif not (isinstance(value, (type, FunctionType)) or hasattr(value, "src")):
        yield uuid.uuid4().hex
    elif not inside:
        if value not in known:
            known[value] = _hash(_words(value, {}, inside=True))
        yield known[value]
    elif value in known:
        yield known[value]
    else:
        known[value] = f"#{len(known)}"
        parts = "definition", _members(value) if isinstance(value, type) else _body(value)
    for part in parts:
        yield from _words(part, known, inside)


def _name_in_library(value: Any) -> str | None:
    name = getattr(value, "__qualname__", getattr(value, "__name__", None))
    module = name if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return f"{module}.{name}" if name and str(module).split(".")[0] in _LIBRARIES else None


def _members(kind: type) -> list[Any]:
    """A class's bases, fields, constants, properties and methods."""
    fields = getattr(kind, "_fields", ())
    members = [
        (name, getattr(member, "fget", getattr(member, "__func__", member)))
        for name, member in vars(kind).items()
        if name not in fields and (isinstance(member, FunctionType) or not name.startswith("__"))
    ]
    # The methods that `dataclass` and `NamedTuple` generate follow from the fields.
    return [kind.__bases__, fields, [member for member in members if not _is_generated(member[1])]]


def _is_generated(member: Any) -> bool:
    code = getattr(getattr(member, "__wrapped__", member), "__code__", None)
    return code is not None and code.co_filename == "<string>"


def _body(value: Any) -> list[Any]:
    """A function as it was imported, since its file may have changed, and the globals it names."""
    function = getattr(value, "fn", value)
    codes, doc = [function.__code__], function.__doc__
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    if any(dis.opmap["IMPORT_NAME"] in code.co_code[::2] for code in codes):
        return [object()]  # what it imports cannot be followed
    names = {name for code in codes for name in code.co_names}
    names |= {word for code in codes for word in code.co_consts if isinstance(word, str)}
    constants = tuple(None if constant is doc else constant for constant in codes[0].co_consts)
    text: Any = codes[0].replace(co_consts=constants)
    if function is not value:  # Triton compiles the syntax tree, with what Python leaves out of it
        tree: Any = ast.parse(value.src).body[0]
        del tree.body[: doc is not None]
        names |= {getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tree)}
        text = type(value), ast.dump(tree), getattr(value, "noinline", None)
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    found = _named(function.__globals__, sorted(names))
    return [text, function.__defaults__, function.__kwdefaults__, cells, found]


def _named(scope: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Those of `names` that `scope` has. One of our modules is a scope in turn."""
    found = {name: scope[name] for name in names if name in scope}
    for name, value in found.items():
        if isinstance(value, ModuleType) and not _name_in_library(value):
            found[name] = _named(vars(value), [other for other in names if other != name])
    return found
