"""What a dialect is: its storages, and a reader and a writer of its config."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..storage import Storage

Json = dict[str, Any]
#: How a layer's input is quantized: not at all, by scales found at run time, or by a stored one.
Activations = Literal["none", "dynamic", "static"]


class Claim(NamedTuple):
    """What a config says of a weight."""

    storages: Sequence[Storage]
    activations: Activations = "none"


class Declaration(NamedTuple):
    #: For a weight's name, all that it may be. Nothing means that it is unquantized.
    claims: Callable[[str], Sequence[Claim]]
    #: Whether the KV cache is FP8, with one scale for a layer's keys and one for its values.
    fp8_cache: bool = False


class Outcome(NamedTuple):
    """What a new config must declare."""

    storage: Storage
    activations: Activations
    fp8_cache: bool
    #: The modules with a matrix that stays unquantized, and those with a quantized one.
    ignored: list[str]
    quantized: list[str]
    #: The ignored ones that cannot be Linears, as their weight has more than two dimensions.
    convolutions: set[str]


@dataclass(frozen=True)
class Dialect:
    name: str
    #: The config's `quant_method`.
    method: str
    storages: tuple[Storage, ...]
    #: From the quantization config and the files' metadata. It raises `Unsupported`.
    read: Callable[[Json, dict[str, str]], Declaration]
    #: The quantization config, and further files by name. `None` if the dialect is only read.
    write: Callable[[Outcome], tuple[Json, dict[str, Json]]] | None = None
    #: What follows the attention module's name in that of a KV-cache scale; `{}` is k or v.
    cache_scale: str | None = None

    @property
    def scalar_shape(self) -> tuple[int, ...]:
        return max(storage.scalar_shape for storage in self.storages)


class Unsupported(Exception):
    """A config asks for something that cannot be decoded. The message says what."""


def module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def is_numbered(name: str) -> bool:
    """Whether it lies in one of a model's numbered layers."""
    return any(part.isdecimal() for part in name.split("."))


def matcher(patterns: Iterable[str], wildcards: bool) -> Callable[[str], bool]:
    """A test of modules. A pattern is a name, `re:` and a regular expression, or a wildcard."""
    if isinstance(patterns, str):
        raise Unsupported(f"{patterns!r} in place of a list of modules")
    names, expressions = set(), []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(re.compile(pattern[3:]))
        elif wildcards and any(c in pattern for c in "*?["):
            expressions.append(re.compile(fnmatch.translate(pattern)))
        else:
            names.add(pattern)
    return lambda module: module in names or any(e.match(module) for e in expressions)


def unless_ignored(patterns: Iterable[str], claim: Claim) -> Callable[[str], Sequence[Claim]]:
    ignored = matcher(patterns, wildcards=True)
    return lambda weight: () if ignored(module_of(weight)) else (claim,)
