"""Packed weights, and the bounds that their products must keep."""

import torch

import blockscale as bs
from blockscale.ops.gemm import paths
from blockscale.testing import Buffer, TestTensor, reference_dequantize, reference_quantize
from tests.support.nn import assert_product

SERVED = ("nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_row", "fp8_128x128")


def exact(q):
    return reference_dequantize(q.to("cpu"), torch.float32).double()


def weight(format, rows, depth, device, magnitude=1.0, **options):
    """Its blocks differ in magnitude, so that a scale from the wrong place shows."""
    factors = 2.0 ** torch.randint(-3, 1, (rows, -(-depth // 16))).repeat_interleave(16, 1)
    values = torch.randn(rows, depth) * factors[:, :depth] * magnitude
    return reference_quantize(values, format, **options).to(device)


def check(y, x, q, bias=None):
    """The kernel and the reference round only their sums. A decode may round each operand too."""
    a, b = x.detach().cpu().double().reshape(-1, x.shape[-1]), exact(q)
    assert (y.shape, y.is_contiguous()) == ((*x.shape[:-1], len(b)), True)
    y = y.detach().cpu().view(len(a), len(b))
    if bs.matmul_path(x, q).native or paths.is_reference_forced():
        assert_product(y, a, b, bias, summing=2**-16 if x.is_cuda else None)
        return
    shift = 0 if bias is None else bias.detach().cpu().double()
    expected, finfo = a @ b.T + shift, torch.finfo(y.dtype)
    bound = 2**-6 * (a.abs() @ b.abs().T + abs(shift)) + finfo.tiny * finfo.eps
    assert ((y - expected).abs() <= bound).all()
    if min(y.shape) >= 32:  # of fewer sums, most may have cancelled
        assert (y - expected).norm() <= 3e-3 * expected.norm()


def guarded(values, device, offset):
    """A copy between guard bytes, off its alignment."""
    buffer = Buffer(values.nbytes, device, offset=offset * values.itemsize)
    return buffer, buffer.device_view(values.dtype, values.shape).copy_(values)


def check_ragged(device, format, sizes, layout, has_bias, offset, dtype=torch.bfloat16):
    tokens, rows, depth = sizes
    layout = layout if bs.get_format(format).has_byte_scales else "linear"
    room = TestTensor((rows, depth), format, layout=layout, device=device, offset=offset)
    q = weight(format, rows, depth, device, layout=layout)
    for target, source in zip(room.quantized._buffers, q._buffers, strict=True):
        target.copy_(source)
    x_room, x = guarded(torch.randn(tokens, depth).to(dtype), device, offset)
    bias_room, bias = guarded(torch.randn(rows).to(dtype), device, offset)
    bias = bias if has_bias else None
    check(bs.matmul(x, room.quantized, bias), x, q, bias)
    for each in (room, x_room, bias_room):
        each.check_guards()
