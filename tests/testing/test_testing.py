"""The test tools must notice the faults that they exist for."""

import math

import pytest
import torch
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.testing import (
    Buffer,
    TestTensor,
    assert_same_bytes,
    reference_dequantize,
    reference_quantize,
    use_backend,
)
from tests.support.helpers import DIRECTIONS, DTYPES, MXFP8_FORMATS, TURNS, as_bytes, sample


def test_buffer_is_poisoned_and_its_sides_are_apart(native):
    buffer = Buffer(16, native)
    assert buffer.device_view(torch.float32).isnan().all()
    buffer.host_view(torch.int32, (2, 2)).copy_(torch.tensor([[1, 2], [3, 4]]))
    assert (buffer.device_view() == Buffer.POISON).all()
    buffer.to_device().device_view(torch.int32).mul_(2)
    assert buffer.host_view(torch.int32).tolist() == [1, 2, 3, 4]
    assert buffer.to_host().host_view(torch.int32, (2, 2), (1, 2)).tolist() == [[2, 6], [4, 8]]
    buffer.check_guards()


@pytest.mark.parametrize("byte", [-1, 16, 527])
def test_guards_notice_a_stray_byte_even_after_an_upload(native, byte):
    buffer = Buffer(16, native)
    view = buffer.device_view()
    view.as_strided((1,), (1,), view.storage_offset() + byte).zero_()
    with pytest.raises(AssertionError, match=f"the nearest is at offset {byte}$"):
        buffer.to_device().check_guards()


def test_views_stay_inside_the_buffer():
    with pytest.raises(ValueError, match="needs 20 bytes, and the buffer has 16"):
        Buffer(16).device_view(torch.float32, (5,))
    with pytest.raises(ValueError, match=r"not whole, aligned elements of torch\.float32"):
        Buffer(16, offset=1).host_view(torch.float32)
    assert Buffer(16, offset=3).device_view().data_ptr() % 16 == 3


def test_accessors_refuse():
    tensor = TestTensor((4, 32), "mxfp8")
    assert tensor.names == ("data", "scales")
    assert tensor.view("scales", torch.float8_e8m0fnu).shape == (4, 1)
    with pytest.raises(ValueError, match="mxfp8 has no buffer 'tensor_scale'; it has data, scales"):
        tensor.scalar("tensor_scale")
    with pytest.raises(TypeError, match=r"data has dtype torch\.float8_e4m3fn"):
        tensor.view("data", torch.float8_e5m2)
    with pytest.raises(TypeError, match="scales is not a single fp32"):
        tensor.scalar("scales")  # four bytes, but not an fp32


@pytest.mark.parametrize("format", MXFP8_FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_fill_is_valid_varied_and_seeded(dtype, format):
    def fill():
        tensor = TestTensor((100, 150), format, layout="swizzled", dtype=dtype)
        return tensor.fill_random(torch.Generator().manual_seed(1))

    q = fill().quantized
    assert bs.dequantize(q).isfinite().all()
    assert len(as_bytes(q.data).unique()) == 2 * (q.format.element.max_code + 1)
    assert len(as_bytes(q.scales).unique()) > 20
    assert as_bytes(q.scales).count_nonzero() <= 100 * 5
    assert_same_bytes(fill(), q)


@pytest.mark.parametrize(
    ("format", "own", "shared"),
    [
        ("mxfp4", ["data", "scales"], []),
        ("nvfp4", ["data", "scales"], ["tensor_scale", "amax"]),
        ("fp8", ["data"], ["scales", "amax", "scale"]),
        ("fp8_1x128", ["data", "scales"], []),
    ],
)
def test_each_buffer_is_there_and_a_shared_one_only_once(format, own, shared):
    assert TestTensor((16, 32), format).names == (*own, *shared)
    for hadamard in (False, True):  # which gives the second result an amax of its own
        both = TestTensor((16, 32), format, direction="both", hadamard=hadamard)
        same = [n for n in own + shared if both.buffer(n) is both.buffer(f"columnwise_{n}")]
        assert same == ([] if hadamard else shared)
        assert [q.hadamard for q in both.quantized] == [False, hadamard]


def test_scalars_are_poisoned_and_then_filled_to_match():
    nvfp4, fp8 = TestTensor((4, 32), "nvfp4"), TestTensor((4, 32), "fp8")
    assert math.isnan(nvfp4.scalar("tensor_scale")) and math.isnan(fp8.scalar("scale"))
    nvfp4.fill_random()
    fp8.fill_random()
    assert nvfp4.scalar("amax") == pytest.approx(2688 * nvfp4.quantized.tensor_scale.item())
    assert fp8.scalar("amax") * fp8.scalar("scale") == pytest.approx(448)


@pytest.mark.parametrize("format", TURNS)
def test_random_fill_of_every_format_is_finite_and_varied(format):
    tensor = TestTensor((144, 149), format, direction="both", dtype=torch.float16).fill_random()
    for q in tensor.quantized:
        values = reference_dequantize(q)
        assert values.isfinite().all() and len(values.unique()) > 100


@pytest.mark.parametrize(
    ("format", "leaf", "place", "message"),
    [
        ("mxfp4", 0, (33, 17), r"block \[33, 1\], elements \[33, 32:39\]\n.*codes 06 06 01 01 06"),
        ("mxfp6", 0, (1, 29), "a row's padding at byte 59"),
        ("nvfp4", 2, (), "tensor_scale is 17.0"),
        ("fp8_128x128", 0, (33, 35), r"block \[0, 0\], elements \[33, 32:39\]"),
        ("fp8_row", 1, (5, 0), r"block \[5, 0\].*\n.*scale 17.0 \(0x41880000\)"),
    ],
)
def test_a_difference_in_any_buffer_is_named(format, leaf, place, message):
    actual, expected = (reference_quantize(torch.ones(40, 39), format) for _ in range(2))
    buffer = pytree.tree_leaves(actual)[leaf]
    buffer[place] = buffer[place] | 0x80 if format == "mxfp6" else 0x11
    with pytest.raises(AssertionError, match=message):
        assert_same_bytes(actual, expected)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_difference_is_named_by_its_block(direction):
    x = torch.ones(40, 40)
    actual, expected = (
        bs.quantize(x, "mxfp8", direction=direction, layout="swizzled") for _ in range(2)
    )
    as_bytes(actual.data)[33, 35] = 0x11
    with pytest.raises(AssertionError) as error:
        assert_same_bytes(actual, expected)
    place, codes = {
        "rowwise": ("[33, 1], elements [33, 32:40]", "78 78 78 11 78 78 78 78"),
        "columnwise": ("[1, 35], elements [32:40, 35]", "78 11 78 78 78 78 78 78"),
    }[direction]
    assert str(error.value).splitlines() == [
        f"1 of 80 blocks differ; the first is block {place}",
        f"  actual:   scale 77, codes {codes}",
        "  expected: scale 77, codes 78 78 78 78 78 78 78 78",
    ]


@pytest.mark.parametrize(
    ("byte", "message"), [(16, "scale 01"), (511, "padding at byte 511 is 01")]
)
def test_scales_and_padding_are_compared(byte, message):
    actual, expected = (
        bs.quantize(torch.ones(2, 32), "mxfp8", layout="swizzled") for _ in range(2)
    )
    as_bytes(actual.scales)[byte] = 1
    with pytest.raises(AssertionError, match=message):
        assert_same_bytes(actual, expected)


def test_descriptions_guards_and_plain_tensors_are_compared():
    x = sample((2, 32))
    with pytest.raises(AssertionError, match="layout is swizzled, expected linear"):
        assert_same_bytes(bs.quantize(x, "mxfp8", layout="swizzled"), bs.quantize(x, "mxfp8"))
    with pytest.raises(AssertionError, match=r"at \[1\], is -0.0 \(0x80000000\), expected 0.0"):
        assert_same_bytes(torch.tensor([torch.nan, -0.0]), torch.tensor([torch.nan, 0.0]))
    with pytest.raises(TypeError, match="two quantized or two plain"):
        assert_same_bytes(x, bs.quantize(x, "mxfp8"))
    tensor = TestTensor((2, 32), "mxfp8")
    tensor.view("scales", torch.uint8).as_strided((3,), (1,)).zero_()
    with pytest.raises(AssertionError, match="scales: 1 bytes outside"):
        assert_same_bytes(tensor, tensor.quantized)


def test_use_backend_switches_warm_calls_and_restores(monkeypatch):
    x = sample((2, 32))
    bs.quantize(x, "mxfp8")
    monkeypatch.setattr("blockscale.reference.backend.quantize", lambda *a, **k: 1 / 0)
    with pytest.raises(ZeroDivisionError), use_backend("reference"):
        bs.quantize(x, "mxfp8")
    assert bs.quantize(x, "mxfp8").shape == x.shape
    with pytest.raises(ValueError, match="unknown backend 'cuda'"), use_backend("cuda"):
        pass
