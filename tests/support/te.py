"""Quantizers and comparisons that the tests of `blockscale.te` share."""

import blockscale.te as te
from blockscale.testing import assert_same_bytes

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
RHT = {"with_rht": True, "with_post_rht_amax": True}
BOTH = {"rowwise": True, "columnwise": True}
#: Each with the format that it casts to.
QUANTIZERS = {
    "mxfp8": lambda: te.MXFP8Quantizer(E4M3),
    "mxfp8_32x32": lambda: te.MXFP8Quantizer(E4M3, with_2d_quantization=True),
    "nvfp4": lambda: te.NVFP4Quantizer(),
    "nvfp4_16x16": lambda: te.NVFP4Quantizer(with_2d_quantization=True),
    "nvfp4_4over6": lambda: te.NVFP4Quantizer(nvfp4_use_4over6=True),
    "fp8": lambda: te.Float8CurrentScalingQuantizer(E4M3, "cuda"),
    "fp8_e5m2:pow2": lambda: te.Float8CurrentScalingQuantizer(
        E5M2, "cuda", force_pow_2_scales=True
    ),
    "fp8_1x128": lambda: te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, **BOTH),
    "fp8_128x128": lambda: te.Float8BlockQuantizer(E4M3, **BOTH),
}


def make_quantizer(format, **attributes):
    if format == "nvfp4_row":
        format, attributes = "nvfp4", attributes | {"row_scaled_nvfp4": True}
    quantizer = QUANTIZERS[format]()
    vars(quantizer).update(attributes)
    return quantizer


def assert_same_buffers(actual, expected):
    for name in expected._BUFFERS:
        if getattr(expected, name) is None:
            assert getattr(actual, name) is None, name
        else:
            assert_same_bytes(getattr(actual, name), getattr(expected, name))
