"""Keeps a fork from copying a lock that another thread holds, which the child would wait for."""

import contextlib
import os
import threading
from typing import Any

#: A fork waits until no other thread is inside `with postponed`.
postponed = threading.RLock()

_locks: list[Any] = [postponed]
_held = contextlib.ExitStack()


def wait_for(*locks: Any) -> None:
    """Every fork takes these locks first, in this order and after those already named."""
    _locks.extend(locks)


def _take_locks() -> None:
    # One hook for all, since the thread that it waits for may add locks by an import.
    for lock in _locks:
        _held.enter_context(lock)


def _release_locks() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
