"""The options of a conversion, and what its loaders need of one model in one target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...names import as_strings
from .. import roles
from ..files.container import CheckpointError
from ..loaders import LOADERS, USUAL_LOADERS
from ..loaders.base import Loader, Needs, Scheme
from ..model import Model
from .target import Target, decodes_as, spelled_as


@dataclass(frozen=True)
class Request:
    """As in `convert`."""

    #: `None` stands for the usual readers of the dialect.
    loaders: Sequence[Loader] | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    fuse: Sequence[Sequence[str]] = ()
    activations: bool = False
    requantize: bool = False
    allow_drop: bool = False


class Reader(NamedTuple):
    """A loader, with its scheme and its needs for one model in one target."""

    name: str
    fuses: bool
    scheme: Scheme
    needs: Needs


class Misread(CheckpointError):
    """A loader would misread or refuse the output. The planner adds the options that would work."""


def listed(option: str, value: str | Iterable[str]) -> list[str]:
    """One text or several, each of which may be a list with commas, unless it is a `re:`."""
    texts = as_strings(option, value)
    lists = ([text] if text.startswith("re:") else text.split(",") for text in texts)
    return [item.strip() for items in lists for item in items if item.strip()]


def parse_loaders(names: str | Iterable[str] | None) -> list[Loader] | None:
    found = {}
    for name in listed("loaders", names or ()):
        key = spelled_as(name, LOADERS)
        if key not in LOADERS:
            raise CheckpointError(f"--for must be one of {', '.join(LOADERS)}, got {name!r}")
        found[key] = LOADERS[key]
    return list(found.values()) or None


def loaders_of(request: Request, target: Target | None) -> Sequence[Loader]:
    usual = USUAL_LOADERS[target.dialect.name if target else None]
    return usual if request.loaders is None else request.loaders


def readers_of(model: Model, target: Target | None, request: Request) -> list[Reader]:
    """`target` is `None` for an unquantized output."""
    types, dialect = roles.model_types(model.config), target.dialect.name if target else None
    format = decodes_as(target.format).name if target else ""
    return [
        Reader(each.name, each.fuses, each.scheme(dialect, format), each.needs(types, dialect))
        for each in loaders_of(request, target)
    ]
