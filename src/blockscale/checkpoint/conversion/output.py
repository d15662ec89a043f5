"""The files of a conversion: its shards, their index, the configs and the source's other files."""

import collections
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import native
from ..dialects.base import Json
from ..dialects.modelopt import CONFIG_FILE
from ..files import file_names, staging
from ..files.container import CheckpointError, Spec, Writer, check_count
from ..files.file_names import INDEX, SINGLE, SUFFIX
from ..files.source import PathLike, Source
from . import side_files
from .plan import Plan, Step
from .target import Target
from .transfer import Transfer

Progress = Callable[[int, int], None]


@dataclass
class _Shard:
    metadata: dict[str, str]
    steps: list[Step] = field(default_factory=list)
    #: Of all its tensors.
    specs: dict[str, Spec] = field(default_factory=dict)


@dataclass(frozen=True)
class Output:
    """Every file of a conversion, settled before any is written."""

    plan: Plan
    path: Path
    overwrite: bool
    shards: dict[str, _Shard]
    indexes: list[str]
    others: side_files.SideFiles
    notes: list[str]

    @property
    def files(self) -> dict[str, Any]:
        """For the report."""
        written = [*self.shards, *self.indexes, *self.plan.configs]
        return {
            "written": written if _is_folder(self.path) else [self.path.name],
            "copied": self.others.copied,
            "left_out": self.others.left_out,
        }

    def replaceable(self) -> staging.Replaceable:
        """The files that `overwrite` may delete: those of this output, or of an earlier one."""
        names = {*self.files["written"], *self.others.copied, CONFIG_FILE}
        return lambda name: name in names or file_names.is_part_of_any_model(name)

    def write(self, transfer: Transfer, progress: Progress | None) -> None:
        is_folder, origins = _is_folder(self.path), self.others.fetch()
        with staging.staged(self.path, self.overwrite, is_folder, self.replaceable()) as new:
            self._write_shards(new, transfer, progress)
            if is_folder:
                for name, content in self.plan.configs.items():
                    _write_json(new / name, content)
                for name in self.indexes:
                    _write_json(new / name, self._index())
                for name, origin in origins.items():
                    side_files.copy(origin, new / name)

    def _write_shards(self, new: Path, transfer: Transfer, progress: Progress | None) -> None:
        plan = self.plan
        done, total = 0, sum(step.weight.nbytes for step in plan.steps.values())
        for file_name, shard in self.shards.items():
            path = new / file_name if new.is_dir() else new
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                writer = Writer(file, shard.specs, shard.metadata)
                for step in shard.steps:
                    outputs = step.outputs
                    for part, values in transfer.slabs(step):
                        writer.append(outputs[part][0], values)
                    done += step.weight.nbytes
                    if progress:
                        progress(done, total)
                for name in shard.specs.keys() & plan.cache_scales.keys():
                    writer.append(name, plan.cache_scales[name].load().float())
                writer.finish()

    def _index(self) -> Json:
        index, shards = self.plan.model.source.index, self.shards
        size = sum(spec.nbytes for shard in shards.values() for spec in shard.specs.values())
        return {
            "metadata": (index.metadata if index else {}) | {"total_size": size},
            "weight_map": {name: file for file, shard in shards.items() for name in shard.specs},
        }


def parse_destination(destination: PathLike) -> Path:
    path = staging.resolve(destination)
    if path.suffix.lower() == ".gguf" or Path(destination).suffix.lower() == ".gguf":
        raise CheckpointError(
            f"{os.fspath(destination)}: blockscale writes no GGUF; name a folder or a {SUFFIX} file"
        )
    return path


def _is_folder(path: Path) -> bool:
    return path.suffix.lower() != SUFFIX


def lay_out(plan: Plan, path: Path, overwrite: bool, dry_run: bool) -> Output:
    """Names the files, and checks that they may be written at `path`."""
    source, is_folder = plan.model.source, _is_folder(path)
    _check_apart(source, path)
    shards = _shards(plan, is_folder)
    indexes = _indexes(plan, list(shards)) if is_folder else []
    others = side_files.side_files(plan.model, {*shards, *indexes, *plan.configs}, path)
    if source.folder:
        _check_not_held(path, (source.folder.path / n for n in (*others.copied, *plan.configs)))
    notes = []
    if not is_folder:
        if plan.configs or others.copied:
            notes.append("a single file has no config and no tokenizer; name a folder to get them")
        left_out = others.left_out | dict.fromkeys(others.copied, "the output is a single file")
        others = side_files.SideFiles(None, [], left_out)
    elif source.folder and source.folder.gap:
        notes.append(source.folder.gap)
    output = Output(plan, path, overwrite, shards, indexes, others, notes)
    # A dry run foretells what `overwrite` would refuse, and does not need that option itself.
    replaceable = output.replaceable() if overwrite or not dry_run else lambda name: True
    staging.check_free(path, overwrite or dry_run, is_folder, replaceable)
    return output


def _check_apart(source: Source, path: Path) -> None:
    _check_not_held(path, source.file_names)
    folder = source.folder if source.is_whole_folder else None
    if folder and path.is_relative_to(folder.path.resolve()):
        raise CheckpointError(f"{path} is inside the source, which is never changed")


def _check_not_held(path: Path, files: Iterable[Path]) -> None:
    for file in files:
        places = file.resolve(), file.parent.resolve() / file.name
        if any(place.is_relative_to(path) for place in places):
            raise CheckpointError(f"{path} is or holds the source, which is never changed")


def _shards(plan: Plan, is_folder: bool) -> dict[str, _Shard]:
    """One for each of the source's, under its name. A weight's parts stay together."""
    source = plan.model.source
    keeps_names = is_folder and (
        source.index or all(n.endswith(SUFFIX) for n in source.file_names.values())
    )
    by_source: dict[Path, list[Step]] = collections.defaultdict(list)
    for step in plan.steps.values():  # a model in memory has no files
        by_source[step.weight.parts["data"].path if source.file_names else Path()].append(step)
    shards: dict[str, _Shard] = {}
    names: set[str] = set()
    for path in sorted(by_source):
        file_name = source.file_names.get(path, SINGLE) if keeps_names else SINGLE
        shard = shards.setdefault(file_name, _Shard({}))
        shard.metadata |= _lasting(source.metadata.get(path, {}))
        shard.steps += by_source[path]
        for name, spec in (output for step in by_source[path] for output in step.outputs.values()):
            if name in names:
                raise CheckpointError(f"the output needs the name {name!r}, and the source has it")
            names.add(name)
            shard.specs[name] = spec
    if isinstance(plan.target, Target):
        scalar = Spec("F32", max(storage.scalar_shape for storage in plan.target.dialect.storages))
        next(iter(shards.values())).specs.update(dict.fromkeys(plan.cache_scales, scalar))
    check_count(len(names), "the output")
    return shards


def _lasting(metadata: dict[str, str]) -> dict[str, str]:
    """The metadata that still holds, such as a licence, without any on the source's bytes."""
    if "tensor_names" in metadata:  # torchao's table of every tensor
        return {}
    return {
        key: text
        for key, text in metadata.items()
        if key not in ("format", native.NAME) and "quant" not in key and "hash" not in key
    }


def _indexes(plan: Plan, shards: list[str]) -> list[str]:
    """The source's, and transformers' own if it would not find the weights without."""
    index = plan.model.source.index
    needs_usual = "model_type" in (plan.model.config or {}) or (len(shards) > 1 and not index)
    names = [index.name] if index else []
    return list(dict.fromkeys(names + [INDEX] * (needs_usual and shards != [SINGLE])))


def _write_json(path: Path, content: Json) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(content, file, indent=2)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())
