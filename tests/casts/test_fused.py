"""A fused cast has the bytes of a cast of its own output, and that output is right."""

import itertools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import blockscale as bs
from blockscale import fused
from blockscale.formats import FORMATS
from blockscale.testing import TestTensor, assert_same_bytes, reference_quantize
from tests.support.cases import kernels_only
from tests.support.helpers import every_value, scalar


class Function(NamedTuple):
    name: str
    #: Each input is a matrix, or a vector.
    inputs: str
    exact: object
    options: dict = {}  # noqa: RUF012

    def __call__(self, inputs, format, **options):
        return getattr(fused, self.name)(*inputs, format, **self.options, **options)


def gradient(forward):
    def exact(grad, *inputs):
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return torch.cat(torch.autograd.grad(forward(*inputs), inputs, grad), dim=-1)

    return exact


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


TANH = {"approximate": "tanh"}
ACTIVATIONS = {
    "silu": Function("silu", "m", F.silu),
    "gelu": Function("gelu", "m", F.gelu),
    "gelu_tanh": Function("gelu", "m", gelu_tanh, TANH),
    "swiglu": Function("swiglu", "mm", lambda x, up: F.silu(x) * up),
    "geglu": Function("geglu", "mm", lambda x, up: F.gelu(x) * up),
    "geglu_tanh": Function("geglu", "mm", lambda x, up: gelu_tanh(x) * up, TANH),
}
FUNCTIONS = ACTIVATIONS | {
    f"{key}_backward": Function(f"{f.name}_backward", "m" + f.inputs, gradient(f.exact), f.options)
    for key, f in ACTIVATIONS.items()
}
FUNCTIONS |= {
    "rms_norm": Function("rms_norm", "mv", lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-5)),
    "layer_norm": Function(
        "layer_norm", "mvv", lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b)
    ),
}
CALLS = [
    ("rowwise", False),
    ("both", True),
    ("columnwise", False),
    ("both", False),
    ("columnwise", True),
]
DTYPES = (torch.bfloat16, torch.float16, torch.bfloat16, torch.float32)


def inputs_of(function, shape, device, dtype=torch.bfloat16):
    shapes = (shape if kind == "m" else shape[-1:] for kind in function.inputs)
    return [(3 * torch.randn(own)).to(device, dtype) for own in shapes]


def assert_accurate(values, function, inputs):
    expected = function.exact(*(tensor.cpu().double() for tensor in inputs))
    step = max(torch.finfo(values.dtype).eps, 2**-14)
    torch.testing.assert_close(values.cpu().double(), expected, rtol=step, atol=1e-5)


def assert_casts(result, values, format, direction, transposed, amax=None, **options):
    matrix = values.flatten(end_dim=-2) if values.dim() > 1 else values[None]
    second = (matrix.T, "rowwise") if transposed else (values, "columnwise")
    wanted = {
        "rowwise": [(values, "rowwise")],
        "columnwise": [second],
        "both": [(values, "rowwise"), second],
    }
    results = result if direction == "both" else [result]
    maxima = amax if isinstance(amax, tuple) else (amax, amax)
    for q, (x, along), given in zip(results, wanted[direction], maxima, strict=False):
        expected = reference_quantize(
            x, format, direction=along, layout=q.layout, amax=given, **options
        )
        assert_same_bytes(q, expected)


def check(function, inputs, format, direction="rowwise", transposed=False, **options):
    call = {"direction": direction, "transposed": transposed}
    result, values = function(inputs, format, return_output=True, **call, **options)
    assert_accurate(values, function, inputs)
    options.pop("layout", None)
    assert_casts(result, values, format, **call, **options)
    return result, values


def turns():
    """Each combination is a compilation, so formats, calls and dtypes take turns."""
    local = [name for name, f in FORMATS.items() if f.block_length and not f.takes_amax]
    others = (
        itertools.cycle(own) for own in (local, CALLS, DTYPES, ("linear", "swizzled", "swizzled"))
    )
    cases = itertools.product(FUNCTIONS, ((128, 256), (3, 23, 75), (40, 176)))
    for (name, shape), format, call, dtype, layout in zip(cases, *others, strict=False):
        layout = layout if FORMATS[format].has_byte_scales else "linear"
        yield pytest.param(
            name, shape, format, call, dtype, layout, id=f"{name}-{format}-{shape[-1]}"
        )


@kernels_only
@pytest.mark.parametrize(("name", "shape", "format", "call", "dtype", "layout"), list(turns()))
def test_each_function(shape_device, name, shape, format, call, dtype, layout):
    inputs = inputs_of(FUNCTIONS[name], shape, shape_device, dtype)
    check(FUNCTIONS[name], inputs, format, *call, layout=layout)


@kernels_only
@pytest.mark.parametrize("name", ["swiglu", "swiglu_backward", "layer_norm"])
@pytest.mark.parametrize("direction", ["rowwise", "both"])
@pytest.mark.parametrize("shape", [(128, 256), (37, 45)])
def test_the_output_changes_no_byte_and_none_strays(shape_device, name, direction, shape):
    function = FUNCTIONS[name]
    inputs = inputs_of(function, shape, shape_device)
    expected, values = check(function, inputs, "mxfp8", direction, layout="swizzled")
    out = TestTensor(
        values.shape, "mxfp8", direction=direction, layout="swizzled", device=shape_device
    )
    result = function(inputs, "mxfp8", direction=direction, layout="swizzled", out=out.quantized)
    out.check_guards()
    for actual, wanted in zip(
        *([q] if direction == "rowwise" else q for q in (result, expected)), strict=True
    ):
        assert_same_bytes(actual, wanted)


@kernels_only
@pytest.mark.parametrize(
    "name", [name for name in FUNCTIONS if "glu" not in name and "norm" not in name]
)
def test_every_bf16_value(shape_device, name):
    x = every_value(torch.bfloat16).view(256, 256)
    x = x.where(x.abs() < 1e12, 0).to(shape_device)  # fp32 cannot cube larger ones
    inputs = [torch.ones_like(x), x][-len(FUNCTIONS[name].inputs) :]
    _, values = FUNCTIONS[name](inputs, "mxfp8", return_output=True)
    expected = FUNCTIONS[name].exact(*(t.cpu().double() for t in inputs))
    torch.testing.assert_close(values.cpu().double(), expected, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "format", "call"),
    [
        ("swiglu", "nvfp4", 1),
        ("rms_norm", "nvfp4", 0),
        ("layer_norm", "nvfp4_16x16", 0),
        ("gelu_backward", "fp8", 3),
    ],
)
def test_formats_that_are_given_a_maximum(shape_device, name, format, call):
    inputs = inputs_of(FUNCTIONS[name], (48, 160), shape_device)
    with pytest.raises(ValueError, match=f"{format} needs the maximum .* amax="):
        FUNCTIONS[name](inputs, format)
    check(FUNCTIONS[name], inputs, format, *CALLS[call], amax=scalar(20.0, shape_device))


def test_both_gradients_of_a_gate_in_the_largest_tile(shape_device):
    function = FUNCTIONS["swiglu_backward"]
    check(function, inputs_of(function, (144, 128), shape_device), "fp8_1x128", "both", True)


def test_nvfp4_of_a_norm_whose_rows_no_tile_holds(shape_device):
    inputs = inputs_of(FUNCTIONS["layer_norm"], (3, 16400), shape_device)
    check(FUNCTIONS["layer_norm"], inputs, "nvfp4", amax=scalar(20.0, shape_device))


def test_rows_as_blocks(shape_device):
    for name in ("swiglu_backward", "rms_norm"):
        inputs = inputs_of(FUNCTIONS[name], (5, 1000), shape_device)
        _, values = check(FUNCTIONS[name], inputs, "fp8_row")
    with pytest.raises(ValueError, match="fp8_row needs the maximum"):
        FUNCTIONS[name](inputs, "fp8_row", direction="both")
    maxima = tuple(
        2 * bs.amax(values, direction=d, per_line=True) for d in ("rowwise", "columnwise")
    )
    pair, values = FUNCTIONS[name](
        inputs, "fp8_row", direction="both", amax=maxima, return_output=True
    )
    for actual, expected in zip(
        pair, bs.quantize_both(values, "fp8_row", amax=maxima), strict=True
    ):
        assert_same_bytes(actual, expected)


def test_delayed_scaling(shape_device):
    inputs, scale = (
        inputs_of(FUNCTIONS["swiglu"], (48, 160), shape_device),
        scalar(8.0, shape_device),
    )
    seen, options = scalar(0.0, shape_device), {"direction": "both", "transposed": True}
    pair, values = fused.swiglu(
        *inputs, "fp8", scale=scale, amax_out=seen, return_output=True, **options
    )
    assert_casts(pair, values, "fp8", scale=scale, **options)
    assert seen == values.abs().max()


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["swiglu_backward", "rms_norm"])
def test_options_that_take_two_steps(shape_device, name):
    function = FUNCTIONS[name]
    inputs, seed = inputs_of(function, (32, 64), shape_device), scalar(7, shape_device)
    options = {"hadamard": True, "rounding": "stochastic", "seed": seed}
    q, values = function(inputs, "mxfp4", return_output=True, **options)
    assert_accurate(values, function, inputs)
    assert_same_bytes(q, reference_quantize(values, "mxfp4", hadamard=True, seed=seed))
    assert_same_bytes(function(inputs, "mxfp4", **options), q)
    function([2 * t for t in inputs], "mxfp4", out=q, skip=scalar(1.0, shape_device), **options)
    assert_same_bytes(q, reference_quantize(values, "mxfp4", hadamard=True, seed=seed))


@kernels_only
@pytest.mark.parametrize("name", ["swiglu", "geglu_backward"])
def test_gated_inputs_in_any_form(shape_device, name):
    function = FUNCTIONS[name]
    *grad, gate, up = inputs_of(function, (2, 8, 64), shape_device)
    expected = function([*grad, gate, up], "mxfp8")
    shifted = gate.new_empty(gate.numel() + 1)[1:].view(gate.shape).copy_(gate)
    for inputs in (
        [torch.cat([gate, up], -1)],
        [shifted, up],
        [gate.mT.contiguous().mT, torch._neg_view(-up)],
    ):
        assert_same_bytes(function([*grad, *inputs], "mxfp8"), expected)


@kernels_only
@pytest.mark.parametrize(
    ("direction", "width"),
    [
        pytest.param("columnwise", 1, marks=pytest.mark.interpreted),
        ("columnwise", 7168),
        ("rowwise", 1),
        ("rowwise", 7168),
        ("rowwise", 17000),
        # Its statistics are those of the case above, and its cast takes hundreds of tiles.
        pytest.param("columnwise", 17000, marks=pytest.mark.not_on("interpreter")),
    ],
)
def test_statistics(shape_device, direction, width):
    x = (torch.randn(3, width) + 300).to(shape_device)  # whose squares would cancel
    options = {"direction": direction, "eps": 0.25, "return_output": True, "return_stats": True}
    q, values, mean, rstd = fused.layer_norm(x, None, None, "mxfp8", **options)
    variance, expected = torch.var_mean(x.double(), 1, correction=0)
    torch.testing.assert_close(
        (mean, rstd), (expected.float(), (variance + 0.25).rsqrt().float()), rtol=1e-5, atol=0
    )
    torch.testing.assert_close(values, (x - mean[:, None]) * rstd[:, None])
    assert_casts(q, values, "mxfp8", direction, False)
    rstd = fused.rms_norm(x, None, "mxfp8", **options)[2]
    torch.testing.assert_close(rstd, (x.double().square().mean(1) + 0.25).rsqrt().float())


@pytest.mark.interpreted
def test_a_norms_weight_may_have_another_dtype(shape_device):
    x, weight, bias = inputs_of(FUNCTIONS["layer_norm"], (16, 256), shape_device)
    check(FUNCTIONS["layer_norm"], [x, weight.float(), bias.half()], "mxfp8")


@kernels_only
@pytest.mark.parametrize(
    ("shape", "format", "call"),
    [
        ((256, 128), "mxfp8", 0),
        ((4500, 40), "mxfp4", 1),
        ((3, 45, 131), "fp8_1x128", 3),
        ((200, 256), "fp8_1x128", 0),
    ],
)
def test_bias_gradient(shape_device, shape, format, call):
    grad, options = (
        torch.randn(shape).to(shape_device, torch.bfloat16),
        dict(zip(("direction", "transposed"), CALLS[call], strict=True)),
    )
    result, sums = fused.bias_backward(grad, format, **options)
    assert_casts(result, grad, format, **options)
    torch.testing.assert_close(
        sums, grad.double().flatten(end_dim=-2).sum(0).float(), rtol=0, atol=1e-4
    )
    assert_same_bytes(fused.bias_backward(grad, format, **options)[1], sums)


@pytest.mark.interpreted
@pytest.mark.parametrize("hadamard", [False, True])
def test_bias_gradient_behind_an_activation(shape_device, hadamard):
    inputs = inputs_of(FUNCTIONS["swiglu_backward"], (70, 48), shape_device)
    _, values, sums = fused.swiglu_backward(
        *inputs, "mxfp8", hadamard=hadamard, return_output=True, return_bias_grad=True
    )
    torch.testing.assert_close(sums, values.double().sum(0).float(), rtol=0, atol=1e-4)


@kernels_only
@pytest.mark.parametrize("name", ["swiglu", "gelu", "swiglu_backward", "rms_norm", "layer_norm"])
def test_a_nan_stays_in_its_row(shape_device, name):
    inputs = inputs_of(FUNCTIONS[name], (37, 45), shape_device)
    clean = bs.dequantize(FUNCTIONS[name](inputs, "mxfp8", layout="swizzled"))
    inputs[0][5, 7] = torch.nan
    spoilt = bs.dequantize(FUNCTIONS[name](inputs, "mxfp8", layout="swizzled"))
    assert spoilt[5, 7].isnan()
    assert (spoilt != clean).any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (32,)])
def test_empty_inputs_and_vectors(shape_device, shape):
    for name in ("swiglu_backward", "layer_norm"):
        check(FUNCTIONS[name], inputs_of(FUNCTIONS[name], shape, shape_device), "mxfp8", "both")
    grad = torch.ones(shape, device=shape_device)
    sums = fused.bias_backward(grad, "fp8", amax=scalar(1.0, shape_device))[1]
    assert sums.tolist() == [float(len(shape) == 1)] * shape[-1]


@pytest.mark.slow
def test_compiled(native):
    def calls(x, weight):
        pair, rstd = fused.rms_norm(
            x, weight, "mxfp8", direction="both", transposed=True, return_stats=True
        )
        q, sums = fused.swiglu_backward(x[:, :32], x, "mxfp8", return_bias_grad=True)
        return [*pair, rstd, q, sums, fused.swiglu(x, "mxfp8")]

    torch.compiler.reset()
    compiled = torch.compile(calls, fullgraph=True)
    for rows in (128, 129):
        inputs = inputs_of(FUNCTIONS["rms_norm"], (rows, 64), native)
        for actual, expected in zip(compiled(*inputs), calls(*inputs), strict=True):
            assert_same_bytes(actual, expected)


@pytest.mark.cuda
def test_captured():
    def calls():
        return [
            *fused.rms_norm(x, weight, "mxfp8", direction="both"),
            *fused.bias_backward(x, "mxfp8"),
        ]

    x, weight = inputs_of(FUNCTIONS["rms_norm"], (256, 128), "cuda")
    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = calls()
    x.normal_()
    graph.replay()
    for actual, expected in zip(results, calls(), strict=True):
        assert_same_bytes(actual, expected)


def test_errors():
    x = torch.ones(4, 64, dtype=torch.bfloat16)
    inside = bs.QuantizedTensor.from_buffers(
        x.view(torch.uint8).view(-1)[:256].view(4, 64), x.new_ones(4, 2, dtype=torch.uint8), "mxfp8"
    )
    for call, message in (
        (lambda: fused.swiglu(x[:, :33], "mxfp8"), "odd width 33"),
        (lambda: fused.swiglu(x, x[:2], "mxfp8"), r"up must have shape \(4, 64\)"),
        (lambda: fused.swiglu(x, x.float(), "mxfp8"), "up must have dtype torch.bfloat16"),
        (lambda: fused.swiglu(x, x), "format must be"),
        (lambda: fused.swiglu_backward(x, x, "mxfp8"), r"grad must have shape \(4, 32\)"),
        (lambda: fused.silu_backward(None, x, "mxfp8"), "grad must be a torch.Tensor"),
        (lambda: fused.silu([x], "mxfp8"), "x must be a torch.Tensor"),
        (lambda: fused.rms_norm(x, x[0, :8], "mxfp8"), r"weight must have shape \(64,\)"),
        (lambda: fused.rms_norm(x, x[0].to("meta"), "mxfp8"), "weight must be on device cpu"),
        (lambda: fused.rms_norm(x, None, "mxfp8", eps=-1), "eps must be"),
        (lambda: fused.gelu(x, "mxfp8", approximate="sigmoid"), "'none' or 'tanh'"),
        (lambda: fused.silu(x, "mxfp8", direction="down"), "or 'both'"),
        (lambda: fused.silu(x, "mxfp8", transposed=True), "applies to a columnwise"),
        (lambda: fused.silu(x, "mxfp8", direction="both", out=inside), "must be a pair"),
        (lambda: fused.swiglu(x.clone(), x, "mxfp8", out=inside), "overlaps"),
        (lambda: fused.bias_backward(x, "fp8_row"), "needs the maximum"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_traced_call_is_checked_as_an_eager_one_is():
    with torch._subclasses.FakeTensorMode(), pytest.raises(ValueError, match="give amax="):
        bs.fused.silu(torch.randn(4, 64), "nvfp4")
    with pytest.raises(TypeError, match="this fused cast takes no return_stats="):
        bs.fused.silu(torch.randn(4, 64), "mxfp8", return_stats=True)
