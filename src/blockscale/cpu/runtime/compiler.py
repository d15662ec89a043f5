"""Compiles a step's vector code with Numba, and keeps the result on disk."""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite.binding import ffi
from numba.core import types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from ... import forks
from ..simd import memory
from ..simd.vector import Value
from . import disk_cache, subnormals

# Other users of Numba take these too, as does the collector when it frees LLVM's objects.
forks.wait_for(global_compiler_lock, ffi.lib._lock)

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

    function.__qualname__ = name  # which names its symbol and its cache file
    signature = (types.int64, types.int64), types.void
    compiled = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
    _load_or_compile(compiled, function)
    return compiled


def kernel(function: Callable[..., None], *examples: object) -> Any:
    """`function` for arguments like `examples`, to run without the GIL.

    Numba would type them and compile in the first call, for which a fork does not wait.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    _load_or_compile(compiled, function, tuple(map(numba.typeof, examples)))
    compiled.disable_compile()
    return compiled


def _load_or_compile(compiled: Any, function: Callable[..., None], *arguments: Any) -> None:
    compiled._cache = disk_cache.for_function(function)
    # In the caller's thread a constant could be flushed to zero, and LLVM's callbacks into Python
    # would swallow Ctrl-C and leave their work undone.
    subnormals.keep_in_new_thread(compiled.compile, *arguments)
