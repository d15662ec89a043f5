"""torch.compile, export, fake and meta tensors, and the registered ops."""

import pytest
import torch
from helpers import CALLS, LAYOUTS, cast, check_results, expected_of, sample
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.testing import assert_same_bytes


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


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


def test_compiled_empty_and_from_buffers(native):
    @torch.compile(fullgraph=True)
    def function(x):
        q = bs.quantize(x, "mxfp8", out=bs.empty(x.shape, "mxfp8", device=x.device))
        data, scales = pytree.tree_leaves(q)
        return bs.dequantize(bs.QuantizedTensor.from_buffers(data, scales, "mxfp8"))

    for rows in (128, 129):
        x = sample((rows, 64), device=native)
        assert_same_bytes(function(x), bs.fake_quantize(x, "mxfp8"))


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
    ops = torch.ops.blockscale
    x = sample((33, 70), device=native)
    buffers = pytree.tree_leaves(cast(call, x + 1, layout="swizzled"))
    given = ("skip", [torch.zeros(1, device=native)]) if call == "both" else ("", [])
    torch.library.opcheck(
        ops.quantize_into, (x, buffers, "mxfp8", "swizzled", call, False, *given, None)
    )
    direction = "columnwise" if call == "columnwise" else "rowwise"
    torch.library.opcheck(
        ops.dequantize_into, (buffers[:2], x.clone(), "mxfp8", direction, "swizzled", False)
    )
    torch.library.opcheck(
        ops.fake_quantize_into, (x.T, x.T.contiguous(), "mxfp8", direction, False, "", [], None)
    )
