"""The one kind of cache that the package keeps."""

import threading
from collections.abc import Hashable
from typing import Any, TypeVar

from . import forks

_T = TypeVar("_T")
_lock = threading.RLock()
forks.wait_for(_lock)


class Cache(dict[Hashable, Any]):
    """A dict whose entries weigh at most `limit` in all, or one entry that alone is heavier.

    The oldest go first. Reading is a plain dict's, since every warm call does it.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._weights: dict[Hashable, int] = {}
        self._total = 0

    def put(self, key: Hashable, value: _T, weight: int = 1) -> _T:
        with _lock:
            self._total += weight - self._weights.pop(key, 0)
            while self._total > self.limit and self._weights:
                oldest = next(iter(self._weights))
                self._total -= self._weights.pop(oldest)
                del self[oldest]
            self._weights[key] = weight
            self[key] = value
        return value

    def clear(self) -> None:
        with _lock:
            super().clear()
            self._weights.clear()
            self._total = 0
