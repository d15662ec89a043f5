"""A bad swizzle gets an error that names the cause, and nothing is written."""

import pytest
import torch

import blockscale as bs
from blockscale.testing import Buffer, reference_quantize
from tests.support.helpers import guarded, sample
from tests.support.swizzles import Target, random_scales

SCALES = torch.ones(130, 8, dtype=torch.uint8)
FLAT = torch.ones(2048, dtype=torch.uint8)
SIZES = torch.tensor([100, 30])


def untouched(*targets):
    return all((target.buffer.device_view() == Buffer.POISON).all() for target in targets)


@pytest.mark.parametrize(
    ("scales", "options", "error", "message"),
    [
        (SCALES.float(), {}, TypeError, "scales must have a one-byte dtype.* got torch.float32"),
        (SCALES.numpy(), {}, TypeError, "scales must be a torch.Tensor, got ndarray"),
        (SCALES.to_sparse(), {}, TypeError, "scales must be a dense tensor"),
        (FLAT, {}, ValueError, r"scales must be a matrix, got shape \(2048,\)"),
        (SCALES, {"direction": "both"}, ValueError, "direction must be 'rowwise' or"),
        (SCALES[:128], {}, ValueError, r"out must have shape \(1024,\), got \(2048,\)"),
        (SCALES.to("meta"), {}, ValueError, "out must be on device meta, got cpu"),
        (SCALES, {"group_sizes": [100, 30]}, TypeError, "group_sizes must be a torch.Tensor"),
        (SCALES, {"group_sizes": SIZES.float()}, TypeError, "torch.int64, got torch.float32"),
        (SCALES, {"group_sizes": SIZES[None]}, ValueError, "group_sizes must be a vector"),
        (SCALES, {"group_sizes": SIZES.to("meta")}, ValueError, "group_sizes must be on device"),
        (SCALES, {"group_sizes": SIZES}, ValueError, r"out must have shape \(3072,\)"),
        (SCALES[:1].expand(2**31, 8), {"group_sizes": SIZES}, ValueError, "up to 2147483392 rows"),
    ],
)
def test_bad_swizzle(scales, options, error, message):
    out = Target((2048,), "cpu")
    bs.swizzle_scales(SCALES)  # a cached plan must not let a bad call through
    with pytest.raises(error, match=message):
        bs.swizzle_scales(scales, out=out.tensor, **options)
    assert untouched(out)


@pytest.mark.parametrize(
    ("flat", "shape", "error", "message"),
    [
        (FLAT, (130, 9), ValueError, r"shape \(130, 9\) does not fit flat.* 3072 bytes.* has 2048"),
        (FLAT[1:], (130, 8), ValueError, "does not fit flat"),
        (FLAT, (1040,), ValueError, "shape must be that of a matrix"),
        (FLAT, (130, -8), ValueError, "no negative one"),
        (FLAT, None, TypeError, "shape must be a sequence of integers, got None"),
        (FLAT, (130.5, 8), TypeError, "shape must be a sequence of integers"),
        (FLAT.short(), (130, 8), TypeError, "flat must have a one-byte dtype"),
        (FLAT, (129, 8), ValueError, r"out must have shape \(129, 8\), got \(130, 8\)"),
    ],
)
def test_bad_unswizzle(flat, shape, error, message):
    out = Target((130, 8), "cpu")
    with pytest.raises(error, match=message):
        bs.unswizzle_scales(flat, shape, out=out.tensor)
    assert untouched(out)


def test_an_out_of_the_wrong_kind():
    with pytest.raises(TypeError, match=r"out must have dtype torch.uint8, got torch.int8"):
        bs.swizzle_scales(SCALES, out=FLAT.to(torch.int8))
    with pytest.raises(ValueError, match="out must be contiguous"):
        bs.swizzle_scales(SCALES, out=FLAT.repeat(2)[::2])
    with pytest.raises(ValueError, match="the elements of out overlap"):
        bs.unswizzle_scales(FLAT, (130, 8), out=SCALES[:1].clone().expand(130, 8))


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (SCALES.half(), TypeError, r"scales\[2\] must have a one-byte dtype"),
        (None, TypeError, r"scales\[2\] must be a torch.Tensor, got NoneType"),
        (SCALES[0], ValueError, r"scales\[2\] must be a matrix"),
        (SCALES[:5], ValueError, r"out\[2\] must have shape \(1024,\)"),
    ],
)
def test_a_bad_last_item_stops_the_whole_list(native, last, error, message):
    outs = [Target((2048,), native) for _ in range(3)]
    sources = [SCALES.to(native), SCALES.to(native), last if last is None else last.to(native)]
    with pytest.raises(error, match=message):
        bs.swizzle_scales(sources, out=[out.tensor for out in outs])
    assert untouched(*outs)


def test_a_list_on_two_devices(native):
    other = "meta" if native == "cpu" else "cpu"
    first = Target((2048,), native)
    with pytest.raises(ValueError, match=rf"share one device.*scales\[1\] on {other}"):
        bs.swizzle_scales([SCALES.to(native), SCALES.to(other)], out=[first.tensor, FLAT.to(other)])
    assert untouched(first)


def test_arguments_that_do_not_go_with_a_list():
    with pytest.raises(ValueError, match="out must have 2 items, as scales has, got 1"):
        bs.swizzle_scales([SCALES, SCALES], out=[FLAT.clone()])
    with pytest.raises(TypeError, match="out must be a list, as scales is, got Tensor"):
        bs.swizzle_scales([SCALES], out=FLAT.clone())
    with pytest.raises(ValueError, match="cannot go with a list"):
        bs.swizzle_scales([SCALES], group_sizes=SIZES)
    with pytest.raises(TypeError, match=r"shape\[0\] must be a sequence of integers, got 130"):
        bs.unswizzle_scales([FLAT, FLAT], (130, 8))
    with pytest.raises(ValueError, match=r"shape\[1\] \(5, 8\) does not fit flat\[1\]"):
        bs.unswizzle_scales([FLAT, FLAT], [(130, 8), (5, 8)])


def test_overlaps_after_a_good_call(native):
    memory = random_scales((8192,), native)
    before, scales = memory.clone(), memory[:1040].view(130, 8)
    bs.swizzle_scales(scales, out=torch.empty_like(memory[:2048]))
    bs.swizzle_scales([scales, scales], out=list(torch.empty_like(memory[:4096]).split(2048)))
    with pytest.raises(ValueError, match="out overlaps scales"):
        bs.swizzle_scales(scales, out=memory[1039:3087])
    with pytest.raises(ValueError, match=r"out\[1\] overlaps scales\[0\]"):
        bs.swizzle_scales([scales, scales], out=[memory[4096:6144], memory[1024:3072]])
    with pytest.raises(ValueError, match=r"out\[1\] overlaps out\[0\]"):
        bs.swizzle_scales([scales, scales], out=[memory[4096:6144], memory[2049:4097]])
    assert torch.equal(memory, before)


def test_bad_quantized_tensors():
    x = sample((130, 96))
    row, column = (reference_quantize(x, "mxfp8", direction=d) for d in ("rowwise", "columnwise"))
    good, linear = (guarded(x, layout=layout).quantized for layout in ("swizzled", "linear"))
    with pytest.raises(TypeError, match="q must be a QuantizedTensor, got Tensor; swizzle_scales"):
        bs.swizzle(SCALES)
    with pytest.raises(ValueError, match=r"share one direction.* q\[1\] has columnwise"):
        bs.swizzle([row, column])
    with pytest.raises(ValueError, match=r"out\[1\] must have layout swizzled"):
        bs.swizzle([row, row], out=[good, linear])
    assert all((buffer == Buffer.POISON).all() for buffer in (*good._buffers, *linear._buffers))
