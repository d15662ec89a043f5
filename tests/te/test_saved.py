"""Tensors and quantizers that release 0.1.0 pickled."""

import pytest
import torch

import blockscale.te as te
from blockscale.testing import assert_same_bytes
from tests.support.helpers import DATA
from tests.support.te import E5M2, RHT, assert_same_buffers, make_quantizer

SWIZZLED = {"optimize_for_gemm": True}
#: The attributes of the quantizer of each stored tensor.
KINDS = {
    "both": {},
    "storage": {"internal": True},
    "rowwise": {"columnwise_usage": False},
    "columnwise": {"rowwise_usage": False},
    "swizzled": SWIZZLED,
    "swizzled_storage": SWIZZLED | {"internal": True},
    "hadamard": RHT,
}
CASES = [
    *((format, kind) for format in ("mxfp8", "nvfp4") for kind in list(KINDS)[:6]),
    *((format, kind) for format in ("fp8", "fp8_1x128") for kind in list(KINDS)[:4]),
    *((format, "both") for format in ("nvfp4_16x16", "nvfp4_4over6", "fp8_128x128")),
    ("nvfp4", "hadamard"),
]
#: Each other format compiles a kernel for the stored dtype.
QUICK = "mxfp8", "nvfp4"


def load(device):
    return torch.load(DATA / "te-0.1.0.pt", map_location=device, weights_only=True)


@pytest.mark.parametrize(
    ("format", "kind"),
    [pytest.param(f, kind, marks=() if f in QUICK else pytest.mark.slow) for f, kind in CASES],
)
def test_a_stored_tensor_loads_whole(native, format, kind):
    stored, quantizer = load(native), make_quantizer(format, **KINDS[kind])
    x, q = stored["input"], stored[f"{format}.{kind}"]
    expected = quantizer(x)
    assert type(q) is type(expected) and vars(q._quantizer) == vars(quantizer)
    assert all(getattr(q, name) == getattr(expected, name) for name in q._FLAGS)
    assert_same_buffers(q, expected)
    assert_same_bytes(q.dequantize(), expected.dequantize())
    assert_same_buffers(q.quantize_(x * 3), quantizer(x * 3))


def test_a_stored_parameter_and_quantizer_load_whole(native):
    stored = load(native)
    x, parameter, quantizer = stored["input"], stored["parameter"], stored["delayed_quantizer"]
    assert isinstance(parameter, torch.nn.Parameter) and parameter.requires_grad
    assert parameter.label == "kept" and parameter._quantizer.scale is quantizer.scale
    assert (quantizer.scale, quantizer.amax, quantizer.dtype) == (4, x.abs().max(), E5M2)
    assert type(quantizer) is te.Float8Quantizer
    assert_same_buffers(parameter, quantizer(x))
