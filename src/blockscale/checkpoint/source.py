"""Finds the tensors of a safetensors file, a model folder or a Hugging Face model."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

_SINGLE = "model.safetensors"
_INDEX = _SINGLE + ".index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".json")


class CheckpointError(ValueError):
    """A source that cannot be read. The message names the file and the cause."""


class StoredTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    #: As safetensors spells it, such as "BF16".
    dtype: str
    path: Path

    def load(self) -> torch.Tensor:
        # A mapping for each tensor, so that the pages of earlier ones do not stay resident.
        with safe_open(self.path, framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        return tensor


def list_tensors(source: str) -> list[StoredTensor]:
    """Reads every header and no data, so a damaged shard is found before any work starts."""
    files, promised = _find(source)
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        for tensor in _read_header(path):
            if tensor.name in tensors:
                raise CheckpointError(
                    f"{tensors[tensor.name].path} and {path} both hold {tensor.name!r}; "
                    "name the file to read"
                )
            tensors[tensor.name] = tensor
    for name, shard in promised.items():
        if name not in tensors:
            raise CheckpointError(
                f"the index of {source} lists {name!r} in {shard}, which lacks it"
            )
    return sorted(tensors.values(), key=lambda tensor: _natural_order(tensor.name))


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Layer 2 before layer 10."""
    return [(len(part) if i % 2 else 0, part) for i, part in enumerate(re.split(r"(\d+)", name))]


def _find(source: str) -> tuple[list[Path], dict[str, str]]:
    """The files to read, and the index's map from tensor to file, if there is an index."""
    if not source:
        raise CheckpointError("the source is empty; give a file, a folder or a Hugging Face id")
    path = Path(source).expanduser()
    if path.is_dir():
        return _find_in_folder(path)
    if path.name.endswith(".index.json") and path.is_file():
        return _shards(path, path.parent.joinpath)
    if path.exists():
        return [path], {}
    if not _HUB_ID.fullmatch(source) or source.endswith(_WEIGHT_SUFFIXES):
        raise CheckpointError(f"{source}: no such file or folder")
    return _download(source)


def _find_in_folder(folder: Path) -> tuple[list[Path], dict[str, str]]:
    # In transformers' order of preference. Other files here are often copies of these weights.
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE], {}
    if (folder / _INDEX).exists():
        return _shards(folder / _INDEX, folder.joinpath)
    # Names with a leading dot are macOS's resource forks and unfinished downloads.
    indexes = sorted(folder.glob("[!.]*.safetensors.index.json"))
    if len(indexes) == 1:
        return _shards(indexes[0], folder.joinpath)
    files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise CheckpointError(f"{folder} holds no .safetensors file; other formats are not read")
    for file in files:
        if shard := re.fullmatch(r"(.*)-(\d+)-of-(\d+)\.safetensors", file.name):
            found = sum(other.name.startswith(shard[1] + "-") for other in files)
            if found < int(shard[3]):
                raise CheckpointError(
                    f"{folder} holds {found} of the {int(shard[3])} shards of {shard[1]}"
                )
    return files, {}


def _shards(index: Path, locate: Callable[[str], Path]) -> tuple[list[Path], dict[str, str]]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        names = sorted({str(name) for name in weight_map.values()})
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} has no weight_map from tensors to files") from None
    except ValueError as error:
        raise CheckpointError(f"{index} is not valid JSON: {error}") from None
    return [locate(name) for name in names], weight_map


def _download(model: str) -> tuple[list[Path], dict[str, str]]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(model, name))

    try:
        try:
            return [fetch(_SINGLE)], {}
        except EntryNotFoundError:
            return _shards(fetch(_INDEX), fetch)
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(
            f"{model} is no file or folder here, and its {_SINGLE} or {_INDEX} could not be "
            f"fetched from Hugging Face: {cause}"
        ) from error


def _read_header(path: Path) -> list[StoredTensor]:
    if not path.exists():
        raise CheckpointError(f"{path}: no such file")
    try:
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [
                StoredTensor(n, tuple(s.get_shape()), s.get_dtype(), path)
                for n, s in slices.items()
            ]
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} {_diagnose(path)} ({error})") from None


def _diagnose(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull` to fetch the weights"
    if len(start) < 9 or start[8:9] == b"{":
        return "is truncated or damaged"
    return "is not a safetensors file"
