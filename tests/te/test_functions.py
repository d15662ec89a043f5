"""The casts and swizzles of `transformer_engine_torch`."""

import pytest
import torch

import blockscale.te as te
from tests.support.helpers import sample
from tests.support.te import E4M3, QUANTIZERS, assert_same_buffers


def test_lists_and_splits(native):
    x = sample((160, 64), device=native)
    column = te.Float8BlockQuantizer(E4M3, rowwise=False, columnwise=True)
    quantizers = [te.MXFP8Quantizer(E4M3), te.NVFP4Quantizer(), column, te.MXFP8Quantizer(E4M3)]
    sections = [32, 64, 64, 0]
    results = te.split_quantize(x, sections, quantizers)
    for part, quantizer, result in zip(x.split(sections), quantizers, results, strict=True):
        assert_same_buffers(result, quantizer(part))
    with pytest.raises(ValueError, match="sum to 160"):
        te.split_quantize(x, [32], quantizers[:1])


def test_swizzles(native):
    xs = [sample(shape, device=native) for shape in [(48, 160), (32, 32), (32, 64)]]
    quantizers = [QUANTIZERS[format]() for format in ("mxfp8", "nvfp4", "fp8")]
    singles, several = (te.multi_tensor_quantize(xs, quantizers) for _ in range(2))
    for _ in range(2):
        te.multi_tensor_swizzle_scales_for_gemm_(several, True, False)
    for x, quantizer, single, other in zip(xs, quantizers, singles, several, strict=True):
        te.swizzle_scales_for_gemm_(single)
        quantizer.optimize_for_gemm = True
        for q in single, other:
            assert_same_buffers(q, quantizer(x))
            assert torch.equal(q, quantizer(x))
    with pytest.raises(ValueError, match="exactly one"):
        te.multi_tensor_swizzle_scales_for_gemm_unchecked_(several, True, True)
