"""Finds the options under which a refused conversion would work, by planning it with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from ...formats import FORMATS
from ..dialects import WRITTEN
from ..files.container import CheckpointError
from ..loaders import BLOCKSCALE
from ..loaders.vllm import VLLM, has_architecture
from ..model import Model
from . import roles
from .request import Request, loaders_of
from .target import Target, decodes_as, parse_target

#: Among formats of as many bits, the order in which they are offered.
_FORMATS = "mxfp4", "nvfp4", "mxfp6", "fp8_row", "fp8_128x128", "mxfp8", "fp8"

_Planner = Callable[[Model, Target, Request], object]


def ways_out(model: Model, target: Target, request: Request, plan: _Planner) -> str:
    def first(options: Iterator[tuple[str, Target, Request]]) -> list[str]:
        for text, other, changed in options:
            try:
                plan(model, other, dataclasses.replace(changed, allow_drop=True))
            except CheckpointError:
                continue
            return [text]
        return []

    found = first(_other_loaders(model, target, request)) + first(
        _other_targets(model, target, request)
    )
    found = found or first(_without_experts(model, target, request))
    found = found or first(_for(BLOCKSCALE.name, target, request))
    if not found:
        ours = dataclasses.replace(request, loaders=[BLOCKSCALE])
        found = [f"{text} --for blockscale" for text in first(_other_targets(model, target, ours))]
    return f"; {' or '.join(found)} would work" if found else ""


def _for(name: str, target: Target, request: Request) -> Iterator[tuple[str, Target, Request]]:
    known = {loader.name: loader for loader in (*loaders_of(request, target), VLLM, BLOCKSCALE)}
    yield f"--for {name.lower()}", target, dataclasses.replace(request, loaders=[known[name]])


def _other_loaders(
    model: Model, target: Target, request: Request
) -> Iterator[tuple[str, Target, Request]]:
    names = dict.fromkeys([*(loader.name for loader in loaders_of(request, target)), VLLM.name])
    classes = (model.config or {}).get("architectures")
    if isinstance(classes, list) and not has_architecture(map(str, classes)):
        del names[VLLM.name]
    for name in names:
        yield from _for(name, target, request)


def _other_targets(
    model: Model, target: Target, request: Request
) -> Iterator[tuple[str, Target, Request]]:
    """For the same loaders: another dialect, or else the nearest format."""
    own, bits = decodes_as(target.format).name, target.format.element.bits
    request = dataclasses.replace(request, loaders=loaders_of(request, target))
    nearest = sorted(_FORMATS, key=lambda f: (f != own, abs(FORMATS[f].element.bits - bits)))
    for format in nearest:
        for dialect in dict.fromkeys([target.dialect.name, *WRITTEN]):
            try:
                other = parse_target(format, dialect, None)
            except CheckpointError:
                continue
            assert isinstance(other, Target)
            options = [f"--to {format}"] * (format != own)
            options += [f"--dialect {dialect}"] * (dialect != target.dialect.name)
            if options:
                yield " ".join(options), other, request


def _without_experts(
    model: Model, target: Target, request: Request
) -> Iterator[tuple[str, Target, Request]]:
    found = roles.classify(model.config, model.weights)
    names = [name.removesuffix(".weight") for name, role in found.items() if role.is_experts]
    parts = {"experts" if ".experts." in name else ".".join(name.split(".")[-2:]) for name in names}
    exclude = [*request.exclude, *parts]
    yield (
        f"--exclude {','.join(sorted(parts))}",
        target,
        dataclasses.replace(request, exclude=exclude),
    )
