"""Compiles the kernels that several plans will need side by side, before any of them runs."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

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
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(os.cpu_count()) as pool:
            for compilation in pending.values():
                pool.submit(compilation)
