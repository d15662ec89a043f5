"""Finds the options under which a refused conversion would work, by planning it with them."""

import dataclasses
from collections.abc import Callable, Iterable

from ...formats import FORMATS
from ...names import is_expert
from .. import roles
from ..dialects import WRITTEN
from ..files.container import CheckpointError
from ..loaders import BLOCKSCALE
from ..loaders.vllm import VLLM, has_architecture
from ..model import Model
from .request import Request, loaders_of
from .target import Target, decodes_as, parse_target

#: Among formats of as many bits, the order in which they are offered.
_FORMATS = "mxfp4", "nvfp4", "mxfp6", "fp8_row", "fp8_128x128", "mxfp8", "fp8"

_Planner = Callable[[Model, Target, Request], object]
#: Options as the command spells them, with the target and the request that they give.
_Alternatives = Iterable[tuple[str, Target, Request]]


def advice(model: Model, target: Target, request: Request, plan: _Planner) -> str:
    """The end of a refusal's message. It is empty if nothing works."""

    def first(options: _Alternatives) -> list[str]:
        for text, other, changed in options:
            try:
                plan(model, other, dataclasses.replace(changed, allow_drop=True))
            except CheckpointError:
                continue
            return [text]
        return []

    ours = dataclasses.replace(request, loaders=[BLOCKSCALE])
    found = first(_other_loaders(model, target, request))
    found += first(_other_targets(model, target, request))
    found += first(_other_mixes(target, request))
    found = found or first(_without_experts(model, target, request))
    found = found or first([("--for blockscale", target, ours)])
    if not found:
        found = [f"{text} --for blockscale" for text in first(_other_targets(model, target, ours))]
    return f"; {' or '.join(found)} would work" if found else ""


def _other_loaders(model: Model, target: Target, request: Request) -> _Alternatives:
    loaders = {loader.name: loader for loader in (*loaders_of(request, target), VLLM)}
    classes = (model.config or {}).get("architectures")
    if isinstance(classes, list) and not has_architecture(map(str, classes)):
        del loaders[VLLM.name]
    for name, loader in loaders.items():
        yield f"--for {name.lower()}", target, dataclasses.replace(request, loaders=[loader])


def _other_targets(model: Model, target: Target, request: Request) -> _Alternatives:
    """For the same loaders: another dialect, or else the nearest format."""
    asked, mixed = decodes_as(target.format).name, _mixed_in(request)
    request = dataclasses.replace(request, loaders=loaders_of(request, target))
    for format in (f for f in _nearest(asked) if f == asked or f not in mixed):
        for dialect in dict.fromkeys([target.dialect.name, *WRITTEN]):
            try:
                other = parse_target(format, dialect, None)
            except CheckpointError:
                continue
            assert isinstance(other, Target)
            options = [f"--to {format}"] * (format != asked)
            options += [f"--dialect {dialect}"] * (dialect != target.dialect.name)
            if options:
                yield " ".join(options), other, request


def _other_mixes(target: Target, request: Request) -> _Alternatives:
    """The nearest format in place of one that `--set` names."""
    mixed = _mixed_in(request)
    for old in dict.fromkeys(mixed):
        for new in (f for f in _nearest(old) if f not in (old, decodes_as(target.format).name)):
            pairs = list(zip(request.formats, mixed, strict=True))
            formats = [(pattern, new if name == old else f) for (pattern, f), name in pairs]
            text = " ".join(f"--set {pattern}={new}" for (pattern, _), name in pairs if name == old)
            yield text, target, dataclasses.replace(request, formats=formats)


def _mixed_in(request: Request) -> list[str]:
    targets = (parse_target(format, None, None) for _, format in request.formats)
    return [decodes_as(each.format).name for each in targets if isinstance(each, Target)]


def _nearest(asked: str) -> list[str]:
    bits = FORMATS[asked].element.bits
    return sorted(_FORMATS, key=lambda f: (f != asked, abs(FORMATS[f].element.bits - bits)))


def _without_experts(model: Model, target: Target, request: Request) -> _Alternatives:
    found = roles.classify(model.config, model.weights)
    names = [name.removesuffix(".weight") for name, role in found.items() if role.is_experts]
    parts = {"experts" if is_expert(name) else ".".join(name.split(".")[-2:]) for name in names}
    changed = dataclasses.replace(request, exclude=[*request.exclude, *parts])
    yield f"--exclude {','.join(sorted(parts))}", target, changed
