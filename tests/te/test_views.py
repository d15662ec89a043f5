"""Views and aliases of Transformer Engine's tensors: what they share, and that writes arrive."""

import copy
import io
import random

import pytest
import torch

import blockscale as bs
import blockscale.te as te
from blockscale.te.buffers import ROWWISE
from blockscale.testing import assert_same_bytes
from tests.support.helpers import scalar
from tests.support.te import E4M3, E5M2, QUANTIZERS, RHT, assert_same_buffers, make_quantizer

#: Those in which no scale spans the tensor, so that a part's bytes are those of its view cast.
LOCAL = ["mxfp8", "mxfp8_32x32", "fp8_1x128", "fp8_128x128"]
MAIN = ["mxfp8", "nvfp4", "fp8", "fp8_1x128", "fp8_128x128"]
USAGES = {
    "both": {},
    "rowwise": {"columnwise_usage": False},
    "columnwise": {"rowwise_usage": False},
    "swizzled": {"optimize_for_gemm": True},
}
#: Of a `[300, 400]` tensor. Each keeps whole blocks of 128.
BOXES = [
    (slice(0, 128), slice(None)),
    (slice(128, None), slice(None)),
    (slice(None), slice(128, 384)),
    (slice(256, None), slice(256, None)),
]
#: These keep whole blocks of 32, and split the tiles of their scales.
SMALL_BOXES = [(slice(32, 96), slice(None)), (slice(160, None), slice(64, 160))]


def varied(shape, device):
    """Neighbouring blocks have different scales, so that a misplaced one shows."""
    rows, columns = (2.0 ** torch.randint(-3, 4, (size,)) for size in shape[-2:])
    return (torch.randn(shape) * rows[:, None] * columns).to(device)


def ternary(shape, device):
    """Every format holds these values, however often they are cast."""
    return (torch.randint(-1, 2, shape) * 3.0).to(device)


def boxes_of(format):
    return BOXES + SMALL_BOXES * ("128" not in format)


def assert_holds(q, values):
    """In each of its directions."""
    for axis in q._axes():
        one = q.clone()
        one.update_usage(axis == ROWWISE, axis != ROWWISE)
        torch.testing.assert_close(one.dequantize(), values, rtol=1e-5, atol=0)


def shares(part, whole):
    return part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


@pytest.mark.parametrize("usage", USAGES)
@pytest.mark.parametrize("format", QUANTIZERS)
def test_a_slice_of_whole_blocks_is_quantized_and_shares_its_codes(native, format, usage):
    x, quantizer = varied((300, 400), native), make_quantizer(format, **USAGES[usage])
    q = quantizer(x)
    for box in boxes_of(format):
        part = q[box]
        assert type(part) is type(q) is type(part.clone())
        for axis in q._axes():
            name = q._NAMES[axis].data
            assert shares(getattr(part, name), getattr(q, name))
        for view in part, part.clone():
            assert_same_bytes(view.dequantize(), q.dequantize()[box].contiguous())
        if format in LOCAL:
            assert_same_buffers(part.clone(), quantizer(x[box]))


@pytest.mark.parametrize("format", MAIN)
def test_leading_axes_are_viewed_split_and_indexed(native, format):
    quantizer, x = QUANTIZERS[format](), varied((256, 128), native)
    q = quantizer(x)
    stacked = q.view(2, 128, 128)
    assert_same_buffers(stacked, quantizer(x.view(2, 128, 128)))
    halves = q.dequantize().chunk(2)
    for parts in q.chunk(2), q.split(128), stacked.unbind(), list(stacked), q.tensor_split(2):
        for part, half in zip(parts, halves, strict=True):
            assert type(part) is type(q) and torch.equal(part, half)
            name = q._NAMES[ROWWISE].data
            assert shares(getattr(part, name), getattr(q, name))


@pytest.mark.parametrize("swizzled", [False, True])
def test_a_write_to_the_scales_of_a_part_arrives_or_raises(native, swizzled):
    q = make_quantizer("mxfp8", optimize_for_gemm=swizzled)(varied((256, 128), native))
    expected = q.dequantize()
    expected[128:] *= 2
    q[128:]._rowwise_scale_inv.add_(1)
    with pytest.raises(RuntimeError, match="inference tensor"):  # a copy, for its view padding
        q[32:64]._rowwise_scale_inv.add_(1)
    with pytest.raises(RuntimeError, match="replace that of its base"):
        q[128:]._rowwise_data = None
    assert torch.equal(q, expected)


@pytest.mark.parametrize("usage", USAGES)
@pytest.mark.parametrize("format", LOCAL)
def test_a_write_to_whole_blocks_changes_no_other_byte(native, format, usage):
    x, quantizer = varied((300, 400), native), make_quantizer(format, **USAGES[usage])
    q = quantizer(x)
    writes = [
        lambda part, y: part.copy_(y),
        lambda part, y: part.copy_(QUANTIZERS[format]()(y)),
        lambda part, y: part.quantize_(y),
        lambda part, y: te.quantize(y, QUANTIZERS[format](), part),
    ]
    for box in boxes_of(format):
        for write in writes:
            x[box] = y = varied(x[box].shape, native)
            write(q[box], y)
            assert_same_buffers(q, quantizer(x))


VIEWS = [
    lambda x, draw: x.transpose(0, -1),
    lambda x, draw: x.view(-1) if x.is_contiguous() else x,
    lambda x, draw: x.unsqueeze(draw(x.dim() + 1)),
    lambda x, draw: x[draw(len(x))] if x.dim() > 1 else x,
    lambda x, draw: x[draw(len(x)) :: 1 + draw(3)],
    lambda x, draw: x[..., draw(x.shape[-1]) :],
    lambda x, draw: x[..., : 1 + draw(x.shape[-1])],
    lambda x, draw: x.split(32, draw(x.dim()))[-1],
    lambda x, draw: x.chunk(2)[0],
    lambda x, draw: x.diagonal(0, -2, -1) if x.dim() > 1 else x,
    lambda x, draw: x.detach(),
    lambda x, draw: x.data,
]
WRITES = [
    lambda x, y: x.copy_(y),
    lambda x, y: x.copy_(3.0),
    lambda x, y: x.zero_(),
    lambda x, y: x.neg_(),
    lambda x, y: x.masked_fill_(y > 0, 3.0),
    lambda x, y: x.__setitem__(y < 0, -3.0),
    lambda x, y: x.__setitem__((..., 0), y[..., 0]),
    lambda x, y: x.__setitem__((-1,) * x.dim(), 3.0),
    lambda x, y: torch.neg(y, out=x),
    lambda x, y: torch._foreach_copy_([x[:1], x[1:]], [y[:1], y[1:]]),
]


@pytest.mark.parametrize("usage", USAGES)
@pytest.mark.parametrize("format", MAIN)
def test_any_write_through_any_view_arrives(native, format, usage):
    draw = random.Random(f"{format} {usage}").randrange
    for shape in (2, 80, 160), (37, 75), (50,):
        plain = ternary(shape, native)
        q = make_quantizer(format, **USAGES[usage])(plain)
        for write in WRITES:
            view, model = q, plain
            for _ in range(1 + draw(3)):
                step, seed = VIEWS[draw(len(VIEWS))], draw(1000)
                view, model = (step(x, random.Random(seed).randrange) for x in (view, model))
            y = ternary(model.shape, native)
            with torch.inference_mode(bool(draw(2))):
                write(view, y), write(model, y)
            assert_holds(q, plain)
            torch.testing.assert_close(view.dequantize(), model, rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{}, RHT])
def test_a_part_may_raise_the_scale_of_the_whole(native, options):
    x, quantizer = ternary((64, 64), native), te.NVFP4Quantizer(**options)
    q = quantizer(x)
    x[:32] *= 16
    q[:32].copy_(quantizer(x[:32]))
    assert_same_buffers(q, quantizer(x))


@pytest.mark.parametrize("format", MAIN)
def test_a_write_of_the_same_values_does_not_drift(native, format):
    q = QUANTIZERS[format]()(varied((64, 64), native).bfloat16())
    before = q.dequantize()
    for row in range(8):
        q[row, 3:9] = before[row, 3:9]
    assert torch.equal(q, before)


@pytest.mark.parametrize("format", MAIN)
def test_an_empty_tensor_is_filled_in_parts(native, format):
    x = ternary((4, 40), native)
    q = QUANTIZERS[format]().make_empty(x.shape, device=native)
    assert not any(buffer.any() for buffer in q._present_buffers())
    for row in range(4):
        q[row, :7], q[row, 7:], q[row, :0] = x[row, :7], x[row, 7:], x[row, :0]
    assert_holds(q, x)


@pytest.mark.parametrize("format", MAIN)
def test_views_and_aliases_follow_every_change_of_their_base(native, format):
    x, quantizer = varied((256, 128), native), QUANTIZERS[format]()
    q = torch.nn.Parameter(quantizer(-x))
    aliases, half, transpose = [q, q.data, q.detach(), copy.copy(q)], q[128:], q.t()
    for turn, usage in enumerate(["swizzled", "rowwise", "columnwise", "both"]):
        other = make_quantizer(format, **USAGES[usage])
        other.dtype = E5M2 if turn % 2 and format in ("mxfp8", "fp8") else other.dtype
        expected = other(x * 4**turn)
        other.update_quantized(x * 4**turn, aliases[turn])
        for alias in aliases:
            assert_same_buffers(alias, expected)
            assert torch.equal(alias, expected)
        values = expected.dequantize()
        assert torch.equal(half, values[128:]) and torch.equal(transpose, values.T)
    te.swizzle_scales_for_gemm_(half)
    te.swizzle_scales_for_gemm_(expected)
    assert_same_buffers(q, expected)


def test_a_slice_outlives_the_direction_whose_blocks_it_kept(native):
    x = ternary((64, 64), native)
    q = make_quantizer("mxfp8", columnwise_usage=False)(x)
    part = q[3:5]
    assert type(part) is te.MXFP8Tensor
    with pytest.raises(RuntimeError, match="cannot have columnwise data"):
        part.update_usage(columnwise_usage=True)
    make_quantizer("mxfp8", rowwise_usage=False).update_quantized(x, q)
    part.neg_(), x[3:5].neg_()
    assert_holds(q, x)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8"])
def test_noop_flag_on_a_part(native, format):
    x, quantizer = ternary((64, 64), native), QUANTIZERS[format]()
    q = quantizer(x)
    q[32:].quantize_(-x[32:], noop_flag=scalar([1.0], native))
    assert_same_buffers(q, quantizer(x))
    q[32:].quantize_(-x[32:], noop_flag=scalar([0.0], native))
    assert_holds(q, torch.cat([x[:32], -x[32:]]))


def test_bytes_that_may_stay_keep_their_meaning():
    x, flag = ternary((64, 64), "cpu"), torch.ones(1)
    rowwise = make_quantizer("mxfp8", columnwise_usage=False)
    q, other = rowwise(x), te.MXFP8Quantizer(E5M2, columnwise=False)
    with pytest.raises(ValueError, match="no columnwise data"):
        te.MXFP8Quantizer(E4M3).update_quantized(-x, q, noop_flag=flag)
    with pytest.raises(ValueError, match="cannot change _fp8_dtype"):
        other.update_quantized(-x, q, noop_flag=flag)
    with pytest.raises(ValueError, match="cannot change _fp8_dtype"):
        other.update_quantized(-x[32:], q[32:])
    assert_same_buffers(q, rowwise(x))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda q: q.t_(), "cannot change the shape"),
        (lambda q: q.resize_(4), "cannot change the shape"),
        (lambda q: q.set_(torch.zeros(32, 32)), "share the memory"),
        (lambda q: torch.zeros(1).set_(q), "share the memory"),
        (lambda q: q.t().apply_(abs), "no values in memory"),
        (lambda q: torch.from_dlpack(q.t()), "no values in memory"),
        (lambda q: q.t().numpy().fill(0), "read-only"),
        (lambda q: q.as_strided((2000,), (1,)), "past the end"),
        (lambda q: q[:1].expand(32, 32).add_(1), "single memory location"),
        (lambda q: q[:1].expand(32, 32).copy_(-q), "single memory location"),
        (lambda q: q[0].copy_(torch.zeros(5)), "size"),
    ],
)
def test_a_write_that_cannot_arrive_raises(write, message):
    x = ternary((32, 32), "cpu")
    q = te.MXFP8Quantizer(E4M3)(x)
    with pytest.raises((RuntimeError, ValueError), match=message):
        write(q)
    assert_holds(q, x)


def test_writes_that_a_schema_does_not_declare(one_rank):
    x, quantizer = ternary((32, 32), "cpu"), te.MXFP8Quantizer(E4M3)
    q = quantizer(-x)
    torch.distributed.all_gather(list(q[None]), x)
    assert_holds(q, x)
    mean, variance = quantizer(torch.zeros(32)), quantizer(torch.ones(32))
    torch.nn.functional.batch_norm(torch.full((4, 32), 6.0), mean, variance, None, None, True, 0.5)
    assert mean.eq(3).all() and variance.eq(0.5).all()


def test_a_view_as_another_dtype_is_written(native):
    x = ternary((32, 32), native)
    q = te.MXFP8Quantizer(E4M3)(x)
    q.view(torch.int32).bitwise_and_(2**31 - 1)
    assert_holds(q, x.abs())


def test_blockscale_reads_and_writes_them(native):
    x = ternary((64, 64), native)
    q = te.MXFP8Quantizer(E4M3)(x)
    assert_same_bytes(bs.quantize(q.t(), "mxfp4"), bs.quantize(x.t(), "mxfp4"))
    bs.dequantize(bs.quantize(-x[:5], "mxfp8"), out=q[:5])
    assert_holds(q, torch.cat([-x[:5], x[5:]]))


def test_shared_memory_takes_the_buffers():
    x = ternary((32, 32), "cpu")
    q = te.NVFP4Quantizer()(x)
    assert not q.is_shared() and q.share_memory_().is_shared()
    assert q.quantize_(-x)._rowwise_data.is_shared()
    assert_holds(q, -x)


def test_gradients_go_through_views_and_writes(native):
    x, quantizer = ternary((64, 64), native).requires_grad_(), te.MXFP8Quantizer(E4M3)
    gradients = []
    for y in quantizer(x), x.clone():
        y[3].zero_()
        gradients += torch.autograd.grad((y[32:].t() @ y[:32]).sum(), x)
    assert torch.equal(*gradients)
    q = quantizer(x.detach())
    product = (q * x).sum()
    q[32:].quantize_(x[:32])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_optimizer_of_torch_moves_a_quantized_parameter(native):
    x = ternary((32, 32), native)
    for foreach in False, True:
        parameter = torch.nn.Parameter(te.MXFP8Quantizer(E4M3)(x))
        parameter.grad = 2 * x
        torch.optim.SGD([parameter], lr=1.0, foreach=foreach).step()
        assert_holds(parameter.detach(), -x)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8"])
def test_copies_of_views_share_one_new_storage(native, format, duplicate):
    x = ternary((64, 64), native)
    q = QUANTIZERS[format]()(x)
    whole, half, column = duplicate([q, q[32:], q[:, 3]])
    assert type(half) is type(q) and half.device == q.device
    expected = x.clone()
    half.neg_(), column.zero_(), expected[32:].neg_(), expected[:, 3].zero_()
    assert_holds(whole, expected)
    assert_holds(q, x)


@pytest.mark.parametrize("usage", USAGES)
@pytest.mark.parametrize("format", QUANTIZERS)
def test_rank_zero(native, format, usage):
    x, quantizer = scalar(3.0, native), make_quantizer(format, **USAGES[usage])
    empty = quantizer.make_empty((), device=native)
    for q in quantizer(x), empty.quantize_(x), *te.multi_tensor_quantize([x], [quantizer]):
        assert q.shape == () and f"{q:.3f}" == "3.000"
        assert_holds(q, x)
        q.view(1).neg_()
        assert_holds(reloaded(q), -x)


def test_the_fused_optimizers_refuse_a_view():
    view = torch.nn.Parameter(te.MXFP8Quantizer(E4M3)(torch.ones(32, 32)).view(-1))
    view.grad = torch.ones(view.shape)
    with pytest.raises(NotImplementedError, match="quantized parameters"):
        te.FusedSGD([view], 0.1)
    with pytest.raises(NotImplementedError, match="part of a quantized tensor"):
        te.FusedAdam([view], master_weights=True).step()


def test_a_receive_is_refused(one_rank):
    q = te.MXFP8Quantizer(E4M3)(torch.ones(32, 32))
    with pytest.raises(NotImplementedError, match="cannot receive"):
        torch.distributed.group.WORLD.recv([q], 0, 0)
