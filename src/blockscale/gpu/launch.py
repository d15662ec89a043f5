"""Compiles and launches kernels. The only module that knows Triton's internals.

An operation describes a launch as a value, from a job and an architecture alone. The same value
is compiled for the GPU at hand, compiled offline for another, or run by the interpreter.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ..jobs import Kernel

#: The releases whose compiled kernels take `run`'s arguments as `_direct` passes them.
_KNOWN_TRITON = triton.__version__.split(".")[:2] in (["3", minor] for minor in "6789")
INTERPRETED: bool = triton.knobs.runtime.interpret

_TYPE_NAMES = {
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}


class Pointer(NamedTuple):
    """The address of the job's tensor number `index`."""

    index: int  # type: ignore[assignment]
    dtype: torch.dtype
    #: Whether the kernel may assume a multiple of 16 bytes.
    aligned: bool = False


class Hinted(NamedTuple):
    """An integer whose divisibility lets accesses be wide. Each class is one compilation."""

    value: int

    @property
    def multiple_of(self) -> int:
        return 16 if self.value % 16 == 0 else 8 if self.value % 8 == 0 else 1


class Variant(NamedTuple):
    """All that a compilation depends on, but the GPU."""

    function: Any
    #: For each parameter: its type, then its divisibility or, for a constant, its value.
    parameters: tuple[tuple[str, Any], ...]
    warps: int
    overlap: bool


@dataclass(frozen=True)
class Launch:
    function: Any
    grid: tuple[int, int, int]
    #: By parameter name. Integers are 64-bit at run time unless the parameter is a constexpr;
    #: `None` is a constant anywhere.
    arguments: dict[str, Any]
    warps: int
    #: Programmatic dependent launch. The kernel must call `ptx.wait_for_previous_kernel` before
    #: its first load or store, and is then safe behind any producer.
    overlap: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return _options(self.warps, self.overlap)

    def variant(self) -> Variant:
        parameters: list[tuple[str, Any]] = []
        for name in self.function.arg_names:
            value = self.arguments[name]
            if value is None or self.function.fn.__annotations__[name] is tl.constexpr:
                parameters.append(("constexpr", value))
            elif isinstance(value, Pointer):
                parameters.append(("*" + _TYPE_NAMES[value.dtype], 16 if value.aligned else 1))
            else:
                parameters.append(("i64", value.multiple_of if isinstance(value, Hinted) else 1))
        return Variant(self.function, tuple(parameters), self.warps, self.overlap)


def _options(warps: int, overlap: bool) -> dict[str, Any]:
    # A fused multiply-add rounds once where the specification rounds twice.
    return {"num_warps": warps, "launch_pdl": overlap, "enable_fp_fusion": False}


def device_arch(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def compile_variant(variant: Variant, arch: int) -> Any:
    """Triton's compiled kernel for `sm_<arch>`. Needs no GPU."""
    signature, constants, attributes = {}, {}, {}
    for index, (kind, detail) in enumerate(variant.parameters):
        name = variant.function.arg_names[index]
        signature[name] = kind
        if kind == "constexpr":
            constants[name] = detail
        elif detail > 1:
            attributes[(index,)] = [["tt.divisibility", detail]]
    source = ASTSource(variant.function, signature, constants, attributes)
    options = _options(variant.warps, variant.overlap)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)


@functools.cache  # bounded by the number of variants; a CUDA graph may hold any of them for good
def _load(variant: Variant, device: torch.device) -> Any:
    compiled = compile_variant(variant, device_arch(device))
    with torch.cuda.device(device):
        compiled._init_handles()
    return compiled


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Hinted) else value


def _direct(launch: Launch, device: torch.device) -> Kernel:
    """Call the compiled kernel's launcher, skipping Triton's 10 µs of argument binding."""
    compiled = _load(launch.variant(), device)
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    values = [launch.arguments[name] for name in launch.function.arg_names]
    # One C call puts every argument in its place, from [*fixed, stream, *addresses].
    fixed = [*launch.grid, function, metadata, None, *map(_plain, values)]
    at_stream = len(fixed)
    places = [
        at_stream + 1 + v.index if isinstance(v, Pointer) else 6 + i for i, v in enumerate(values)
    ]
    arrange = operator.itemgetter(0, 1, 2, at_stream, 3, 4, 5, 5, 5, *places)
    index = device.index
    current_device = torch._C._cuda_getDevice
    current_stream = torch._C._cuda_getCurrentRawStream

    def kernel(tensors: Sequence[torch.Tensor], addresses: list[int]) -> None:
        arguments = arrange([*fixed, current_stream(index), *addresses])
        if current_device() == index:
            run(*arguments)
        else:
            with torch.cuda.device(index):
                run(*arguments)

    return kernel


def _ordinary(launch: Launch, device: torch.device) -> Kernel:
    """Triton's own launch: the same kernel, with more host time. The interpreter needs it."""

    def kernel(tensors: Sequence[torch.Tensor], addresses: list[int]) -> None:
        arguments = {
            name: tensors[value.index].data if isinstance(value, Pointer) else _plain(value)
            for name, value in launch.arguments.items()
        }
        guard = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with guard, np.errstate(all="ignore"):  # the interpreter's NumPy warns of each Inf
            launch.function[launch.grid](**arguments, **launch.options)

    return kernel


def bind(describe: Callable[[bool], Launch], device: torch.device) -> Kernel:
    """The kernel for `describe(aligned)`, which is compiled when a call first needs it.

    A call is aligned if every pointer that `describe(True)` takes to be aligned is so.
    """
    make = _direct if _KNOWN_TRITON and not INTERPRETED else _ordinary
    fast = describe(True)
    wide = [v.index for v in fast.arguments.values() if isinstance(v, Pointer) and v.aligned]
    kernels: dict[bool, Kernel] = {}

    def kernel(tensors: Sequence[torch.Tensor], addresses: list[int]) -> None:
        low_bits = 0
        for index in wide:
            low_bits |= addresses[index]
        aligned = not low_bits & 15
        if aligned not in kernels:
            kernels[aligned] = make(fast if aligned else describe(False), device)
        kernels[aligned](tensors, addresses)

    return kernel
