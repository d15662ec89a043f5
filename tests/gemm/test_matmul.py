import pytest
import torch

import blockscale as bs
from blockscale import reference
from blockscale.testing import use_backend
from tests.gemm.operands import NATIVE_PAIRS, PAIRS, SIZES, operands, shifted
from tests.support.helpers import sample
from tests.support.nn import assert_product, values
from tests.support.ops import opchecked


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize("sizes", [*SIZES, (0, 16, 32), (4, 0, 32), (4, 16, 0)], ids=str)
def test_product(native, pair, sizes):
    a, b = operands(pair, sizes, native, "swizzled" if sizes[0] % 2 else "linear")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for bias_dtype in (None, dtype, torch.float32):
            bias = bias_dtype and torch.randn(sizes[1], dtype=bias_dtype, device=native)
            y = bs.matmul(a, b, bias=bias, out_dtype=dtype)
            assert (y.dtype, y.is_contiguous()) == (dtype, True)
            assert_product(y, values(a), values(b), bias)


@pytest.mark.parametrize("pair", [*PAIRS, ("fp8", "fp8_row"), ("mxfp8", "fp8_row")], ids="-".join)
def test_the_cpu_gives_the_bits_of_the_reference(pair, monkeypatch):
    jobs, plan = [], reference.plan_matmul
    monkeypatch.setattr(reference, "plan_matmul", lambda job: jobs.append(job) or plan(job))
    calls = [
        (*operands(pair, sizes, "cpu", "swizzled"), bias, dtype)
        for sizes in ((17, 50, 200), (1, 50, 32), (17, 1, 32))
        for bias, dtype in ((None, torch.float32), (torch.randn(sizes[1]).half(), torch.bfloat16))
    ]
    with use_backend("reference"):
        expected = [bs.matmul(*call) for call in calls]
    assert all(torch.equal(bs.matmul(*call), y) for call, y in zip(calls, expected, strict=True))
    assert len(jobs) == len(calls)


@pytest.mark.parametrize("pair", [("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), ("fp8_e5m2",) * 2])
def test_a_result_that_fills_a_gpu(native, pair):
    a, b = operands(pair, (2048, 2048, 64), native)
    for bias in (None, torch.randn(2048, device=native).bfloat16()):
        assert_product(bs.matmul(a, b, bias), values(a), values(b), bias)


@pytest.mark.parametrize(
    "pair", [("nvfp4", "nvfp4"), ("fp8_e5m2",) * 2, ("fp8_128x128:exact",) * 2]
)
def test_emulation_rounds_no_operand(native, pair, request):
    """Not under autocast or TF32 either. A second rounding would cost 2^-9 or 2^-11."""
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    a, b = operands(pair, (64, 64, 256), native)
    with torch.autocast(native):
        y = bs.matmul(a, b, out_dtype=torch.float32)
    expected = values(a) @ values(b).T
    assert (y.cpu() - expected).norm() < 2**-20 * expected.norm()


def wrapped(q):
    """With scales of 24 bits, whatever the format's rule."""
    if q.format.block_length != 128:
        return q
    scales = q.scales * (1 + torch.rand_like(q.scales))
    return bs.QuantizedTensor.from_buffers(q.data, scales, q.format)


@pytest.mark.parametrize(
    ("pair", "sizes"),
    [
        (("fp8_128x128", "fp8_128x128"), (1, 1, 1)),
        (("fp8_128x128", "fp8_128x128"), (70, 200, 384)),
        pytest.param(("fp8_128x128", "fp8_128x128"), (5, 3, 133), marks=pytest.mark.interpreted),
        (("fp8_1x128", "mxfp8"), (70, 40, 256)),
        (("nvfp4", "fp8_1x128"), (3, 130, 144)),
        (("fp8_128x128:exact", "fp8_128x128"), (130, 3, 133)),
    ],
    ids=lambda value: "-".join(map(str, value)),
)
def test_wrapped_scales_need_not_be_powers_of_two(shape_device, pair, sizes):
    """The same plan serves both kinds. Rounded to bf16, an operand would be off by 2^-9.

    All these pairs are emulated. A native FP8 GEMM adds with less precision than this asks.
    """
    a, b = operands(pair, sizes, shape_device)
    for left, right in ((a, b), (wrapped(a), b), (a, wrapped(b)), (wrapped(a), wrapped(b))):
        y = bs.matmul(left, right, out_dtype=torch.float32)
        expected = values(left) @ values(right).T
        assert (y.cpu() - expected).norm() < 2**-20 * expected.norm()


@pytest.mark.slow
def test_wrapped_scales_in_a_result_that_fills_a_gpu(native):
    a, b = map(wrapped, operands(("fp8_128x128",) * 2, (2050, 2049, 144), native))
    for bias in (None, torch.randn(2049, 2, device=native).bfloat16()[:, 0]):
        assert_product(bs.matmul(a, b, bias), values(a), values(b), bias)


@pytest.mark.cuda
def test_each_replay_looks_at_the_scales():
    a, b = operands(("fp8_128x128",) * 2, SIZES[0], "cuda")
    bs.matmul(a, b, out_dtype=torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = bs.matmul(a, b, out_dtype=torch.float32)
    for factor in (1, 1.2345):
        b.scales.mul_(factor)
        graph.replay()
        expected = values(a) @ values(b).T
        assert (y.cpu() - expected).norm() < 2**-20 * expected.norm()


@pytest.mark.parametrize("format", ["nvfp4", "fp8_1x128"])
def test_the_hadamard_transform_cancels(native, format):
    a, b = operands((format, format), (32, 48, 128), native, hadamard=True)
    assert_product(bs.matmul(a, b, out_dtype=torch.float32), values(a), values(b))


def test_leading_dimensions_and_out(native):
    a = bs.quantize(sample((2, 3, 64), device=native), "fp8_row")
    b = bs.quantize(sample((16, 64), device=native), "fp8_row")
    out = torch.empty(16, 3, 2, device=native).permute(2, 1, 0)
    assert bs.matmul(a, b, out=out) is out
    assert_product(out.reshape(6, 16), values(a).view(6, 64), values(b))
    assert bs.matmul(bs.quantize(sample((64,), device=native), "fp8_row"), b).shape == (16,)


def test_buffers_at_odd_addresses(native):
    for pair in NATIVE_PAIRS:
        a, b = operands(pair, SIZES[0], native)
        assert torch.equal(bs.matmul(shifted(a), shifted(b)), bs.matmul(a, b))


@pytest.mark.parametrize("format", ["fp8", "fp8_1x128", "nvfp4", "mxfp4"])
def test_a_nan_reaches_its_row_alone(native, format):
    x = sample((32, 128), device=native)
    x[3, 5] = torch.nan
    y = bs.matmul(bs.quantize(x, format), bs.quantize(x[16:], format))
    assert y.isnan().all(1).nonzero().tolist() == y.isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.slow
def test_opcheck():
    a, b = operands(("nvfp4", "fp8_row"), SIZES[2], "cpu", "swizzled")
    bias = torch.randn(50)
    with opchecked("matmul"):
        y = bs.matmul(a, b, bias)
    assert torch.equal(y, bs.matmul(a, b, bias))


def test_on_the_meta_device():
    a, b = operands(("nvfp4", "fp8_1x128"), SIZES[2], "meta")
    y = bs.matmul(a, b, torch.empty(50, device="meta"))
    assert (y.shape, y.dtype, y.is_meta) == ((17, 50), torch.bfloat16, True)


@pytest.mark.slow
def test_compiled(native):
    def product(x, w, bias):
        return bs.matmul(bs.quantize(x, "fp8_1x128"), bs.quantize(w, "fp8_128x128"), bias)

    compiled = torch.compile(product, fullgraph=True)
    w, bias = sample((48, 256), device=native), sample((48,), device=native)
    for rows in (128, 129, 7):
        x = sample((rows, 256), device=native)
        assert torch.equal(compiled(x, w, bias), product(x, w, bias))


def test_errors_say_what_would_work():
    x = sample((32, 64))
    a = bs.quantize(x, "mxfp8")
    for arguments, options, message in (
        ((a, bs.quantize(x, "mxfp8", direction="columnwise")), {}, "b must be .* transposed=True"),
        ((a, bs.quantize(x.T, "mxfp8")), {}, r"b must be \[N, 64\], got \(64, 32\); .* cast w.T"),
        ((bs.quantize(x, "mxfp8", hadamard=True), a), {}, "only a has .* cast both"),
        ((a, x), {}, "b must be a QuantizedTensor"),
        ((a, a.to("meta")), {}, "b must be on device cpu"),
        ((a, a), {"bias": x[0]}, r"bias must have shape \(32,\)"),
        ((a, a), {"out": x}, r"out must have shape \(32, 32\)"),
        ((a, a), {"out": x[:, :32], "out_dtype": torch.float32}, "out must have dtype"),
        ((a, a), {"out_dtype": torch.int32}, "out_dtype must be"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            bs.matmul(*arguments, **options)


def test_operands_with_other_strides_get_another_plan(native):
    a, b = operands(("fp8_1x128", "fp8_128x128"), SIZES[0], native)
    expected = bs.matmul(a, b)
    for q in (a, b):
        scales = q._raw_scales
        scales.data = scales.new_empty(*scales.shape, 3)[..., 0].copy_(scales)
    assert torch.equal(bs.matmul(a, b), expected)


@pytest.mark.cuda
def test_nvfp4_on_two_streams():
    pairs = [list(operands(("nvfp4", "nvfp4"), SIZES[0], "cuda")) for _ in range(2)]
    pairs[1][0].tensor_scale.mul_(64)
    expected = [bs.matmul(*pair) for pair in pairs]
    streams, results = [torch.cuda.Stream() for _ in pairs], []
    torch.cuda._sleep(200_000_000)  # so that both streams start with a full queue
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for stream, pair in [*zip(streams, pairs, strict=True)] * 50:
        with torch.cuda.stream(stream):
            results.append(bs.matmul(*pair))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 50))
