"""Finds the files of a safetensors file, a model folder or a Hugging Face model."""

from __future__ import annotations

import glob
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from .container import MAX_JSON_BYTES, CheckpointError, StoredTensor, check_count, read_header

SINGLE = "model.safetensors"
INDEX = SINGLE + ".index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_WEIGHTS = (
    *_PICKLES,
    *(".safetensors", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite", ".nemo"),
)
#: The subfolders that loading needs: chat templates, and the modules of sentence-transformers.
_NEEDED_FOLDERS = ("additional_chat_templates", "[0-9]_*")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """The headers of a checkpoint. No data has been read."""

    name: str
    #: Where the config and the tokenizer are. A file on its own has none.
    folder: Path | None
    #: In natural order.
    tensors: dict[str, StoredTensor]
    #: Of each file.
    metadata: dict[Path, dict[str, str]]

    def json(self, name: str) -> dict[str, Any] | None:
        """A JSON file beside the weights, if there is one of that name."""
        if self.folder is None or not os.path.lexists(self.folder / name):
            return None
        content = _read_json(self.folder / name)
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.folder / name} must hold a JSON object")
        return content

    def other_files(self) -> list[Path]:
        """All that loading may need but the weights, relative to `folder`."""
        if self.folder is None:
            return []
        paths = [p for p in self.folder.glob("[!.]*") if not _holds_weights(p.name)]
        for pattern in _NEEDED_FOLDERS:
            paths += (p for p in self.folder.glob(f"{pattern}/[!.]*") if p.suffix not in _PICKLES)
        for path in paths:
            if not path.exists():
                raise CheckpointError(f"{path} is a broken link")
        files = sorted(path.relative_to(self.folder) for path in paths if path.is_file())
        for file in files:
            _locate(self.folder, file.as_posix())
        return files


def open_source(source: PathLike) -> Source:
    """Reads every header, so a damaged shard is found before any work starts."""
    name = os.fspath(source)
    folder, files, promised = _find(name)
    tensors: dict[str, StoredTensor] = {}
    metadata = {}
    for path in files:
        found, metadata[path] = read_header(path)
        check_count(len(tensors) + len(found), name)
        for tensor in found:
            # Where shards overlap, the index tells which copy counts.
            if promised.get(tensor.name, path) != path:
                continue
            if tensor.name in tensors:
                raise CheckpointError(
                    f"{tensors[tensor.name].path} and {path} both hold {tensor.name!r}; "
                    "name the file to read"
                )
            tensors[tensor.name] = tensor
    for key, shard in promised.items():
        if key not in tensors:
            raise CheckpointError(
                f"the index of {name} lists {key!r} in {shard.name}, which lacks it"
            )
    ordered = {key: tensors[key] for key in sorted(tensors, key=natural_order)}
    return Source(name, folder, ordered, metadata)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Layer 2 before layer 10."""
    return [(len(part) if i % 2 else 0, part) for i, part in enumerate(re.split(r"(\d+)", name))]


def _holds_weights(name: str) -> bool:
    return name.removesuffix(".index.json").endswith(_WEIGHTS)


def _read_json(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"{path}: no such file")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} has more than {MAX_JSON_BYTES:,} bytes, which is the limit")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None


def _find(source: str) -> tuple[Path | None, list[Path], dict[str, Path]]:
    """The model's folder, the files to read, and the index's map from tensor to file, if any."""
    if not source:
        raise CheckpointError("the source is empty; give a file, a folder or a Hugging Face id")
    path = Path(source).expanduser()
    if path.is_dir():
        return path, *_find_in_folder(path, source)
    if path.name.endswith(".index.json") and path.is_file():
        return path.parent, *_shards(path)
    if path.exists():
        # Any other file may be one shard, or have nothing to do with the config beside it.
        is_model = path.name == SINGLE and path.with_name("config.json").exists()
        return path.parent if is_model else None, [path], {}
    if not _HUB_ID.fullmatch(source) or source.endswith((*_WEIGHTS, ".json")):
        raise CheckpointError(f"{source}: no such file or folder")
    folder = _download(source)
    return folder, *_find_in_folder(folder, source)


def _find_in_folder(folder: Path, source: str) -> tuple[list[Path], dict[str, Path]]:
    # In transformers' order of preference. Other files here are often copies of these weights.
    if (folder / SINGLE).exists():
        return [folder / SINGLE], {}
    if (folder / INDEX).exists():
        return _shards(folder / INDEX)
    # Names with a leading dot are macOS's resource forks and unfinished downloads.
    indexes = sorted(folder.glob("[!.]*.safetensors.index.json"))
    if len(indexes) == 1:
        return _shards(indexes[0])
    files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise CheckpointError(
            f"{source} holds no .safetensors file; pickled weights (.bin, .pt) are never loaded"
        )
    for file in files:
        if shard := re.fullmatch(r"(.*)-(\d+)-of-(\d+)\.safetensors", file.name):
            found = sum(other.name.startswith(shard[1] + "-") for other in files)
            if found < int(shard[3]):
                raise CheckpointError(
                    f"{folder} holds {found} of the {int(shard[3])} shards of {shard[1]}"
                )
    return files, {}


def _shards(index: Path) -> tuple[list[Path], dict[str, Path]]:
    content = _read_json(index)
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(n, str) for n in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files")
    check_count(len(weight_map), index)
    paths = {name: _locate(index.parent, name) for name in set(weight_map.values())}
    return sorted(set(paths.values())), {key: paths[name] for key, name in weight_map.items()}


def _locate(folder: Path, name: str) -> Path:
    """A file of the model. A link may leave the folder only for a Hugging Face cache's blobs."""
    spelled = PureWindowsPath(name)  # which knows both kinds of separator and of root
    if not (spelled.anchor or ".." in spelled.parts or "\0" in name):
        target = Path(os.path.realpath(folder / name))
        if target.is_relative_to(folder.resolve()) or "blobs" in target.parts[-3:-1]:
            return folder / name
    raise CheckpointError(f"{name!r} leads outside the model's folder, {folder}")


def _download(model: str) -> Path:
    """Fetches one copy of the weights, and the files that `other_files` would list."""
    from huggingface_hub import snapshot_download

    def fetch(**options: Any) -> Path:
        try:
            return Path(snapshot_download(model, **options))
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            cause = " ".join(str(error).split()) or type(error).__name__
            raise CheckpointError(
                f"{model} is no file or folder here, and could not be fetched from Hugging Face: "
                f"{cause}"
            ) from error

    small = ("*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken", "*.spm", "LICENSE*")
    folder = fetch(allow_patterns=[SINGLE, *small, "[0-9]_*/*.safetensors"])
    if not (folder / SINGLE).exists() and (folder / INDEX).exists():
        names = [glob.escape(p.relative_to(folder).as_posix()) for p in _shards(folder / INDEX)[0]]
        fetch(allow_patterns=names, revision=folder.name)
    return folder
