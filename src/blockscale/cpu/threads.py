"""Runs `nogil` kernels on as many threads as torch uses.

None of Numba's default threading layers is safe both for concurrent callers and after a fork.
"""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numba
import numpy as np
import torch
from numba.core import types
from numba.extending import intrinsic

#: Waking a thread takes about as long as casting this many elements.
_ELEMENTS_PER_THREAD = 1 << 19
_ELEMENTS_PER_BATCH = 1 << 18
_SUBNORMAL = 5e-324

_Task = tuple[Future[None], Callable[..., None], tuple[Any, ...]]


class _Pool:
    """Daemon threads, so that casts also work in `atexit` handlers, where executors refuse."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._size = 0

    def grow(self, size: int) -> None:
        with self._lock:
            while self._size < size:
                threading.Thread(target=self._work, name="blockscale", daemon=True).start()
                self._size += 1

    def submit(self, kernel: Callable[..., None], *arguments: Any) -> Future[None]:
        future: Future[None] = Future()
        self._tasks.put((future, kernel, arguments))
        return future

    def _work(self) -> None:
        while True:
            future, kernel, arguments = self._tasks.get()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                _keeping_subnormals(kernel, *arguments)
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # a child has none of its parent's threads


def _keeping_subnormals(kernel: Callable[..., None], *arguments: Any) -> None:
    """Under `torch.set_flush_denormal(True)` this thread's arithmetic would give other bytes."""
    if _SUBNORMAL * 2.0 > 0.0:
        kernel(*arguments)
        return
    torch.set_flush_denormal(False)
    try:
        kernel(*arguments)
    finally:
        torch.set_flush_denormal(True)


@intrinsic
def _fetch_and_add(typing_context: Any, array: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(array)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", first, arguments[1], "monotonic")

    return types.int64(array, types.int64), generate


@numba.njit(error_model="numpy")
def next_item(work: Any, previous: int) -> int:
    """This thread's item after `previous`, which starts as -1. Returns -1 when none is left.

    Threads claim batches as they go, so one that starts late or shares its core delays no other.
    """
    item = previous + 1
    if item % work[1] == 0:
        item = _fetch_and_add(work, work[1])
    return item if item < work[2] else -1


def run(kernel: Callable[..., None], items: int, elements: int, *arguments: Any) -> None:
    """Call `kernel(work, *arguments)` on several threads, which share `items` by `next_item`."""
    batch = max(1, items * _ELEMENTS_PER_BATCH // elements)
    work = np.array([0, batch, items], np.int64)
    helpers = min(torch.get_num_threads(), elements // _ELEMENTS_PER_THREAD) - 1
    if helpers <= 0:
        _keeping_subnormals(kernel, work, *arguments)
        return
    _pool.grow(helpers)
    futures = []
    try:
        for _ in range(helpers):
            futures.append(_pool.submit(kernel, work, *arguments))
        _keeping_subnormals(kernel, work, *arguments)
    finally:
        started = [future for future in futures if not future.cancel()]
        _wait(started)
    for future in started:
        future.result()


def _wait(futures: list[Future[None]]) -> None:
    """Workers hold bare addresses, so not even Ctrl-C may free the tensors under them."""
    try:
        for future in futures:
            future.exception()
    except BaseException:
        _wait(futures)
        raise
