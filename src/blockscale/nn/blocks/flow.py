"""Answers questions about where the values of a `forward` go, from its syntax tree.

Each answer errs on the side that leaves the code as it is.
"""

import ast
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from .norms import Deferred

_SIMPLE = ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return
_MAY_NOT_RUN = (
    *(ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
_INTERRUPTIONS = ast.Return, ast.Yield, ast.YieldFrom, ast.NamedExpr

#: A line and a column. Outside `_MAY_NOT_RUN`, calls run in the order in which they end.
Position = tuple[int, int]


def start(node: Any) -> Position:
    return node.lineno, node.col_offset


def end(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset


def blocks(statements: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """These statements, and those under `if` and `with`. All run at most once, in order."""
    yield statements
    for statement in statements:
        if isinstance(statement, (ast.If, ast.With)):
            yield from blocks(statement.body)
            yield from blocks(getattr(statement, "orelse", []))


def certain_calls(statement: ast.stmt) -> list[ast.Call]:
    """The calls that the statement makes whenever it runs, in their order."""

    def calls(node: ast.AST) -> Iterator[ast.Call]:
        if not isinstance(node, _MAY_NOT_RUN):
            for child in ast.iter_child_nodes(node):
                yield from calls(child)
            if isinstance(node, ast.Call):
                yield node

    return sorted(calls(statement), key=end) if isinstance(statement, _SIMPLE) else []


def only_input(call: ast.Call) -> ast.expr | None:
    is_single = len(call.args) == 1 and not call.keywords
    return call.args[0] if is_single and not isinstance(call.args[0], ast.Starred) else None


def assigns(statements: Sequence[ast.AST], name: str) -> bool:
    return any(
        isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load)
        for statement in statements
        for node in ast.walk(statement)
    )


class Flow:
    def __init__(self, tree: ast.FunctionDef, code: CodeType, linears: frozenset[str]) -> None:
        self.tree, self.linears = tree, linears
        self.positional = [a.arg for a in (*tree.args.posonlyargs, *tree.args.args)]
        self.parameters = [*self.positional, *(a.arg for a in tree.args.kwonlyargs)]
        self.owner = self.positional[0] if self.positional else ""
        #: The local variables that no inner function can read.
        self.variables = set(code.co_varnames) - set(code.co_cellvars)
        self.locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.is_opaque = assigns(tree.body, self.owner) or any(
            name in code.co_names for name in ("locals", "vars", "eval", "exec")
        )

    def child(self, node: ast.AST | None) -> str | None:
        """The `name` of a call `self.name(...)`."""
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=name)):
                return name if owner == self.owner else None
        return None

    def readers(self, name: str, statements: Sequence[ast.stmt]) -> list[ast.Name] | None:
        """What may read the values that `name` has before `statements`, which end a block."""
        found: list[ast.Name] = []
        for statement in statements:
            found += (node for node in _value_reads(statement) if node.id == name)
            if isinstance(statement, ast.Return) or _replaces(statement, name):
                return found
        if statements and statements[-1] is not self.tree.body[-1]:
            later = (n for n in _value_reads(self.tree) if start(n) >= end(statements[-1]))
            if any(node.id == name for node in later):
                return None
        return found

    def is_unchanged(self, value: ast.AST, since: Position, until: ast.Call) -> bool:
        """Whether the code between runs to its end, and changes neither `value` nor a layer."""
        aliases = self._aliases(self._names(value), end(until))
        # The caller may pass one tensor twice.
        exposed = self._aliases(aliases | set(self.parameters), end(until))
        for node in ast.walk(self.tree):
            if not isinstance(node, (ast.expr, ast.stmt)) or node is until:
                continue
            if start(node) < since or end(node) > end(until):
                continue
            if isinstance(node, _INTERRUPTIONS) and end(node) < end(until):
                return False
            if isinstance(node, ast.Call) and self._names(node) & aliases:
                return False
            if self.child(node) and self._names(node) & exposed:  # such as a ReLU in place
                return False
            if any(_root(target) in exposed for target in _written(node)):
                return False
            if self._may_change_layers(node):
                return False
        return True

    def _may_change_layers(self, node: ast.AST) -> bool:
        """Such as `self.k.weight.data = w`, `self.update()` or `torch.set_grad_enabled(False)`."""
        match node:
            case ast.Expr(value=ast.Call(func=function)):
                names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
                return self.owner in names or getattr(function, "attr", "").startswith("set_")
        return any(_root(target) == self.owner for target in _written(node))

    def is_written_later(self, call: ast.Call) -> bool:
        """Whether the code visibly writes into the call's input afterwards.

        This answer errs towards no: a needless copy costs time, and autograd reports a missed one.
        """
        nodes = [node for node in ast.walk(self.tree) if isinstance(node, (ast.expr, ast.stmt))]
        nodes.sort(key=lambda node: (end(node), isinstance(node, ast.stmt)))
        if any(isinstance(node, (ast.For, ast.While)) for node in nodes):
            nodes *= 2
        #: For each variable, the assignments whose memory it may share.
        origins: dict[str, set[object]] = {n: {n} for n in self.locals - {self.owner}}
        read: set[object] = set()

        def origins_of(value: ast.expr) -> set[object]:
            while isinstance(value, (ast.Attribute, ast.Subscript, ast.Call)):  # maybe a view
                value = value.func if isinstance(value, ast.Call) else value.value
            return origins.get(_root(value) or "", set())

        for node in nodes:
            if node is call:
                read |= origins_of(call.args[0])
            elif any(origins_of(target) & read for target in _written(node)):
                return True
            elif isinstance(node, ast.Assign):
                shared = origins_of(node.value) | {node}
                origins |= {name: shared for name in origins if assigns(node.targets, name)}
        return False

    def _names(self, node: ast.AST) -> set[str]:
        """The variables whose memory the expression may write into, or give a view of."""
        if self.child(node) in self.linears or _is_form(node):
            return set()
        if isinstance(node, ast.Name):
            return {node.id} & self.locals - {self.owner}
        return set().union(*map(self._names, ast.iter_child_nodes(node)))

    def _aliases(self, names: set[str], before: Position) -> set[str]:
        assignments = [
            self._names(node)
            for node in ast.walk(self.tree)
            if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and end(node) < before
        ]
        while (more := names.union(*(linked for linked in assignments if linked & names))) != names:
            names = more
        return names


def _is_form(node: ast.AST) -> bool:
    """Such as `x.shape`."""
    is_attribute = isinstance(node, ast.Attribute) and node.attr in Deferred.FORM
    return is_attribute and isinstance(getattr(node, "value", None), ast.Name)


def _value_reads(node: ast.AST) -> Iterator[ast.Name]:
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
        yield node
    elif not _is_form(node):
        for child in ast.iter_child_nodes(node):
            yield from _value_reads(child)


def _replaces(statement: ast.stmt, name: str) -> bool:
    return isinstance(statement, ast.Assign) and assigns(statement.targets, name)


def _written(node: ast.AST) -> Iterator[ast.expr]:
    """What the node changes in place, by torch's conventions."""
    if isinstance(node, ast.AugAssign):
        yield node.target
    elif isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        yield node
    elif isinstance(node, ast.Call):
        options = {keyword.arg: keyword.value for keyword in node.keywords}
        if getattr(node.func, "attr", "").endswith("_") or "inplace" in options:
            yield from (node.func, *node.args[:1])
        if "out" in options:
            yield options["out"]


def _root(node: ast.expr) -> str | None:
    """The `x` of `x.data[0]`."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
