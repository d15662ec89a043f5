"""Compiles a step's vector code with Numba, and keeps the result on disk."""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.core import types
from numba.extending import intrinsic

from . import memory
from .vector import Value

#: Emits a step's code, given its constants by position and its operands by name.
Emit = Callable[..., None]


class Step(NamedTuple):
    #: A C function of the addresses of a thread's frame and of `words`.
    function: Any
    words: list[int]


def step(emit: Emit, *constants: object, **operands: object) -> Step:
    """The code is compiled once for each set of `constants`, and of operands that are `None`."""
    words: list[int] = []

    def number(word: int) -> int:
        words.append(word)
        return len(words) - 1

    numbered = tuple((name, _map(operand, number)) for name, operand in operands.items())
    return Step(_compile(emit, constants, numbered), words)


def _map(operand: Any, convert: Callable[[int], Any], frame: Value | None = None) -> Any:
    """`operand` with each integer converted and, in a `frame`, each tuple bound."""
    if not isinstance(operand, tuple):
        return None if operand is None else convert(operand)
    mapped: Any = type(operand)(*(_map(part, convert, frame) for part in operand))
    return mapped.bind(frame) if frame is not None and hasattr(mapped, "bind") else mapped


#: By name: Numba's cache key holds a function's closure, which must pickle the same each time.
_bodies: dict[str, Callable[[Value, Value], None]] = {}


@intrinsic(prefer_literal=True)
def _inline_body(typing_context: Any, name: Any, frame: Any, words: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _bodies[name.literal_value](Value(builder, values[1]), Value(builder, values[2]))
        return context.get_dummy_value()

    return types.void(name, frame, words), generate


@functools.cache
def _compile(
    emit: Emit, constants: tuple[object, ...], operands: tuple[tuple[str, Any], ...]
) -> Any:
    def body(frame: Value, words: Value) -> None:
        def load(index: int) -> Value:
            return memory.load_scalar(words + 8 * index, 64)

        emit(*constants, **{key: _map(operand, load, frame) for key, operand in operands})

    label = "_".join(re.findall(r"\w+", f"{emit.__name__} {constants}"))
    name = f"{label}_{hashlib.sha256(repr(operands).encode()).hexdigest()[:8]}"
    _bodies[name] = body

    def function(frame: int, words: int) -> None:
        _inline_body(name, frame, words)

    signature = types.void(types.int64, types.int64)
    return numba.cfunc(signature, cache=True, error_model="numpy")(named(function, name))


@functools.cache
def _source_hash() -> str:
    """Of all the code that ends up in a kernel. Numba itself watches only a function's own file."""
    package = Path(__file__).parent
    digest = hashlib.sha256()
    for path in itertools.chain(sorted(package.glob("*.py")), [package.parent / "formats.py"]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def named(function: Callable[..., None], name: str) -> Callable[..., None]:
    """Give `function` cache files of its own, which no edit of the sources leaves valid."""
    # Numba names cache files after the function. Files of their own also keep two processes
    # that compile different variants at once from taking the same slot of a shared index.
    function.__qualname__ = f"{name}_{_source_hash()}"
    return function
