"""The ops that compilers, `torch.export` and dispatch modes see. All take the same arguments.

An op's schema holds only tensors, numbers and strings. So a call's arguments are taken apart into
those, with a string that records their structure, and are put together again when the op runs. An
op fills tensors that its caller allocates, so its fake is empty, unless it must return a new one.
"""

import functools
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ...formats import Format, get_format
from ...tensor import Encoding, QuantizedTensor
from ...torch_private import disable_dynamo


class Written(NamedTuple):
    """Marks the part of the arguments whose tensors the op writes. The function gets `value`."""

    value: Any


#: The lists of the schema, by name: "read", "written", "integers" and "floats".
_Leaves = dict[str, list[Any]]
_CONSTANTS = {"None": None, "True": True, "False": False}
_CONTAINERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "QuantizedTensor": QuantizedTensor,
    "Encoding": Encoding,
}


class _Builder(NamedTuple):
    """Puts a value together from the lists of tensors."""

    run: Callable[[_Leaves], Any]


def register(
    name: str,
    function: Callable[..., object],
    *records: type,
    fake: Callable[..., Any] | None = None,
    returns: Literal["Tensor", "Tensor[]"] = "Tensor",
) -> Callable[..., Any]:
    """Define `blockscale::<name>`, and return what calls `function` through it.

    The arguments are checked ones: tensors, quantized tensors, numbers, formats, dtypes, strings
    without spaces and `None`, in sequences, dicts and the named tuples that `records` lists.
    Sequences arrive as tuples. With a `fake`, which takes the same arguments and only allocates,
    the op `returns` the function's new tensors and writes no argument.
    """
    containers = _CONTAINERS | {record.__name__: record for record in records}

    def parse(structure: str, integers: Sequence[int], floats: Sequence[float]) -> _Builder:
        numbers = {"integers": iter(integers), "floats": iter(floats)}
        places = {"read": itertools.count(), "written": itertools.count()}
        built: _Builder = _parse(iter(structure.split()), containers, numbers | places)
        return built if isinstance(built, _Builder) else _Builder(lambda tensors: built)

    @functools.lru_cache(4096)
    def parse_once(structure: str, integers: Sequence[int], floats: bytes) -> _Builder:
        """As bytes, 0.0 and -0.0 are different keys."""
        return parse(structure, integers, array("d", floats))

    def run(structure: str, read: Any, written: Any, integers: Any, floats: Any) -> object:
        build = parse_once(structure, tuple(integers), array("d", floats).tobytes())
        result = function(*build.run({"read": read, "written": written}))
        return result if fake else None

    def run_fake(structure: str, read: Any, written: Any, integers: Any, floats: Any) -> object:
        if fake is None:
            return None
        return fake(*parse(structure, integers, floats).run({"read": read, "written": written}))

    written, result = ("Tensor[]", returns) if fake else ("Tensor(a!)[]", "()")
    schema = f"str structure, Tensor[] read, {written} written, SymInt[] integers, float[] floats"
    qualified, schema = f"blockscale::{name}", f"({schema}) -> {result}"
    if fake:
        # Its tensors are detached and it writes none, so it needs none of `custom_op`'s wrappers.
        torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
        torch.library.impl(qualified, "default", disable_dynamo(run))
    else:
        torch.library.custom_op(qualified, run, mutates_args=("written",), schema=schema)
    torch.library.register_fake(qualified, run_fake)
    op = getattr(torch.ops.blockscale, name).default

    def call(*arguments: object) -> Any:
        leaves: _Leaves = {"read": [], "written": [], "integers": [], "floats": []}
        return op(_take_apart(arguments, leaves, "read"), *leaves.values())

    return call


def _take_apart(value: Any, leaves: _Leaves, access: str) -> str:
    """Add the tensors and numbers of `value` to `leaves`, and give its words in prefix order."""
    if value is None or isinstance(value, (bool, torch.dtype)):
        return f"constant:{value}"
    if isinstance(value, torch.Tensor):
        leaves[access].append(value.detach() if value.is_floating_point() else value)
        return f"leaf:{access}"
    if isinstance(value, (int, float, torch.SymInt)):
        numbers = "floats" if isinstance(value, float) else "integers"
        leaves[numbers].append(value)
        return f"leaf:{numbers}"
    if isinstance(value, str):
        return f"str:{value}"
    if isinstance(value, Format):
        return f"format:{value.name}"
    if isinstance(value, Written):
        return _take_apart(value.value, leaves, "written")
    if isinstance(value, QuantizedTensor):
        kind, value = "QuantizedTensor", (value._encoding, value._buffers)
    elif isinstance(value, dict):
        kind, value = "dict", (tuple(value), tuple(value.values()))
    else:
        kind = "tuple" if type(value) in (tuple, list, torch.Size) else type(value).__name__
    return " ".join([f"{kind}:{len(value)}", *[_take_apart(v, leaves, access) for v in value]])


def _parse(
    words: Iterator[str], containers: dict[str, Callable[..., Any]], leaves: dict[str, Any]
) -> Any:
    """The next value of `words`, or its `_Builder` if it has tensors. `leaves` yields the numbers,
    and the places of the tensors."""
    kind, detail = next(words).split(":", 1)  # a format's name may have a colon too
    if kind == "leaf":
        leaf = next(leaves[detail])
        is_tensor = detail in ("read", "written")
        return _Builder(lambda tensors: tensors[detail][leaf]) if is_tensor else leaf
    if kind in containers:
        make = containers[kind]
        parts = [_parse(words, containers, leaves) for _ in range(int(detail))]
        # A dict is made anew for each call, since it can be changed.
        if kind != "dict" and not any(type(part) is _Builder for part in parts):
            return make(*parts)
        return _Builder(
            lambda tensors: make(*[p.run(tensors) if type(p) is _Builder else p for p in parts])
        )
    if kind == "constant":
        return _CONSTANTS[detail] if detail in _CONSTANTS else getattr(torch, detail.split(".")[1])
    return get_format(detail) if kind == "format" else detail
