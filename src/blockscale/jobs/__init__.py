"""What a backend is asked to do: all the facts of a call but its addresses.

A backend turns a job into a `Kernel` once, and the kernel then serves every such call. The jobs
that it gets are checked, and have something to write.
"""

from __future__ import annotations

from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple

import torch

#: A list or, for a job on lists, an `array` of int64, whose bytes are a key at no further cost.
Addresses = MutableSequence[int]
#: Takes a job's tensors and their addresses, in the order that the job states. A number that
#: changes from call to call stands among the tensors, and has no address.
Kernel = Callable[[Sequence[Any], Addresses], None]


class Groups(NamedTuple):
    """The vector that counts each group's rows."""

    count: int  # type: ignore[assignment]
    stride: int
    dtype: torch.dtype

    @classmethod
    def of(cls, sizes: torch.Tensor) -> Groups:
        return cls(len(sizes), sizes.stride(0), sizes.dtype)
