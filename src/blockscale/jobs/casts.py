"""The jobs of casts, decodes and maxima."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

import torch
from typing_extensions import NamedTuple, Self

from ..formats import Format, Hadamard, hadamard_signs
from ..layouts import GroupRows
from . import Groups

_T = TypeVar("_T")


class Options(NamedTuple, Generic[_T]):
    """The optional tensors of a cast. A call has `Options[Tensor]`, a job `Options[dtype]`, and a
    kernel `Options[int]`: indices into its tensors, in this order. What is absent is `None`."""

    #: For delayed scaling: what the elements are multiplied by, and the maximum to raise.
    scale: _T | None = None
    amax_out: _T | None = None
    #: For stochastic rounding.
    seed: _T | None = None
    #: A flag that leaves the results as they were.
    skip: _T | None = None
    #: For a search: the weight of the error at each position along the blocks.
    importance: _T | None = None
    #: The least that a block's maximum counts as.
    min_amax: _T | None = None
    #: The rows of each group of a `GroupedJob`.
    group_sizes: _T | None = None
    #: Of the tensor or of each line. The second result has the first one's, unless it has its own.
    amax: _T | None = None
    second_amax: _T | None = None
    #: What the `amax_pass` fills in place of scratch memory.
    maxima_out: _T | None = None


class Inputs(NamedTuple, Generic[_T]):
    """What a fused function reads, in the same three forms as `Options`."""

    x: _T
    #: An activation is multiplied by it.
    up: _T | None = None
    #: With it the values are the gradient. With `up` too, they are the gradients of the gate and
    #: of `up` side by side, so the inputs are half as wide.
    grad: _T | None = None
    #: Of a norm.
    weight: _T | None = None
    bias: _T | None = None


class Outputs(NamedTuple, Generic[_T]):
    """What a fused function writes besides its casts. All but the values are fp32."""

    values: _T | None = None
    #: Of the values' columns.
    sums: _T | None = None
    #: Of a norm's rows.
    mean: _T | None = None
    rstd: _T | None = None


def present(record: Iterable[_T | None]) -> list[_T]:
    """The fields of one of these three records that are not `None`, in order."""
    return [value for value in record if value is not None]


def named(record: Any) -> dict[str, Any]:
    """The fields that are not `None`, by the names that errors give them."""
    return {name: t for name, t in zip(record._fields, record, strict=True) if t is not None}


def mapped(function: Callable[[Any], object], record: Any) -> Any:
    """The record with `function` applied to each field that is not `None`."""
    return type(record)(*[None if value is None else function(value) for value in record])


def filled(record: tuple[Any, ...], values: Iterable[object]) -> Any:
    """The record with the next of `values` in each field that is not `None`."""
    remaining = iter(values)
    return mapped(lambda _: next(remaining), record)


@dataclass(frozen=True)
class Blocking:
    """How one quantized result relates to the job's matrix."""

    #: The matrix's axis along which blocks run.
    axis: int
    #: The layout of the scales. `None`: the result is decoded again, and has no scales.
    layout: str | None
    #: Whether the buffers hold the matrix's transpose.
    transposed: bool = False
    hadamard: Hadamard = False

    @property
    def has_hadamard(self) -> bool:
        """Triton cannot branch on a string."""
        return bool(self.hadamard)

    @property
    def signs(self) -> int:
        """Bit i is set if the transform negates point i."""
        return hadamard_signs(self.hadamard)

    @property
    def scale_rows_are_outer(self) -> bool:
        """Whether linear scales are a matrix `[outer, inner]` or the other way round."""
        return (self.axis == 1) != self.transposed


#: Each matrix of a stack has a multiple of this many rows, so that no tile lies in two.
STACKED_ROWS = 128
LONGEST_STACK = 3
#: For Triton alone, a grouped cast may transpose each group, if all have a multiple of these rows.
TRANSPOSED_ROWS = 16


@dataclass(frozen=True)
class MatrixJob:
    """A job that reads a matrix of floats, its first tensor."""

    dtype: torch.dtype
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    results: tuple[Blocking, ...]
    #: For Triton alone. The matrix is a stack of two or three contiguous ones, and these are the
    #: rows at which the further ones start. Their tensors follow all others.
    starts: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def is_empty(self) -> bool:
        return not (self.rows and self.columns)

    @property
    def is_along_rows(self) -> bool:
        return all(result.axis == 1 and not result.transposed for result in self.results)

    @property
    def transposes(self) -> bool:
        return any(result.transposed for result in self.results)

    def with_results(self, numbers: Iterable[int]) -> Self:
        return replace(self, results=tuple(self.results[number] for number in numbers))

    def in_memory_order(self) -> Self:
        """The same job, stated so that the matrix's rows are what is contiguous in memory.

        A transposed view then needs no code of its own: it is read like any matrix, and its
        results are blocked along the other axis and stored transposed.
        """
        if not 0 < self.row_stride < self.column_stride:
            return self
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            row_stride=self.column_stride,
            column_stride=self.row_stride,
            results=tuple(
                replace(r, axis=1 - r.axis, transposed=not r.transposed) for r in self.results
            ),
        )


@dataclass(frozen=True)
class AmaxJob(MatrixJob):
    """Tensors: the input, and one fp32 vector for the largest finite magnitudes of each result in
    turn, after its transform. Of a result, only `axis` and `hadamard` count."""

    #: One maximum for each line of blocks, not one for the whole matrix.
    per_line: bool = False
    #: Whether the vector is zero already.
    is_zeroed: bool = False

    @property
    def sizes(self) -> list[int]:
        lines = self.columns, self.rows
        return [lines[result.axis] if self.per_line else 1 for result in self.results]


#: Every backend casts a row of up to this length as one block, without being given its maximum.
LONGEST_BLOCK = 16384


@dataclass(frozen=True)
class QuantizeJob(MatrixJob):
    """Tensors: the input, each result's buffers (or its decoded values), then the options."""

    format: Format
    #: For each result, the elements between the linear scales of two lines, and of two blocks.
    scale_strides: tuple[tuple[int, int], ...]
    options: Options[torch.dtype] = field(default_factory=Options)
    #: For the stochastic rounding of one group on the host: the elements of the groups before it.
    noise_start: int = field(default=0, kw_only=True)
    #: Whether `maxima_out` is zero already.
    is_zeroed: bool = field(default=False, kw_only=True)

    @property
    def stochastic(self) -> bool:
        return self.options.seed is not None

    @property
    def has_noise_or_hadamard(self) -> bool:
        """Either takes several times the instructions and registers of a cast without them."""
        return self.stochastic or any(result.hadamard for result in self.results)

    @property
    def lacks_maxima(self) -> bool:
        """Whether scales depend on the maximum of the tensor or of lines, and it is not given."""
        needs_them = self.format.takes_amax or self.format.takes_line_amax
        return needs_them and not (self.options.amax or self.options.scale)

    @property
    def is_rowwise(self) -> bool:
        """Whether every block lies within one row."""
        return self.is_along_rows and (not self.results or self.format.block_lines <= 1)

    @property
    def buffer_count(self) -> int:
        """Of each result."""
        decodes = any(result.layout is None for result in self.results)
        return 1 if decodes else 2 + self.format.has_tensor_scale

    @property
    def options_start(self) -> int:
        return 1 + self.buffer_count * len(self.results)

    @property
    def options_end(self) -> int:
        return self.options_start + len(present(self.options))

    @property
    def places(self) -> Options[int]:
        """The index of each option among the job's tensors."""
        places: Options[int] = filled(self.options, itertools.count(self.options_start))
        return places

    def options_of(self, tensors: Sequence[torch.Tensor]) -> Options[torch.Tensor]:
        options: Options[torch.Tensor] = filled(self.options, tensors[self.options_start :])
        return options

    def amax_place(self, result: int) -> int | None:
        places = self.places
        return places.second_amax if result and places.second_amax else places.amax

    def amax_pass(self) -> AmaxJob | None:
        """What must run first. A backend then gets this job `with_maxima`."""
        if not self.lacks_maxima:
            return None
        matrix = self.dtype, self.rows, self.columns, self.row_stride, self.column_stride
        if self.format.takes_amax:
            differ = len({result.hadamard for result in self.results}) > 1
            results = self.results[: 1 + differ]
            return AmaxJob(*matrix, results, is_zeroed=self.is_zeroed, starts=self.starts)
        if self.format.is_one_block_a_line and self.tiles_may_hold_rows:
            return None
        return AmaxJob(*matrix, self.results, per_line=True, starts=self.starts)

    @property
    def tiles_may_hold_rows(self) -> bool:
        job = self.in_memory_order()
        return job.is_along_rows and job.columns <= LONGEST_BLOCK and not self.has_noise_or_hadamard

    def with_maxima(self, count: int = 1) -> Self:
        """The job with the maxima of one or two results as its last options."""
        second = torch.float32 if count > 1 else None
        options = self.options._replace(amax=torch.float32, second_amax=second, maxima_out=None)
        return replace(self, options=options)


@dataclass(frozen=True)
class GroupedJob(QuantizeJob):
    """A cast of each group of rows on its own, into one result.

    That result's last buffer gets the sizes as they were taken. The options have `group_sizes`, and
    their maxima and scales have an element for each group.
    """

    groups: Groups = field(kw_only=True)

    @property
    def buffer_count(self) -> int:
        return super().buffer_count + 1

    @property
    def group_rows(self) -> GroupRows:
        (result,) = self.results
        return GroupRows.of(self.format, self.columns, result.axis, result.layout)

    def in_memory_order(self) -> Self:
        return self  # groups are rows


@dataclass(frozen=True)
class QuantizeListJob:
    """Tensors: the inputs, every item's first buffer, then every item's next, then the options.

    The items differ only in dtype, sizes and strides. Given maxima and scales have an element for
    each item, and so has the seed unless they share it.
    """

    items: tuple[QuantizeJob, ...]
    shares_seed: bool = True


FunctionName = Literal["identity", "silu", "gelu", "gelu_tanh", "rms_norm", "layer_norm"]


class Function(NamedTuple):
    """What is computed before a cast, and which of its `Outputs` are written."""

    name: FunctionName = "identity"
    eps: float = 0.0
    values: bool = False
    sums: bool = False
    #: A norm's `rstd`, and a layer norm's `mean`.
    statistics: bool = False

    @property
    def is_norm(self) -> bool:
        return self.name in ("rms_norm", "layer_norm")

    @property
    def outputs(self) -> Outputs[bool]:
        mean = self.statistics and self.name == "layer_norm"
        return Outputs(
            self.values or None, self.sums or None, mean or None, self.statistics or None
        )


class Rows(NamedTuple):
    """An input of a fused function, whose rows are contiguous."""

    dtype: torch.dtype
    stride: int


@dataclass(frozen=True, kw_only=True)
class FusedJob(QuantizeJob):
    """A cast of a function's values, which are rounded to `dtype` first. It may have no result.

    Tensors: those of a cast of x, then the other inputs, then the outputs. `rows` and `columns` are
    those of the values.
    """

    function: Function
    inputs: Inputs[Rows]

    @property
    def has_halves(self) -> bool:
        return bool(self.inputs.grad and self.inputs.up)

    @property
    def tiles_may_hold_rows(self) -> bool:
        return super().tiles_may_hold_rows and not self.function.sums

    @property
    def inputs_end(self) -> int:
        return self.options_end + len(present(self.inputs)) - 1

    @property
    def input_places(self) -> Inputs[int]:
        places: Inputs[int] = filled(self.inputs, [0, *range(self.options_end, self.inputs_end)])
        return places

    @property
    def output_places(self) -> Outputs[int]:
        places: Outputs[int] = filled(self.function.outputs, itertools.count(self.inputs_end))
        return places

    @property
    def outputs_end(self) -> int:
        return self.inputs_end + len(present(self.function.outputs))

    def without_cast(self) -> FusedJob:
        """The first of two steps. It writes the values, unless they are the input."""
        function = self.function._replace(values=self.function.name != "identity")
        return replace(self, results=(), scale_strides=(), options=Options(), function=function)

    def as_cast(self) -> QuantizeJob:
        """The second, which reads the values."""
        row_stride = self.row_stride if self.function.name == "identity" else self.columns
        matrix = self.dtype, self.rows, self.columns, row_stride, 1
        return QuantizeJob(*matrix, self.results, self.format, self.scale_strides, self.options)


@dataclass(frozen=True)
class DelayedScaleJob(FusedJob):
    """Tensors: the inputs, a stored scale, then the chosen scale and the maximum that it came from.

    It has no result, option or output, and `columns` are those of an input.
    """

    @property
    def has_halves(self) -> bool:
        return False


@dataclass(frozen=True)
class DequantizeJob:
    """Tensors: the buffers, then the output."""

    format: Format
    dtype: torch.dtype
    rows: int
    columns: int
    blocking: Blocking
    #: As in `QuantizeJob`.
    scale_strides: tuple[int, int]

    @property
    def is_empty(self) -> bool:
        return not (self.rows and self.columns)


@dataclass(frozen=True)
class GroupedDequantizeJob(DequantizeJob):
    groups: Groups

    @property
    def group_rows(self) -> GroupRows:
        return GroupRows.of(self.format, self.columns, self.blocking.axis, self.blocking.layout)


AnyGroupedJob = GroupedJob | GroupedDequantizeJob
