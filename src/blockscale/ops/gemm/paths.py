"""Which products take the codes as they are, and which decode them first."""

import ctypes
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from ... import forks, torch_private
from ...checks import check_float_dtype, check_input
from ...formats import E2M1, E4M3, E5M2, WHOLE, Format, Hadamard, get_format
from ...jobs.gemm import has_whole_chunks, term_count
from ...layouts import matrix_shape
from ...tensor import QuantizedTensor
from ..planning import backends

_FIRST_WITH_FP8 = 89
#: So many codes are whole blocks and whole 16-byte words, in each format of `scaled_grouped_mm`.
SCALED_GROUPED_STEP = 32
#: It describes the groups with the threads of one block.
_MOST_SCALED_GROUPS = 1024
_DECODES = "so both operands are decoded to bf16 for the grouped kernel"


class Path(NamedTuple):
    """What `matmul_path` gives."""

    #: Whether the codes are multiplied as they are: by `scaled_mm` or, with a plain operand, by a
    #: kernel that decodes them in registers. If not, they are first decoded to memory.
    native: bool
    reason: str


class Packed(NamedTuple):
    """What decides the path of a weight beside plain tokens."""

    format: Format
    rows: int
    depth: int
    hadamard: Hadamard


class Gpu(NamedTuple):
    """What decides the paths: the architecture, and how torch was built."""

    arch: int
    cuda: tuple[int, ...]
    has_mslk: bool
    #: Whether `scaled_mm` may be given NVFP4's tensor scales. See `takes_tensor_scales`.
    takes_tensor_scales: bool


def matmul_path(
    a: QuantizedTensor | Format | str | torch.Tensor | torch.dtype,
    b: QuantizedTensor | Format | str,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
    tokens: int | None = None,
    grouped: bool = False,
) -> Path:
    """The path that `matmul` takes for these operands or formats, and why.

    No size changes `matmul`'s path for two casts. That of a plain `a` depends on its number of
    rows, and on the size of `b`, for which a format stands as a small weight.

    Args:
        a: the first operand, its format, or the name of that; or a plain tensor, or its dtype.
        b: the second operand, its format, or the name of that.
        out_dtype: of the result. A call whose bias has another dtype takes the path of fp32.
        device: defaults to that of the operands, else to the GPU if there is one.
        tokens: the rows of a plain `a`. It defaults to those of the tensor, and a dtype needs it.
        grouped: asks for the path of `grouped_matmul`. Operands that only it takes imply that.
            There any bias takes the path of fp32, and a format stands for a cast in groups whose
            features are multiples of 32.
    """
    check_float_dtype("out_dtype", out_dtype)
    if device is None:
        devices = [x.device for x in (a, b) if isinstance(x, (QuantizedTensor, torch.Tensor))]
        device = devices[0] if devices else "cuda" if torch.cuda.is_available() else "cpu"
    second = _format_of(b)
    if isinstance(a, (torch.Tensor, torch.dtype)):
        dtype = a.dtype if isinstance(a, torch.Tensor) else a
        weight = Packed(second, 0, 0, False)
        if isinstance(b, QuantizedTensor):
            weight = Packed(second, *matrix_shape(b.shape), b.hadamard)
        path = choose_packed(_checked_tokens(a, tokens), dtype, weight, torch.device(device))
    elif grouped or _is_grouped(a, b):
        scaled = choose_scaled_grouped(a, b, out_dtype, torch.device(device))
        path = scaled or choose_grouped(_format_of(a), second, torch.device(device))
    else:
        path = choose(_format_of(a), second, out_dtype, gpu_of(torch.device(device)))
    return Path(False, "use_backend has chosen the reference") if is_reference_forced() else path


def _format_of(operand: QuantizedTensor | Format | str) -> Format:
    return operand.format if isinstance(operand, QuantizedTensor) else get_format(operand)


def _is_grouped(a: object, b: object) -> bool:
    has_groups = any(isinstance(q, QuantizedTensor) and q._encoding.groups for q in (a, b))
    return has_groups or (isinstance(b, QuantizedTensor) and len(b.shape) == 3)


def takes_scaled_grouped(a: QuantizedTensor, b: QuantizedTensor, out_dtype: torch.dtype) -> bool:
    path = choose_scaled_grouped(a, b, out_dtype, a.device)
    return path is not None and path.native and not is_reference_forced()


def choose_scaled_grouped(
    a: QuantizedTensor | Format | str,
    b: QuantizedTensor | Format | str,
    out_dtype: torch.dtype,
    device: torch.device,
) -> Path | None:
    """Of torch's `scaled_grouped_mm`. `None` unless this is MX or NVFP4 on sm_10x."""
    first, second, gpu = _format_of(a), _format_of(b), gpu_of(device)
    if gpu is None or gpu.arch // 10 != 10 or not (first.has_byte_scales or second.has_byte_scales):
        return None
    kind = _gemm(first, second, out_dtype, gpu)[0]
    if kind is None:
        return Path(
            False, f"torch has no grouped GEMM for {first.name} by {second.name}, {_DECODES}"
        )
    casts = [q for q in (a, b) if isinstance(q, QuantizedTensor)]
    needs = next(_unmet_needs(casts, out_dtype, gpu), None)
    if needs is not None:
        return Path(False, f"torch's grouped GEMM for {kind} needs {needs}, {_DECODES}")
    return Path(True, f"torch has a grouped GEMM for {kind} on sm_{gpu.arch}")


def _unmet_needs(casts: list[QuantizedTensor], out_dtype: torch.dtype, gpu: Gpu) -> Iterator[str]:
    if not gpu.has_mslk or gpu.cuda < (12, 8):
        yield "a torch built with MSLK and CUDA 12.8"
    # torch admits all of sm_10x, and its builds are known to have code for the others from 2.14.
    if gpu.arch != 100 and TorchVersion(torch.__version__) < "2.14":
        yield f"torch 2.14 on sm_{gpu.arch}"
    if out_dtype != torch.bfloat16:
        yield "a bf16 result and no bias"
    for q in casts:
        groups, is_experts = q._encoding.groups, len(q.shape) == 3
        if any(size % SCALED_GROUPED_STEP for size in q.shape[1:]):
            yield f"features in multiples of {SCALED_GROUPED_STEP}"
        if (groups[0] if groups else q.shape[0] if is_experts else 0) > _MOST_SCALED_GROUPS:
            yield f"at most {_MOST_SCALED_GROUPS} groups"
        if q.direction == "columnwise" and not (groups or is_experts):
            yield "columnwise tokens from quantize_grouped"


def choose_grouped(a: Format, b: Format, device: torch.device) -> Path:
    """Of our own kernel."""
    arch = backends.choose(device).arch if device.type in ("cpu", "cuda") else None
    if arch is None:
        return Path(False, f"on {device}, both operands are decoded for a loop of fp32 products")
    if a.has_byte_scales or b.has_byte_scales:
        return Path(
            False, f"no grouped kernel takes the codes of MX or NVFP4 on sm_{arch}, {_DECODES}"
        )
    if arch < _FIRST_WITH_FP8:
        return Path(False, f"sm_{arch} has no FP8 tensor cores, {_DECODES}")
    return Path(True, f"the grouped kernel multiplies FP8 codes on sm_{arch}")


def _checked_tokens(a: torch.Tensor | torch.dtype, tokens: int | None) -> int:
    if isinstance(a, torch.Tensor):
        check_input(a, "a")
        tokens = matrix_shape(a.shape)[0] if tokens is None else tokens
    else:
        check_float_dtype("a", a)
    if not isinstance(tokens, int) or tokens < 0:
        raise ValueError(f"tokens must be the number of rows of the plain operand, got {tokens!r}")
    return tokens


def choose_packed(tokens: int, dtype: torch.dtype, weight: Packed, device: torch.device) -> Path:
    """For plain tokens of `dtype`."""
    decodes = "the weight is decoded for torch's GEMM"
    backend = backends.choose(device) if device.type in ("cpu", "cuda") else None
    if backend is None or backend.name == "reference":
        return Path(False, f"no kernel reads packed weights on {device}, so {decodes}")
    if weight.hadamard:
        return Path(
            False, f"no kernel for packed weights undoes a Hadamard transform, so {decodes}"
        )
    if weight.format.has_line_scales:
        return Path(False, f"no kernel for packed weights reads {weight.format.name}, so {decodes}")
    if backend.is_numba:
        with forks.postponed:
            from ...cpu.gemm import most_tokens

            kernel, most = "the CPU's kernel", most_tokens(dtype, weight.rows * weight.depth)
    elif limit := _limit_on_a_gpu(dtype, weight):
        return Path(False, f"the GPU's kernel {limit}, so {decodes}")
    else:
        kernel, most = "the GPU's kernel", _most_tokens_on_a_gpu(dtype, weight)
    if tokens > most:
        return Path(False, f"above {most} tokens it is faster if {decodes}")
    return Path(True, f"up to {most} tokens, {kernel} decodes in registers")


def _limit_on_a_gpu(dtype: torch.dtype, weight: Packed) -> str | None:
    from ...gpu.runtime import releases

    if dtype == torch.float32:
        return "takes bf16 and fp16 tokens"
    if weight.format.element not in (E2M1, E4M3):
        return "takes E2M1 and E4M3 codes"
    if weight.depth >= 1 << 30:
        return "takes fewer than 2^30 features"
    if not releases.is_known():  # its ordinary launch passes by the checks for miscompilations
        return f"cannot be checked under Triton {releases.version()}"
    return None


def _most_tokens_on_a_gpu(dtype: torch.dtype, weight: Packed) -> int:
    """The kernel decodes anew for each tile of tokens. Up to these counts it is ahead of one decode
    and cuBLAS on Hopper."""
    if not has_whole_chunks(weight.format, weight.depth):
        return 64  # it reads such rows byte by byte
    return 128 if term_count(weight.format, dtype) > 1 else 256


def is_reference_forced() -> bool:
    return backends.forced == backends.Backend("reference")


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    cuda = tuple(map(int, torch.version.cuda.split(".")))
    has_mslk = "-DUSE_MSLK" in torch.__config__.show()
    takes_scales = takes_tensor_scales(torch.__version__, _cublas_version())
    return Gpu(10 * major + minor, cuda, has_mslk, takes_scales)


def takes_tensor_scales(release: str, cublas: int | None) -> bool:
    """Before 2.14, torch passes their product through one buffer that all streams share.

    The cuBLAS of CUDA 13.2 Update 1 may ignore it, so none from 13.2 is trusted before 13.4.1.
    """
    return TorchVersion(release) >= "2.14" and cublas is not None and not 130200 <= cublas < 130401


def _cublas_version() -> int | None:
    """Of the library that torch has loaded, which need not be the one that it was built with."""
    try:
        return int(ctypes.CDLL(torch_private.extension_path()).cublasLtGetVersion())
    except (OSError, AttributeError):
        return None


@functools.cache
def choose(a: Format, b: Format, out_dtype: torch.dtype, gpu: Gpu | None) -> Path:
    if gpu is None:
        return Path(False, "only NVIDIA GPUs multiply these formats in hardware")
    kind, needs, is_met = _gemm(a, b, out_dtype, gpu)
    if kind is None:
        return Path(False, f"torch has no GEMM for {a.name} by {b.name}")
    if not is_met:
        return Path(False, f"the GEMM for {kind} needs {needs}, and this GPU is sm_{gpu.arch}")
    reason = f"sm_{gpu.arch} has a GEMM for {kind}"
    if a.has_tensor_scale and not gpu.takes_tensor_scales:
        reason += (
            ", and the tensor scales take a pass over its fp32 result; to apply them itself it "
            "needs torch 2.14, and a cuBLAS before 13.2 or from 13.4.1"
        )
    return Path(True, reason)


def _gemm(a: Format, b: Format, out_dtype: torch.dtype, gpu: Gpu) -> tuple[str | None, str, bool]:
    """The kind of GEMM for the pair, what that needs, and whether it is at hand."""
    bits, length, is_bf16 = a.element.bits, a.block_length, out_dtype == torch.bfloat16
    alike = (bits, length, a.scale_dtype) == (b.element.bits, b.block_length, b.scale_dtype)
    per_tensor = a.is_one_block and b.is_one_block
    # torch takes E5M2 on one side at most, and not in blocks. Its kernels for rows differ by GPU.
    if not alike or bits == 6 or (a.element, b.element).count(E5M2) > (1 if per_tensor else 0):
        return None, "", False
    if a.has_line_scales or b.has_line_scales:
        return None, "", False
    if a.has_byte_scales:
        if a.has_tensor_scale or bits == 8:
            return "NVFP4" if a.has_tensor_scale else "MXFP8", "sm_100 or later", gpu.arch >= 100
        is_met = gpu.arch // 10 == 10 and gpu.has_mslk and is_bf16
        return "MXFP4", "sm_10x, a torch built with MSLK and a bf16 result", is_met
    if per_tensor:
        return "FP8 with a scale for each tensor", "sm_89 or later", gpu.arch >= 89
    # Elsewhere torch has kernels of its own for rows, which have long written bf16 alone.
    has_cublas = gpu.arch // 10 == 9 and gpu.cuda >= (12, 9)
    if length == WHOLE:
        needs = "sm_89 or later and a bf16 result, or sm_90 and CUDA 12.9"
        return "FP8 with a scale for each row", needs, has_cublas or (gpu.arch >= 89 and is_bf16)
    if 1 in (a.block_lines, b.block_lines):
        return "FP8 in blocks of 128", "sm_90 and CUDA 12.9", has_cublas
    return None, "", False
