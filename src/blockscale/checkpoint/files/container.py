"""The safetensors container, read and written a slab at a time.

The library maps whole files, even to read a header, and writes only from memory. Here the bytes
move by plain reads and writes, so neither memory nor address space grows with a tensor or a shard.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

#: The safetensors library reads no larger one.
MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 5_000_000

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = FLOATS | {
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    """As configs and reports spell it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


class CheckpointError(ValueError):
    """A checkpoint that cannot be read or converted. The message names the cause."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        #: The advice names options of the command, so callers that lack those give only the cause.
        self.cause, self.advice = cause, advice


class Spec(NamedTuple):
    #: As safetensors spells it, such as "BF16".
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        dtype, shape = DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        # A header counts FP4 codes, and torch counts pairs of them.
        return cls(dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape)

    @property
    def nbytes(self) -> int:
        count = math.prod(self.shape)
        return count // 2 if self.dtype == "F4" else count * DTYPES[self.dtype].itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def numel(self) -> int:
        """How many elements torch sees."""
        return self.spec.nbytes // DTYPES[self.dtype].itemsize

    def retyped(self, dtype: str, shape: tuple[int, ...]) -> StoredTensor:
        """The same bytes as other elements."""
        return self._replace(dtype=dtype, shape=shape)

    def read(self, first: int, count: int) -> torch.Tensor:
        """So many consecutive elements, as a vector."""
        dtype = DTYPES[self.dtype]
        values = torch.empty(count, dtype=dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + first * dtype.itemsize)
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise CheckpointError(f"{self.path} shrank while {self.name!r} was being read")
        return values

    def load(self) -> torch.Tensor:
        shape = (*self.shape[:-1], self.shape[-1] // 2) if self.dtype == "F4" else self.shape
        return self.read(0, self.numel).view(shape)


def check_count(count: int, where: object) -> None:
    if count > MAX_TENSORS:
        raise CheckpointError(f"{where} has more than {MAX_TENSORS:,} tensors, which is the limit")


def read_header(path: Path) -> tuple[list[StoredTensor], dict[str, str]]:
    """The tensors and the metadata. The file is known to hold all their bytes."""
    if not path.is_file():
        raise CheckpointError(f"{path}: no such file")
    with path.open("rb") as file:
        start = file.read(32)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{":
            raise CheckpointError(f"{path} {_diagnose(start)}")
        if length > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"{path} has a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
            )
        file.seek(8)
        text, size = file.read(length), os.fstat(file.fileno()).st_size
    check_count(text.count(b'"data_offsets"'), path)  # before the slow part
    try:
        header = json.loads(text.decode())
        metadata = header.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata must be strings")
        return _tensors(path, header, 8 + length, size), metadata
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"a tensor has no {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is truncated or damaged ({cause})") from None


def _tensors(path: Path, header: dict[str, Any], start: int, size: int) -> list[StoredTensor]:
    """As the format demands, their bytes must fill the file from `start`, with no overlap."""
    tensors, spans = [], []
    # Few specs differ, so each is checked once and its tensors share it.
    specs: dict[tuple[Any, ...], tuple[Spec, int]] = {}
    for name, entry in header.items():
        dtype, shape, (first, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if type(shape) is not list or {type(first), type(end), *map(type, shape)} != {int}:
            raise ValueError(f"the shape and the offsets of {name!r} must be lists of integers")
        if (key := (dtype, *shape)) not in specs:
            if dtype not in DTYPES:
                raise CheckpointError(f"{name!r} in {path} is {dtype}, which torch lacks")
            spec = Spec(dtype, tuple(shape))
            is_odd = dtype == "F4" and math.prod(shape) % 2
            if is_odd or not all(0 <= n < 1 << 63 for n in shape):
                raise ValueError(f"{name!r} cannot be {spec}")
            specs[key] = spec, spec.nbytes
        spec, nbytes = specs[key]
        if end - first != nbytes:
            raise ValueError(f"{name!r} is {spec}, and has {end - first:,} bytes")
        tensors.append(StoredTensor(name, *spec, path, start + first))
        spans.append((first, end))
    position = 0
    for first, end in sorted(spans):
        if first != position:
            raise ValueError(f"its tensors overlap or leave a gap at byte {start + position:,}")
        position = end
    if start + position != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {start + position:,}")
    return tensors


def _diagnose(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull` to fetch the weights"
    if len(start) < 9:
        return "is truncated or damaged"
    if start.startswith((b"PK\3\4", b"\x80")):
        return "is not a safetensors file: it looks pickled, and pickles are never loaded"
    return "is not a safetensors file"


class Writer:
    """A new file whose tensors are declared first. Each is then filled from front to back."""

    def __init__(
        self, file: BinaryIO, specs: Mapping[str, Spec], metadata: Mapping[str, str]
    ) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
        self._spans: dict[str, list[int]] = {}
        end = 0
        # The widest elements come first, so that every tensor is aligned.
        for name in sorted(specs, key=lambda name: -DTYPES[specs[name].dtype].itemsize):
            spec = specs[name]
            self._spans[name] = [end, end := end + spec.nbytes]
            header[name] = spec._asdict() | {"data_offsets": self._spans[name]}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"the header would have {len(text):,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
            )
        file.write(len(text).to_bytes(8, "little") + text)
        self._file, self._start = file, 8 + len(text)

    def append(self, name: str, values: torch.Tensor) -> None:
        """The next elements of that tensor, in row-major order."""
        flat = values.detach().resolve_conj().resolve_neg().reshape(-1)
        if flat.stride() != (1,):  # even one element may have any stride, which `view` refuses
            flat = flat.clone(memory_format=torch.contiguous_format)
        span = self._spans[name]
        self._file.seek(self._start + span[0])
        span[0] += self._file.write(flat.view(torch.uint8).cpu().numpy().data)

    def finish(self) -> None:
        for name, (position, end) in self._spans.items():
            if position != end:
                raise RuntimeError(f"{name!r} was written {position - end:+} bytes off its size")
        self._file.flush()
        os.fsync(self._file.fileno())
