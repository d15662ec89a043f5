"""Compiled code on disk. Whatever is wrong with the disk or a file costs only a compilation."""

import functools
import hashlib
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, serialize

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def _source_hash() -> str:
    """Covers all code that ends up in a kernel. Numba watches only the file that defines it."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in [*sorted(package.rglob("*.py")), package.parent / "formats.py"]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache  # so that it warns once
def _warn_unsaved(cause: str) -> None:
    warnings.warn(
        f"blockscale cannot save its compiled CPU kernels ({cause}), so each process compiles "
        "them anew; set NUMBA_CACHE_DIR to a writable folder with free space",
        stacklevel=2,
    )


class _Files:
    """One file for each key, with a checksum, which also makes a half-written file harmless.

    Numba's own files have none, so it runs damaged machine code, and their index can give two
    processes the same file for different keys.
    """

    def __init__(self, stem: Path) -> None:
        self._stem = stem

    def _path(self, key: object) -> Path:
        identity = repr((key, _source_hash(), numba.__version__, llvmlite.__version__))
        # With Numba's suffix, whatever clears its caches clears these.
        return Path(f"{self._stem}.{hashlib.sha256(identity.encode()).hexdigest()[:16]}.nbi")

    def load(self, key: object) -> Any:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, pickled = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return pickle.loads(pickled) if hashlib.sha256(pickled).digest() == checksum else None

    def save(self, key: object, compiled: object) -> None:
        pickled = serialize.dumps(compiled)
        self._path(key).write_bytes(hashlib.sha256(pickled).digest() + pickled)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path, self._impl.filename_base))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_unsaved(error.strerror)


def for_function(function: Callable[..., None]) -> Any:
    """A cache in the folder that Numba chooses, to be a compiled function's `_cache`."""
    try:
        return _Cache(function)
    except RuntimeError:
        _warn_unsaved("no cache folder is writable")
        return caching.NullCache()
