"""The CPU backend's threads and instruction sets."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import blockscale as bs
from blockscale.nn.step.norm import rms_norm
from blockscale.nn.step.rotary import rotate
from blockscale.testing import assert_same_bytes, reference_dequantize, use_backend
from tests.blocks.helpers import assert_rounded
from tests.support.helpers import (
    CALLS,
    TURNS,
    cast,
    check_cast,
    check_decode,
    check_results,
    check_round_trip,
    run_python,
    sample,
    scalar,
)
from tests.support.nn import assert_product


@pytest.mark.parametrize("call", CALLS)
def test_several_threads(four_threads, call):
    x = sample((257, 9001))
    check_cast(call, x, layout="swizzled")
    q = cast(call, x)[-1]
    assert_same_bytes(bs.dequantize(q), reference_dequantize(q))


@pytest.mark.slow
@pytest.mark.parametrize("format", TURNS)
def test_every_format_across_panels_and_threads(four_threads, format):
    """Panels end early along both axes, and the rows of noise start inside a counter."""
    dtype, layout, direction = TURNS[format]
    x = sample((272, 4101), dtype)
    options = {} if format == "nvfp4_4over6" else {"seed": scalar(-5), "hadamard": True}
    for q in check_cast("both_transposed", x, format, layout, **options):
        check_decode(q)
    check_round_trip(x, format, direction)


def test_threads_share_amax_out(four_threads):
    x, seen = sample((300, 8200)), scalar(0.0)
    bs.quantize(x, "fp8", scale=scalar(1.0), amax_out=seen)
    assert seen == x.abs().max()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_a_product_depends_on_neither_threads_nor_other_tokens(four_threads, format):
    q, x = bs.quantize(torch.randn(2051, 4100), format), torch.randn(9, 4100)
    y = bs.matmul(x, q)
    assert_product(y, x.double(), bs.dequantize(q).double())
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        assert torch.equal(bs.matmul(x, q), y)
    assert torch.equal(torch.stack([bs.matmul(token, q) for token in x]), y)


@pytest.mark.skipif(not torch.set_flush_denormal(False), reason="this CPU cannot flush")
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4"])
def test_a_product_keeps_subnormals(four_threads, format, request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    q, x = bs.quantize(torch.randn(2048, 2048) * 2.0**-128, format), torch.randn(4, 2048) * 2.0**90
    expected = bs.matmul(x, q)
    assert_product(expected, x.double(), bs.dequantize(q).double())
    torch.set_flush_denormal(True)
    assert torch.equal(bs.matmul(x, q), expected)


def test_a_norm_depends_on_neither_threads_nor_other_rows(four_threads):
    x, weight = torch.randn(2051, 1031, requires_grad=True), torch.randn(1031)
    y = rms_norm(x, weight, 1e-5)
    expected = torch.nn.functional.rms_norm(x.double(), (1031,), weight.double(), 1e-5)
    assert_rounded(y, expected, torch.float32)
    # The gradient reads the factor that the kernel stored for each row.
    grad = torch.randn_like(y)
    assert_rounded(
        torch.autograd.grad(y, x, grad)[0],
        torch.autograd.grad(expected, x, grad.double())[0].double(),
        torch.float32,
    )
    torch.set_num_threads(1)
    assert torch.equal(rms_norm(x, weight, 1e-5), y)
    assert torch.equal(rms_norm(x[1000], weight, 1e-5), y[1000])


@pytest.mark.parametrize("eps", [0.0, 1e-5, 1e300])
def test_a_norm_of_special_rows_is_the_references(eps):
    x = torch.ones(5, 40)
    x[0], x[1, 39], x[2, 0], x[3] = 0.0, torch.nan, torch.inf, 1e30
    with use_backend("reference"):
        expected = rms_norm(x, None, eps)
    torch.testing.assert_close(rms_norm(x, None, eps), expected, equal_nan=True)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotation_has_the_references_bits_across_panels_and_threads(four_threads, interleaved):
    q, k, dq, dk = (torch.randn(3, 701, n, 150).bfloat16().transpose(1, 2) for n in (5, 2, 5, 2))
    cos, sin = torch.randn(2, 3, 701, 140).bfloat16()

    def results():
        turned = rotate(q.requires_grad_(), k.requires_grad_(), cos, sin, interleaved)
        return *turned, *torch.autograd.grad(turned, (q, k), (dq, dk))

    with use_backend("reference"):
        expected = results()
    assert all(map(torch.equal, results(), expected))


def test_concurrent_callers(four_threads):
    inputs = [sample((512, 2560)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: cast("rowwise", x), inputs))
    for x, result in zip(inputs, results, strict=True):
        check_results(result, "rowwise", x)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own(four_threads):
    from blockscale.cpu.runtime import threads

    x = sample((512, 8192))
    expected = bs.quantize(x, "mxfp8")._raw_data.numpy()

    def child():
        assert threads._pool._size == 0
        assert (bs.quantize(x, "mxfp8")._raw_data.numpy() == expected).all()
        assert threads._pool._size == 3

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


EVERY_STEP = """
import torch, blockscale as bs
from blockscale.testing import *
x = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16).view(256, 256)[16:, 1:]
noisy = {"hadamard": True, "rounding": "stochastic", "seed": torch.tensor(7)}
cases = {"mxfp8": {}, "mxfp6": noisy, "nvfp4_4over6": {}, "fp8_128x128": {}}

def results(format, options):
    pair = bs.quantize_both(x, format, transposed=format == "mxfp8", **options)
    return *pair, *map(bs.dequantize, pair)

for case in cases.items():
    with use_backend("reference"):
        expected = results(*case)
    assert_same_bytes(results(*case), expected)

for format in "nvfp4", "mxfp8", "mxfp6", "fp8_e5m2":
    q = TestTensor((64, 79), format).fill_random().quantized
    q.data.view(torch.uint8)[:, :4] = torch.arange(256).view(64, 4)
    y, values = bs.matmul(torch.eye(79)[:41], q), bs.dequantize(q, torch.float32)
    is_finite = values.isfinite().all(1)
    assert torch.equal(y.isfinite().all(0), is_finite)
    assert torch.equal(y.T[is_finite], values[is_finite, :41])

from blockscale.nn.step.norm import rms_norm
from blockscale.nn.step.rotary import rotate
heads, tables = torch.randn(2, 2, 3, 5, 79).half(), torch.randn(2, 1, 5, 70).bfloat16()

def block():
    turned = [y for pairs in (False, True) for y in rotate(*heads, *tables, pairs)]
    return rms_norm(heads, heads[0, 0, 0, 0], 1e-5), turned

with use_backend("reference"):
    normed, turned = block()
torch.testing.assert_close(block()[0], normed)
assert all(map(torch.equal, block()[1], turned))

from tests.cpu import test_lists as lists
from tests.support.lists import assert_same_lists
from tests.support.swizzles import check_both_ways
for storage in lists.STORAGE:
    lists.test_sgd_has_the_references_bits_for_every_mix_of_dtypes(*storage)
lists.test_adam_follows_the_reference_for_every_mix_of_dtypes(True)
for direction in "rowwise", "columnwise":
    check_both_ways((261, 150), direction, "cpu", offset=1)
check_both_ways((261, 12), "rowwise", "cpu", offset=1)

def scaled_and_norms():
    every, found = x.flatten(), torch.zeros(())
    sources = [every, every.float() * 1.0003, every.view(torch.bfloat16)]
    out = [torch.empty_like(every, dtype=t.dtype) for t in reversed(sources)] + [every.clone()]
    bs.multi_tensor.scale([*sources, sources[1]], 0.7, out, found)
    some = [t[:5001] for t in sources]
    return [*out, found], [bs.multi_tensor.norms(some, order) for order in (2, torch.inf)]

with use_backend("reference"):
    scaled, norms = scaled_and_norms()
assert_same_lists(scaled_and_norms()[0], scaled)
torch.testing.assert_close(scaled_and_norms()[1], norms, rtol=1e-5, atol=0)
"""

# A block is a maximum and one other value, so no neighbour sends it down the general path.
EVERY_VALUE_UNDER_EVERY_SCALE = """
exponents = torch.arange(256)
tops, mantissas = exponents[:, None, None] << 7, torch.tensor([0, 1, 8, 24, 96, 105, 119, 120, 127])
pairs = torch.broadcast_tensors(tops + 96, exponents[:, None] << 7 | mantissas)
tops, others = (part.flatten() for part in pairs)
is_near = (tops - others < 40 << 7) & (others < tops + 128) | (others < 256) | (others >= 255 << 7)
tops, others = tops[is_near], others[is_near]
rows = torch.arange(len(tops))
blocks = torch.zeros(len(rows), 32, dtype=torch.int64)
blocks[rows, rows % 32], blocks[rows, (rows + 1 + rows // 32 % 31) % 32] = tops, others
blocks |= torch.randint(2, blocks.shape) << 15
x = blocks[: len(rows) // 9 * 9].to(torch.int16).view(torch.bfloat16).view(-1, 9 * 32)
nudged = (x.float().view(torch.int32) | (torch.rand(x.shape) < 0.01)).view(torch.float32)
for format in "mxfp8", "mxfp8:floor", "mxfp8_e5m2", "mxfp8_e5m2:even":
    for values, direction in (x, "rowwise"), (nudged, "rowwise"), (x.T.contiguous(), "columnwise"):
        with use_backend("reference"):
            expected = bs.quantize(values, format, direction=direction)
        assert_same_bytes(bs.quantize(values, format, direction=direction), expected)
"""

# Code for a CPU without masks or packs is portable, so LLVM can lower it again for another target.
LOWER_FOR_NEON = f"""
import re, llvmlite.binding as llvm
from blockscale.cpu.runtime import compiler
steps, make = [], compiler.step
compiler.step = lambda *args, **kwargs: steps.append(make(*args, **kwargs)) or steps[-1]
{EVERY_STEP}
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine()
scalar = "note_count", "begin_step", "find_corrections"
for function in set(step.function for step in steps):
    module = llvm.parse_assembly(function.inspect_llvm())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    has_vectors = re.search(r"v[0-9]+[.](16b|8h|4s|2d)", machine.emit_assembly(module))
    assert has_vectors or any(name in function.native_name for name in scalar)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="needs x86")
@pytest.mark.parametrize(
    ("cpu", "features", "code"),
    [
        ("haswell", "+avx2,+f16c", EVERY_STEP + EVERY_VALUE_UNDER_EVERY_SCALE),
        ("haswell", "+f16c", LOWER_FOR_NEON),
        ("x86-64", "", EVERY_STEP),
    ],
    ids=["avx2", "neon", "sse2"],
)
def test_other_instruction_sets(cpu, features, code, tmp_path, monkeypatch, request):
    """Unless AVX2 is named, Haswell gets the code of Arm, which also widens fp16 in hardware."""
    monkeypatch.chdir(request.config.rootpath)  # so that the code can import tests
    run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features, NUMBA_CACHE_DIR=str(tmp_path))


BEFORE_A_CLOSED_PAGE = """
import ctypes, mmap, torch, blockscale as bs
from torch.utils._pytree import tree_map

def fenced(tensor):
    size = tensor.untyped_storage().nbytes()
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + end)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    flat = memory[end - size : end].view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)

x = fenced(torch.randn(48, 149).bfloat16())
for format in "mxfp6", "nvfp4", "fp8_row", "fp8_1x128":
    for options in {"hadamard": True}, {"transposed": True}:
        for q in bs.quantize_both(x, format, layout="linear", **options):
            bs.dequantize(tree_map(fenced, q))

for format in "mxfp6", "nvfp4", "mxfp8", "fp8_row", "fp8_128x128":
    for depth in 149, 160:
        q = tree_map(fenced, bs.quantize(torch.randn(131, depth), format))
        bs.matmul(fenced(torch.randn(5, depth).bfloat16()), q, fenced(torch.randn(131).bfloat16()))

from blockscale.nn.step.norm import rms_norm
from blockscale.nn.step.rotary import rotate
rms_norm(x, fenced(torch.randn(149)), 1e-5)
for features, interleaved in (70, False), (70, True), (75, False):
    heads = [fenced(torch.randn(1, 2, 3, features).bfloat16()) for _ in range(2)]
    rotate(*heads, *(fenced(torch.randn(1, 3, 70).bfloat16()) for _ in range(2)), interleaved)

for dtype, master in (torch.bfloat16, torch.int16), (torch.float16, torch.float32):
    p, g, w = (fenced(torch.ones(549, dtype=d)) for d in (dtype, dtype, master))
    m, v = fenced(torch.ones(549).bfloat16()), fenced(torch.ones(549))
    options = {"masters": [w], "follow_params": True, "stochastic_moments": True}
    bs.multi_tensor.adam([p], [g], [m], [v], step=[fenced(torch.ones(1))], **options)
    bs.multi_tensor.sgd([v], [g], [m], momentum=0.5)
    bs.multi_tensor.norm(bs.multi_tensor.scale([p, v], 2.0))

for direction in "rowwise", "columnwise":
    for shape in (128, 16), (128, 12), (4, 128), (131, 149):
        flat = bs.swizzle_scales(fenced(torch.ones(shape, dtype=torch.uint8)), direction)
        bs.unswizzle_scales(fenced(flat), shape, direction)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
def test_nothing_is_read_past_the_end_of_a_buffer():
    run_python(BEFORE_A_CLOSED_PAGE)
