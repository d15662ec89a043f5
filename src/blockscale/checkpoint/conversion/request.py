"""The options of a conversion, and what its loaders need of one model in one dialect."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...formats import Format
from ...names import as_strings, experts_of
from .. import roles
from ..files.container import CheckpointError
from ..loaders import LOADERS, USUAL_LOADERS
from ..loaders.base import Loader, Needs, Scheme
from ..model import Model
from .target import Target, decodes_as, spelled_as


@dataclass(frozen=True)
class Calibration:
    """As in `convert`."""

    text: Any
    max_tokens: int
    context: int | None
    kv_cache: bool
    trust_remote_code: bool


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
    #: Patterns, each with the format that it takes in place of the target's.
    formats: Sequence[tuple[str, Format | str]] = ()
    calibration: Calibration | None = None
    #: Whether each quantized weight keeps its format instead.
    keeps_formats: bool = False
    #: Whether inputs that the source leaves unquantized stay so, unless `activations` is set.
    keeps_inputs: bool = False


class Reader(NamedTuple):
    """A loader, with its needs for one model in one dialect."""

    loader: Loader
    needs: Needs

    @property
    def name(self) -> str:
        return self.loader.name

    def scheme(self, target: Target) -> Scheme:
        return self.loader.scheme(target.dialect.name, decodes_as(target.format).name)

    def part(self, name: str, kind: roles.Kind) -> str:
        """Whether it takes a weight for one of the "experts", or of the ordinary "layers"."""
        is_merged = self.needs.merges_experts and experts_of(name) is not None
        return "experts" if kind == "experts" or is_merged else "layers"


class Misread(CheckpointError):
    """A loader would misread or refuse the output. The planner adds the options that would work."""


def listed(option: str, value: str | Iterable[str]) -> list[str]:
    """One text or several, each of which may be a list with commas, unless it is a `re:`."""
    texts = as_strings(option, value)
    lists = ([text] if text.startswith("re:") else text.split(",") for text in texts)
    return [item.strip() for items in lists for item in items if item.strip()]


def parse_formats(
    formats: Mapping[str, Format | str] | Iterable[str] | str,
) -> list[tuple[str, Format | str]]:
    """From a mapping, or from texts of the form PATTERN=FORMAT."""
    pairs: Iterable[tuple[str, Format | str]]
    if isinstance(formats, Mapping):
        pairs = formats.items()
    else:
        texts = as_strings("formats", formats, "a dict, or strings")
        pairs = [(text.rpartition("=")[0], text.rpartition("=")[2].strip()) for text in texts]
    found = []
    for patterns, format in pairs:
        # "a=fp8,b=fp8" is no list of patterns.
        has_two = "=" in str(patterns) and not patterns.startswith("re:")
        if has_two or not (format and listed("formats", patterns)):
            got = f"{patterns}={format}".removeprefix("=")
            raise CheckpointError(
                f"each --set takes one PATTERN=FORMAT, such as down_proj=fp8_row, got {got!r}"
            )
        found += [(pattern, format) for pattern in listed("formats", patterns)]
    return found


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
    return [Reader(each, each.needs(types, dialect)) for each in loaders_of(request, target)]
