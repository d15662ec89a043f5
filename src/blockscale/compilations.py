"""Compiles the kernels that several plans will need side by side, before any of them runs."""

import contextlib
import gc
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

from . import forks

Compilations = dict[Hashable, Callable[[], object]]


class _Thread(threading.local):
    #: What the innermost `side_by_side` has collected, if there is one.
    pending: Compilations | None = None


current = _Thread()


@contextlib.contextmanager
def side_by_side() -> Iterator[Compilations]:
    """Runs what the block adds to `current.pending` when it ends. No thread outlives it.

    Failures are dropped. A kernel that is needed then compiles by itself, and reports its own.
    """
    pending: Compilations = {}
    outer, current.pending = current.pending, pending
    try:
        yield pending
    finally:
        current.pending = outer
    if len(pending) > 1:
        # Threads suffice: the compiler's passes, ptxas and the C compiler run outside the GIL.
        # Python refuses new ones once its main thread has ended.
        with (
            contextlib.suppress(RuntimeError),
            forks.postponed,  # a child would inherit the locks that these threads hold
            warnings.catch_warnings(),  # Triton's threads restore each other's filters
            _without_garbage_collection(),
            ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            for compilation in pending.values():
                pool.submit(compilation)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Syntax trees set off full collections, each of which stops all threads for about 0.2 s."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
