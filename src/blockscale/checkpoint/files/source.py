"""Finds the weights of a safetensors file, a model folder or a Hugging Face model."""

import collections
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import file_names, hub
from .container import FLOATS, CheckpointError, StoredTensor, check_count, read_header
from .file_names import CONFIG, INDEX, SINGLE, SUFFIX
from .folder import Folder, checked_name

PathLike = str | os.PathLike[str]

#: In the order in which transformers and diffusers look. Other files are often copies of these.
_PREFERRED = SINGLE, INDEX, "diffusion_pytorch_" + SINGLE, "diffusion_pytorch_" + INDEX
#: A config.json with none of these belongs to something other than a model.
_MODEL_KEYS = {"model_type", "architectures", "architecture", "_class_name", "quantization_config"}
_DIGITS = re.compile(r"\d{1,255}")


@dataclass(frozen=True)
class Index:
    name: str
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Source:
    """The headers of a checkpoint. No data has been read."""

    name: str
    #: Where the config and the tokenizer are. A file on its own has none.
    folder: Folder | None
    #: In natural order.
    tensors: dict[str, StoredTensor]
    #: Of each file.
    metadata: dict[Path, dict[str, str]]
    #: What each file is called within the model.
    file_names: dict[Path, str]
    index: Index | None
    #: Whether a folder was named, and not a file in it.
    is_whole_folder: bool
    #: Whether it is one file of several, named on its own.
    is_lone_shard: bool

    def json(self, name: str) -> dict[str, Any] | None:
        """A JSON file beside the weights, if there is one of that name."""
        if self.folder is None or not self.folder.has(name):
            return None
        content = self.folder.json(name)
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.folder}/{name} must hold a JSON object")
        return content

    def check_whole(self) -> None:
        if self.is_lone_shard:
            raise CheckpointError(
                f"{self.name} is one shard of a model, whose layers are converted together; "
                "name its folder or its index"
            )


@dataclass(frozen=True)
class _Files:
    """The files that hold the weights."""

    names: list[str]
    index: Index | None = None
    #: From the index: the file that holds each tensor.
    weight_map: dict[str, str] = field(default_factory=dict)


def open_source(
    source: PathLike, revision: str | None = None, subfolder: str | None = None
) -> Source:
    """Reads every header, so a damaged shard is found before any work starts."""
    name = os.fspath(source)
    folder, named = _locate(name, revision, subfolder)
    if named is None:
        files = _choose(folder)
    elif named.endswith(".index.json") or file_names.is_index(named):
        files = _indexed(folder, named)
    else:
        files = _Files([named])
    paths = dict(zip(folder.fetch(files.names), files.names, strict=True))
    tensors: dict[str, StoredTensor] = {}
    metadata = {}
    for path, file in paths.items():
        found, metadata[path] = read_header(path)
        check_count(len(tensors) + len(found), name)
        for tensor in found:
            # Where shards overlap, the index tells which copy counts.
            if files.weight_map.get(tensor.name, file) != file:
                continue
            if tensor.name in tensors:
                raise CheckpointError(
                    f"{tensors[tensor.name].path} and {path} both hold {tensor.name!r}; "
                    "name the file to read"
                )
            tensors[tensor.name] = tensor
    for key, shard in files.weight_map.items():
        if key not in tensors:
            raise CheckpointError(f"the index of {name} lists {key!r} in {shard}, which lacks it")
    ordered = {key: tensors[key] for key in sorted(tensors, key=natural_order)}
    is_shard = is_alone = False
    if named and not files.index:
        is_shard = _is_shard(folder, named)
        is_alone = is_shard or not _has_config(folder, named, ordered, *metadata.values())
    home = None if is_alone else folder
    return Source(name, home, ordered, metadata, paths, files.index, named is None, is_shard)


def natural_order(name: str) -> str:
    """A key that sorts layer 2 before layer 10."""
    return ".".join(map(_lengths_first, name.split(".")))


@functools.lru_cache(maxsize=1 << 14)  # a million names are made of a few thousand parts
def _lengths_first(part: str) -> str:
    return _DIGITS.sub(lambda digits: f"\0{chr(len(digits[0]))}{digits[0]}", part)


def _locate(source: str, revision: str | None, subfolder: str | None) -> tuple[Folder, str | None]:
    """The folder and, if the source names one, the file in it."""
    if not source:
        raise CheckpointError("the source is empty; give a file, a folder or a Hugging Face id")
    path = Path(source).expanduser()
    if not path.exists() and (address := hub.parse_address(source)):
        if revision and address.revision not in (None, revision):
            raise CheckpointError(f"{source} names the revision {address.revision}, not {revision}")
        inner = f"{address.path}/{subfolder or ''}".strip("/")
        return hub.open_address(hub.Address(address.repo, revision or address.revision, inner))
    path /= subfolder or ""
    if not path.exists():
        raise CheckpointError(f"{path if subfolder else source}: no such file or folder")
    if revision:
        raise CheckpointError(f"{source} is on this machine, and only Hugging Face has revisions")
    return (Folder(path), None) if path.is_dir() else (Folder(path.parent), path.name)


def _choose(folder: Folder) -> _Files:
    names = folder.names()
    if SINGLE in names and (shards := _shards_around(folder, SINGLE)):
        return shards
    indexes = [name for name in names if file_names.is_index(name)]
    for name in (*_PREFERRED, *(indexes if len(indexes) == 1 else ())):
        if name in names:
            return _indexed(folder, name) if name in indexes else _Files([name])
    files = [name for name in names if name.endswith(SUFFIX)]
    # An adapter is the model only where it has no base beside it, be that a pickled one.
    if any(map(file_names.holds_a_model, names)) or not all(map(file_names.is_adapter, files)):
        files = [name for name in files if not file_names.is_adapter(name)]
    if not files:
        advice = "pickled weights (.bin, .pt) are never loaded"
        if submodels := folder.submodels():
            advice = f"name one of its subfolders: {', '.join(submodels)}"
        gap = f" ({folder.gap})" if folder.gap else ""
        raise CheckpointError(f"{folder} holds no {SUFFIX} file of a model{gap}; {advice}")
    sets = collections.Counter(map(file_names.shard_of, files))
    for (whole, count), found in sets.items():
        if found < count:
            raise CheckpointError(f"{folder} holds {found} of the {count} shards of {whole}")
    if folder.is_remote and len(sets) > 1:  # they may be many models, and large
        raise CheckpointError(f"{folder} has no index; name one of its files: {', '.join(files)}")
    return _Files(files)


def _indexed(folder: Folder, index: str) -> _Files:
    content = folder.json(index)
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(n, str) for n in weight_map.values()):
        raise CheckpointError(f"{folder}/{index} has no weight_map from tensors to files")
    check_count(len(weight_map), f"{folder}/{index}")
    names = {name: checked_name(name, folder) for name in set(weight_map.values())}
    for key, name in weight_map.items():
        weight_map[key] = names[name]  # which also keeps one string for each file
    metadata = content.get("metadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    return _Files(sorted(set(names.values())), Index(index, metadata), weight_map)


def _shards_around(folder: Folder, name: str) -> _Files | None:
    """The shards of which this file is one, by the folder's index."""
    if not folder.has(INDEX):
        return None
    try:
        shards = _indexed(folder, INDEX)
    except CheckpointError:  # no loader reads an index that a single file has replaced
        return None
    is_current = name in shards.names and all(map(folder.has, shards.names))
    return shards if is_current and len(shards.names) > 1 else None


def _is_shard(folder: Folder, name: str) -> bool:
    # transformers reads model.safetensors as a whole model, whatever an index says.
    numbered = file_names.shard_of(name)[1] > 1
    return numbered or (name != SINGLE and _shards_around(folder, name) is not None)


def _has_config(
    folder: Folder, name: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> bool:
    """Whether a file that was named on its own is the model that its folder describes."""
    if file_names.is_adapter(name):
        return folder.has("adapter_" + CONFIG) and not folder.has(CONFIG)
    if name == SINGLE or not folder.has(CONFIG):
        return folder.has(CONFIG)
    try:
        config = folder.json(CONFIG)
    except CheckpointError:
        if file_names.holds_a_model(name):
            raise
        return False
    if not (isinstance(config, dict) and config.keys() & _MODEL_KEYS):
        return False
    # People keep a quantized copy beside the original's config, and the other way round.
    scopes = [scope for scope in (config, config.get("text_config")) if isinstance(scope, dict)]
    is_saved = "blockscale" in metadata
    if folder.has("hf_quant_config.json") or any(
        scope.get("quantization_config") or scope.get("compression_config") for scope in scopes
    ):
        return not is_saved and any(t.dtype not in (*FLOATS, "I64") for t in tensors.values())
    return is_saved or not any(
        t.dtype.startswith(("F8", "F4")) or (t.dtype in ("U8", "I8") and "scale" in t.name)
        for t in tensors.values()
    )
