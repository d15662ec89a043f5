"""The audit's measurements on disk. Whatever is wrong with a file costs only a compilation."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..runtime.launch import Variant, compiler_key, throwaway_cache
from .fingerprints import fingerprint


class Store:
    """A file for each measurement, in the user's cache folder. An instance serves one audit."""

    def __init__(self) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._folder = Path(cache, "blockscale", "audit")
        self._known: dict[Any, str] = {}

    @classmethod
    @contextlib.contextmanager
    def open(cls) -> Iterator["Store"]:
        """Triton's cache is set aside meanwhile: it misses some edits, and would fill the disk."""
        with throwaway_cache():
            yield cls()

    def recall(self, measure: Callable[[Variant, int], Any], variant: Variant, arch: int) -> Any:
        """`measure(variant, arch)`, which runs only if its code, the variant or the compiler is
        new. An exception is not kept: its cause may be a full disk or an interrupted ptxas."""
        key = fingerprint((measure, variant, arch, compiler_key(arch)), self._known)
        with contextlib.suppress(OSError, ValueError):
            checksum, text = (self._folder / key).read_text().split(" ", 1)
            if checksum == _checksum(key, text):
                return json.loads(text)
        text = json.dumps(measure(variant, arch))
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / key).write_text(f"{_checksum(key, text)} {text}")
        return json.loads(text)


def _checksum(key: str, text: str) -> str:
    return hashlib.sha256((key + text).encode()).hexdigest()
