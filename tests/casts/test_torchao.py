"""The scale rules that come from torchao, against torchao."""

import pytest
import torch

from blockscale.reference import codec
from blockscale.testing import assert_same_bytes, reference_quantize
from tests.support.helpers import as_bytes, every_value

pytestmark = pytest.mark.slow

ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rule", ["floor", "even"])
@pytest.mark.parametrize("format", ELEMENTS)
def test_rule(format, rule, dtype):
    """Each finite bf16 magnitude, or the fp32 just below it, is the largest of a block.

    torchao differs where a block has a NaN or an Inf, and in the codes under scale byte 0.
    """
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    amax = every_value(torch.bfloat16)[2**15 :]
    amax = amax[amax.isfinite()].float()[:, None]
    if dtype == torch.float32:
        amax = amax.nextafter(torch.zeros(()))
    x = amax * torch.empty(len(amax), 32).uniform_(-1, 1)
    x[:, :1] = amax
    x = x.to(dtype)

    q = reference_quantize(x, f"{format}:{rule}")
    scales, data = mx.to_mx(x, ELEMENTS[format], 32, mx.ScaleCalculationMode(rule))
    assert_same_bytes(as_bytes(q.scales), as_bytes(scales).view(-1, 1))
    data = as_bytes(data)
    if q.format.element.bits == 6:  # torchao gives each a byte
        data = codec.pack(data, q.format.element)
    alike = as_bytes(q.scales)[:, 0] > 0
    assert alike.float().mean() > 0.9
    assert_same_bytes(as_bytes(q.data)[alike], data[alike])
