"""`matmul` of plain tokens and a packed weight."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import blockscale as bs
from blockscale.formats import FLOAT_DTYPES, FORMATS
from blockscale.ops.gemm import decoded
from blockscale.testing import TestTensor
from tests.gemm.packed_products import SERVED, check, check_ragged, exact, weight
from tests.support.ops import opchecked

MANY = 700


@pytest.mark.not_on("interpreter", "cuda", "sm89", "sm80")
@pytest.mark.parametrize("format", SERVED)
def test_ragged_shapes(device, format):
    @given(
        st.tuples(st.sampled_from([1, 4, 5, 9]), st.integers(1, 300), st.integers(1, 700)),
        st.sampled_from(["linear", "swizzled"]),
        st.booleans(),
        st.sampled_from([0, 1]),
    )
    def run(sizes, layout, has_bias, offset):
        check_ragged(device, format, sizes, layout, has_bias, offset)

    run()


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(native, format):
    for sizes in (7, 261, 1024), (2, 131, 1057), (MANY, 40, 160):
        for layout in ("linear", "swizzled"):
            check_ragged(native, format, sizes, layout, True, 0)


@pytest.mark.parametrize("tokens", [4, MANY])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_row"])
def test_dtypes(native, format, dtype, tokens):
    q, x = weight(format, 70, 200, native), torch.randn(2, tokens // 2, 200).to(native, dtype)
    assert bs.matmul(x, q).dtype == dtype
    for bias_dtype, out_dtype in (None, dtype), (dtype, dtype), (torch.float16, torch.float32):
        bias = bias_dtype and torch.randn(70).to(native, bias_dtype)
        with torch.autocast(native):
            y = bs.matmul(x, q, bias, out_dtype)
        assert y.dtype == out_dtype
        check(y, x, q, bias)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_every_code_under_every_scale_byte(native, format):
    """Each weight alone in its row, so that the product with ones is its decoded value."""
    codes = 1 << bs.get_format(format).element.bits
    q = bs.empty((256 * codes, 32), format, device=native)
    rows, data = torch.arange(256 * codes, device=native), q.data.view(torch.uint8)
    data.zero_()[:, 3] = rows % codes << (4 if codes == 16 else 0)
    q.scales.view(torch.uint8).copy_((rows // codes)[:, None])
    if q.tensor_scale is not None:
        q.tensor_scale.fill_(0.3)
    y = bs.matmul(torch.ones(1, 32, device=native), q)[0].cpu()
    torch.testing.assert_close(y, exact(q).sum(1).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [4, MANY])
@pytest.mark.parametrize("magnitude", [1e-9, 1e6])
@pytest.mark.parametrize("format", SERVED)
def test_a_weight_beyond_the_range_of_fp16(native, format, magnitude, tokens):
    q = weight(format, 40, 256, native, magnitude)
    x = (torch.randn(tokens, 256) * (1e4 if magnitude < 1 else 1e-3 / 4)).to(native, torch.float16)
    check(bs.matmul(x, q), x, q)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "fp8_128x128"])
def test_many_fp16_tokens_keep_their_bits_beside_a_weight_from_fp16(native, format):
    values, x = (torch.randn(rows, 256).to(native, torch.float16) for rows in (40, MANY))
    q = bs.quantize(values, format)
    assert not bs.matmul_path(x, q).native
    expected = x.cpu().double() @ exact(q).T
    assert (bs.matmul(x, q).cpu() - expected).norm() < 5e-4 * expected.norm()


def test_layers_from_other_dtypes_share_no_plan(native):
    x, values = torch.randn(MANY, 256).to(native, torch.float16) / 4000, torch.randn(40, 256)
    for source in values.half(), values * 1e6:
        layer = bs.nn.QuantizedLinear(bs.quantize(source.to(native), "mxfp8"))
        check(layer(x), x, layer.weight)


@pytest.mark.parametrize("format", [*SERVED, "fp8_e5m2"])
@pytest.mark.parametrize("hadamard", [False, True])
def test_a_gpus_operands_hold_the_weight(format, hadamard, monkeypatch):
    """Its choice of dtype, with the CPU's decode."""
    jobs, plan = [], decoded.plan_packed
    monkeypatch.setattr(decoded, "plan_packed", lambda *call: jobs.append(call[0]) or plan(*call))
    room = TestTensor((9, 64), format, hadamard=hadamard, dtype=torch.float32)
    q = room.fill_random().quantized
    bs.matmul(torch.ones(MANY, 64, dtype=torch.float16), q)
    (job,), cpu = jobs, torch.device("cpu")
    narrow, wide = (
        decoded.plan_decode(job, job.weight, dtype, cpu)(q._buffers)
        for dtype in (decoded.operand_dtype(job), torch.float32)
    )
    rtol = 0 if narrow.dtype == torch.float16 else 2**-8
    torch.testing.assert_close(narrow.float(), wide, rtol=rtol, atol=2.0**-133)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_a_hadamard_transform_is_undone(native, dtype):
    q, x = weight("nvfp4", 40, 64, native, hadamard=True), torch.randn(33, 64).to(native, dtype)
    check(bs.matmul(x, q), x, q)


@pytest.mark.parametrize("tokens", [9, MANY])
@pytest.mark.parametrize("format", SERVED)
def test_a_nan_stays_in_its_row(native, format, tokens):
    q, x = weight(format, 37, 77, native), torch.randn(tokens, 77).to(native, torch.bfloat16)
    clean = bs.matmul(x, q)
    x[2, 0], x[5, -1] = torch.nan, torch.nan
    clean[[2, 5]] = torch.nan
    torch.testing.assert_close(bs.matmul(x, q), clean, rtol=0, atol=0, equal_nan=True)


def test_views_and_out(native):
    q, wide = weight("mxfp8", 24, 40, native), torch.randn(40, 4, 2, device=native)
    bias = torch.randn(24, 2, device=native)[:, 0]
    negated = torch.randn(1, 1, dtype=torch.complex64, device=native).conj().imag
    for x in wide.permute(2, 1, 0), wide[:, 0, 0], wide[:, 0, 0].expand(4, 40):
        check(bs.matmul(x, q, bias), x, q, bias)
    narrow = weight("mxfp8", 24, 1, native)
    check(bs.matmul(negated, narrow), negated.resolve_neg(), narrow)
    out = torch.empty(24, 4, dtype=torch.float16, device=native).T
    assert bs.matmul(x, q, out=out) is out
    check(out.contiguous(), x, q)


@pytest.mark.parametrize("sizes", [(0, 16, 32), (4, 0, 32), (4, 16, 0)], ids=str)
def test_empty_and_meta(native, sizes):
    tokens, rows, depth = sizes
    q, bias = weight("nvfp4", rows, depth, native), torch.randn(rows, device=native)
    x = torch.ones(2, tokens, depth, device=native)
    assert torch.equal(bs.matmul(x, q, bias), bias.expand(2, tokens, rows))
    assert bs.matmul(x.to("meta"), q.to("meta")).shape == (2, tokens, rows)


def test_gradients(native):
    q = weight("nvfp4", 24, 40, native)
    x, bias = (torch.randn(s, device=native, requires_grad=True) for s in ((2, 2, 40), (24,)))
    dy, values = torch.randn(2, 2, 24, device=native), bs.dequantize(q)
    actual = torch.autograd.grad(bs.matmul(x, q, bias), (x, bias), dy)
    torch.testing.assert_close(actual, (dy @ values, dy.sum((0, 1))))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_tangents_and_vmap(native):
    q, (x, tangent) = weight("nvfp4", 24, 40, native), torch.randn(2, 4, 40, device=native)
    for function in bs.nn.QuantizedLinear(q), lambda x: bs.matmul(x, q):
        expected = function(tangent)
        with forward_ad.dual_level():
            y = function(forward_ad.make_dual(x, tangent))
            torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, expected)
        torch.testing.assert_close(torch.vmap(function)(tangent), expected)


def test_the_path_of_a_call(native, monkeypatch):
    decodes, plan = [], decoded.plan_packed
    monkeypatch.setattr(decoded, "plan_packed", lambda *call: decodes.append(1) or plan(*call))
    for tokens, hadamard, cause in (256, False, "up to"), (257, False, "above"), (1, True, "Had"):
        q, x = weight("mxfp8", 3, 48, native, hadamard=hadamard), torch.ones(tokens, 48).to(native)
        decodes.clear()
        bs.matmul(x, q)
        path = bs.matmul_path(x, q)
        assert path == bs.matmul_path(x.dtype, q, tokens=tokens)
        assert path.native == (not decodes) == (native == "cpu" and cause == "up to")
        assert (cause if native == "cpu" or hadamard else "takes bf16 and fp16") in path.reason


def test_a_large_weight_keeps_the_kernel_for_more_tokens(monkeypatch):
    from blockscale.cpu.simd import target

    monkeypatch.setattr(target, "multiplies_bf16", lambda: True)
    weights = "nvfp4", *(bs.empty((rows, 4096), "nvfp4", device="meta") for rows in (4095, 4096))
    found = [bs.matmul_path(torch.bfloat16, q, tokens=64, device="cpu").native for q in weights]
    assert found == [False, False, True]


@pytest.mark.slow
def test_opcheck():
    q, x, bias = weight("nvfp4", 24, 40, "cpu"), torch.randn(4, 40), torch.randn(24)
    with opchecked("packed_matmul"):
        y = bs.matmul(x, q, bias)
    assert torch.equal(y, bs.matmul(x, q, bias))


@pytest.mark.slow
def test_compiled_once_for_both_paths(native):
    torch.compiler.reset()
    q, bias = weight("nvfp4", 24, 40, native), torch.randn(24, device=native)
    compiled = torch.compile(bs.matmul, fullgraph=True, dynamic=True)
    for tokens in (2, MANY):
        x = torch.randn(3, tokens, 40, device=native)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == MANY else "default"):
            assert torch.equal(compiled(x, q, bias), bs.matmul(x, q, bias))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_a_replayed_graph_reads_the_new_cast(dtype):
    w, x = torch.randn(64, 256, device="cuda"), torch.randn(32, 256).to("cuda", dtype)
    bs.matmul(x, bs.quantize(w, "nvfp4"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = bs.quantize(w, "nvfp4")
        y = bs.matmul(x, q)
    for _ in range(2):
        w.normal_()
        graph.replay()
        check(y, x, q)


def test_errors():
    q, x = weight("mxfp8", 16, 32, "cpu"), torch.ones(4, 32)
    for arguments, message in (
        (([1.0], q), "a must be a QuantizedTensor or a torch.Tensor"),
        ((x.double(), q), "a's dtype must be"),
        ((x[0, 0], q), "a must have at least one dimension"),
        ((x[:, :16], q), r"b must be \[N, 16\]"),
        ((x, x), "b must be a QuantizedTensor"),
        ((x, bs.quantize(x, "mxfp8", direction="columnwise")), "b must be blocked along K"),
        ((x, q.to("meta")), "b must be on device cpu"),
        ((x, q, x[0]), r"bias must have shape \(16,\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            bs.matmul(*arguments)
    with pytest.raises(ValueError, match="tokens must be the number of rows"):
        bs.matmul_path(torch.bfloat16, "nvfp4")
