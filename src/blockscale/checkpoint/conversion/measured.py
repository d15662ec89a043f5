"""What a calibration found, until it is written: rounded matrices and the largest inputs."""

import io
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

import torch

from ...names import as_first_expert
from ...tensor import Encoding, QuantizedTensor


class _Place(NamedTuple):
    offset: int
    size: int
    encoding: Encoding


class Measured:
    """The matrices wait in a file without a name, so memory does not grow with the model."""

    def __init__(self, destination: Path) -> None:
        # The usual folder for temporary files may be small, or in memory.
        self._folder = next(folder for folder in destination.parents if folder.is_dir())
        self._file: IO[bytes] | None = None
        #: By the weight's name, and then the matrix's number in it.
        self._places: dict[str, dict[int, _Place]] = {}
        self._maxima: dict[tuple[str, str], torch.Tensor] = {}

    def close(self) -> None:
        if self._file:
            self._file.close()

    def keep(self, name: str, number: int, q: QuantizedTensor) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        offset, content = self._file.seek(0, io.SEEK_END), io.BytesIO()
        torch.save(q._buffers, content)
        size = self._file.write(content.getbuffer())
        self._places.setdefault(name, {})[number] = _Place(offset, size, q._encoding)

    def has(self, name: str, number: int | None = None) -> bool:
        """Whether that matrix of a weight was rounded, or any."""
        return name in self._places and number in (None, *self._places[name])

    def rounded(self, name: str, number: int, device: torch.device) -> QuantizedTensor | None:
        if not (self._file and self.has(name, number)):
            return None
        offset, size, encoding = self._places[name][number]
        self._file.seek(offset)
        content = io.BytesIO(self._file.read(size))
        return QuantizedTensor(encoding, torch.load(content, device, weights_only=True))

    def raise_input(self, name: str, amax: torch.Tensor) -> torch.Tensor:
        """A layer's experts share each scale: engines keep one, and it covers those not reached."""
        return self._raise((as_first_expert(name), "input"), amax)

    def raise_cache(self, module: str, part: str, amax: torch.Tensor) -> None:
        self._raise((module, part), amax)

    def input_amax(self, name: str) -> torch.Tensor | None:
        return self._amax((as_first_expert(name), "input"))

    def cache_amax(self, module: str, part: str) -> torch.Tensor | None:
        return self._amax((module, part))

    def _raise(self, key: tuple[str, str], amax: torch.Tensor) -> torch.Tensor:
        self._maxima[key] = torch.maximum(self._maxima.get(key, amax), amax)
        return self._maxima[key]

    def _amax(self, key: tuple[str, str]) -> torch.Tensor | None:
        """A scale must be positive, also where the text gave only zeros."""
        amax = self._maxima.get(key)
        return None if amax is None else amax.where(amax > 1e-30, 1.0).cpu().view(1)
