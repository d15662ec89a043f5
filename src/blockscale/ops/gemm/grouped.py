"""`grouped_matmul`: its checks, its plan, and the op that compilers see."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
import torch.nn.functional as F

from ... import reference
from ...checks import check_device, check_float_dtype, check_no_line_scales, checked_grouping
from ...jobs import Groups, Kernel
from ...jobs.gemm import Bias
from ...jobs.grouped import GroupedMatmulJob, GroupedOperand, Tensors, pitch
from ...layouts import contiguous_strides, group_edges, matrix_shape
from ...memory import allocator
from ...tensor import QuantizedTensor
from ..casts.dequantize import dequantize
from ..casts.groups import group_of_rows
from ..casts.matrix import scale_strides
from ..casts.options import signature
from ..planning import backends, plans
from ..planning.registered import register
from . import native_grouped, paths
from .product import check_like

#: Kernels count the offsets within a tile in 32 bits.
_MOST_FEATURES = 1 << 22
_Product = Callable[[QuantizedTensor, QuantizedTensor, torch.Tensor, Bias], torch.Tensor]


def grouped_matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    group_sizes: torch.Tensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """The rows of each group g of `a`, times expert g of `b`, without reading a size on the host.

    Blocks must run along the axis that is summed, so the operands' directions choose the product:

    | `a` | `b` | For group g | Result |
    |---|---|---|---|
    | rowwise `[M, K]` | rowwise `[G, N, K]` | `a[rows] @ b[g].T + bias[g]` | `[M, N]` |
    | rowwise `[M, N]` | columnwise `[G, N, K]` | `a[rows] @ b[g] + bias[g]` | `[M, K]` |
    | columnwise `[M, N]` | columnwise `[M, K]` | `a[rows].T @ b[rows]` | `[G, N, K]` |

    The result has no gradient: `blockscale.nn.GroupedLinear` is the layer that trains.

    Args:
        a, b: casts in any formats and layouts. One that was cast in groups must have the groups of
            the product, which for experts are N rows each. If it has others, a CPU raises an
            error and a GPU gives NaN.
        group_sizes: an int32 or int64 vector of G. A negative size counts as 0, and groups are cut
            off at the last row. Rows past them give zeros, and so does the sum of an empty group.
        bias: a row for each group, in bf16, fp16 or fp32.
        out_dtype: one of those three.
    """
    for name, q in (("a", a), ("b", b)):
        if not isinstance(q, QuantizedTensor):
            raise TypeError(f"{name} must be a QuantizedTensor, got {type(q).__name__}")
    if plans.is_eager(a._raw_data) and type(b._raw_data) in plans.PLAIN_TYPES:
        return _run(a, b, group_sizes, bias, out_dtype)
    _check(a, b, group_sizes, bias, out_dtype)
    product: torch.Tensor = _grouped_matmul_op(a, b, group_sizes, bias, out_dtype)
    return product


def _check(
    a: QuantizedTensor, b: QuantizedTensor, sizes: torch.Tensor, bias: Bias, dtype: torch.dtype
) -> None:
    a._check("a")
    b._check("b")
    check_device("b", b._raw_data, a.device)
    check_float_dtype("out_dtype", dtype)
    grouping = checked_grouping(sizes, a.device, a.shape)
    if grouping is None:
        raise TypeError("group_sizes must be a torch.Tensor, got None")
    _check_shapes(a, b, grouping[0])
    for name, q in (("a", a), ("b", b)):
        _check_blocks(name, q, grouping[0])
    if a.hadamard != b.hadamard or (a.hadamard and a.direction == "columnwise"):
        raise ValueError(
            "the Hadamard transform must cancel in each sum: both operands need the same or none, "
            "and it cannot run along the tokens, where it would mix groups"
        )
    if bias is not None:
        if a.direction == "columnwise":
            raise ValueError("a sum over the tokens, of two columnwise casts, takes no bias")
        check_like("bias", bias, (grouping[0], _result_shape(a, b, sizes)[-1]), a.device)


def _check_shapes(a: QuantizedTensor, b: QuantizedTensor, count: int) -> None:
    if len(a.shape) != 2:
        raise ValueError(f"a must be a matrix with a row for each token, got {tuple(a.shape)}")
    rows, columns = a.shape
    if a.direction == "columnwise":
        if b.direction == "rowwise":
            raise ValueError("a is columnwise, for a sum over the tokens, so b must be too")
        expected: tuple[int | str, ...] = rows, "K"
    else:
        expected = (count, "N", columns) if b.direction == "rowwise" else (count, columns, "K")
    pairs = zip(expected, b.shape, strict=False)
    if len(b.shape) != len(expected) or any(not isinstance(n, str) and n != m for n, m in pairs):
        raise ValueError(
            f"with {count} groups and a {a.direction} a of shape {tuple(a.shape)}, a {b.direction} "
            f"b must be [{', '.join(map(str, expected))}], got {tuple(b.shape)}"
        )
    check_features(a.shape, b.shape, _width(b))


def check_features(a: Sequence[int], b: Sequence[int], width: int) -> None:
    """Of operands with these shapes."""
    if any(size > _MOST_FEATURES for size in (a[1], width)):
        raise ValueError(
            f"a grouped product takes up to {_MOST_FEATURES} features, got shapes "
            f"{tuple(a)} and {tuple(b)}"
        )


def _check_blocks(name: str, q: QuantizedTensor, count: int) -> None:
    groups, format = q._encoding.groups, q.format
    check_no_line_scales(format, "a grouped product")
    if groups is not None and groups[0] != count:
        raise ValueError(f"{name} was cast in {groups[0]} groups, and group_sizes has {count}")
    has_fp32_blocks = not format.has_byte_scales and format.block_length
    if groups is None and q.direction == "columnwise" and has_fp32_blocks:
        raise ValueError(
            f"columnwise blocks of {format.name} must start anew in each group, so cast {name} "
            "with quantize_grouped"
        )


def _width(b: QuantizedTensor) -> int:
    return b.shape[-2 if b.direction == "rowwise" else -1]


def _result_shape(a: QuantizedTensor, b: QuantizedTensor, sizes: torch.Tensor) -> tuple[int, ...]:
    outer = a.shape[:1] if a.direction == "rowwise" else (sizes.shape[0], a.shape[1])
    return *outer, _width(b)


def job_of(
    a: QuantizedTensor, b: QuantizedTensor, sizes: torch.Tensor, bias: Bias, dtype: torch.dtype
) -> GroupedMatmulJob:
    """For a checked call."""

    def operand(q: QuantizedTensor) -> GroupedOperand:
        groups = q._encoding.groups
        return GroupedOperand(q.format, q._encoding.axis, scale_strides(q), groups and groups[1])

    values = torch.float32
    if a.device.type != "meta" and backends.choose(a.device).arch:
        is_native = paths.choose_grouped(a.format, b.format, a.device).native
        values = torch.uint8 if is_native else torch.bfloat16
    sides = a.shape[0], a.shape[1], _width(b)
    bias_dtype = None if bias is None else bias.dtype
    return GroupedMatmulJob(
        operand(a), operand(b), Groups.of(sizes), *sides, values, bias_dtype, dtype
    )


def _key(
    a: QuantizedTensor, b: QuantizedTensor, sizes: torch.Tensor, bias: Bias, dtype: torch.dtype
) -> Hashable:
    a_key, b_key = a._signature or a._read_signature(), b._signature or b._read_signature()
    return a_key, b_key, signature((sizes, bias)), dtype


def _plan(
    a: QuantizedTensor, b: QuantizedTensor, sizes: torch.Tensor, bias: Bias, dtype: torch.dtype
) -> _Product:
    _check(a, b, sizes, bias, dtype)
    job, device = job_of(a, b, sizes, bias, dtype), a.device
    if job.is_empty or device.type == "meta":
        return functools.partial(bias_alone, job)
    if paths.takes_scaled_grouped(a, b, dtype if bias is None else torch.float32):
        return native_grouped.multiply
    return plan_product(job, device)


def plan_product(job: GroupedMatmulJob, device: torch.device) -> Callable[..., torch.Tensor]:
    """By our own kernel, of a job that is not empty."""
    run = plans.Plan(plan_kernel, job, device).run
    new_result = allocator(job.shape, contiguous_strides(job.shape), job.dtype, device)

    def product(
        a: QuantizedTensor,
        b: QuantizedTensor,
        sizes: torch.Tensor,
        bias: Bias,
        tokens: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out, values = new_result(), job.values_dtype
        tokens = sizes if tokens is None else tokens
        bias = sizes if bias is None else bias.detach().resolve_neg().contiguous()
        run(Tensors(*parts(a, values), *parts(b, values), sizes, tokens, bias, out))
        return out

    return product


def plan_kernel(job: GroupedMatmulJob, device: torch.device) -> Kernel:
    if arch := backends.choose(device).arch:
        from ...gpu.gemm.grouped import launches

        return launches.plan_grouped_matmul(job, device, arch)
    return reference.plan_grouped_matmul(job)


def parts(
    q: QuantizedTensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """An operand's values, fp32 scales and sizes, as a job with this `values_dtype` takes them."""
    values, buffers, format = q._raw_data, list(q._buffers), q.format
    place = 2 if format.has_tensor_scale else 1
    scales = buffers[place]
    if dtype != torch.uint8:
        # bf16 holds a code times a one-byte scale exactly, and not times an fp32 one.
        if dtype == torch.bfloat16 and scales.dtype == torch.float32:
            buffers[place] = torch.ones_like(scales)
        encoding = q._encoding._replace(hadamard=False)  # it cancels in the sum
        values = dequantize(QuantizedTensor(encoding, tuple(buffers)), dtype)
    if values.dim() != 2:
        values = values.view(matrix_shape(values.shape))
    return values if dtype == torch.float32 else aligned(values), scales, buffers[-1]


def aligned(values: torch.Tensor) -> torch.Tensor:
    """A contiguous matrix, with each row at a multiple of 16 bytes."""
    if padding := pitch(values.shape[1]) - values.shape[1]:
        return F.pad(values, (0, padding))
    return values.clone() if values.data_ptr() % 16 else values


def bias_alone(
    job: GroupedMatmulJob, a: object, b: object, sizes: torch.Tensor, bias: Bias
) -> torch.Tensor:
    if bias is None:
        return sizes.new_zeros(job.shape, dtype=job.dtype)
    groups = group_of_rows(group_edges(sizes, job.rows), job.rows)
    return F.pad(bias.detach(), (0, 0, 0, 1))[groups].to(job.dtype)


_cached_plan = plans.cached(_key, _plan)


def _run(
    a: QuantizedTensor, b: QuantizedTensor, sizes: torch.Tensor, bias: Bias, dtype: torch.dtype
) -> torch.Tensor:
    return _cached_plan(a, b, sizes, bias, dtype)(a, b, sizes, bias)


_grouped_matmul_op = register(
    "grouped_matmul",
    _run,
    fake=lambda a, b, sizes, bias, dtype: sizes.new_empty(_result_shape(a, b, sizes), dtype=dtype),
)
