"""The ops that compilers, `torch.export` and dispatch modes see. All take the same arguments.

An op's schema holds only tensors, numbers and strings. So a call's arguments are taken apart into
those, with a string that records their structure, and are put together again when the op runs. An
op fills tensors that its caller allocates, so its fake is empty, unless it must return a new one.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from ...formats import Format, get_format
from ...tensor import Encoding, QuantizedTensor


class Written(NamedTuple):
    """Marks the part of the arguments whose tensors the op writes. The function gets `value`."""

    value: Any


#: The lists of the schema, by name: "read", "written", "integers" and "floats".
_Leaves = dict[str, list[Any]]
_Builder = Callable[[_Leaves], Any]
_CONSTANTS = {"None": None, "True": True, "False": False}
_CONTAINERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "QuantizedTensor": QuantizedTensor,
    "Encoding": Encoding,
}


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

    @functools.lru_cache(4096)
    def parse(structure: str) -> _Builder:
        return _builder(iter(structure.split()), containers, defaultdict(itertools.count))

    def run(target: Callable[..., object], structure: str, *lists: list[Any]) -> object:
        read, written, integers, floats = lists
        leaves = {"read": read, "written": written, "integers": integers, "floats": floats}
        result = target(*parse(structure)(leaves))
        return result if fake else None

    written, result = ("Tensor[]", returns) if fake else ("Tensor(a!)[]", "()")
    schema = f"str structure, Tensor[] read, {written} written, SymInt[] integers, float[] floats"
    op = torch.library.custom_op(
        f"blockscale::{name}",
        functools.partial(run, function),
        mutates_args=() if fake else ("written",),
        schema=f"({schema}) -> {result}",
    )
    op.register_fake(lambda *arguments: run(fake, *arguments) if fake else None)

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


def _builder(
    words: Iterator[str], containers: dict[str, Callable[..., Any]], places: dict[str, Any]
) -> _Builder:
    """What puts the next value of `words` together. `places` counts the leaves of each list."""
    kind, detail = next(words).split(":")
    if kind == "leaf":
        place = next(places[detail])
        return lambda leaves: leaves[detail][place]
    if kind in containers:
        make = containers[kind]
        parts = [_builder(words, containers, places) for _ in range(int(detail))]
        return lambda leaves: make(*[part(leaves) for part in parts])
    value: object = get_format(detail) if kind == "format" else detail
    if kind == "constant":
        value = _CONSTANTS[detail] if detail in _CONSTANTS else getattr(torch, detail.split(".")[1])
    return lambda leaves: value
