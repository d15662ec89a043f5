"""The same operations in torchao, at their fastest, for `bench` to time beside ours."""

import importlib.util
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from ..formats import FORMATS, Format
from ..layouts import Direction, Layout
from .cases import Case

#: Codes and scales.
_Pair = tuple[torch.Tensor, torch.Tensor]
_Rowwise = Callable[[torch.Tensor, torch.Tensor | None], _Pair]


def installed() -> str | None:
    return f"torchao {metadata.version('torchao')}" if importlib.util.find_spec("torchao") else None


def has(case: Case, results: tuple[str, ...]) -> bool:
    """Whether torchao is there and has the case. A result is rowwise, columnwise or transposed."""
    format, (rows, columns) = case.format, case.shape
    has_options = case.delayed or case.hadamard or case.stochastic
    if has_options or case.dtype == torch.float16 or not installed():
        return False
    if format.with_default_rule.name not in FORMATS:
        return False
    if format.compares_scales or (format.has_byte_scales and format.block_lines > 1):
        return False
    if case.decodes and (format.scale_type != "e8m0" or results != ("rowwise",)):
        return False
    if "columnwise" in results and format.element.bits == 4:  # it packs along the blocks only
        return False
    sides = [(rows, columns) if result == "rowwise" else (columns, rows) for result in results]
    return not any(
        size % (side or 1)
        for sizes in sides
        for size, side in zip(sizes, format.block, strict=True)
    )


def cast(
    format: Format,
    layout: Layout,
    results: tuple[str, ...],
    device: torch.device,
    function: Callable[[Any], tuple[torch.Tensor, ...]] | None = None,
) -> Callable[[Any, torch.Tensor | None], list[Any]]:
    """From the input and maybe its amax, the codes and the scales of each of `results`.

    A `function` makes the matrix from the input, and maybe further results, in the same graph.
    """
    from torchao.prototype.mx_formats.utils import to_blocked

    is_plain = results == ("rowwise",) and not function
    if is_plain and format.block_length == 128 and device.type == "cuda":
        kernel = _blockwise_kernel(format)
        return lambda x, amax: [kernel(x)]
    rowwise, swizzled = _ROWWISE[format.scale_type](format), layout == "swizzled"

    def one(x: torch.Tensor, amax: torch.Tensor | None, result: str) -> _Pair:
        codes, scales = rowwise(x if result == "rowwise" else x.T.contiguous(), amax)
        if format.has_byte_scales:
            scales = scales.view(torch.uint8)  # Inductor cannot store E8M0 on a CPU
        if swizzled:
            scales = to_blocked(scales)
        if result == "columnwise":
            return codes.T.contiguous(), scales if swizzled else scales.T.contiguous()
        return codes, scales

    def run(source: Any, amax: torch.Tensor | None) -> list[Any]:
        x, *further = function(source) if function else (source,)
        return [*(one(x, amax, result) for result in results), *further]

    return _compile(run)


def _mx_element(format: Format) -> Any:
    return f"fp6_{format.element.name}" if format.element.bits == 6 else format.element.dtype


def _mx(format: Format) -> _Rowwise:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    rule = ScaleCalculationMode[format.scale_rule.replace("up", "rceil").upper()]
    element, length = _mx_element(format), format.block_length
    return lambda x, amax: to_mx(x, element, length, rule)[::-1]


def _nvfp4(format: Format) -> _Rowwise:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def run(x: torch.Tensor, amax: torch.Tensor | None) -> _Pair:
        tensor_scale = per_tensor_amax_to_scale(x.abs().max() if amax is None else amax)
        scales, codes = nvfp4_quantize(x, per_tensor_scale=tensor_scale)
        return codes, scales

    return run


def _fp8(format: Format) -> _Rowwise:
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_utils import amax_to_scale, tensor_to_amax, to_fp8_saturated
    from torchao.prototype.blockwise_fp8_training import kernels

    if format.block_length == 128:  # these have exact scales only
        if format.block_lines == 1:
            return lambda x, amax: kernels.torch_blockwise_scale_act_quant_lhs(x)
        return lambda x, amax: kernels.torch_blockwise_scale_weight_quant(x)
    granularity = ScalingGranularity["TENSORWISE" if format.is_one_block else "AXISWISE"]
    dtype, pow2 = format.element.dtype, format.scale_rule == "pow2"

    def run(x: torch.Tensor, amax: torch.Tensor | None) -> _Pair:
        if amax is None:
            amax = tensor_to_amax(x, scaling_granularity=granularity, axiswise_dim=-1)
        scale = amax_to_scale(amax, dtype, pow2)
        return to_fp8_saturated(x.float() * scale, dtype), scale.reciprocal().view(-1, 1)

    return run


_ROWWISE = {"e8m0": _mx, "e4m3": _nvfp4, "fp32": _fp8}


def _blockwise_kernel(format: Format) -> Callable[[torch.Tensor], _Pair]:
    from torchao.prototype.blockwise_fp8_training import kernels

    square = format.block_lines > 1
    name = "triton_fp8_blockwise_" + ("weight_quant_transposed_rhs" if square else "act_quant_lhs")
    # Stages change nothing in a kernel without a loop, but would triple the time of its tuning.
    tuner, kernel = getattr(kernels, f"{name}_kernel"), getattr(kernels, name)
    tuner.configs = [config for config in tuner.configs if config.num_stages == 2]

    def run(x: torch.Tensor) -> _Pair:
        codes, scales = kernel(x)
        return (codes.T, scales.T) if square else (codes, scales)  # of a column-major transpose

    return run


def decode(
    format: Format, layout: Layout, dtype: torch.dtype
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """For rowwise MX codes, and scales as `uint8`."""
    from torchao.prototype.mx_formats.mx_tensor import to_dtype
    from torchao.prototype.mx_formats.utils import from_blocked

    element, length = _mx_element(format), format.block_length
    block_bytes = length // 2 if format.element.bits == 4 else length

    def run(codes: torch.Tensor, scales: torch.Tensor) -> Any:
        if layout == "swizzled":
            scales = from_blocked(scales, codes.shape[0], codes.shape[1] // block_bytes)
        return to_dtype(codes, scales, element, length, dtype)

    return _compile(run)


def swizzle(
    shape: tuple[int, int], direction: Direction, inverse: bool, device: torch.device
) -> Callable[[torch.Tensor], torch.Tensor]:
    """For one `uint8` tensor whose linear side has `shape`."""
    from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

    def lines(scales: torch.Tensor) -> torch.Tensor:
        return scales if direction == "rowwise" else scales.T

    if inverse:
        extents = shape if direction == "rowwise" else shape[::-1]
        return _compile(lambda flat: lines(from_blocked(flat, *extents)).contiguous())
    if device.type == "cuda":
        return lambda scales: to_blocked(lines(scales), use_triton_kernel=True)
    return _compile(lambda scales: to_blocked(lines(scales)))


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # past its limit of recompilations, Dynamo would run the peer eagerly
    return torch.compile(function, fullgraph=True, dynamic=False)
