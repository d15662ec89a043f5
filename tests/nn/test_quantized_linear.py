import pytest
import torch
import torch.nn.functional as F

import blockscale as bs
from blockscale.nn import QuantizedLinear
from tests.support.helpers import sample
from tests.support.nn import assert_all_equal, assert_product, step, values

FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_row", "fp8_128x128")


def frozen(format, device, **options):
    layer = torch.nn.Linear(300, 130, device=device, dtype=torch.bfloat16)
    return QuantizedLinear.from_linear(layer, format, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_weight_only(native, format):
    layer, x, saved = frozen(format, native), sample((2, 3, 300), device=native), []
    weight = bs.dequantize(layer.weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, dx, db = step(layer, x)
    torch.testing.assert_close(y, F.linear(x, weight, layer.bias))
    torch.testing.assert_close(dx, y @ weight)
    assert (db, saved) == (None, [])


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
