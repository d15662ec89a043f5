"""The Triton kernels for plain tokens and packed weights."""

import dataclasses
import functools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import blockscale as bs
from blockscale.jobs.gemm import PackedJob
from blockscale.ops.gemm import kernels
from blockscale.ops.gemm.product import operand_of
from tests.gemm.packed_products import SERVED, check, check_ragged, exact, weight

pytest.importorskip("triton")

from blockscale.gpu.gemm import packed, tile_rules
from blockscale.gpu.gemm.tile_rules import DotTile, WarpTile

pytestmark = pytest.mark.not_on("reference", "numba")
BF16, FP16 = HALVES = torch.bfloat16, torch.float16
#: Counts of tokens that take each kernel.
FEW, MORE = 9, 40


@pytest.fixture
def use_tile(monkeypatch):
    plan = packed.plan_packed
    return lambda tile: monkeypatch.setattr(
        packed, "plan_packed", functools.partial(plan, tile=tile)
    )


def wide(x, q):
    """The product in fp32, by a kernel."""
    assert bs.matmul_path(x, q).native
    return bs.matmul(x, q, out_dtype=torch.float32)


@pytest.mark.interpreted
@pytest.mark.parametrize("tokens", [1, MORE])
def test_a_small_product(device, tokens):
    assert bs.matmul_path(BF16, "nvfp4", tokens=tokens, device=device).native
    check_ragged(device, "nvfp4", (tokens, 9, 96), "linear", True, 0)


@pytest.mark.not_on("sm89")
@pytest.mark.parametrize("format", SERVED)
def test_ragged_shapes(device, format, in_interpreter):
    @settings(max_examples=6 if in_interpreter else 25)
    @given(
        st.sampled_from([17, 1, 2, 3, 5, 9, 16, 33, 64, 65, 200]),
        st.integers(1, 40 if in_interpreter else 300),
        st.integers(1, 600 if in_interpreter else 5000),
        st.sampled_from([32, 1, 128]),
        st.sampled_from(["linear", "swizzled"]),
        st.booleans(),
        st.sampled_from([0, 0, 1]),
        st.sampled_from(HALVES),
    )
    @example(65, 78, 415, 1, "linear", True, 0, torch.bfloat16)  # cuBLAS would round twice
    def run(tokens, rows, depth, multiple, layout, has_bias, offset, dtype):
        sizes = tokens, rows, -(-depth // multiple) * multiple
        check_ragged(device, format, sizes, layout, has_bias, offset, dtype)

    run()


TILES = {
    "folded": (None, 4),
    "folded_16_warps": (None, 16),
    "8_tokens": WarpTile(32, 8, 4),
    "16_tokens": WarpTile(32, 16, 8),
    "dot_16": DotTile(64, 16, 4, 256, splits=2),
    "dot_64": DotTile(64, 64, 4, 128, splits=4),
    "dot_two_warp_groups": DotTile(128, 64, 8, 128),
}


@pytest.mark.not_on("sm89")
@pytest.mark.parametrize("name", TILES)
@pytest.mark.parametrize("format", SERVED)
def test_each_tile_with_a_last_step_that_is_short(device, format, name, use_tile, in_interpreter):
    tile, bits = TILES[name], bs.get_format(format).element.bits
    if isinstance(tile, tuple):
        tile = WarpTile(16, bits // 2, tile[1])
    use_tile(tile)
    step = tile.depth * tile.splits if tile.uses_dot else tile.warps * 512 // bits
    tokens = tile.tokens + 1 if tile.uses_dot else tile.tokens
    rows, depth = (tile.rows - 3, step) if in_interpreter else (2 * tile.rows + 3, 6 * step)
    turn = [*TILES].index(name) + SERVED.index(format)
    layout, dtype = ("linear", "swizzled")[turn % 2], HALVES[turn // 2 % 2]
    check_ragged(
        device, format, (tokens, rows, depth + (32, 128)[turn % 3 % 2]), layout, 1, 0, dtype
    )


@pytest.mark.not_on("sm89", "sm80")
@pytest.mark.parametrize(
    ("format", "tile"),
    [
        ("nvfp4", DotTile(128, 256, 8, 128, stages=3)),
        ("mxfp4", DotTile(64, 128, 4, 128, splits=4, stages=3)),
        ("mxfp8", DotTile(64, 256, 4, 128, splits=2, stages=3)),
        ("fp8_row", WarpTile(32, 16, 16)),
    ],
)
def test_the_tiles_of_large_layers(device, format, tile, use_tile, in_interpreter):
    use_tile(tile)
    rows, depth = (tile.rows - 3, 544) if in_interpreter else (2 * tile.rows + 3, 5152)
    check_ragged(device, format, (tile.tokens - 3, rows, depth), "linear", True, 0)


@pytest.mark.not_on("sm89", "sm80")
@pytest.mark.parametrize("run", [2, 4, 8])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_the_order_of_each_architecture(device, format, run, monkeypatch):
    fit = tile_rules.fit
    monkeypatch.setattr(tile_rules, "fit", lambda *call: dataclasses.replace(fit(*call), run=run))
    check_ragged(device, format, (17, 40, 288), "linear", False, 0)


@pytest.mark.parametrize("format", ["nvfp4_16x16", "mxfp8_32x32", "fp8_1x128", "fp8_128x128:exact"])
def test_other_formats_with_the_same_codes(device, format):
    for tokens in FEW, MORE:
        q, x = weight(format, 35, 288, device), torch.randn(tokens, 288).to(device, BF16)
        check(wide(x, q), x, q)


def every_code_under_every_scale(format, device):
    """A row for each scale byte, with each finite code in each part of a byte."""
    element = bs.get_format(format).element
    data = torch.arange(256, dtype=torch.uint8)
    if element.has_nan:
        data[data & 127 == 127] = 0
    else:
        data = data[:16] | data[:16].roll(5) << 4
    q = bs.empty((256, len(data) * 8 // element.bits), format, device=device)
    q.data.view(torch.uint8).copy_(data)
    q.scales.view(torch.uint8).copy_(torch.arange(256)[:, None])
    if q.tensor_scale is not None:
        q.tensor_scale.fill_(0.25)
    return q


@pytest.mark.parametrize("tokens", [16, 128])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_every_code_under_every_scale_byte(device, format, dtype, tokens, in_interpreter):
    q = every_code_under_every_scale(format, device)
    values, ones = exact(q), torch.eye(q.shape[1], dtype=dtype)
    assert len(values[100].unique()) == (253 if format == "mxfp8" else 15)
    for x in ones.split(tokens)[:: 15 if in_interpreter else 1]:
        expected = (x.double()[:, None] * values).sum(2).float()
        y = wide(x.to(device), q).cpu()
        torch.testing.assert_close(y, expected, rtol=0, atol=2.0**-126, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, FEW, MORE])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_nan_code_spoils_its_own_column(device, dtype, tokens):
    q, x = weight("fp8_row", 16, 64, device), torch.randn(tokens, 64).to(device, dtype)
    expected, codes = wide(x, q), q.data.view(torch.uint8)
    codes[3, 10], codes[12, 63] = 0x7F, 0xFF
    expected[:, [3, 12]] = torch.nan
    torch.testing.assert_close(wide(x, q), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [2, FEW, MORE])
@pytest.mark.parametrize("depth", [77, 160])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_128x128"])
def test_a_nan_or_inf_stays_in_its_row(device, format, depth, tokens):
    q, x = weight(format, 13, depth, device), torch.randn(tokens, depth).to(device, FP16)
    clean = wide(x, q)
    for row, value in (1, torch.nan), (0, torch.inf):
        spoiled, expected = x.clone(), clean.clone()
        spoiled[row, row - 1] = value  # beside the other row in memory
        expected[row] = value * exact(q)[:, row - 1]
        torch.testing.assert_close(wide(spoiled, q), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [2, MORE])
@pytest.mark.parametrize("magnitude", [1e-9, 1e6])
@pytest.mark.parametrize("format", SERVED)
def test_fp16_tokens_keep_their_bits_beside_any_weight(device, format, magnitude, tokens):
    q, x = weight(format, 12, 128, device, magnitude), torch.randn(tokens, 128).to(device, FP16)
    check(wide(x, q), x, q)


def test_scales_that_lie_apart(device):
    q = weight("fp8_128x128", 130, 160, device)
    for scales in q.scales.contiguous(), q.scales.T.contiguous().T:
        other = bs.QuantizedTensor(q._encoding, (q._buffers[0], scales))
        for x in torch.randn(MORE + 1, 160).to(device, BF16).split(MORE):
            check(wide(x, other), x, q)


def products_of_a_stack(x, weights, biases, monkeypatch):
    """And how many weights each kernel took."""
    taken, plan = [], packed.plan_packed
    monkeypatch.setattr(
        packed, "plan_packed", lambda jobs, *rest: taken.append(len(jobs)) or plan(jobs, *rest)
    )
    jobs = [
        PackedJob(x.shape, x.dtype, operand_of(q), False, getattr(bias, "dtype", None), x.dtype)
        for q, bias in zip(weights, biases, strict=True)
    ]
    results = kernels.plan_packed_stack(jobs, x.device)(x, [q._buffers for q in weights], biases)
    for y, q, bias in zip(results, weights, biases, strict=True):
        check(y, x, q, bias)
    return taken


@pytest.mark.parametrize("tokens", [1, FEW, MORE])
@pytest.mark.parametrize(
    ("format", "rows"), [("nvfp4", (70, 16, 33)), ("mxfp8", (64, 5)), ("fp8", (3, 65, 32))], ids=str
)
def test_a_stack_takes_one_launch(device, format, rows, tokens, monkeypatch):
    weights = [weight(format, count, 160, device, count) for count in rows]
    biases = [torch.randn(count).to(device, BF16) if len(rows) == 3 else None for count in rows]
    x = torch.randn(1, tokens, 160).to(device, BF16)
    assert products_of_a_stack(x, weights, biases, monkeypatch) == [len(rows)]


@pytest.mark.parametrize("odd_one", ["format", "layout", "bias", "fourth"])
def test_weights_that_differ_take_a_launch_each(device, odd_one, monkeypatch):
    format = "mxfp4" if odd_one == "format" else "nvfp4"
    last = weight(format, 8, 64, device, layout="swizzled" if odd_one == "layout" else "linear")
    weights = [weight("nvfp4", 8, 64, device) for _ in range(3 if odd_one == "fourth" else 1)]
    bias = torch.randn(8).to(device, BF16) if odd_one == "bias" else None
    x, biases = torch.randn(1, 64).to(device, BF16), [None] * len(weights) + [bias]
    assert products_of_a_stack(x, [*weights, last], biases, monkeypatch) == [1] * len(biases)


@pytest.mark.interpreted
def test_the_path_on_a_gpu(device, monkeypatch):
    def path(dtype, format, tokens, depth=128):
        q = bs.empty((8, depth), format, device="meta")
        return bs.matmul_path(dtype, q, tokens=tokens, device=device)

    for call, most in ((BF16, "mxfp4"), 256), ((FP16, "nvfp4"), 256), ((FP16, "mxfp4"), 128):
        assert path(*call, most).native
        assert path(*call, most + 1) == (False, path(*call, 9999).reason)
    assert [path(BF16, "fp8", tokens, 120).native for tokens in (64, 65)] == [True, False]
    assert "bf16 and fp16" in path(torch.float32, "nvfp4", 1).reason
    assert "E2M1 and E4M3" in path(BF16, "mxfp6", 1).reason
    assert "2^30" in path(BF16, "fp8", 1, 1 << 30).reason
    monkeypatch.setattr("blockscale.gpu.runtime.releases.is_known", lambda: False)
    assert "cannot be checked under Triton" in path(BF16, "fp8", 1).reason


on_the_gpu = pytest.mark.not_on("interpreter", "sm89", "sm80")


def layer_sized(tokens):
    """Large enough for a split depth, and for many steps of every pipeline."""
    w, x = torch.randn(1024, 8192, device="cuda"), torch.randn(tokens, 8192, device="cuda")
    return w.bfloat16(), x.bfloat16()


@pytest.mark.not_on("interpreter", "sm89")
@pytest.mark.parametrize("tokens", [1, 16, 64, 256])
@pytest.mark.parametrize("format", SERVED)
def test_results_repeat_bit_for_bit(device, format, tokens):
    w, x = layer_sized(tokens)
    q = bs.quantize(w, format)
    first, *others = (wide(x, q) for _ in range(20))
    check(first, x, q)
    assert all(torch.equal(first, other) for other in others)


@on_the_gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_directly_behind_a_cast_and_on_two_streams(device, tokens):
    (w, x), streams = layer_sized(tokens), [torch.cuda.Stream() for _ in range(2)]
    weights = w, w.flip(0) * 3
    casts = [bs.quantize(each, "mxfp8") for each in weights]
    expected, results = [wide(x, q) for q in casts], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that the host gets ahead, and the launches abut
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            q = bs.quantize(weights[turn // 2 % 2], "mxfp8", out=casts[turn % 2])
            results.append(bs.matmul(x, q, out_dtype=torch.float32))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[turn // 2 % 2]) for turn, y in enumerate(results))


@on_the_gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_a_replayed_graph_reads_the_new_cast(device, tokens):
    (w, x), graph = layer_sized(tokens), torch.cuda.CUDAGraph()
    wide(x, bs.quantize(w, "nvfp4"))
    with torch.cuda.graph(graph):
        q = bs.quantize(w, "nvfp4")
        y = wide(x, q)
    for _ in range(3):
        w.normal_(), x.normal_()
        graph.replay()
        assert torch.equal(y, wide(x, q))
    check(y, x, q)


@on_the_gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_a_weight_of_more_than_4_gib(device, tokens):
    q, last = (
        bs.empty(((1 << 19) + 64, 8192), "mxfp8", device=device),
        weight("mxfp8", 64, 8192, device),
    )
    for whole, part in zip(q._buffers, last._buffers, strict=True):
        whole.zero_()[-64:] = part
    x = torch.randn(tokens, 8192).to(device, BF16)
    y = wide(x, q)
    check(y[:, -64:].contiguous(), x, last)
    assert not y[:, :-64].any()
