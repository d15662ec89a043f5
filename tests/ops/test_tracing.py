"""torch.compile, export, fake and meta tensors, and the registered ops."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.testing import TestTensor, assert_same_bytes, use_backend
from tests.support.helpers import (
    CALLS,
    LAYOUTS,
    TURNS,
    WHOLE_TILES,
    cast,
    check_results,
    expected_of,
    needs_torchscript,
    sample,
    scalar,
)
from tests.support.ops import opchecked


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", CALLS)
def test_compiled_cast_with_changing_rows(native, call, layout):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(
        lambda x: cast(call, x, layout=layout), fullgraph=True, backend=counter
    )
    for rows in (128, 129, 200, 512, 33):
        x = sample((rows, 96), device=native)
        check_results(compiled(x), call, x, layout=layout)
    assert counter.frame_count <= 3  # static, dynamic, and Inductor's own case of padding


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_round_trip_of_an_intermediate_view(native, dynamic):
    format = bs.get_format("mxfp8_e5m2")

    def function(x):
        q = bs.quantize((x * 2).T, format, layout="swizzled")
        return bs.dequantize(q, torch.float32) + 1, q.shape[0]

    x = sample((70, 96), device=native)
    y, rows = torch.compile(function, fullgraph=True, dynamic=dynamic)(x)
    assert rows == 96
    assert_same_bytes(y, function(x)[0])


@pytest.mark.slow
def test_compiled_out_and_skip(native):
    @torch.compile(fullgraph=True)
    def function(x, outs, skip, decoded):
        row, _ = bs.quantize_both(x, "mxfp8", out=outs, skip=skip)
        bs.dequantize(row, out=decoded)

    for rows in (128, 129):
        first, second = (sample((rows, 64), device=native) for _ in range(2))
        outs, decoded = bs.quantize_both(first, "mxfp8"), torch.empty_like(first)
        for flag, source in ((1, first), (0, second)):
            function(second, outs, torch.tensor(flag, dtype=torch.int32, device=native), decoded)
            check_results(outs, "both", source, layout="swizzled")
            assert_same_bytes(decoded, bs.fake_quantize(source, "mxfp8"))


@pytest.mark.slow
def test_compiled_empty_and_from_buffers(native):
    @torch.compile(fullgraph=True)
    def function(x):
        q = bs.quantize(x, "mxfp8", out=bs.empty(x.shape, "mxfp8", device=x.device))
        data, scales = pytree.tree_leaves(q)
        return bs.dequantize(bs.QuantizedTensor.from_buffers(data, scales, "mxfp8"))

    for rows in (128, 129):
        x = sample((rows, 64), device=native)
        assert_same_bytes(function(x), bs.fake_quantize(x, "mxfp8"))


@pytest.mark.slow
def test_compiled_gradients(native):
    @torch.compile(fullgraph=True)
    def function(x):
        return bs.fake_quantize(x, "mxfp8") + bs.dequantize(bs.quantize(x, "mxfp8"))

    x = sample((8, 64), torch.float32, native).requires_grad_()
    y = function(x)
    y.backward(torch.full_like(y, 3))
    assert_same_bytes(y, 2 * bs.fake_quantize(x, "mxfp8"))
    assert (x.grad == 3).all()


class RoundTrip(torch.nn.Module):
    def forward(self, x):
        return bs.dequantize(bs.quantize(x, "mxfp8", layout="swizzled"))


@pytest.mark.parametrize(
    "trace",
    [
        lambda x: make_fx(RoundTrip())(x),
        lambda x: make_fx(RoundTrip(), tracing_mode="symbolic")(x),
        lambda x: torch.export.export(RoundTrip(), (x,)).module(),
    ],
    ids=["make_fx", "symbolic", "export"],
)
def test_other_tracers_record_the_cast(trace):
    traced = trace(sample((8, 64)))
    x = sample((8, 64))
    assert_same_bytes(traced(x), bs.fake_quantize(x, "mxfp8"))


@pytest.mark.parametrize("format", ["fp8_128x128:exact", "mxfp4:floor"])
def test_a_format_keeps_its_scale_rule_through_an_op(format):
    def function(x):
        return bs.matmul(x, bs.quantize(x, format))

    x = sample((8, 128))
    assert_same_bytes(torch.compile(function, fullgraph=True, backend="eager")(x), function(x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_jit_trace_is_refused_rather_than_recording_nothing():
    with pytest.raises(RuntimeError, match="cannot record blockscale"):
        torch.jit.trace(RoundTrip(), (sample((8, 64)),))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data(kind, call):
    x = sample((2, 17, 70))
    expected = expected_of(call, x, layout="swizzled")
    x = x.to("meta") if kind == "meta" else FakeTensorMode().from_tensor(x)
    with getattr(x, "fake_mode", torch.no_grad()):
        results = cast(call, x, layout="swizzled")
        decoded = [bs.dequantize(results[0]), bs.fake_quantize(x, "mxfp8")]
    for actual, real in zip(*map(pytree.tree_leaves, (list(results), expected)), strict=True):
        assert (actual.shape, actual.dtype, type(actual)) == (real.shape, real.dtype, type(x))
    assert all((y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device) for y in decoded)


@pytest.mark.parametrize("call", CALLS)
def test_opcheck(native, call):
    x = sample((33, 70), device=native)
    out = cast(call, x + 1, layout="swizzled")
    options = {"skip": torch.zeros(1, device=native), "out": out} if call == "both" else {}
    direction = "columnwise" if call == "columnwise" else "rowwise"
    with opchecked("quantize_into", "dequantize_into", "fake_quantize_into"):
        bs.dequantize(cast(call, x, layout="swizzled", **options)[0])
        bs.fake_quantize(x.T, "mxfp8", direction=direction)


@pytest.fixture
def no_kernels():
    """What a compiler sees does not depend on the backend, and each new shape may be a kernel."""
    with use_backend("reference"):
        yield


def assert_same_leaves(actual, expected):
    for got, wanted in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        assert_same_bytes(got, wanted)
        assert got.stride() == wanted.stride()


@pytest.mark.slow
@pytest.mark.parametrize(("format", "frames"), [("nvfp4", 3), ("mxfp6", 5), ("fp8_1x128", 5)])
def test_compiled_formats_with_changing_rows(no_kernels, format, frames):
    """Rows are the packed axis of the transposed result, so each remainder is a graph."""

    def function(x):
        results = bs.quantize_both(x, format, transposed=True)
        return results, bs.dequantize(results[1])

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for rows in (128, 129, 200, 34, 511, 512, 33, 130, 7, 300, 301):
        x = sample((rows, 300))
        assert_same_leaves(compiled(x), function(x))
    assert counter.frame_count <= frames


@pytest.mark.slow
def test_compiled_nvfp4_with_every_option(native):
    def function(x, seed):
        amax = bs.amax(x), bs.amax(x, hadamard=True, direction="columnwise")
        options = {"hadamard": True, "rounding": "stochastic", "seed": seed}
        return bs.quantize_both(x, "nvfp4", transposed=True, amax=amax, **options)

    compiled = torch.compile(function, fullgraph=True)
    for rows in (128, 256):
        x, seed = sample((rows, 256), device=native), scalar(rows, native)
        expected = {"hadamard": True, "seed": seed}
        check_results(compiled(x, seed), "both_transposed", x, "nvfp4", "swizzled", **expected)


@pytest.mark.slow
def test_compiled_delayed_scaling_into_a_slot_of_a_history(native):
    @torch.compile(fullgraph=True)
    def function(x, scale, history):
        return bs.quantize(x, "fp8", scale=scale, amax_out=history[1]), history + 1

    x, scale = sample(WHOLE_TILES, device=native), scalar(0.5, native)
    history = torch.zeros(3, device=native)
    q, later = function(x, scale, history)
    check_results([q], "rowwise", x, "fp8", scale=scale)
    assert history.tolist() == (later - 1).tolist() == [0, x.abs().max().item(), 0]


@pytest.mark.slow
def test_compiled_stochastic_casts_are_neither_merged_nor_frozen(native):
    @torch.compile(fullgraph=True)
    def function(x):
        casts = [bs.quantize(x, "mxfp4", rounding="stochastic") for _ in range(2)]
        return [pytree.tree_leaves(q)[0] for q in casts]

    x = sample(WHOLE_TILES, device=native)
    torch.manual_seed(1)
    first, second = function(x), function(x)
    assert not (torch.equal(*first) or torch.equal(first[0], second[0]))
    torch.manual_seed(1)
    assert_same_leaves(function(x), first)


@pytest.mark.slow
def test_compiled_out_with_one_tensor_scale_for_both(no_kernels):
    x, out = sample((33, 70)), TestTensor((33, 70), "nvfp4", direction="both", layout="swizzled")
    torch.compile(bs.quantize_both, fullgraph=True)(x, "nvfp4", out=out.quantized)
    check_results(out.quantized, "both", x, "nvfp4", "swizzled")


def test_an_exported_program_that_returns_a_quantized_tensor_is_saved(no_kernels):
    class Cast(torch.nn.Module):
        def forward(self, x):
            return bs.quantize(x, "nvfp4", amax=bs.amax(x) * 2)

    rows, file = {0: torch.export.Dim.DYNAMIC}, io.BytesIO()
    torch.export.save(torch.export.export(Cast(), (sample((8, 69)),), dynamic_shapes=[rows]), file)
    x = sample((19, 69))
    assert_same_bytes(torch.export.load(file).module()(x), Cast()(x))


@pytest.mark.parametrize("format", TURNS)
def test_fake_tensors_of_every_format(format):
    x = sample((2, 65, 149))
    expected = expected_of("both_transposed", x, format)
    with FakeTensorMode() as mode:
        x = mode.from_tensor(x)
        results = cast("both_transposed", x, format)
        assert bs.dequantize(results[0]).shape == bs.fake_quantize(x, format).shape == x.shape
        assert (bs.amax(x).shape, bs.amax(x).dtype) == ((), torch.float32)
    for fake, real in zip(*map(pytree.tree_leaves, (list(results), expected)), strict=True):
        assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


def test_opcheck_with_options(no_kernels):
    x, maxima = sample((32, 69)), (scalar(9.0), scalar(7.0))
    noise = {"rounding": "stochastic", "seed": scalar(1)}
    with opchecked("amax", "quantize_into", "dequantize_into", "fake_quantize_into"):
        bs.amax(x, True, "columnwise")
        bs.amax(x, False, "both", per_line=True)
        bs.dequantize(bs.quantize_both(x, "nvfp4", hadamard=True, amax=maxima, **noise)[1])
        bs.fake_quantize(x, "fp8", scale=scalar(2.0), amax_out=scalar(0.0))
