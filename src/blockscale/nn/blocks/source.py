"""Finds the source of a loaded function, and makes a function of a changed copy of it."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from .bindings import with_inner
from .fusion import Unrecognised

_DEFINITIONS = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


class Source:
    """A function's syntax tree, which its holder may change before `rebuild`."""

    def __init__(self, outermost: Callable[..., Any]) -> None:
        *self.decorators, self.function = _unwrap(outermost)
        code = self.function.__code__
        statements = _parse(
            "".join(linecache.getlines(code.co_filename, self.function.__globals__))
        )
        top = next(
            (s for s in statements if _first_line(s) <= code.co_firstlineno <= _end(s)), None
        )
        if top is None:
            raise Unrecognised("the source of its forward is not available")
        own = copy.deepcopy(top)
        # Python compiles a call through an imported name in another way. A file's imports count
        # for that, and a notebook's do not, because it compiles each statement alone.
        in_file = [
            own if s is top else s for s in statements if s is top or type(s) not in _DEFINITIONS
        ]
        trees = [
            node
            for node in ast.walk(own)
            if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno
        ]
        for self._statements in in_file, [own]:
            if trees and self._compile() == code:
                self.tree = trees[0]
                return
        raise Unrecognised("the source of its forward is not what was loaded")

    def _compile(self) -> CodeType | None:
        code = self.function.__code__
        module = ast.fix_missing_locations(ast.Module(self._statements, []))
        flags = code.co_flags & __future__.annotations.compiler_flag
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # its import has given them
                compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
        except SyntaxError:
            return None
        place = code.co_name, code.co_firstlineno
        return next(
            (c for c in with_inner(compiled) if (c.co_name, c.co_firstlineno) == place), None
        )

    def rebuild(self) -> Callable[..., Any]:
        """With the globals, the closure and the decorators of the original."""
        code = self._compile()
        assert code is not None and code.co_freevars == self.function.__code__.co_freevars
        old, new = self.function, _copy(self.function, code, self.function.__closure__)
        for decorator in reversed(self.decorators):
            cells = (CellType(new) if _holds(c, old) else c for c in decorator.__closure__ or ())
            old, new = decorator, _copy(decorator, decorator.__code__, tuple(cells))
        return new


def _unwrap(function: Any) -> list[FunctionType]:
    """From the outermost decorator's wrapper to the function itself."""
    if isinstance(function, FunctionType):
        inner = getattr(function, "__wrapped__", None)
        if inner is None:
            return [function]
        if any(_holds(cell, inner) for cell in function.__closure__ or ()):
            return [function, *_unwrap(inner)]
    raise Unrecognised("its forward has a decorator that is no plain function")


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


def _copy(
    function: FunctionType, code: CodeType, closure: tuple[CellType, ...] | None
) -> FunctionType:
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__, new.__qualname__ = function.__kwdefaults__, function.__qualname__
    return new


@functools.lru_cache(4)
def _parse(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _end(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno
