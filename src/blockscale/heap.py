"""Keeps a pass over a model's weights from growing the process by the size of the model."""

import ctypes
import sys


def release_free_memory() -> None:
    """Call it after each layer or weight. What survives one splits glibc's free blocks, which then
    are too small for the next, and stay resident."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
