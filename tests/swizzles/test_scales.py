"""Swizzles of one tensor, against the specification's index formula and other libraries."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import blockscale as bs
from blockscale.testing import assert_same_bytes, reference_quantize
from tests.support.helpers import DATA, DIRECTIONS, as_bytes, guarded, sample
from tests.support.swizzles import Target, by_formula, check_both_ways, random_scales, scales_of

GOLDEN = load_file(DATA / "transformer_engine_scales.safetensors")


@pytest.mark.parametrize("key", [key for key in GOLDEN if key.endswith(".swizzled")])
def test_transformer_engines_bytes(device, key):
    direction = "columnwise" if key.split(".")[-2] == "columnwise" else "rowwise"
    scales, flat = GOLDEN[key.replace(".swizzled", ".scales")].to(device), GOLDEN[key].to(device)
    assert_same_bytes(bs.swizzle_scales(scales, direction), flat)
    assert_same_bytes(bs.unswizzle_scales(flat, scales.shape, direction), scales)


@pytest.mark.interpreted
def test_the_specifications_example(device):
    places = {
        (0, 0): 0, (0, 3): 3, (32, 0): 4, (1, 0): 16, (33, 2): 22, (127, 3): 511, (0, 4): 512,
        (128, 0): 1024, (129, 4): 1552,
    }  # fmt: skip
    scales, expected = torch.zeros(130, 5, dtype=torch.uint8), torch.zeros(2048, dtype=torch.uint8)
    for value, (place, offset) in enumerate(places.items(), 1):
        scales[place] = expected[offset] = value
    assert_same_bytes(bs.swizzle_scales(scales.to(device)), expected)
    assert_same_bytes(bs.swizzle_scales(scales.T.contiguous().to(device), "columnwise"), expected)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 5), (256, 90), (1000, 48)])
@pytest.mark.slow
def test_equals_torchao(device, shape):
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    scales = random_scales(shape)
    assert_same_bytes(bs.swizzle_scales(scales.to(device)), to_blocked(scales).flatten())
    assert_same_bytes(
        bs.swizzle_scales(scales.to(device), "columnwise"), to_blocked(scales.T).flatten()
    )


@given(
    outer=st.integers(0, 300) | st.sampled_from([128, 256, 272]),
    inner=st.integers(0, 40) | st.sampled_from([4, 16, 36]),
    direction=st.sampled_from(DIRECTIONS),
    offset=st.sampled_from([0, 0, 1, 4]),
    padding=st.sampled_from([0, 0, 1, 4, 16]),
    transposed=st.booleans(),
)
def test_any_shape_stride_and_alignment(
    device, outer, inner, direction, offset, padding, transposed
):
    shape = (outer, inner) if direction == "rowwise" else (inner, outer)
    strides = (1, shape[0] + padding) if transposed else (shape[1] + padding, 1)
    check_both_ways(shape, direction, device, strides, offset)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_views_of_any_kind(device, direction):
    base = random_scales((260, 24), device)
    for scales in (base[::2, ::3], base[:1].expand(130, 24), base[:, :1].expand(260, 8), base[3:]):
        assert_same_bytes(bs.swizzle_scales(scales, direction), by_formula(scales, direction))
    flat = by_formula(base, direction).to(device)
    for source in (
        flat.view(-1, 128),
        flat.repeat_interleave(2)[::2],
        flat.view(4, -1).T.contiguous().T,
    ):
        assert_same_bytes(bs.unswizzle_scales(source, base.shape, direction), base)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_an_unaligned_call_after_an_aligned_one(device, direction):
    for offset in (0, 1, 0, 8):
        check_both_ways(scales_of((256, 512), direction), direction, device, offset=offset)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.float8_e8m0fnu, torch.float8_e4m3fn], ids=str
)
@pytest.mark.interpreted
def test_the_dtype_is_kept_and_out_may_be_bytes(device, dtype):
    scales = random_scales((130, 8), device).view(dtype)
    flat = bs.swizzle_scales(scales)
    assert_same_bytes(flat, by_formula(scales, "rowwise").view(dtype))
    assert_same_bytes(bs.unswizzle_scales(flat, [130, 8]), scales)
    for out in (torch.empty_like(flat), torch.empty_like(as_bytes(flat))):
        version = out._version
        assert bs.swizzle_scales(scales, out=out) is out
        assert out._version > version
        assert_same_bytes(as_bytes(out), as_bytes(flat))


def test_padding_is_zeroed_on_every_call_and_never_read(device):
    padded = random_scales((128, 4), device)
    for _ in range(2):
        out = Target((512,), device)
        bs.swizzle_scales(padded[:1, :1], out=out.tensor)
        assert out.tensor.tolist() == [int(padded[0, 0])] + [0] * 511


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", [(256, 512), (17, 712), (2, 3, 64), (64,), (0, 32), (4, 0)])
def test_cast_then_swizzle_is_the_swizzled_cast(device, shape, direction):
    x = sample(shape, device=device)
    linear, swizzled = (
        bs.quantize(x, "mxfp8", direction=direction, layout=layout)
        for layout in ("linear", "swizzled")
    )
    for convert, source, expected in (
        (bs.swizzle, linear, swizzled),
        (bs.unswizzle, swizzled, linear),
    ):
        result = convert(source)
        assert_same_bytes(result, expected)
        assert result.data.data_ptr() == source.data.data_ptr()
        assert result.dtype == x.dtype
        for given_q in (source, expected):
            out = guarded(x, "mxfp8", direction, expected.layout)
            assert convert(given_q, out=out.quantized) is out.quantized
            assert_same_bytes(out, expected)
        assert_same_bytes(convert(expected), expected)
    assert_same_bytes(linear, reference_quantize(x, "mxfp8", direction=direction))


def test_out_that_shares_the_codes_gets_only_scales(device):
    q = bs.quantize(sample((130, 96), device=device), "mxfp8")
    earlier = bs.swizzle(q)
    wrapped = bs.QuantizedTensor.from_buffers(
        q.data, earlier.scales.clone(), "mxfp8", layout="swizzled"
    )
    x = sample((130, 96), device=device)
    bs.quantize(x, "mxfp8", out=q)
    version = q.data._version
    for out in (earlier, wrapped):
        assert_same_bytes(bs.swizzle(q, out=out), reference_quantize(x, "mxfp8", layout="swizzled"))
    assert q.data._version == version
