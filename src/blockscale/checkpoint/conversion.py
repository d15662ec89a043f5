"""`convert`: from a checkpoint in any dialect, or in none, to a new model folder."""

from __future__ import annotations

import collections
import json
import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..formats import Format
from . import staging
from .container import CheckpointError, Spec, Writer, check_count, dtype_name
from .dialects.modelopt import CONFIG_FILE
from .error import Error
from .model import open_model
from .notes import notes
from .plan import Plan, Step, plan_decoding, plan_quantizing
from .source import INDEX, SINGLE, PathLike, Source
from .target import Target, parse_target
from .transfer import Transfer

#: Files that describe the source's quantization, and would be wrong beside the output.
_OUTDATED = ("config.json", CONFIG_FILE, "recipe.yaml")

Progress = Callable[[int, int], None]


def convert(
    source: PathLike,
    destination: PathLike,
    to: Format | torch.dtype | str,
    *,
    dialect: str | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    fuse: Iterable[Sequence[str] | str] = (),
    scale_rule: str | None = None,
    activations: bool = False,
    requantize: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    device: torch.device | str = "cpu",
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write `source` in another format or dialect, and return a report. Its notes also warn.

    Args:
        source: a safetensors file, a model folder or a Hugging Face id.
        destination: a new folder, or a file if it ends in ".safetensors".
        to: a format, or "bf16", "fp16" or "fp32".
        dialect: "compressed-tensors" (the default), "modelopt", "deepseek" or "gpt-oss".
        include: wildcards for layers to quantize besides the default ones.
        exclude: wildcards for layers to leave alone. They win over `include`.
        fuse: more groups of layers that share a global scale, such as `[("wq", "wk", "wv")]`.
        scale_rule: in place of the default for weights.
        activations: declares that the layers' inputs are quantized at run time.
        requantize: casts anew what could be moved as it is.
        dry_run: reports from the headers, and writes nothing.
        overwrite: replaces an existing `destination`.
        device: where the casts run. The bytes are the same on any.
        progress: called with the source's bytes that are done, and with their total.
    """
    target, path = parse_target(to, dialect, scale_rule), staging.resolve(destination)
    patterns = [[own] if isinstance(own, str) else list(own) for own in (include, exclude)]
    fused = [group.replace(",", " ").split() if isinstance(group, str) else group for group in fuse]
    if not isinstance(target, Target) and (any(patterns) or fused or activations or requantize):
        raise CheckpointError(f"{to} decodes every weight, so it takes no options of a cast")
    is_folder = path.suffix != ".safetensors"
    model = open_model(source).check()
    _check_apart(model.source, path)
    staging.check_free(path, overwrite or dry_run, is_folder)
    if isinstance(target, Target):
        plan = plan_quantizing(
            model, target, patterns[0], patterns[1], fused, activations, requantize
        )
    else:
        plan = plan_decoding(model, target)
    shards, remarks = _shards(plan, is_folder), notes(plan)
    others = [file for file in model.source.other_files() if str(file) not in _OUTDATED]
    if not is_folder and (plan.configs or others):
        remarks.append("a single file has no config and no tokenizer; name a folder to get them")

    transfer = Transfer(plan, torch.device(device))
    if not dry_run:
        with staging.staged(path, overwrite, is_folder) as new:
            _write_shards(plan, shards, transfer, new, progress)
            if is_folder:
                _write_configs(plan, shards, others, new)
    for remark in remarks:
        warnings.warn(remark, ConversionWarning, stacklevel=2)
    where = {"source": model.source.name, "destination": os.fspath(destination), "dry_run": dry_run}
    return where | _report(plan, transfer.errors) | {"notes": remarks}


class ConversionWarning(UserWarning):
    """Something was dropped, or some loader is known to misread the output."""


def _check_apart(source: Source, path: Path) -> None:
    for file in source.metadata:
        if any(
            own.is_relative_to(path) for own in (file.resolve(), file.parent.resolve() / file.name)
        ):
            raise CheckpointError(f"{path} is or holds the source, which is never changed")
    given = Path(source.name).expanduser()
    if given.is_dir() and path.is_relative_to(given.resolve()):
        raise CheckpointError(f"{path} is inside the source, which is never changed")


#: For each file to write: its steps, and the names and specs of all its tensors.
_Shards = dict[str, tuple[list[Step], dict[str, Spec]]]


def _shards(plan: Plan, is_folder: bool) -> _Shards:
    """One for each of the source's. A weight's parts stay together."""
    by_source = collections.defaultdict(list)
    for step in plan.steps.values():
        by_source[step.weight.path if is_folder else Path()].append(step)
    shards: _Shards = {}
    for number, key in enumerate(sorted(by_source), 1):
        name = f"model-{number:05}-of-{len(by_source):05}.safetensors"
        steps = by_source[key]
        specs = dict(output for step in steps for output in step.outputs.values())
        shards[name if len(by_source) > 1 else SINGLE] = steps, specs
    if isinstance(plan.target, Target):
        scalar = Spec("F32", plan.target.dialect.scalar_shape)
        next(iter(shards.values()))[1].update(dict.fromkeys(plan.cache_scales, scalar))
    names = collections.Counter(n for step in plan.steps.values() for n, _ in step.outputs.values())
    check_count(len(names), "the output")
    if taken := [name for name, count in names.items() if count > 1]:
        raise CheckpointError(f"the output needs the name {taken[0]!r}, and the source has it")
    return shards


def _write_shards(
    plan: Plan,
    shards: _Shards,
    transfer: Transfer,
    path: Path,
    progress: Progress | None,
) -> None:
    done, total = 0, sum(step.weight.nbytes for step in plan.steps.values())
    for file_name, (steps, specs) in shards.items():
        with (path / file_name if path.is_dir() else path).open("wb") as file:
            writer = Writer(file, specs, {})
            for step in steps:
                for part, values in transfer.pieces(step):
                    writer.append(step.outputs[part][0], values)
                done += step.weight.nbytes
                if progress:
                    progress(done, total)
            for name in specs.keys() & plan.cache_scales.keys():
                writer.append(name, plan.cache_scales[name].load().float())
            writer.finish()


def _write_configs(plan: Plan, shards: _Shards, others: Sequence[Path], folder: Path) -> None:
    configs = dict(plan.configs)
    if len(shards) > 1:
        size = sum(spec.nbytes for _, specs in shards.values() for spec in specs.values())
        weight_map = {name: shard for shard, (_, specs) in shards.items() for name in specs}
        configs[INDEX] = {"metadata": {"total_size": size}, "weight_map": weight_map}
    for name, content in configs.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    for other in others:
        assert plan.model.source.folder is not None
        (folder / other).parent.mkdir(exist_ok=True)
        shutil.copyfile(plan.model.source.folder / other, folder / other)
    for written in (*map(Path, configs), *others):
        with (folder / written).open("ab") as file:
            os.fsync(file.fileno())


def _report(plan: Plan, errors: dict[str, Error]) -> dict[str, Any]:
    steps, target = plan.steps.values(), plan.target
    count = sum(math.prod(step.weight.shape) for step in steps)
    size = sum(step.nbytes for step in steps)
    # Of a cast, the few weights that were decoded would only dilute the figure.
    counted = [
        e
        for name, e in errors.items()
        if plan.steps[name].storage or not isinstance(target, Target)
    ]
    return {
        "source_dialect": plan.model.dialect,
        "format": target.format.name if isinstance(target, Target) else dtype_name(target),
        "dialect": target.dialect.name if isinstance(target, Target) else None,
        "tensors": [
            {
                "name": name,
                "shape": list(step.weight.shape),
                "action": step.action,
                "reason": step.reason,
                "source_bytes": step.weight.nbytes,
                "bytes": step.nbytes,
                "snr_db": errors.get(name, Error()).decibels,
            }
            for name, step in plan.steps.items()
        ],
        "total": {
            "source_bytes": sum(step.weight.nbytes for step in steps),
            "bytes": size,
            "bits_per_weight": 8 * size / max(count, 1),
            "snr_db": sum(counted, Error()).decibels,
        },
    }
