"""What only a GPU can show of the formats beyond MXFP8: graphs, syncs, GEMMs and huge tensors."""

import contextlib

import pytest
import torch

import blockscale as bs
from blockscale.testing import (
    assert_same_bytes,
    reference_dequantize,
    reference_quantize,
    use_backend,
)
from tests.support.helpers import (
    RAGGED,
    TURNS,
    WHOLE_TILES,
    as_bytes,
    cast,
    check_cast,
    check_results,
    sample,
    scalar,
)

pytestmark = pytest.mark.cuda


def test_each_replay_rounds_with_new_bits_and_repeats_under_a_seed():
    x, graph = torch.randn(WHOLE_TILES).bfloat16().cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = bs.quantize(x, "mxfp4", rounding="stochastic")

    def two_replays():
        torch.manual_seed(1)
        codes = []
        for _ in range(2):
            graph.replay()
            codes.append(as_bytes(q.data).clone())
        return torch.stack(codes)

    first = two_replays()
    assert (first[0] != first[1]).float().mean() > 0.3
    assert torch.equal(two_replays(), first)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "fp8_row"])
def test_each_replay_finds_its_own_amax(format):
    """The input shrinks, so a maximum that is left over would show."""
    x, graph = sample(WHOLE_TILES, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = cast("both", x, format)
    for step in range(3):
        x.copy_(sample(WHOLE_TILES) / 5**step)
        graph.replay()
        check_results(results, "both", x, format)
        check_results(cast("both", x * 3, format), "both", x * 3, format)


def test_replays_follow_a_delayed_scale():
    x, graph = sample(WHOLE_TILES, device="cuda"), torch.cuda.CUDAGraph()
    scale, amax_out = scalar(1.0, "cuda"), scalar(0.0, "cuda")
    with torch.cuda.graph(graph):
        results = cast("rowwise", x, "fp8", scale=scale, amax_out=amax_out)
    for value in (0.5, 3.0):
        x.copy_(sample(WHOLE_TILES))
        scale.fill_(value)
        amax_out.zero_()
        graph.replay()
        check_results(results, "rowwise", x, "fp8", scale=scale)
        assert amax_out.item() == x.abs().max().item()


def test_maxima_on_two_streams_keep_apart():
    inputs = [sample((2048, 1024), device="cuda") * factor for factor in (1, 100)]
    streams, found = [torch.cuda.Stream() for _ in inputs], []
    bs.amax(inputs[0])
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that both queues fill, and then run side by side
    for _ in range(50):
        for x, stream in zip(inputs, streams, strict=True):
            with torch.cuda.stream(stream):
                found.append(bs.amax(x))
    torch.cuda.synchronize()
    assert torch.stack(found).tolist() == [x.abs().max().item() for x in inputs] * 50


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("shape", [WHOLE_TILES, (0, 32), (16, 0)], ids=str)
def test_no_sync(shape):
    inputs = {format: sample(shape, turn.dtype, "cuda") for format, turn in TURNS.items()}
    scale, amax_out = scalar(1.0, "cuda"), scalar(0.0, "cuda")
    with use_backend("triton"), no_sync():  # which forgets the plans, so these calls are cold
        for format, x in inputs.items():
            results = cast("both", x, format)
            bs.dequantize(results[TURNS[format].direction == "columnwise"])
            bs.fake_quantize(x, format, direction=TURNS[format].direction)
        x = inputs["nvfp4"]
        options = {"hadamard": True, "rounding": "stochastic"}
        amax = bs.amax(x), bs.amax(x, True, "columnwise")
        cast("both_transposed", x, "nvfp4", "swizzled", amax=amax, **options)
        cast("rowwise", x, "fp8", scale=scale, amax_out=amax_out)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("fp8", "fp8"),
        ("fp8_row", "fp8_row"),
        ("fp8_1x128", "fp8_1x128"),
        ("fp8_1x128", "fp8_128x128"),
        ("fp8_128x128", "fp8_1x128"),
    ],
)
def test_scaled_mm_takes_the_buffers_as_they_are(left, right):
    """K is a multiple of 512, since torch refuses the gaps that cuBLAS wants in 128x128 scales."""
    capability = torch.cuda.get_device_capability()
    cuda = tuple(map(int, torch.version.cuda.split(".")[:2]))
    if capability < (8, 9) or ("128" in left and (capability != (9, 0) or cuda < (12, 9))):
        pytest.skip("torch has no such GEMM here")

    def operand(rows, format):
        steps = 4.0 ** torch.randint(-2, 2, (rows // 128, 1, 8, 1))
        x = (torch.randn(rows // 128, 128, 8, 128) * steps).view(rows, 1024)
        x = (x * 2.0 ** torch.randint(-2, 2, (rows, 1))).to(TURNS[format].dtype)
        q = bs.quantize(x.cuda(), format)
        return q, reference_dequantize(q.to("cpu"), torch.float32)

    (a, a_values), (b, b_values) = operand(256, left), operand(384, right)
    y = torch._scaled_mm(a.data, b.data.T, a.scales, b.scales.T, out_dtype=torch.bfloat16)
    expected = a_values @ b_values.T
    assert (y.cpu().float() - expected).norm() < 0.01 * expected.norm()


def test_fp32_scales_move_without_blocking():
    x = sample(RAGGED, device="cuda")
    q = bs.quantize(x, "fp8_1x128")
    torch.cuda._sleep(50_000_000)
    moved = q.to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    check_results([moved], "rowwise", x, "fp8_1x128")
    assert moved.scales.stride() == q.scales.stride()


@pytest.mark.parametrize("format", ["mxfp6:even", "nvfp4_4over6", "fp8_128x128:exact"])
def test_the_reference_agrees_with_itself_on_the_gpu(format):
    with use_backend("reference"):
        check_cast("both", sample(RAGGED, torch.float32, "cuda"), format)


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8_row", "fp8_1x128"])
def test_past_2_to_the_31_elements(format):
    """The largest value is the very last one. Rows are cast alone once the amax is known."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs more GPU memory")
    x = torch.empty(2**18 + 128, 2**13, dtype=torch.bfloat16, device="cuda").normal_()
    x[-1, -1] = 64
    q = bs.quantize(x, format)
    decoded = bs.dequantize(q)
    amax = scalar(64.0) if format == "nvfp4" else None
    for rows in (slice(0, 8), slice(2**18 - 4, 2**18 + 4), slice(-8, None)):
        expected = reference_quantize(x[rows].cpu(), format, amax=amax)
        assert_same_bytes(as_bytes(q.data)[rows], as_bytes(expected.data))
        for_bits = torch.uint8 if q.format.has_byte_scales else torch.int32
        assert_same_bytes(q.scales.view(for_bits)[rows], expected.scales.view(for_bits))
        assert_same_bytes(decoded[rows], reference_dequantize(expected))
    del x, q, decoded
    torch.cuda.empty_cache()
