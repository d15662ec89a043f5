import weakref

import pytest
import torch

import blockscale as bs
from blockscale.nn import QuantizedLinear
from tests.support.helpers import sample
from tests.support.nn import assert_all_equal, assert_product, step, values

FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_row", "fp8_128x128")


def frozen(format, device, **options):
    layer = torch.nn.Linear(300, 130, device=device, dtype=torch.bfloat16)
    return QuantizedLinear.from_linear(layer, format, **options)


def assert_near(y, x, layer):
    expected = x.cpu().double() @ values(layer.weight).T
    expected += 0 if layer.bias is None else layer.bias.cpu()
    assert y.shape == expected.shape
    assert (y.cpu() - expected).norm() < 3e-3 * expected.norm()


@pytest.mark.parametrize("format", FORMATS)
def test_weight_only(native, format):
    layer, x, saved = frozen(format, native), sample((2, 3, 300), device=native), []
    weight = bs.dequantize(layer.weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, dx, db = step(layer, x)
    assert torch.equal(y, bs.matmul(x, layer.weight, layer.bias))
    assert_near(y, x, layer)
    torch.testing.assert_close(dx, y @ weight)
    assert (db, saved) == (None, [])


@pytest.mark.parametrize("tokens", [4, 700])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_a_planned_call_follows_every_change(native, format, tokens):
    layer, x = frozen(format, native), torch.randn(tokens, 300).to(native, torch.bfloat16)

    def check(x, dtype=torch.bfloat16):
        for _ in range(2):
            y = layer(x)
            assert y.dtype == dtype
            assert y.requires_grad == (x.requires_grad and torch.is_grad_enabled())
            assert_near(y, x.to(dtype), layer)

    check(x)
    layer.load_state_dict(frozen(format, native).state_dict())
    check(x)
    layer.load_state_dict(frozen(format, native).state_dict(), assign=True)
    check(x.T.contiguous().T)
    with torch.no_grad():
        check(x.requires_grad_())
    check(x)
    x = x.detach().float()
    check(x, torch.float32)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(native, dtype):
            check(x, dtype)
    layer.bias = None
    check(x, torch.float32)
    layer.bias = torch.nn.Parameter(x[0, :129], requires_grad=False)
    with pytest.raises(ValueError, match=r"bias must have shape \(130,\)"):
        layer(x)


def test_a_plan_holds_no_buffer(native):
    layer = frozen("nvfp4", native)
    layer(torch.ones(300, device=native))
    buffers = [weakref.ref(buffer) for buffer in layer.buffers()]
    del layer
    assert [buffer() for buffer in buffers] == [None] * 3


@pytest.mark.parametrize(
    ("format", "activations"), [("nvfp4",) * 2, ("fp8_128x128", "fp8_1x128"), ("fp8", "fp8_row")]
)
def test_quantized_activations(native, format, activations):
    layer, x = frozen(format, native, activations=activations), sample((5, 300), device=native)
    y, dx, _ = step(layer, x)
    assert_product(y, values(bs.quantize(x, activations)), values(layer.weight), layer.bias)
    torch.testing.assert_close(dx, y @ bs.dequantize(layer.weight))


@pytest.mark.parametrize("format", FORMATS)
def test_changes_of_dtype_and_device_keep_the_bytes(native, format):
    layer = frozen(format, "cpu")
    expected = values(layer.weight)
    layer.to(native, torch.float16).bfloat16().float()
    other = frozen(format, "cpu")
    other.load_state_dict(layer.state_dict())
    assert_all_equal([values(layer.weight), values(other.weight)], [expected] * 2)
    assert layer(torch.ones(300, device=native)).dtype == torch.float32
    assert sum(t.nbytes for t in layer.buffers()) == layer.weight.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_compiled_under_autocast(native, activations):
    torch.compiler.reset()
    layer, x = frozen("nvfp4", native, activations=activations), torch.randn(8, 300, device=native)
    with torch.autocast(native, torch.bfloat16):
        actual, expected = step(torch.compile(layer, fullgraph=True), x), step(layer, x)
    assert actual[0].dtype == torch.bfloat16
    torch.testing.assert_close(actual[:2], expected[:2], rtol=2**-6, atol=2**-6)


def test_errors():
    x = sample((16, 32))
    for arguments, message in (
        ((x,), "from_linear casts a layer"),
        ((bs.quantize(x, "mxfp8", direction="columnwise"),), "must be a rowwise"),
        ((bs.quantize(x, "mxfp8"), x[0]), r"bias must have shape \(16,\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            QuantizedLinear(*arguments)
