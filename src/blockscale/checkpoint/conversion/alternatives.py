"""Finds the options under which a refused conversion would work, by planning it with them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...formats import FORMATS
from ...names import is_expert
from .. import roles
from ..dialects import WRITTEN
from ..files.container import CheckpointError
from ..loaders import BLOCKSCALE
from ..loaders.base import Loader
from ..loaders.vllm import VLLM, has_architecture
from ..model import Model
from .request import Request, loaders_of
from .target import Target, decodes_as, parse_target

#: Among formats of as many bits, the order in which they are offered.
_FORMATS = "mxfp4", "nvfp4", "mxfp6", "fp8_row", "fp8_128x128", "mxfp8", "fp8"

_Planner = Callable[[Model, Target, Request], object]


class Change(NamedTuple):
    """The options that differ from those of a refused conversion."""

    format: str | None = None
    dialect: str | None = None
    loader: Loader | None = None
    #: Patterns of `Request.formats`, each with its new format.
    formats: Sequence[tuple[str, str]] = ()
    exclude: Sequence[str] = ()
    #: Changes only in a request that `keeps_inputs`, which the command never makes.
    activations: bool | None = None

    @property
    def flags(self) -> str:
        """As the command spells them."""
        values = [
            ("to", self.format),
            ("dialect", self.dialect),
            *(("set", f"{pattern}={format}") for pattern, format in self.formats),
            ("exclude", ",".join(self.exclude)),
            ("for", self.loader and self.loader.name.lower()),
        ]
        return " ".join(f"--{option} {value}" for option, value in values if value)

    def applied(self, target: Target, request: Request) -> tuple[Target, Request]:
        """The loaders stay the same in another dialect, unless they are changed too."""
        new = dict(self.formats)
        changed = dataclasses.replace(
            request,
            loaders=[self.loader] if self.loader else loaders_of(request, target),
            formats=[(pattern, new.get(pattern, format)) for pattern, format in request.formats],
            exclude=[*request.exclude, *self.exclude],
            activations=request.activations if self.activations is None else self.activations,
            allow_drop=True,
        )
        if not (self.format or self.dialect):
            return target, changed
        format, dialect = decodes_as(target.format).name, target.dialect.name
        other = parse_target(self.format or format, self.dialect or dialect, None)
        assert isinstance(other, Target)
        return other, changed


def working(model: Model, target: Target, request: Request, plan: _Planner) -> list[Change]:
    """The nearest change of each kind under which `plan` does not raise."""

    def first(changes: Iterable[Change], **more: Any) -> list[Change]:
        for change in (change._replace(**more) for change in changes):
            try:
                plan(model, *change.applied(target, request))
            except CheckpointError:
                continue
            return [change]
        return []

    loaders, targets = _other_loaders(model, target, request), [*_other_targets(target, request)]
    found = first(loaders) + first(targets) + first(_other_mixes(target, request))
    if not (found or request.keeps_formats):
        found = first([_without_experts(model)])
    found = found or first([Change(), *targets], loader=BLOCKSCALE)
    if request.keeps_inputs and (request.activations or _lacks_inputs(model)):
        found += first([Change(), *loaders, *targets], activations=not request.activations)
    return found


def _lacks_inputs(model: Model) -> bool:
    return any(each.format and each.activations == "none" for each in model.weights.values())


def _other_loaders(model: Model, target: Target, request: Request) -> list[Change]:
    loaders = {loader.name: loader for loader in (*loaders_of(request, target), VLLM)}
    classes = model.config.get("architectures") if model.config else []
    if isinstance(classes, list) and not has_architecture(map(str, classes)):
        del loaders[VLLM.name]
    return [Change(loader=loader) for loader in loaders.values()]


def _other_targets(target: Target, request: Request) -> Iterator[Change]:
    """Another dialect, or else the nearest format."""
    asked, mixed = decodes_as(target.format).name, _mixed_in(request)
    formats = () if request.keeps_formats else _nearest(asked)
    others = [format for format in formats if format != asked and format not in mixed]
    dialects = [name for name in WRITTEN if name != target.dialect.name]
    yield from (Change(dialect=dialect) for dialect in dialects)
    yield from (Change(format, dialect) for format in others for dialect in (None, *dialects))


def _other_mixes(target: Target, request: Request) -> Iterator[Change]:
    """The nearest format in place of one that `--set` names."""
    mixed = _mixed_in(request)
    for old in dict.fromkeys(mixed):
        pairs = zip(request.formats, mixed, strict=True)
        patterns = [pattern for (pattern, _), name in pairs if name == old]
        for new in (f for f in _nearest(old) if f not in (old, decodes_as(target.format).name)):
            yield Change(formats=[(pattern, new) for pattern in patterns])


def _mixed_in(request: Request) -> list[str]:
    targets = (parse_target(format, None, None) for _, format in request.formats)
    return [decodes_as(each.format).name for each in targets if isinstance(each, Target)]


def _nearest(asked: str) -> list[str]:
    bits = FORMATS[asked].element.bits
    return sorted(_FORMATS, key=lambda f: (f != asked, abs(FORMATS[f].element.bits - bits)))


def _without_experts(model: Model) -> Change:
    found = roles.classify(model.config, model.weights)
    names = [name.removesuffix(".weight") for name, role in found.items() if role.is_experts]
    parts = {"experts" if is_expert(name) else ".".join(name.split(".")[-2:]) for name in names}
    return Change(exclude=sorted(parts))
