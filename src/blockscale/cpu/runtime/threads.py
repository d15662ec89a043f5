"""Runs `nogil` kernels on as many threads as torch uses.

None of Numba's default threading layers is safe both for concurrent callers and after a fork.

Threads hold bare addresses, so none may outlast the call, and Ctrl-C can end a call between any two
lines of Python. The caller therefore lets its helpers in, and waits for them, inside its kernel.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.core import types
from numba.extending import intrinsic

from . import subnormals

#: Waking a thread takes about as long as casting this many elements.
_ELEMENTS_PER_THREAD = 1 << 19
_ELEMENTS_PER_BATCH = 1 << 18
#: How a helper waits for a caller that is not yet in its kernel, and after Ctrl-C never will be.
_NAPS, _NAP_SECONDS = 200, 1e-4

#: The words of `work`, which the threads of one call share: the first unclaimed item, the items
#: in a batch and in all, the threads that are inside, and the lock at which the caller waits.
_UNCLAIMED, _BATCH, _ITEMS, _INSIDE, _LOCK = range(5)

_Task = tuple[Callable[..., None], Any, tuple[Any, ...]]


class _Pool:
    """Daemon threads, so that casts also work in `atexit` handlers, where executors refuse."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._size = 0

    def invite(self, helpers: int, task: _Task) -> None:
        while self._size < helpers:  # callers that race start a spare thread at worst
            threading.Thread(target=self._work, name="blockscale", daemon=True).start()
            self._size += 1
        for _ in range(helpers):
            self._tasks.put(task)

    def _work(self) -> None:
        torch.set_flush_denormal(False)
        while True:
            kernel, work, arguments = self._tasks.get()
            for _ in range(_NAPS):
                if work[_LOCK]:
                    break
                time.sleep(_NAP_SECONDS)
            with contextlib.suppress(MemoryError):  # it has claimed nothing, so others do its share
                kernel(work, False, *arguments)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # a child has none of its parent's threads

# Python's portable locks. From C they need no GIL, and no signal ends the wait for one.
_new_lock = types.ExternalFunction("PyThread_allocate_lock", types.intp())
_acquire = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
_free_lock = types.ExternalFunction("PyThread_free_lock", types.void(types.intp))


@intrinsic
def _fetch_and_add(typing_context: Any, array: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(array)(context, builder, arguments[0]).data
        word = builder.gep(first, [arguments[1]])
        return builder.atomic_rmw("add", word, arguments[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), generate


@intrinsic
def _compare_and_swap(typing_context: Any, array: Any, index: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(array)(context, builder, arguments[0]).data
        word = builder.gep(first, [arguments[1]])
        return builder.extract_value(builder.cmpxchg(word, *arguments[2:], "acq_rel", "acquire"), 0)

    return types.int64(array, types.int64, types.int64, types.int64), generate


@numba.njit(error_model="numpy")
def enter(work: Any, is_caller: bool) -> bool:
    """Whether this thread may touch the tensors. A helper may only while another is inside."""
    if is_caller:
        lock = _new_lock()
        if not lock:
            raise MemoryError
        _acquire(lock, 1)
        work[_LOCK] = lock
        _fetch_and_add(work, _INSIDE, 1)
        return True
    inside = 1
    while inside:
        found = _compare_and_swap(work, _INSIDE, inside, inside + 1)
        if found == inside:
            return True
        inside = found
    return False


@numba.njit(error_model="numpy")
def leave(work: Any, is_caller: bool) -> None:
    """Must follow a successful `enter`. The caller returns only when all have left."""
    lock = work[_LOCK]
    if _fetch_and_add(work, _INSIDE, -1) == 1:
        _release(lock)
    if is_caller:
        _acquire(lock, 1)
        _release(lock)
        _free_lock(lock)


@numba.njit(error_model="numpy")
def next_item(work: Any, previous: int) -> int:
    """This thread's item after `previous`, which starts as -1. Returns -1 when none is left.

    Threads claim batches as they go, so one that starts late or shares its core delays no other.
    """
    item = previous + 1
    if item % work[_BATCH] == 0:
        item = _fetch_and_add(work, _UNCLAIMED, work[_BATCH])
    return item if item < work[_ITEMS] else -1


def run(kernel: Callable[..., None], items: int, elements: int, *arguments: Any) -> None:
    """Call `kernel(work, is_caller, *arguments)` on several threads.

    Between its `enter` and its `leave` a kernel takes `items` by `next_item`, and cannot raise.
    """
    batch = max(1, items * _ELEMENTS_PER_BATCH // elements)
    work = np.array([0, batch, items, 0, 0], np.int64)
    helpers = min(torch.get_num_threads(), elements // _ELEMENTS_PER_THREAD) - 1
    if helpers > 0:
        _pool.invite(helpers, (kernel, work, arguments))
    subnormals.keep(kernel, work, True, *arguments)
