"""Compiles and launches kernels. Only this module and `old_triton` know Triton's internals.

An operation describes a launch as a value, from a job and an architecture alone. The same value
is compiled for the GPU at hand, compiled offline for another, or run by the interpreter.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, compiler

from ... import compilations, torch_private
from ...jobs import Addresses, Kernel
from ...memory import allocator
from . import miscompilations, old_triton, releases

INTERPRETED: bool = triton.knobs.runtime.interpret
#: The most registers of one program, on every architecture.
REGISTER_FILE = 65536
#: The most shared memory that one program may ask for, in KiB.
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
#: Few, so that the interpreter's programs take several tiles of a small input.
_INTERPRETED_MULTIPROCESSORS = 2

_TYPE_NAMES = {
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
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


class Word(NamedTuple):
    """A 64-bit integer that each call brings, in the place of the job's address number `index`."""

    index: int  # type: ignore[assignment]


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
    registers: int | None

    def constant(self, name: str) -> Any:
        return self.parameters[self.function.arg_names.index(name)][1]


class Resources(NamedTuple):
    """What a compiled kernel needs of a GPU. Registers and stack are each thread's."""

    threads: int
    registers: int
    stack_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Launch:
    function: Any
    grid: tuple[int, int, int]
    #: By parameter name. Integers are 64-bit at run time unless the parameter is a constexpr;
    #: `None` is a constant anywhere.
    arguments: dict[str, Any]
    warps: int
    #: Programmatic dependent launch. The kernel must call `ptx.follow_previous_kernel` before
    #: its first load or store, and is then safe behind any producer.
    overlap: bool = False
    #: A limit for each thread, where ptxas's own choice is slower. It is lifted rather than spill.
    registers: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return _options(self.warps, self.overlap)

    def variant(self) -> Variant:
        if releases.installed() < (3, 8):  # hashing the variant would hash its function
            old_triton.hash_callees_first(self.function)
        parameters: list[tuple[str, Any]] = []
        for name in self.function.arg_names:
            value = self.arguments[name]
            if value is None or self.function.fn.__annotations__[name] is tl.constexpr:
                parameters.append(("constexpr", value))
            elif isinstance(value, Pointer):
                parameters.append(("*" + _TYPE_NAMES[value.dtype], 16 if value.aligned else 1))
            else:
                parameters.append(("i64", value.multiple_of if isinstance(value, Hinted) else 1))
        return Variant(self.function, tuple(parameters), self.warps, self.overlap, self.registers)


def _options(warps: int, overlap: bool) -> dict[str, Any]:
    # A fused multiply-add rounds once where the specification rounds twice.
    return {"num_warps": warps, "launch_pdl": overlap, "enable_fp_fusion": False}


def device_arch(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def multiprocessors_of(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.cache
def check_target(arch: int) -> None:
    """Left to itself, Triton prints a whole kernel and a line of ptxas, or LLVM aborts."""
    targets = subprocess.check_output([get_ptxas(arch).path, "--help"], text=True)
    if f"'sm_{arch}'" not in targets:
        raise RuntimeError(
            f"Triton {releases.version()} cannot compile for this GPU: its ptxas "
            f"{ptxas_version(arch)} does not know sm_{arch}; install a newer CUDA build of torch, "
            "which brings a newer Triton"
        )


def _source(variant: Variant) -> ASTSource:
    signature, constants, attributes = {}, {}, {}
    for index, (kind, detail) in enumerate(variant.parameters):
        name = variant.function.arg_names[index]
        signature[name] = kind
        if kind == "constexpr":
            constants[name] = detail
        elif detail > 1:
            attributes[(index,)] = [["tt.divisibility", detail]]
    return ASTSource(variant.function, signature, constants, attributes)


def compile_variant(variant: Variant, arch: int) -> tuple[Any, Resources]:
    """Triton's compiled kernel for `sm_<arch>`, and what it needs. Takes no GPU."""
    source = _source(variant)
    target, options = GPUTarget("cuda", arch, 32), _options(variant.warps, variant.overlap)
    # Left to itself, ptxas may spill a word to fit one more program on a multiprocessor. An
    # explicit limit stops that, but makes every kernel hungrier, so it is only the second try.
    for limit in (variant.registers, min(255, REGISTER_FILE // (32 * variant.warps))):
        compiled = triton.compile(source, target=target, options=options | {"maxnreg": limit})
        used = _resources(compiled)
        if not used.stack_bytes:
            break
    miscompilations.check_reductions(compiled.asm["ttgir"])
    miscompilations.check_lanes(compiled.asm["ttgir"])
    if "wgmma.mma_async" in compiled.asm["ptx"]:
        miscompilations.check_wgmma_operands(_dump(compiled, "-sass"))
    return compiled, used


def root_cause(error: BaseException) -> str:
    """One line on why a compilation failed."""
    while error.__cause__ is not None:  # each enclosing Triton function wraps it once more
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    # ptxas's own words come before the command that repeats them.
    line = next((line for line in lines if line.startswith("ptxas ")), lines[-1])
    return f"{type(error).__name__}: {line}"


def _dump(compiled: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def count_instructions(compiled: Any) -> int:
    """Without the padding."""
    code = miscompilations.parse(_dump(compiled, "-sass"))
    return sum(instruction.opcode != "NOP" for instruction in code.values())


def _resources(compiled: Any) -> Resources:
    usage = dict(re.findall(r"(\w+):(\d+)", _dump(compiled, "-res-usage")))
    threads = 32 * compiled.metadata.num_warps
    return Resources(threads, int(usage["REG"]), int(usage["STACK"]), compiled.metadata.shared)


@contextlib.contextmanager
def throwaway_cache() -> Iterator[None]:
    """Keeps hundreds of kernels for other GPUs out of the user's cache."""
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield


def compiler_key(arch: int) -> str:
    """Triton's cache key without a kernel: its own files, ptxas, and the environment's switches."""
    backend = compiler.make_backend(GPUTarget("cuda", arch, 32))
    no_source, switches = SimpleNamespace(hash=str), compiler.get_cache_invalidating_env_vars()
    options = backend.parse_options(_options(warps=4, overlap=False))
    return str(compiler.get_cache_key(no_source, backend, options, switches))


def ptxas_version(arch: int) -> str:
    return str(get_ptxas(arch).version)


def is_jit_function(value: object) -> bool:
    return isinstance(value, triton.KernelInterface)


#: Bounded by the number of variants. A CUDA graph may hold any of them for good.
_compiled: dict[tuple[Variant, torch.device], Any] = {}


def _compile_ahead(variant: Variant, device: torch.device, arch: int) -> None:
    """It makes no call to CUDA, and so suits any thread."""
    compiled, _ = compile_variant(variant, arch)
    _compiled.setdefault((variant, device), compiled)


def _announce(launches: Sequence[Launch], device: torch.device) -> None:
    """Adds those that are new to any compilations that will run side by side."""
    if (pending := compilations.current.pending) is None:
        return
    for variant in map(Launch.variant, launches):
        if (variant, device) not in _compiled:
            arch = device_arch(device)
            if not (_compiled or pending):
                compiler_key(arch)  # it hashes all of Triton, which each thread would repeat
                pending["driver"] = lambda: triton.runtime.driver.active  # it builds a module
            pending[variant, device] = functools.partial(_compile_ahead, variant, device, arch)
            if releases.installed() == (3, 6):
                signature = tuple(kind for kind, _ in variant.parameters)
                pending[signature] = functools.partial(old_triton.build_launcher, _source(variant))


@functools.cache
def _load(variant: Variant, device: torch.device) -> Any:
    arch = device_arch(device)
    try:
        if (variant, device) not in _compiled:
            _compiled[variant, device], _ = compile_variant(variant, arch)
    except Exception as error:  # Triton and ptxas have no common type for their failures
        raise RuntimeError(
            f"Triton {releases.version()} failed to compile {variant.function.fn.__name__} for "
            f"sm_{arch}: {root_cause(error)}"
        ) from error
    with torch.cuda.device(device):
        _compiled[variant, device]._init_handles()
    return _compiled[variant, device]


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Hinted) else value


class _Entry(NamedTuple):
    """A launch is `run(*arguments)`, once a copy of them has the stream and the addresses."""

    run: Callable[..., None]
    arguments: list[Any]
    #: For each address, its place among the arguments and among the job's addresses.
    places: list[tuple[int, int]]


def _entry(launch: Launch, device: torch.device) -> _Entry:
    """Goes to the compiled kernel's launcher, past Triton's 10 µs of argument binding."""
    compiled = _load(launch.variant(), device)
    run, options = compiled.run, [compiled.packed_metadata, None, None, None]
    if releases.installed() == (3, 6) and not (run.global_scratch_size or run.profile_scratch_size):
        # The launcher's Python half takes 1 µs to find that there is no scratch to allocate.
        run, options = run.launch, [False, launch.overlap, None, None, *options]
    values = [launch.arguments[name] for name in launch.function.arg_names]
    head = [*launch.grid, None, compiled.function, *options]  # the stream follows the grid
    places = [
        (place, value.index)
        for place, value in enumerate(values, len(head))
        if isinstance(value, (Pointer, Word))
    ]
    return _Entry(run, [*head, *map(_plain, values)], places)


@functools.cache
def _keep_interpreted_masks_boolean() -> None:
    """The interpreter broadcasts a comparison of scalars in the type of its operands, and from
    Triton 3.9 it refuses such a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def create_splat(builder: Any, kind: Any, scalar: Any) -> Any:
        is_boolean = scalar.data.dtype == np.bool_
        return splat(builder, kind, TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    InterpreterBuilder.create_splat = create_splat


def _launch_ordinarily(
    launch: Launch, device: torch.device, tensors: Sequence[Any], addresses: Addresses
) -> None:
    """Triton's own launch: the same kernel, with more host time. The interpreter needs it."""

    def argument(value: Any) -> Any:
        if isinstance(value, Pointer):
            return tensors[value.index].data.view(value.dtype)
        return addresses[value.index] if isinstance(value, Word) else _plain(value)

    if INTERPRETED:
        _keep_interpreted_masks_boolean()
    arguments = {name: argument(value) for name, value in launch.arguments.items()}
    guard = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with guard, np.errstate(all="ignore"):  # the interpreter's NumPy warns of each Inf
        launch.function[launch.grid](**arguments, **launch.options)


def with_scratch(launch: Kernel, sizes: Sequence[int], device: torch.device) -> Kernel:
    """Adds to a call's tensors new vectors of these many 32-bit words."""
    allocators = [allocator((size,), (1,), torch.float32, device) for size in sizes]

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        vectors = [new() for new in allocators]
        extended = addresses[:]
        extended.extend([vector.data_ptr() for vector in vectors])
        launch((*tensors, *vectors), extended)

    return kernel if sizes else launch


def bind(describe: Callable[[bool], Launch | list[Launch]], device: torch.device) -> Kernel:
    """The kernel for the launches of `describe(aligned)`, compiled when a call first needs them.

    A call is aligned if every pointer that `describe(True)` takes to be aligned is so.
    """

    @functools.cache
    def launches(aligned: bool) -> list[Launch]:
        described = describe(aligned)
        return described if isinstance(described, list) else [described]

    values = [value for launch in launches(True) for value in launch.arguments.values()]
    # The tensors whose addresses decide whether a call is aligned.
    wide = list({value.index for value in values if isinstance(value, Pointer) and value.aligned})

    def ordinary(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        for launch in launches(not any(addresses[index] & 15 for index in wide)):
            _launch_ordinarily(launch, device, tensors, addresses)

    if INTERPRETED or not releases.is_known():
        return ordinary

    @functools.cache
    def entries(aligned: bool) -> list[_Entry]:
        with compilations.side_by_side():
            _announce(launches(aligned), device)
        return [_entry(one, device) for one in launches(aligned)]

    _announce(launches(True), device)
    device_index, current_device = device.index, torch_private.current_device
    current_stream = torch_private.current_raw_stream

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        if current_device() != device_index:
            with torch.cuda.device(device_index):
                return kernel(tensors, addresses)
        low_bits, stream = 0, current_stream(device_index)
        for index in wide:
            low_bits |= addresses[index]
        for run, fixed, places in entries(not low_bits & 15):
            arguments = fixed.copy()  # half the time of building them anew
            arguments[3] = stream
            for place, index in places:
                arguments[place] = addresses[index]
            run(*arguments)
        return None

    return kernel
