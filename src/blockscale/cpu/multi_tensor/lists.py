"""How the steps of a multi-tensor job reach its tensors and scalars.

Items with the same dtypes share a program, and one run of the loop takes all items in turn.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...jobs import Addresses, Kernel
from ...jobs.multi_tensor import AnyJob
from ..math import codec
from ..runtime import subnormals
from ..runtime.operands import HERE, NEXT, Address, Place, Rows, Window
from ..runtime.program import Code, Program, Shape
from ..simd import memory
from ..simd.vector import LANES, Value

#: The job's scalars by name, rounded to fp32.
Scalars = dict[str, float]
_PAGE = 4096


def to_fp32(number: float) -> float:
    return array("f", [number])[0]


class Number(NamedTuple):
    """An operand that becomes the fp32 in the low half of a word."""

    word: Any

    def bind(self, frame: Value) -> Value:
        number: Value = self.word.resize(32).as_float()
        return number


class Ahead(NamedTuple):
    """An operand: the thread's next panel of a tensor, in any dtype."""

    window: Any
    itemsize: Any

    def prefetch(self, column: Value) -> None:
        memory.prefetch(self.window.address + column * self.itemsize, 4 * LANES, level=1)


def prefetch_stream(ahead: Rows, column: Value, bits: int) -> None:
    """For a step that reads one tensor. To touch a later page has its address translated early,
    which gains 3% on a Zen 5 EPYC. With an update's many tensors it gains nothing."""
    address = ahead.at(0, column, bits)
    memory.prefetch(address, LANES * bits // 8, level=1)
    memory.prefetch((address + 4 * _PAGE) & -_PAGE, 1)


class Item:
    """The operands for items that have these `dtypes`, by the names of lists and of `words`."""

    def __init__(self, dtypes: dict[str, torch.dtype], words: Sequence[str]) -> None:
        self.dtypes, self._names = dtypes, [*dtypes, *words]

    def address(self, name: str) -> Address:
        return Address.of_tensor(self._names.index(name))

    def number(self, name: str) -> Number:
        return Number(self.address(name))

    def window(self, name: str, place: Place = HERE) -> Window:
        return Window(self.address(name), place, 0, codec.width(self.dtypes[name]))

    def ahead(self, name: str) -> Ahead | None:
        if name not in self.dtypes:
            return None
        return Ahead(self.window(name, NEXT), self.dtypes[name].itemsize)


class Pass:
    """One run over a job's lists. `words` name the addresses and numbers that a call gives."""

    def __init__(
        self,
        job: AnyJob,
        add_steps: Callable[[Program, Item], None],
        words: Sequence[str],
        panel: int,
        cost: float = 1.0,
        sizes: Sequence[int] | None = None,
    ) -> None:
        """With `sizes`, it covers only so many elements of each item."""
        names, shape = job.list_names, Shape(1, panel)
        mixes: dict[tuple[torch.dtype, ...], int] = {}
        each = zip(*(getattr(job.lists, name) for name in names), strict=True)
        choices = [mixes.setdefault(dtypes, len(mixes)) for dtypes in each]
        programs = [Program(shape, shape) for _ in mixes]
        for program, dtypes in zip(programs, mixes, strict=True):
            add_steps(program, Item(dict(zip(names, dtypes, strict=True)), words))
        shapes = [(1, size) for size in sizes or job.sizes]
        self._kernel = Code(programs, len(names)).bind(choices, shapes, cost=cost)
        self._words, self._listed = words, len(names) * len(job.sizes)

    def run(self, addresses: Addresses, values: dict[str, Any]) -> None:
        """A value is an integer, or a float that is exact in fp32."""
        given = (values[name] for name in self._words)
        words = addresses[: self._listed]
        words.extend([codec.bits_of(v) if isinstance(v, float) else v for v in given])
        self._kernel((), words)


def with_scalars(job: AnyJob, run: Callable[[Addresses, Scalars], None]) -> Kernel:
    """A kernel that reads the job's scalars, which on a CPU takes no wait, and calls `run`."""
    first, on_device = len(job.list_names) * len(job.sizes), len(job.on_device)
    names = [*job.on_device, *job.numbers]

    def read_and_run(operands: Sequence[Any], addresses: Addresses) -> None:
        given = operands[first : first + len(names)]
        numbers = array("f", [*(scalar.item() for scalar in given[:on_device]), *given[on_device:]])
        run(addresses, dict(zip(names, numbers, strict=True)))

    return lambda operands, addresses: subnormals.keep(read_and_run, operands, addresses)


class Flag(NamedTuple):
    """A job's `found_inf`: its place among the addresses, and the bits of a one in its dtype."""

    place: int
    one: int

    @classmethod
    def of(cls, job: AnyJob) -> "Flag | None":
        if "found_inf" not in job.on_device:
            return None
        place = len(job.list_names) * len(job.sizes) + [*job.on_device].index("found_inf")
        return cls(place, 1 if job.on_device["found_inf"] == torch.int32 else codec.bits_of(1.0))
