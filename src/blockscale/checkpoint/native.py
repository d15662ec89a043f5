"""blockscale's own files: any `QuantizedTensor` in safetensors."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from ..checks import check_dense, checked_shape
from ..layouts import block_axis
from ..tensor import Encoding, QuantizedTensor
from .files.container import DTYPE_NAMES, CheckpointError, Spec, Writer, check_count, dtype_name
from .files.source import PathLike, Source
from .files.staging import staged
from .weights import SavedWeight

NAME = "blockscale"
_VERSION = 1


def save(tensors: Mapping[str, torch.Tensor | QuantizedTensor], path: PathLike) -> None:
    """Write quantized and plain tensors, from any devices, to one safetensors file.

    A file that is already at `path` is replaced once the new one is complete, and hands on its
    permissions.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict from names, got {type(tensors).__name__}")
    buffers: dict[str, torch.Tensor] = {}
    described = {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, got {name!r}")
        if isinstance(value, QuantizedTensor):
            value._check_whole(repr(name), "these files hold whole tensors, and torch.save any")
            described[name] = _describe(value)
        parts = value._named(name) if isinstance(value, QuantizedTensor) else {name: value}
        for key, buffer in parts.items():
            _check_storable(key, buffer)
            if key in buffers or key == "__metadata__" or (key != name and key in tensors):
                raise ValueError(
                    f"the name {key!r} is taken; a quantized X is stored as X.data etc."
                )
            buffers[key] = buffer
    check_count(len(buffers), "the dict")
    metadata = {NAME: json.dumps({"version": _VERSION, "tensors": described})}
    with staged(path, overwrite=True, folder=False) as new, new.open("wb") as file:
        writer = Writer(file, {key: Spec.of(buffer) for key, buffer in buffers.items()}, metadata)
        for key, buffer in buffers.items():
            writer.append(key, buffer)
        writer.finish()


def _check_storable(name: str, tensor: torch.Tensor) -> None:
    check_dense(repr(name), tensor)
    if tensor.dtype not in DTYPE_NAMES:
        raise TypeError(f"{name!r} has dtype {tensor.dtype}, which safetensors cannot store")
    if tensor.is_meta:
        raise ValueError(f"{name!r} is a meta tensor, and has no values to save")
    if type(tensor.detach()) is not torch.Tensor:
        raise TypeError(f"{name!r} must be a plain tensor, got a {type(tensor).__name__}")


def _describe(q: QuantizedTensor) -> dict[str, Any]:
    return {
        "format": q.format.name,
        "direction": q.direction,
        "layout": q.layout,
        "shape": list(q.shape),
        "dtype": dtype_name(q.dtype),
        "hadamard": q.hadamard,
    }


def saved_weights(source: Source) -> list[SavedWeight]:
    """The quantized tensors that the files' metadata describes."""
    weights = []
    for path, metadata in source.metadata.items():
        try:
            table = json.loads(metadata[NAME])
            if table["version"] != _VERSION:
                raise CheckpointError(
                    f"{path} is in version {table['version']!r} of blockscale's format, and this "
                    f"release reads version {_VERSION}; upgrade blockscale"
                )
            weights += [_weight(source, *entry) for entry in table["tensors"].items()]
        except CheckpointError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise CheckpointError(f"{path} has damaged blockscale metadata: {error!r}") from None
    return weights


def _weight(source: Source, name: str, described: dict[str, Any]) -> SavedWeight:
    shape, dtype = checked_shape(described["shape"]), getattr(torch, described["dtype"])
    fields: dict[str, Any] = described | {"shape": shape, "dtype": dtype}
    encoding = Encoding.of(axis=block_axis(fields.pop("direction")), **fields)
    parts: dict[Any, Any] = {}
    for part, buffer in encoding.specs(shape).items():
        stored = source.tensors.get(f"{name}.{part}")
        spec = Spec(DTYPE_NAMES[buffer.dtype], buffer.shape)
        if stored is None or stored.spec != spec:
            found = stored.spec if stored else "missing"
            raise CheckpointError(f"'{name}.{part}' must be {spec}, and is {found}")
        parts[part] = stored
    return SavedWeight(name, shape, parts, encoding)
