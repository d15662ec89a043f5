"""Keeps the bytes of a result independent of `torch.set_flush_denormal`.

That setting belongs to one thread, and a new thread starts with that of the thread that made it.
"""

import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

#: torch runs an operation on up to this many elements in the calling thread alone.
SERIAL_ELEMENTS = 1 << 15
#: From its bits, since a literal is parsed as zero if this module is compiled in a flushing thread.
_SUBNORMAL: float = struct.unpack("<d", (1).to_bytes(8, "little"))[0]

_T = TypeVar("_T")


def _flushed_here() -> bool:
    return _SUBNORMAL * 2.0 == 0.0


def flushed_by_torch(elements: int) -> bool:
    """Whether any thread that works on so many elements flushes."""
    if elements <= SERIAL_ELEMENTS or _flushed_here():
        return _flushed_here()
    # torch's workers may have started while the setting was on, and nothing turns theirs off.
    threads = torch.get_num_threads()
    smallest = torch.ones(threads, SERIAL_ELEMENTS, dtype=torch.int32, device="cpu")
    smallest.view(torch.float32).mul_(2.0)
    return 0 in smallest[:, 0].tolist()


def keep(function: Callable[..., _T], *arguments: Any) -> _T:
    """Call `function` with subnormals kept. It must compute in this thread alone."""
    if not _flushed_here():
        return function(*arguments)
    try:
        torch.set_flush_denormal(False)
        return function(*arguments)
    finally:
        torch.set_flush_denormal(True)


def keep_in_new_thread(function: Callable[..., None], *arguments: Any) -> None:
    """Call a function in a thread for which torch starts new workers, and which gets no signals.

    It may outlast Ctrl-C, so it must write only to tensors that the caller has not given out yet.
    """
    outcome: Future[None] = Future()

    def call() -> None:
        try:
            with torch.inference_mode():  # the only mode that may write to any tensor
                outcome.set_result(keep(function, *arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, name="blockscale").start()
    outcome.result()
