"""Transformer Engine's tensors as a whole: their directions, copies and gradients."""

import copy
import io
import pickle

import pytest
import torch

import blockscale.te as te
from blockscale.te.buffers import ROWWISE
from blockscale.testing import assert_same_bytes, reference_dequantize, reference_quantize
from tests.support.helpers import sample
from tests.support.te import E4M3, E5M2, QUANTIZERS, assert_same_buffers, make_quantizer

X = torch.ones(32, 32)


@pytest.mark.parametrize("format", QUANTIZERS)
def test_each_direction_decodes(format):
    x, quantizer = sample((2, 23, 75)), QUANTIZERS[format]()
    both = quantizer(x)
    assert_same_bytes(both.dequantize(), reference_dequantize(reference_quantize(x, format)))
    quantizer.set_usage(rowwise=False)
    expected = reference_quantize(x, format, direction="columnwise")
    column = quantizer(x)
    assert_same_bytes(
        te.dequantize(column, te.DType.kFloat32), reference_dequantize(expected, torch.float32)
    )
    both.update_usage(rowwise_usage=False)
    assert_same_buffers(both, column)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("format", QUANTIZERS)
def test_a_missing_direction_is_rebuilt_from_square_blocks(format, swizzled):
    x, quantizer = sample((135, 145)), QUANTIZERS[format]()
    quantizer.optimize_for_gemm = swizzled
    q, expected = quantizer(x), quantizer(x)
    q.update_usage(columnwise_usage=False)
    if format in ("mxfp8", "mxfp8_32x32", "nvfp4", "nvfp4_4over6", "fp8_1x128"):
        with pytest.raises(RuntimeError, match="no columnwise data"):
            q.update_usage(columnwise_usage=True)
        return
    q.update_usage(rowwise_usage=False, columnwise_usage=True)
    q.update_usage(rowwise_usage=True)
    assert_same_buffers(q, expected)
    with pytest.raises(RuntimeError, match="neither direction"):
        q.update_usage(False, False)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8", "fp8_1x128"])
def test_it_is_a_tensor(format):
    x = torch.randn(32, 64)
    q = QUANTIZERS[format]()(x)
    values = q.dequantize()
    assert isinstance(q, te.QuantizedTensor) and isinstance(q, te.QuantizedTensorStorage)
    assert repr(q).startswith(type(q).__name__) and str(values) in str(q)
    assert torch.equal(q @ x.T, values @ x.T) and q.tolist() == values.tolist()
    assert type(q.double()) is torch.Tensor and q.to("meta").is_meta
    torch.save(q, file := io.BytesIO())
    file.seek(0)
    for other in q.clone(), copy.deepcopy(q), torch.load(file):
        assert type(other) is type(q)
        assert_same_buffers(other, q)
        assert other.mul_(2) is other and torch.equal(other, 2 * values) and torch.equal(q, values)
    assert_same_buffers(q.clone().copy_(-x), QUANTIZERS[format]()(-x))
    fields = {name[1:]: getattr(q, name) for name in [*q._BUFFERS, *q._FLAGS]}
    rebuilt = type(q)(q.shape, q.dtype, **fields)
    assert torch.equal(rebuilt, values)


@pytest.mark.parametrize("internal", [False, True])
@pytest.mark.parametrize("format", QUANTIZERS)
def test_the_data_tensors_are_the_buffers_of_codes(format, internal):
    q = make_quantizer(format, internal=internal)(sample((128, 256)))
    rowwise, columnwise = q.get_data_tensors()
    if isinstance(q, te.Float8TensorStorage):
        assert rowwise is q._data and columnwise is q._transpose
        codes = rowwise.view(te.TE_DType_To_Torch[q._fp8_dtype])
        assert torch.equal(codes.float() * q._scale_inv, q.dequantize(dtype=torch.float32))
        assert torch.equal(columnwise, rowwise.T) and not te.is_non_tn_fp8_gemm_supported()
    else:
        assert rowwise is q._rowwise_data and columnwise is q._columnwise_data
    assert q.get_data_tensors(columnwise_data=False) is rowwise
    assert q.get_data_tensors(rowwise_data=False) is columnwise
    q.update_usage(columnwise_usage=False)
    assert q.get_data_tensors()[1] is None
    with pytest.raises(ValueError, match="needs rowwise_data or columnwise_data"):
        q.get_data_tensors(False, False)


def test_gradients_pass_straight_through():
    x, quantizer = torch.randn(32, 32, requires_grad=True), te.MXFP8Quantizer(E4M3)
    weights = torch.randn(32, 32)
    (quantizer(x).dequantize() * weights).sum().backward()
    assert torch.equal(x.grad, weights)
    parameter = torch.nn.Parameter(quantizer(x).detach())
    (parameter * weights).sum().backward()
    assert torch.equal(parameter.grad, weights)
    quantizer.internal = True
    q = quantizer(x)
    assert type(q) is te.MXFP8TensorStorage and not q.dequantize().requires_grad


@pytest.mark.parametrize("format", QUANTIZERS)
def test_a_write_through_an_alias_keeps_directions_and_layout(format):
    x, quantizer = torch.randn(48, 160), QUANTIZERS[format]()
    q, expected = quantizer(x * 100), quantizer(x)
    te.multi_tensor_swizzle_scales_for_gemm_([q, expected], True, False)
    q.data.copy_(x)
    assert_same_buffers(q, expected)
    q.data.copy_(quantizer(-x))  # takes the bytes, where a second cast would change them
    te.swizzle_scales_for_gemm_(expected := quantizer(-x))
    assert_same_buffers(q, expected)
    q.update_usage(columnwise_usage=False)
    assert q.mul_(2)._axes() == [ROWWISE]


def test_an_assignment_to_data_replaces_the_buffers():
    x, quantizer = torch.randn(32, 64), te.MXFP8Quantizer(E4M3)
    layer = torch.nn.Linear(64, 32, bias=False)
    layer.weight = weight = torch.nn.Parameter(quantizer(-x))
    for value in x, te.MXFP8Quantizer(E5M2)(x):
        weight.data = value
        assert_same_buffers(weight, weight._quantizer(x))
    assert weight._fp8_dtype == E5M2 and weight.requires_grad
    assert layer.bfloat16().weight.dequantize().dtype == torch.bfloat16
    assert isinstance(pickle.loads(pickle.dumps(weight)), torch.nn.Parameter)


def test_inference_mode():
    x, q = torch.randn(4, 32), te.MXFP8Quantizer(E4M3)(X)
    with torch.inference_mode():
        assert torch.equal(q.t(), X) and torch.equal(torch.nn.functional.linear(x, q), x @ X)
        for other in q.detach(), q.data, q.to("meta"), q.contiguous():
            assert type(other) is te.MXFP8Tensor
