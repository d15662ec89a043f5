"""`convert`: from a checkpoint in any dialect, or in none, to a new model folder."""

import collections
import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ...formats import Format
from ..files.container import CheckpointError, dtype_name
from ..files.source import PathLike
from ..model import open_model
from ..roles import model_types
from ..snr import Snr
from .output import Progress, lay_out, parse_destination
from .plan import Plan, plan_decoding, plan_quantizing
from .request import Request, listed, loaders_of, parse_formats, parse_loaders
from .target import Target, parse_target, with_default_dialect
from .transfer import Transfer


def convert(
    source: PathLike,
    destination: PathLike,
    to: Format | torch.dtype | str,
    *,
    dialect: str | None = None,
    loaders: str | Iterable[str] | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    formats: Mapping[str, Format | str] | Iterable[str] | str = (),
    fuse: Iterable[Sequence[str] | str] = (),
    scale_rule: str | None = None,
    activations: bool = False,
    requantize: bool = False,
    allow_drop: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    device: torch.device | str = "cpu",
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write `source` in another format or dialect, and return a report.

    Each of the report's "notes" is also a `ConversionWarning`. What cannot be converted, or would
    be misread by one of the loaders, raises a `CheckpointError`.

    Args:
        source: a safetensors file, a model folder or a Hugging Face id or URL.
        destination: a new folder, or a file if it ends in ".safetensors".
        to: a format, or "bf16", "fp16" or "fp32".
        dialect: "compressed-tensors" (the default), "modelopt", "deepseek" or "gpt-oss".
        loaders: who must read the output rightly, of "transformers", "vllm", "sglang" and
            "blockscale". By default they are the dialect's usual readers.
        include: wildcards or `re:` patterns for layers to quantize besides the default ones.
        exclude: wildcards for layers to leave alone. They win over `include`.
        formats: other formats than `to` for some layers, by such patterns, as in
            `{"down_proj": "fp8_row"}` or `["down_proj=fp8_row"]`. The last that matches wins.
        fuse: more groups of layers that share a global scale, such as `[("wq", "wk", "wv")]`.
        scale_rule: in place of the default for weights, in the format `to`.
        activations: declares that the layers' inputs are quantized at run time.
        requantize: casts anew what could be moved as it is.
        allow_drop: goes on where the output has no place for the source's calibrated scales, or
            for its quantization of inputs.
        revision: a branch, a tag or a commit of a Hugging Face model.
        subfolder: where in `source` the model is.
        dry_run: reports from the headers, and writes nothing.
        overwrite: replaces `destination`, unless it holds what no conversion writes.
        device: where the casts run. The bytes are the same on any.
        progress: called with the source's bytes that are done, and with their total.
    """
    target, path = parse_target(to, dialect, scale_rule), parse_destination(destination)
    patterns = listed("include", include), listed("exclude", exclude)
    groups = [fuse] if isinstance(fuse, str) else fuse
    fused = [g.replace(",", " ").split() if isinstance(g, str) else g for g in groups]
    readers = parse_loaders(loaders)
    if readers is None and path.suffix == ".safetensors":
        readers = []  # no engine loads a file without its config
    mix = parse_formats(formats)
    request = Request(readers, *patterns, fused, activations, requantize, allow_drop, mix)
    if not isinstance(target, Target) and any((*patterns, mix, fused, activations, requantize)):
        raise CheckpointError(f"{to} decodes every weight, so it takes no options of a cast")
    model = open_model(source, revision, subfolder)
    model.source.check_whole()
    model.check()
    if isinstance(target, Target):
        if not (dialect or mix):
            target = with_default_dialect(target, model_types(model.config))
        plan = plan_quantizing(model, target, request)
    else:
        plan = plan_decoding(model, target, request)
    output = lay_out(plan, path, overwrite, dry_run)
    remarks = plan.notes + output.notes
    transfer = Transfer(plan, torch.device(device))
    if not dry_run:
        output.write(transfer, progress)
    for remark in remarks:
        warnings.warn(remark, ConversionWarning, stacklevel=2)
    quantized = target if isinstance(target, Target) else None
    where = {"source": model.source.name, "destination": os.fspath(destination), "dry_run": dry_run}
    where["loaders"] = [loader.name.lower() for loader in loaders_of(request, quantized)]
    return where | _report(plan, transfer.errors) | {"files": output.files, "notes": remarks}


class ConversionWarning(UserWarning):
    """The output differs from what was asked for, as its loaders need or as the user allowed."""


def _report(plan: Plan, errors: dict[str, Snr]) -> dict[str, Any]:
    steps, target = plan.steps.values(), plan.target
    count = sum(math.prod(step.weight.shape) for step in steps)
    size = sum(step.nbytes for step in steps)
    # Of a cast, the few weights that were decoded would only dilute the figure.
    is_cast = isinstance(target, Target)
    counted = [snr for name, snr in errors.items() if plan.steps[name].storage or not is_cast]
    return {
        "source_dialect": plan.model.dialect,
        "format": target.format.name if isinstance(target, Target) else dtype_name(target),
        "formats": dict(collections.Counter(step.format.name for step in steps if step.format)),
        "dialect": target.dialect.name if isinstance(target, Target) else None,
        "tensors": [
            {
                "name": name,
                "shape": list(step.weight.shape),
                "action": step.action,
                "format": step.format.name if step.format else None,
                "reason": step.reason,
                "source_bytes": step.weight.nbytes,
                "bytes": step.nbytes,
                "snr_db": errors.get(name, Snr()).decibels,
            }
            for name, step in plan.steps.items()
        ],
        "total": {
            "source_bytes": sum(step.weight.nbytes for step in steps),
            "bytes": size,
            "bits_per_weight": 8 * size / max(count, 1),
            "snr_db": sum(counted, Snr()).decibels,
        },
    }
