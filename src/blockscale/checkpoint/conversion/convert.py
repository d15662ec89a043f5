"""`convert`: from a checkpoint in any dialect, or in none, to a new model folder."""

import collections
import contextlib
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
from .measured import Measured
from .output import Progress, lay_out, parse_destination
from .plan import Plan, plan_decoding, plan_quantizing
from .request import Calibration, Request, listed, loaders_of, parse_formats, parse_loaders
from .target import Target, parse_target, with_default_dialect
from .transfer import Transfer

_CALIBRATION_TOKENS = 1 << 16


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
    calibrate: PathLike | Iterable[Any] | None = None,
    max_tokens: int | None = None,
    context: int | None = None,
    activations: bool = False,
    kv_cache: bool = False,
    trust_remote_code: bool = False,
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
        calibrate: text, as `blockscale.hf.evaluate` takes it: a file, or strings, chats, tokens or
            batches. The model runs on it, and its weights are rounded for those inputs.
        max_tokens: how much of that text is used, from its start. By default 65,536.
        context: the tokens of a window. By default 1024, or the model's limit if that is less.
        activations: declares that the layers' inputs are quantized at run time. With `calibrate`,
            those of NVFP4 and `fp8` get stored scales.
        kv_cache: with `calibrate`, stores the scales of an FP8 cache for keys and values.
        trust_remote_code: lets code that comes with the model run, to calibrate it.
        requantize: casts anew what could be moved as it is.
        allow_drop: goes on where the output has no place for the source's calibrated scales, or
            for its quantization of inputs.
        revision: a branch, a tag or a commit of a Hugging Face model.
        subfolder: where in `source` the model is.
        dry_run: reports from the headers, and writes nothing.
        overwrite: replaces `destination`, unless it holds what no conversion writes.
        device: where the casts run. The bytes are the same on any, unless they are calibrated.
        progress: called with the source's bytes that are done, and with their total. With
            `calibrate` it counts layers.
    """
    target, path = parse_target(to, dialect, scale_rule), parse_destination(destination)
    patterns = listed("include", include), listed("exclude", exclude)
    groups = [fuse] if isinstance(fuse, str) else fuse
    fused = [g.replace(",", " ").split() if isinstance(g, str) else g for g in groups]
    readers = parse_loaders(loaders)
    if readers is None and path.suffix == ".safetensors":
        readers = []  # no engine loads a file without its config
    mix = parse_formats(formats)
    text = _calibration(calibrate, max_tokens, context, kv_cache, trust_remote_code)
    request = Request(readers, *patterns, fused, activations, requantize, allow_drop, mix, text)
    of_a_cast = *patterns, mix, fused, activations, requantize, text
    if not isinstance(target, Target) and any(of_a_cast):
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
    with contextlib.closing(Measured(path)) as measured:
        calibrated = None
        if text:
            from ...hf.calibration.run import Calibrated  # only this needs transformers

            calibrated = Calibrated(plan, text, measured, torch.device(device))
            plan = calibrated.plan
        output = lay_out(plan, path, overwrite, dry_run)
        remarks = plan.remarks + output.notes
        transfer = Transfer(plan, torch.device(device), measured)
        if calibrated and not dry_run:
            remarks += calibrated.run(transfer, progress)
        if not dry_run:
            output.write(transfer, None if calibrated else progress)
    for remark in remarks:
        warnings.warn(remark, ConversionWarning, stacklevel=2)
    quantized = target if isinstance(target, Target) else None
    where = {"source": model.source.name, "destination": os.fspath(destination), "dry_run": dry_run}
    where["loaders"] = [loader.name.lower() for loader in loaders_of(request, quantized)]
    rest = {"calibration": calibrated and calibrated.report(), "files": output.files}
    return where | _report(plan, transfer.errors) | rest | {"notes": remarks}


def _calibration(
    text: Any, max_tokens: int | None, context: int | None, kv_cache: bool, trust_remote_code: bool
) -> Calibration | None:
    if text is not None:
        tokens = _CALIBRATION_TOKENS if max_tokens is None else max_tokens
        return Calibration(text, tokens, context, kv_cache, trust_remote_code)
    options = {"--max-tokens": max_tokens, "--context": context, "--kv-cache": kv_cache or None}
    if given := [name for name, value in options.items() if value is not None]:
        raise CheckpointError(f"{given[0]} needs --calibrate")
    return None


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
