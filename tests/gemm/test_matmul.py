import itertools

import pytest
import torch
from torch.nn.functional import ScalingType

import blockscale as bs
from blockscale.formats import FORMATS
from blockscale.ops.gemm import native as native_path
from blockscale.ops.gemm import paths
from blockscale.ops.planning import plans
from blockscale.testing import reference_quantize
from tests.support.helpers import sample
from tests.support.nn import assert_product, values

NATIVE_PAIRS = [
    ("fp8", "fp8"),
    ("fp8_e5m2", "fp8"),
    ("fp8_row", "fp8_row"),
    ("fp8_row", "fp8"),
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_128x128", "fp8_1x128:exact"),
    ("fp8_1x128", "fp8_1x128"),
    ("mxfp8", "mxfp8_32x32"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4_16x16"),
]
PAIRS = [
    *NATIVE_PAIRS,
    ("fp8_e5m2", "fp8_e5m2"),
    ("mxfp8_e5m2", "mxfp8"),
    ("mxfp6", "nvfp4"),
    ("fp8_row", "fp8_1x128:exact"),
]
SIZES = [(128, 256, 512), (1, 1, 1), (17, 50, 712), (1, 128, 128), (130, 3, 33)]


def operands(pair, sizes, device, layout="linear", **options):
    """Cast by the reference, so that a GPU compiles only what `matmul` itself launches."""
    rows, columns, depth = sizes
    for name, lines in zip(pair, (rows, columns), strict=True):
        own = layout if bs.get_format(name).has_byte_scales else "linear"
        x = torch.randn(lines, depth) * 2.0 ** torch.randint(-3, 3, (lines, 1))
        yield reference_quantize(x.bfloat16(), name, layout=own, **options).to(device)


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
    "pair",
    [
        ("fp8_128x128", "fp8_128x128"),
        ("fp8_1x128", "mxfp8"),
        ("nvfp4", "fp8_1x128"),
        ("fp8_128x128:exact", "fp8_128x128"),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (70, 200, 384), (130, 3, 133)], ids=str)
def test_wrapped_scales_need_not_be_powers_of_two(shape_device, pair, sizes):
    """The same plan serves both kinds. Rounded to bf16, an operand would be off by 2^-9."""
    a, b = operands(pair, sizes, shape_device)
    for left, right in ((a, b), (wrapped(a), b), (a, wrapped(b)), (wrapped(a), wrapped(b))):
        y = bs.matmul(left, right, out_dtype=torch.float32)
        expected = values(left) @ values(right).T
        assert (y.cpu() - expected).norm() < 2**-20 * expected.norm()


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
    def shifted(buffer):
        return buffer.new_empty(buffer.numel() + 1)[1:].view(buffer.shape).copy_(buffer)

    for pair in NATIVE_PAIRS:
        a, b = operands(pair, SIZES[0], native)
        moved = (torch.utils._pytree.tree_map(shifted, q) for q in (a, b))
        assert torch.equal(bs.matmul(*moved), bs.matmul(a, b))


@pytest.mark.parametrize("format", ["fp8", "fp8_1x128", "nvfp4", "mxfp4"])
def test_a_nan_reaches_its_row_alone(native, format):
    x = sample((32, 128), device=native)
    x[3, 5] = torch.nan
    y = bs.matmul(bs.quantize(x, format), bs.quantize(x[16:], format))
    assert y.isnan().all(1).nonzero().tolist() == y.isnan().any(1).nonzero().tolist() == [[3]]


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


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        (80, []),
        (89, ["fp8", "fp8_row"]),
        (90, ["fp8", "fp8_row", "fp8_1x128"]),
        (
            100,
            [
                "mxfp8",
                "mxfp8_32x32",
                "mxfp4",
                "nvfp4",
                "nvfp4_16x16",
                "nvfp4_4over6",
                "fp8",
                "fp8_row",
            ],
        ),
        (120, ["mxfp8", "mxfp8_32x32", "nvfp4", "nvfp4_16x16", "nvfp4_4over6", "fp8", "fp8_row"]),
    ],
)
def test_paths(arch, expected):
    gpu = paths.Gpu(arch, (13, 0), has_mslk=True, takes_tensor_scales=True)
    found = {name: paths.choose(f, f, torch.bfloat16, gpu) for name, f in FORMATS.items()}
    assert [name for name, path in found.items() if path.native] == expected
    assert f"sm_{arch}" in found["mxfp8"].reason


@pytest.mark.parametrize("arch", [90, 100])
def test_e5m2_is_native_only_beside_e4m3_with_a_scale_for_each_tensor(arch):
    """torch's CUDA source takes blocks of E4M3 alone, which its shape rules do not tell."""
    gpu = paths.Gpu(arch, (13, 0), has_mslk=True, takes_tensor_scales=True)
    found = [
        (a.name, b.name)
        for a, b in itertools.product(FORMATS.values(), repeat=2)
        if "e5m2" in a.name + b.name and paths.choose(a, b, torch.bfloat16, gpu).native
    ]
    assert found == [("fp8", "fp8_e5m2"), ("fp8_e5m2", "fp8")]


def test_the_path_of_a_call(native, monkeypatch):
    calls, scaled_mm = [], torch._scaled_mm_v2
    monkeypatch.setattr(torch, "_scaled_mm_v2", lambda *a: calls.append(1) or scaled_mm(*a))
    for pair in PAIRS:
        a, b = operands(pair, SIZES[2], native)
        calls.clear()
        bs.matmul(a, b)
        assert bs.matmul_path(a, b) == bs.matmul_path(*pair, device=native)
        assert bs.matmul_path(a, b).native == bool(calls)


def modelled_scaled_mm(a, b, *arguments):
    """What `scaled_mm` is documented to compute, after torch's own check of its arguments."""
    scales_a, kinds_a, _, scales_b, kinds_b, _, bias, dtype = arguments
    # For MXFP4 torch's shape rule counts bytes along K where its CUDA source counts codes.
    if a.dtype != torch.float4_e2m1fn_x2 or kinds_a[0] == ScalingType.BlockWise1x16.value:
        on_meta = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
            (a, b, *arguments),
        )
        SCALED_MM(*on_meta)
    assert a.shape[1] % 16 == b.shape[1] % 16 == 0
    assert bias is None or bias.dtype == dtype != torch.float32

    def decoded(codes, scales, kinds):
        (lines, width), kinds = codes.shape, [ScalingType(kind) for kind in kinds]
        if kinds[0] in (ScalingType.BlockWise1x32, ScalingType.BlockWise1x16):
            format = next(
                f
                for f in FORMATS.values()
                if (f.element.dtype, f.scale_dtype) == (codes.dtype, scales[0].dtype)
            )
            tensor_scale = (*scales, torch.ones(()))[1] if format.has_tensor_scale else None
            options = {"layout": "swizzled", "tensor_scale": tensor_scale}
            return values(bs.QuantizedTensor.from_buffers(codes, scales[0], format, **options))
        (scale,) = scales
        if kinds[0] == ScalingType.BlockWise128x128:
            scale = scale.T.repeat_interleave(128, 0)
        if kinds[0] in (ScalingType.BlockWise128x128, ScalingType.BlockWise1x128):
            return codes.double() * scale.repeat_interleave(128, 1)[:lines, :width]
        return codes.double() * scale.reshape(-1, 1)

    product = decoded(a, scales_a, kinds_a) @ decoded(b.t(), scales_b, kinds_b).T
    return (product if bias is None else product + bias).to(dtype)


SCALED_MM = torch._scaled_mm_v2


@pytest.mark.parametrize("pair", NATIVE_PAIRS, ids="-".join)
def test_the_arguments_of_every_gpus_call(pair, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm_v2", modelled_scaled_mm)
    for sizes, layout in itertools.product(SIZES, ("linear", "swizzled")):
        model = list(operands(pair, sizes, "cpu", layout))
        a, b = operands(pair, sizes, "cpu", layout)
        product = native_path.plan(*model, None, torch.bfloat16, True)
        assert_product(product(a, b, None), values(a), values(b))
        bias = torch.randn(sizes[1])
        product = native_path.plan(*model, bias.dtype, torch.float32, True)
        assert_product(product(a, b, bias), values(a), values(b), bias)


@pytest.mark.parametrize(
    ("release", "cublas", "expected"),
    [
        ("2.11.0+cu130", 130100, False),
        ("2.13.1", 130401, False),
        ("2.14.0.dev20260801", 130101, False),
        ("2.14.0", 120901, True),
        ("2.14.1+cu130", 130101, True),
        ("2.14.1", 130400, False),
        ("2.14.1", 130401, True),
        ("2.14.1", None, False),
    ],
)
def test_which_libraries_are_given_tensor_scales(release, cublas, expected):
    assert paths.takes_tensor_scales(release, cublas) == expected


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_the_loaded_cublas_tells_its_version():
    assert paths._cublas_version() // 10000 == int(torch.version.cuda.split(".")[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_nvfp4_on_a_gemm_that_loses_its_tensor_scales(dtype, monkeypatch, request):
    """As one does that ignores them, or that finds another stream's in their place."""
    calls = []

    def faulty(a, b, scales_a, kinds_a, swizzles_a, scales_b, *others):
        calls.append(1)
        scales_a, scales_b = ([s[0], *map(torch.ones_like, s[1:])] for s in (scales_a, scales_b))
        return modelled_scaled_mm(a, b, scales_a, kinds_a, swizzles_a, scales_b, *others)

    gpu = paths.Gpu(100, (13, 2), has_mslk=True, takes_tensor_scales=False)
    monkeypatch.setattr(paths, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(torch, "_scaled_mm_v2", faulty)
    plans.cache.clear()
    request.addfinalizer(plans.cache.clear)
    cases = list(itertools.product(SIZES, (None, dtype, torch.float32)))
    for sizes, bias_dtype in cases:
        a, b = operands(("nvfp4", "nvfp4_16x16"), sizes, "cpu", "swizzled")
        bias = bias_dtype and torch.randn(sizes[1], dtype=bias_dtype)
        y = bs.matmul(a, b, bias, dtype)
        assert (y.dtype, y.is_contiguous()) == (dtype, True)
        assert_product(y, values(a), values(b), bias)
    assert len(calls) == len(cases)
    assert "take a pass over its fp32 result" in bs.matmul_path(a, b).reason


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


@pytest.mark.parametrize("pair", NATIVE_PAIRS, ids="-".join)
def test_a_plan_copies_buffers_that_come_at_odd_addresses(pair, monkeypatch):
    def checked(a, b, scales_a, kinds_a, swizzles_a, scales_b, *others):
        assert not any(t.data_ptr() % 16 for t in (a, b, scales_a[0], scales_b[0]))
        return modelled_scaled_mm(a, b, scales_a, kinds_a, swizzles_a, scales_b, *others)

    def shifted(buffer):
        room = buffer.new_empty(buffer.untyped_storage().nbytes() + 1)[1:]
        return room.as_strided(buffer.shape, buffer.stride()).copy_(buffer)

    monkeypatch.setattr(torch, "_scaled_mm_v2", checked)
    a, b = operands(pair, SIZES[0], "cpu", "swizzled")
    product = native_path.plan(a, b, None, torch.bfloat16, True)
    moved = (torch.utils._pytree.tree_map(shifted, q) for q in (a, b))
    assert torch.equal(product(*moved, None), product(a, b, None))


def test_operands_with_other_strides_get_another_plan(native):
    a, b = operands(("fp8_1x128", "fp8_128x128"), SIZES[0], native)
    expected = bs.matmul(a, b)
    for q in (a, b):
        scales = q._buffers[1]
        scales.data = scales.new_empty(*scales.shape, 3)[..., 0].copy_(scales)
    assert torch.equal(bs.matmul(a, b), expected)
