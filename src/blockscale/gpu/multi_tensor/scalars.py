"""Scalars that are Python numbers in one call and device tensors in the next.

Each travels as one 64-bit word, so that a single compiled kernel takes them all: a negative word is
the complement of an fp32's bits, and any other is an address, plus one if an int32 lies there.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...jobs import Addresses, Kernel
from ...jobs.multi_tensor import AnyJob
from ..runtime.launch import Word
from ..runtime.tables import FIRST_DIRECT

#: What leaves a result as it is. Other scalars are zero when a call has none.
_NEUTRAL = {"scale": 1.0, "grad_scale": 1.0, "max_grad_norm": math.inf}


def _words(numbers: Iterable[float]) -> list[int]:
    return [~bits for bits in array("I", array("f", numbers).tobytes())]


def argument(job: AnyJob, name: str) -> Word | int:
    names = [*job.on_device, *job.numbers]
    if name in names:
        return Word(FIRST_DIRECT + names.index(name))
    return _words([_NEUTRAL.get(name, 0.0)])[0]


def end(job: AnyJob) -> int:
    """The number, among a launch's tensors, of the first one after the scalars."""
    return FIRST_DIRECT + len(job.on_device) + len(job.numbers)


def encoding(job: AnyJob, kernel: Kernel) -> Kernel:
    """`kernel`, with the job's scalars turned into words, in the caller's list of addresses."""
    first = len(job.list_names) * len(job.sizes)
    integers = [first + i for i, dtype in enumerate(job.on_device.values()) if dtype == torch.int32]
    first += len(job.on_device)
    numbers = slice(first, first + len(job.numbers))

    def encoded(tensors: Sequence[Any], addresses: Addresses) -> None:
        addresses[first:first] = array("q", _words(tensors[numbers]))
        for index in integers:
            addresses[index] += 1
        kernel(tensors, addresses)

    return encoded


@triton.jit
def read(word: tl.tensor) -> tl.tensor:
    """An fp32 scalar."""
    word = word.to(tl.int64)
    number = (~word).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.load(word.to(tl.pointer_type(tl.float32)), mask=word >= 0, other=number)


@triton.jit
def read_count(word: tl.tensor) -> tl.tensor:
    """An int32 or fp32 scalar, as fp32."""
    is_integer = (word >= 0) & (word & 1 == 1)
    value = read(word - is_integer.to(tl.int64))
    return tl.where(is_integer, value.to(tl.int32, bitcast=True).to(tl.float32), value)


@triton.jit
def is_set(word: tl.tensor) -> tl.tensor:
    return ~(read_count(word) == 0)


@triton.jit
def raise_flag(word: tl.tensor) -> None:
    """Store a one, if the word is an address."""
    word = word.to(tl.int64)
    one = tl.where(word & 1 == 1, 1, 0x3F800000)
    tl.store((word & -2).to(tl.pointer_type(tl.int32)), one, mask=word >= 0)
