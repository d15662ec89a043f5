"""Finds the statements of a method that may be no more than a mixture's loop over its experts.

A trial run would miss a capacity that only many tokens reach, or a dropout in training. So these
statements may use only what it takes to sort, gather and add, and no number that a trial does not
reach. That also makes them safe to run on their own.
"""

import ast
import copy
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from .flow import Flow
from .fusion import Unrecognised

#: The name of the list of experts in a span's code.
EXPERTS = "_blockscale_experts"
#: The name of the function through which a span's code passes each result of its arithmetic.
NOTE = "_blockscale_note"
_NODES = (
    *(ast.Assign, ast.AugAssign, ast.Expr, ast.For, ast.If, ast.IfExp, ast.Continue, ast.Pass),
    *(ast.Call, ast.keyword, ast.Starred, ast.Subscript, ast.Slice, ast.Tuple, ast.List),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.UnaryOp, ast.USub, ast.Not),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Gt, ast.Load, ast.Store),
)
_ATTRIBUTES = frozenset(
    {
        *("nn", "functional", "shape", "size", "numel", "dtype", "device", "append"),
        *("to", "type", "type_as", "float", "float32", "long", "cpu", "numpy", "tolist", "item"),
        *("view", "reshape", "flatten", "permute", "squeeze", "unsqueeze", "contiguous", "cat"),
        *("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"),
        *("one_hot", "where", "nonzero", "greater", "any", "argsort", "bincount", "cumsum"),
        *("repeat_interleave", "index_select", "scatter_", "index_add_", "sum", "mul", "mul_"),
    }
)
_BUILTINS = {function.__name__: function for function in (range, len, enumerate, int)}
_LIBRARIES = torch, torch.nn, torch.nn.functional
#: Enough for the axes of a matrix of choices.
_LARGEST_LITERAL = 2
_OPERATORS = ast.operator, ast.cmpop, ast.unaryop
_CONDITIONS = ast.Compare, ast.BoolOp, ast.UnaryOp, ast.cmpop, ast.boolop, ast.unaryop, ast.Constant

#: The names after `self`, as in `self.config.top_k`.
Path = tuple[str, ...]


class Listing(NamedTuple):
    """A list of experts."""

    #: Its name in the module, or "" for the module itself.
    name: str
    size: int
    #: Of a token.
    width: int

    @property
    def trial_width(self) -> int:
        """Small, and no more to be taken for a number of experts than the true one is."""
        return self.width if self.width <= self.size else 5 if self.size != 5 else 7


class Span(NamedTuple):
    """The statements `block[first : last + 1]`."""

    block: list[ast.stmt]
    first: int
    last: int
    #: They run as a module, with `names`, the `inputs`, `EXPERTS` and `NOTE` for its globals.
    code: CodeType
    names: dict[str, Any]
    inputs: tuple[str, ...]
    #: The one variable that they assign and that is read later, if there is one.
    result: str | None
    #: The inputs that they assign, and of which only the dtype or the device is read later.
    reassigned: frozenset[str]
    #: The module's attributes, whose values stand in `code`.
    values: dict[Path, Any]


def path_of(node: ast.AST, owner: str) -> Path | None:
    names: Path = ()
    while isinstance(node, ast.Attribute):
        names = node.attr, *names
        node = node.value
    return names if isinstance(node, ast.Name) and node.id == owner else None


def paths_in(node: ast.AST, owner: str) -> Iterator[Path]:
    path = path_of(node, owner)
    if path is not None:
        yield path
    else:
        for child in ast.iter_child_nodes(node):
            yield from paths_in(child, owner)


class Place(NamedTuple):
    """Of a loop: `block[at]`."""

    block: list[ast.stmt]
    at: int
    #: What may run after the block.
    later: list[ast.stmt]


def loops_over(
    listing: Listing,
    owner: str,
    block: list[ast.stmt],
    seen: set[ast.stmt],
    later: Sequence[ast.stmt] = (),
) -> Iterator[Place]:
    """Those that run at most once in a call, and are not among those `seen`."""
    for index, statement in enumerate(block):
        if isinstance(statement, ast.For) and statement not in seen:
            if tuple(filter(None, [listing.name])) in paths_in(statement, owner):
                yield Place(block, index, [*later])
        elif isinstance(statement, (ast.If, ast.With)):
            for inner in statement.body, getattr(statement, "orelse", []):
                yield from loops_over(listing, owner, inner, seen, [*block[index + 1 :], *later])


def spans_around(
    place: Place, flow: Flow, listing: Listing, values: Mapping[Path, Any], names: Mapping[str, Any]
) -> Iterator[Span]:
    """The shortest first. `values` are the module's plain attributes, and `names` the globals."""
    block, parts = place.block, {}

    def add(index: int) -> None:
        parts[index] = _Closed(flow, listing, values, names, block[index])

    add(place.at)
    for side in range(place.at - 1, -1, -1), range(place.at + 1, len(block)):
        for index in side:
            try:
                add(index)
            except Unrecognised:
                break
    ends = [(first, last) for first in parts for last in parts if first <= place.at <= last]
    for first, last in sorted(ends, key=lambda pair: pair[1] - pair[0]):
        if span := _span(place, first, last, [parts[i] for i in range(first, last + 1)], flow):
            yield span


def _span(place: Place, first: int, last: int, parts: list["_Closed"], flow: Flow) -> Span | None:
    module = ast.Module([statement for part in parts for statement in part.body], [])
    inputs: dict[str, None] = {}
    assigned: set[str] = set()
    for name, is_read in _uses(module):
        if not is_read:
            assigned.add(name)
        elif name in flow.locals and name not in assigned:
            inputs[name] = None
    later = [n for s in (*place.block[last + 1 :], *place.later) for n in ast.walk(s)]
    kinds = {
        node.value
        for node in later
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "device")
    }
    # An augmented assignment and `del` need the variable too.
    changed = {node.target for node in later if isinstance(node, ast.AugAssign)}
    reads = [
        node
        for node in later
        if isinstance(node, ast.Name) and (node in changed or not isinstance(node.ctx, ast.Store))
    ]
    results = assigned & {n.id for n in reads if n not in kinds or n.id not in inputs}
    if len(results) > 1 or not assigned <= flow.variables:
        return None
    return Span(
        place.block,
        first,
        last,
        compile(ast.fix_missing_locations(module), "<loop over experts>", "exec"),
        {name: value for part in parts for name, value in part.names.items()},
        tuple(inputs),
        next(iter(results), None),
        frozenset(assigned & {node.id for node in reads} - results),
        {path: value for part in parts for path, value in part.values.items()},
    )


def _uses(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each variable, and whether it is read, in the order in which the code runs."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name():
            yield node.id, isinstance(node.ctx, ast.Load)
        case ast.AugAssign(target=ast.Name(id=name)):
            yield name, True
            children = [node.value, node.target]
        case ast.Assign():
            children = [node.value, *node.targets]
        case ast.For():
            children = [node.iter, node.target, *node.body, *node.orelse]
    for child in children:
        yield from _uses(child)


class _Closed(ast.NodeTransformer):
    """A copy of a statement that needs no module: its attributes have become constants."""

    def __init__(
        self,
        flow: Flow,
        listing: Listing,
        values: Mapping[Path, Any],
        names: Mapping[str, Any],
        statement: ast.stmt,
    ) -> None:
        self.flow, self.listing, self.attributes, self.globals = flow, listing, values, names
        #: The attributes and the globals that it reads.
        self.values: dict[Path, Any] = {}
        self.names: dict[str, Any] = {}
        closed = self.visit(copy.deepcopy(statement))
        self.body: list[ast.stmt] = closed if isinstance(closed, list) else [closed]

    def generic_visit(self, node: ast.AST) -> ast.AST:
        operators = (part for part in ast.iter_child_nodes(node) if isinstance(part, _OPERATORS))
        if not all(isinstance(part, _NODES) for part in (node, *operators)):
            raise Unrecognised(f"it uses `{ast.unparse(node).splitlines()[0]}`")
        return super().generic_visit(node)

    def visit_If(self, node: ast.If) -> Any:
        """A branch that the attributes rule out, as for several ranks, may hold anything."""
        before = dict(self.values)
        test = self._settled(copy.deepcopy(node.test))
        if test is None:
            self.values = before
            return self.generic_visit(node)
        code = compile(ast.fix_missing_locations(ast.Expression(test)), "<condition>", "eval")
        try:
            is_taken = bool(
                eval(code, {".".join(path): value for path, value in self.values.items()})
            )
        except TypeError:
            raise Unrecognised(f"it cannot decide {ast.unparse(node.test)}") from None
        taken = ast.If(ast.Constant(True), node.body if is_taken else node.orelse, [])
        self.generic_visit(taken)
        return taken.body or ast.Pass()

    def _settled(self, node: Any) -> Any:
        """The condition with variables for attributes, if it reads nothing else."""
        path = path_of(node, self.flow.owner)
        if path is not None and path in self.attributes:
            self.values[path] = self.attributes[path]
            return ast.Name(".".join(path), ast.Load())  # Python warns of `3 is None`
        if not isinstance(node, _CONDITIONS):
            return None
        for field, value in ast.iter_fields(node):
            if isinstance(value, (ast.AST, list)):
                items = [*map(self._settled, value if isinstance(value, list) else [value])]
                if None in items:
                    return None
                setattr(node, field, items if isinstance(value, list) else items[0])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return ast.Call(ast.Name(NOTE, ast.Load()), [self.generic_visit(node)], [])  # type: ignore[list-item]

    def visit_Constant(self, node: ast.Constant) -> Any:
        is_small = isinstance(node.value, int) and node.value <= _LARGEST_LITERAL
        if not (is_small or node.value is None or node.value is ...):
            raise Unrecognised(f"it uses the constant {node.value!r}")
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        name = node.id
        if name == self.flow.owner:
            return self._member(node, ())
        if name not in self.flow.locals:
            value = self.globals.get(name, _BUILTINS.get(name))
            if not any(value is known for known in (*_LIBRARIES, *_BUILTINS.values())):
                raise Unrecognised(f"it uses {name}")
            self.names[name] = value
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if not isinstance(node.ctx, ast.Load):
            raise Unrecognised(f"it sets {ast.unparse(node)}")
        if (path := path_of(node, self.flow.owner)) is not None:
            return self._member(node, path)
        if node.attr not in _ATTRIBUTES:
            raise Unrecognised(f"it uses {node.attr}")
        # What the code leaves unwritten must not differ from one trial to the next.
        node.value, node.attr = self.visit(node.value), node.attr.replace("empty", "zeros")
        return node

    def _member(self, node: ast.expr, path: Path) -> ast.expr:
        listing, value = self.listing, self.attributes.get(path)
        if ".".join(path) == listing.name:
            return ast.Name(EXPERTS, ast.Load())
        if type(value) is not int or not (0 <= value <= listing.size or value == listing.width):
            raise Unrecognised(f"it uses {ast.unparse(node)}")
        self.values[path] = value
        return ast.Constant(listing.trial_width if value == listing.width else value)
