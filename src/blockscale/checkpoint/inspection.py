"""Describes a checkpoint: what it holds, what is wrong with it, and what formats do to it."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..formats import Format
from ..ops import dequantize, empty, quantize
from .files.container import CheckpointError, dtype_name
from .fused_layers import fused_groups, unequal_scales
from .model import Model
from .snr import Snr
from .weights import Weight

#: The key of the stored weights' error, among those of formats.
_STORED = None
_Errors = dict[Format | None, Snr]


def survey(
    model: Model,
    formats: Sequence[Format],
    original: Model | None,
    device: torch.device,
    track: Callable[[Sequence[Weight]], Iterable[Weight]],
) -> dict[str, Any]:
    """`formats` are tried on the original's weights if there is one, and else on the model's."""
    reasons = {name: _reason_to_skip(weight, original) for name, weight in model.weights.items()}
    matrices = [weight for name, weight in model.weights.items() if not reasons[name]]
    if original is not None:
        _check_comparable(model, original, matrices)
    if not matrices and not model.faults:
        raise CheckpointError(
            f"{model.source.name} has no weight matrix: none of its {len(reasons)} tensors is "
            "quantized, bf16, fp16 or fp32 with two or more dimensions"
        )
    problems = [*model.faults, *filter(None, map(_bad_scale, model.weights.values()))]

    def figures(errors: _Errors) -> dict[str, Any]:
        stored = {"stored_snr_db": errors[_STORED].decibels} if original else {}
        return stored | {"snr_db": {format.name: errors[format].decibels for format in formats}}

    entries: list[dict[str, Any]] = []
    totals: _Errors = collections.defaultdict(Snr)
    for weight in track(matrices) if formats or original else matrices:
        namesake = original.weights[weight.name] if original else None
        errors = _measure(weight, namesake, formats, device)
        finite = all(error.is_finite for error in errors.values())
        for key, error in errors.items() if finite else ():
            # Exact weights, such as a large embedding, would hide the error of the others.
            totals[key] += error if key or error.noise else Snr()
        if original and not finite:
            problems.append(f"{weight.name!r} or its original has a NaN or an Inf")
        entries.append(_describe(weight, model, formats) | figures(errors) | {"finite": finite})
    if original:
        entries.sort(key=_worst_first)

    count = sum(math.prod(weight.shape) for weight in model.weights.values())
    size = sum(weight.nbytes for weight in model.weights.values())
    return {
        "source": model.source.name,
        "dialect": model.dialect,
        "formats": collections.Counter(w.format_name for w in model.weights.values() if w.format),
        "bits_per_weight": 8 * size / max(count, 1),
        "problems": problems,
        "warnings": list(_warnings(model)),
        "tensors": entries,
        "skipped": [{"name": name, "reason": reason} for name, reason in reasons.items() if reason],
        "total": figures(totals)
        | {
            "bytes": sum(entry["bytes"] for entry in entries),
            "quantized_bytes": {
                f.name: sum(entry["quantized_bytes"][f.name] for entry in entries) for f in formats
            },
        },
    }


def _reason_to_skip(weight: Weight, original: Model | None) -> str | None:
    if len(weight.shape) < 2:
        return "not a matrix"
    if not weight.is_matrix:
        return "empty" if 0 in weight.shape else f"dtype {weight.parts['data'].dtype}"
    if original and not ((namesake := original.weights.get(weight.name)) and namesake.is_matrix):
        return "not in the original"
    return None


def _check_comparable(model: Model, original: Model, matrices: Sequence[Weight]) -> None:
    names = model.source.name, original.source.name
    if not matrices and not model.faults:
        raise CheckpointError(f"{names[0]} and {names[1]} have no weight matrix of the same name")
    for weight in matrices:
        if weight.shape != (shape := original.weights[weight.name].shape):
            raise CheckpointError(
                f"{weight.name!r} is {list(weight.shape)} in {names[0]} "
                f"and {list(shape)} in {names[1]}"
            )


def _describe(weight: Weight, model: Model, formats: Sequence[Format]) -> dict[str, Any]:
    return {
        "name": weight.name,
        "shape": list(weight.shape),
        "dtype": dtype_name(weight.dtype or model.dtype),
        "format": weight.format_name,
        "bytes": weight.nbytes,
        "bits_per_weight": 8 * weight.nbytes / math.prod(weight.shape),
        "quantized_bytes": {f.name: empty(weight.shape, f, device="meta").nbytes for f in formats},
    }


def _worst_first(entry: dict[str, Any]) -> float:
    snr = entry["stored_snr_db"]
    return snr if snr is not None else math.inf if entry["finite"] else -math.inf


def _measure(
    weight: Weight, original: Weight | None, formats: Sequence[Format], device: torch.device
) -> _Errors:
    errors: _Errors = {}
    if original:
        error = errors[_STORED] = Snr()
        divisible = weight.divisible and original.divisible
        whole = not divisible or weight.transposed != original.transposed
        slabs = (w.values(device, original.transposed, whole) for w in (original, weight))
        for expected, actual in zip(*slabs, strict=True):
            error.add(expected, actual)
    if formats:
        cast = original or weight
        maximum = cast.amax(device) if any(format.takes_amax for format in formats) else None
        errors |= {format: Snr() for format in formats}
        for slab in cast.values(device, cast.transposed):
            for format in formats:
                q = quantize(slab, format, amax=maximum if format.takes_amax else None)
                errors[format].add(slab, dequantize(q, torch.float32))
    return errors


def _bad_scale(weight: Weight) -> str | None:
    for part, stored in weight.parts.items():
        if part != "data" and weight.format:
            scales = stored.load()
            if scales.dtype == torch.uint8:
                scales = scales.view(weight.format.scale_dtype)
            if bad := int((~scales.float().isfinite()).sum()):
                return f"{stored.name!r} has a NaN or an Inf in {bad} of its {stored.numel} scales"
            scalar = None if part == "scales" else weight.scalar(part)
            if scalar and (scalar.divides or part == "denominator") and (scalar.value == 0).any():
                return f"{stored.name!r} is zero, and it divides"
    return None


def _warnings(model: Model) -> Iterator[str]:
    for group in fused_groups(model.weights):
        names = ", ".join(map(repr, group))
        if len({model.weights[name].format for name in group}) > 1:
            yield f"serving engines fuse {names}, whose formats differ"
        elif unequal_scales(model.weights, group):
            yield f"serving engines fuse {names}, whose global scales are unequal"
