"""Finds what can be fused across the children of a module, and rewrites its `forward` for that.

With `f` for the module's `FusedForward`, these are all the changes:

| The model's code | Becomes |
|---|---|
| `self.q(x)` ... `self.k(x)` | `x, ys = f.project(self, ("q", "k"), x)`, and then for each call `ys.pop(0) if 0 in ys else self.q(x)` |
| `self.norm(x)`, read only by such calls | `f.defer(self, "norm", x)` |
| `self.norm(x)`, read only by `self.mlp` | `f.defer_to(self, "norm", "mlp", 0, x)` |
| `self.q(self.norm(x))` | `f.linear(self, "q", f.defer(self, "norm", x))` |
| `self.norm(x)`, and later `x += ...` | The same with `f.spare(x)` for `x` |
| `rope(q, k, cos, sin)` | `f.rotate("rope", rope, q, k, cos, sin)` |
"""  # noqa: E501

import ast
import dataclasses
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from .flow import Flow, assigns, blocks, certain_calls, end, only_input, start
from .fusion import FUSION, Slot


class Children(NamedTuple):
    linears: frozenset[str]
    #: They share their products as Linears do, but have no cast that could take a norm in.
    packed: frozenset[str]
    norms: frozenset[str]
    #: Those that have Linears inside.
    blocks: frozenset[str]


class Deferral(NamedTuple):
    norm: str
    #: Linears, or one block.
    readers: tuple[str, ...]
    #: Of the block's call.
    slot: Slot | None = None


class Sites(NamedTuple):
    """What was rewritten."""

    #: Linears that read one value.
    groups: list[tuple[str, ...]]
    deferrals: list[Deferral]
    #: The names of global functions.
    rotations: list[str]
    #: The parameters that may be a `Deferred` norm, with the Linears that read each.
    inputs: dict[Slot, tuple[str, ...]]
    #: The norms that get a copy of their input.
    spared: list[str]


@dataclasses.dataclass
class _Group:
    """Calls of Linears on one value, from `block[first]` to `block[last]`."""

    variable: str
    block: list[ast.stmt]
    first: int
    last: int
    calls: dict[str, ast.Call]
    takes_norm: bool = False


def rewrite(tree: ast.FunctionDef, code: CodeType, children: Children) -> Sites:
    """Changes `tree` in place."""
    return _Rewriter(Flow(tree, code, children.linears | children.packed), children).run()


class _Rewriter(ast.NodeTransformer):
    def __init__(self, flow: Flow, children: Children) -> None:
        self.flow, self.children = flow, children
        self.sites = Sites([], [], [], {}, [])
        self.groups: list[_Group] = []
        # The tree changes only once all is found, because the answers of `flow` rest on it.
        #: For a call, the helper that replaces it, and what that takes before the call's arguments.
        self.helpers: dict[ast.AST, tuple[str, list[ast.expr]]] = {}
        #: For a call of a group, the variable that has its result, and its place there.
        self.results: dict[ast.AST, tuple[str, int]] = {}
        self.spared: set[ast.AST] = set()
        self.before: dict[ast.AST, list[ast.stmt]] = {}
        self.after: dict[ast.AST, list[ast.stmt]] = {}

    def run(self) -> Sites:
        if self.flow.is_opaque:
            return self.sites
        tree = self.flow.tree
        for block in blocks(tree.body):
            self.groups += self._groups(block)
        self._find_inputs()
        for block in blocks(tree.body):
            for index, statement in enumerate(block):
                self._find_assigned_norm(statement, block[index + 1 :])
                for call in certain_calls(statement):
                    self._find_nested_norms(call)
        for node in ast.walk(tree):
            self._find_rotation(node)
            self._find_overwritten_input(node)
        for number, group in enumerate(self.groups):
            if len(group.calls) > 1 or group.takes_norm:
                self._share(group, f"_blockscale_{number}")
        self.visit(tree)
        return self.sites

    def _groups(self, block: list[ast.stmt]) -> Iterator[_Group]:
        latest: dict[str, _Group] = {}
        for index, statement in enumerate(block):
            for call in certain_calls(statement):
                name, x = self.flow.child(call), only_input(call)
                if name not in self.flow.linears or not isinstance(x, ast.Name):
                    continue
                if x.id not in self.flow.variables:
                    continue
                group = latest.get(x.id)
                if (
                    group is not None
                    and name not in group.calls
                    and not assigns(block[group.first : index], x.id)
                    and self.flow.is_unchanged(x, start(block[group.first]), call)
                ):
                    group.calls[name], group.last = call, index
                elif self.flow.is_unchanged(x, start(statement), call):
                    latest[x.id] = _Group(x.id, block, index, index, {name: call})
                    yield latest[x.id]

    def _group_of(self, readers: list[ast.Name] | None) -> _Group | None:
        """The group whose inputs are exactly these, if it can take a norm in."""
        for group in self.groups:
            inputs = {call.args[0] for call in group.calls.values()}
            if inputs == set(readers or ()) and self.children.packed.isdisjoint(group.calls):
                return group
        return None

    def _find_inputs(self) -> None:
        flow = self.flow
        for name in flow.variables.intersection(flow.parameters[1:]):
            group = self._group_of(flow.readers(name, flow.tree.body))
            if group is None:
                continue
            *_, last = group.calls.values()
            if flow.is_unchanged(last.args[0], start(flow.tree.body[0]), last):
                group.takes_norm = True
                self.sites.inputs[name] = tuple(group.calls)
                if name in flow.positional:
                    self.sites.inputs[flow.positional.index(name) - 1] = tuple(group.calls)

    def _is_norm(self, node: ast.AST) -> bool:
        is_named = self.flow.child(node) in self.children.norms
        return is_named and isinstance(node, ast.Call) and only_input(node) is not None

    def _find_assigned_norm(self, statement: ast.stmt, rest: list[ast.stmt]) -> None:
        """`h = self.norm(x)`"""
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() as norm):
                if not self._is_norm(norm) or name not in self.flow.variables:
                    return
            case _:
                return
        readers = self.flow.readers(name, rest)
        if group := self._group_of(readers):
            *_, last = group.calls.values()
            if self.flow.is_unchanged(norm.args[0], end(statement), last):
                group.takes_norm = True
                self._defer(norm, tuple(group.calls))
        elif readers is not None and len(readers) == 1:
            for call in (call for later in rest for call in certain_calls(later)):
                self._defer_to_block(norm, readers[0], call)

    def _find_nested_norms(self, call: ast.Call) -> None:
        """`self.child(self.norm(x))`"""
        name = self.flow.child(call)
        for _, argument in _arguments(call):
            if not (isinstance(argument, ast.Call) and self._is_norm(argument)):
                continue
            if name in self.children.linears and argument is only_input(call):
                self._defer(argument, (name,))
                self.helpers[call] = "linear", self._owner_and(name)
            else:
                self._defer_to_block(argument, argument, call)

    def _defer(self, norm: ast.Call, linears: tuple[str, ...]) -> None:
        name: Any = self.flow.child(norm)
        self.sites.deferrals.append(Deferral(name, linears))
        self.helpers[norm] = "defer", self._owner_and(name)

    def _defer_to_block(self, norm: ast.Call, reader: ast.expr, call: ast.Call) -> None:
        name: Any = self.flow.child(norm)
        block = self.flow.child(call)
        slot = next((slot for slot, argument in _arguments(call) if argument is reader), None)
        if slot is None or block not in self.children.blocks:
            return
        if self.flow.is_unchanged(norm.args[0], end(norm), call):
            self.sites.deferrals.append(Deferral(name, (block,), slot))
            self.helpers[norm] = "defer_to", self._owner_and(name, block, slot)

    def _find_rotation(self, node: ast.AST) -> None:
        """The words keep trial runs from functions that have nothing to do with it."""
        match node:
            case ast.Call(func=ast.Name(id=name) as function, args=[_, _, cos, _], keywords=[]):
                is_named = "cos" in ast.unparse(cos) or "rot" in name or "rope" in name
                is_spread = any(isinstance(argument, ast.Starred) for argument in node.args)
                if is_named and not is_spread and name not in self.flow.locals:
                    if name not in self.sites.rotations:
                        self.sites.rotations.append(name)
                    self.helpers[node] = "rotate", [ast.Constant(name), function]

    def _find_overwritten_input(self, node: Any) -> None:
        """`x += self.mlp(self.norm(x))`"""
        if self._is_norm(node) and self.flow.is_written_later(node):
            self.sites.spared.append(node.func.attr)
            self.spared.add(node)

    def _share(self, group: _Group, results: str) -> None:
        x, names, owner = group.variable, tuple(group.calls), self.flow.owner
        first, last = group.block[group.first], group.block[group.last]
        project = f"{x}, {results} = {owner}.{FUSION}.project({owner}, {names!r}, {x})"
        self.before.setdefault(first, []).append(parse_statement(project, first))
        self.after.setdefault(last, []).append(parse_statement(f"del {results}", last))
        for index, call in enumerate(group.calls.values()):
            self.results[call] = results, index
        if len(names) > 1:
            self.sites.groups.append(names)

    def _owner_and(self, *constants: Any) -> list[ast.expr]:
        return [ast.Name(self.flow.owner, ast.Load()), *map(ast.Constant, constants)]

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        if isinstance(node, ast.Call) and node in self.spared:
            spare = parse_statement(f"{self.flow.owner}.{FUSION}.spare()", node).value
            spare.args, node.args = node.args, [spare]
        if isinstance(node, ast.Call) and node in self.helpers:
            helper, leading = self.helpers[node]
            node.func = parse_statement(f"{self.flow.owner}.{FUSION}.{helper}", node).value
            node.args = [*leading, *node.args]
        elif node in self.results:
            # Taken out, so that it is freed when the model's own result would be.
            results, index = self.results[node]
            choice = parse_statement(
                f"{results}.pop({index}) if {index} in {results} else ...", node
            ).value
            choice.orelse = node
            return choice
        elif node in self.before or node in self.after:
            return [*self.before.get(node, ()), node, *self.after.get(node, ())]
        return node


def _arguments(call: ast.Call) -> Iterator[tuple[Slot, ast.expr]]:
    """Those whose slots are known."""
    for index, argument in enumerate(call.args):
        if isinstance(argument, ast.Starred):
            break
        yield index, argument
    yield from ((keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg)


def parse_statement(statement: str, place: ast.AST) -> Any:
    """Tracebacks show it at `place`."""
    (parsed,) = ast.parse(statement).body
    for node in ast.walk(parsed):
        ast.copy_location(node, place)
    return parsed
