"""Shapes, views and buffers of the formats beyond MXFP8: zero-pad, cast, crop, and nothing else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale.jobs.casts import LONGEST_BLOCK
from blockscale.testing import TestTensor, assert_same_bytes
from tests.support.cases import kernels_only
from tests.support.helpers import (
    CALLS,
    DIRECTIONS,
    RAGGED,
    TURNS,
    WHOLE_TILES,
    as_bytes,
    cast,
    check_cast,
    check_decode,
    check_results,
    check_round_trip,
    guarded_results,
    sample,
    untouched,
)

SHAPES = [(1, 1), (3, 48), (17, 712), (2, 3, 64), (64,), (129, 2880), (33, 6), (48, 160)]
VIEWS = {
    "narrow": lambda x: x[:, :32],
    "every other": lambda x: x[:, ::2],
    "transposed with steps": lambda x: x[::3, ::2].t(),
    "expanded rows": lambda x: x[:1].expand(70, -1),
    "channels last": lambda x: x.view(2, 8, 8, -1).contiguous(memory_format=torch.channels_last),
    "negated": lambda x: x._neg_view(),
}
every_format = pytest.mark.parametrize("format", TURNS)


@pytest.fixture
def device(shape_device):
    return shape_device


def in_turn(choices, format, shift=0):
    return list(choices)[(list(TURNS).index(format) + shift) % len(choices)]


def other_layout(format):
    linear = TURNS[format].layout == "linear"
    return "swizzled" if linear and bs.get_format(format).has_byte_scales else "linear"


def sample_of(format, shape, device):
    """Narrow enough in range for small elements and one scale to tell all places apart."""
    steps = [2.0 ** torch.randint(-2, 3, size) for size in ((*shape[:-1], 1), shape[-1:])]
    return (torch.randn(shape) * steps[0] * steps[1]).to(TURNS[format].dtype).to(device)


@kernels_only
@pytest.mark.parametrize("call", ["rowwise", "both_transposed", "in turn"])
@every_format
def test_ragged_cast_into_odd_offsets(device, format, call):
    layout = TURNS[format].layout
    if call == "in turn":
        call, layout = in_turn(["columnwise", "both", "columnwise"], format), other_layout(format)
    check_cast(call, sample_of(format, RAGGED, device), format, layout, offset=1)


@kernels_only
@pytest.mark.parametrize("call", ["rowwise", "both_transposed"])
@every_format
def test_cast_of_whole_tiles(device, format, call):
    x = sample_of(format, WHOLE_TILES, device)
    check_results(
        cast(call, x, format, TURNS[format].layout), call, x, format, TURNS[format].layout
    )


@pytest.mark.interpreted
@every_format
def test_cast_of_a_transposed_view(device, format):
    _, layout, direction = TURNS[format]
    shape = in_turn([WHOLE_TILES, RAGGED, RAGGED], format)
    check_cast(direction, sample_of(format, shape, device).T, format, layout)


@kernels_only
@every_format
def test_shapes_that_broke_others(device, format):
    """On a GPU each is a class of its own, so there they take turns."""
    large = in_turn(SHAPES, format)
    small = [shape for shape in SHAPES if device == "cpu" and torch.Size(shape).numel() < 2**12]
    for number, shape in enumerate(dict.fromkeys([large, *small])):
        x = sample_of(format, shape, device)
        for q in check_cast(in_turn(CALLS, format, number), x, format, TURNS[format].layout):
            if shape in small:
                check_decode(q)


@pytest.mark.slow
@every_format
@given(
    shape=st.sampled_from(SHAPES) | st.tuples(st.integers(1, 300), st.integers(1, 600)),
    transposed=st.booleans(),
    call=st.sampled_from(CALLS),
    swaps_layout=st.booleans(),
)
def test_any_matrix_on_the_cpu(format, shape, transposed, call, swaps_layout):
    """Its kernels do not depend on the shape, so more shapes cost no more compilations."""
    x = sample_of(format, shape, "cpu")
    layout = other_layout(format) if swaps_layout else TURNS[format].layout
    for q in check_cast(call, x.transpose(0, -1) if transposed else x, format, layout, offset=1):
        check_decode(q)


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 0), (2, 0, 5), (0,)], ids=str)
@every_format
def test_empty_tensor(native, format, shape):
    x = torch.empty(shape, dtype=TURNS[format].dtype, device=native)
    for call in CALLS:
        for q in check_cast(call, x, format, TURNS[format].layout):
            assert bs.dequantize(q).shape == q.shape
            assert q.tensor_scale is None or q.tensor_scale.item() == 0
            assert q.format.has_byte_scales or (q.scales == 1).all()
    assert bs.fake_quantize(x, format).shape == shape


@pytest.mark.parametrize(
    ("view", "format"),
    list(zip(VIEWS, ["fp8", "nvfp4", "mxfp6", "fp8_row", "mxfp4", "fp8_1x128"], strict=True)),
)
def test_cast_of_view(device, view, format):
    x = VIEWS[view](sample_of(format, WHOLE_TILES, device))
    check_cast("both", x, format)


@kernels_only
@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8_1x128"])
def test_misaligned_input_or_output_right_after_an_aligned_call(device, format):
    flat, layout = (
        sample_of(format, (WHOLE_TILES[0] * WHOLE_TILES[1] + 1,), device),
        TURNS[format].layout,
    )
    check_cast("rowwise", flat[:-1].view(WHOLE_TILES), format, layout)
    check_cast("rowwise", flat[1:].view(WHOLE_TILES), format, layout)
    check_cast("rowwise", flat[:-1].view(WHOLE_TILES), format, layout, offset=3)


@kernels_only
@pytest.mark.parametrize("direction", DIRECTIONS)
@every_format
def test_ragged_decode_between_odd_offsets(device, format, direction):
    dtype, layout, own = TURNS[format]
    options = {"layout": layout if direction == own else other_layout(format), "dtype": dtype}
    source = TestTensor(RAGGED, format, direction=direction, device=device, offset=1, **options)
    check_decode(source.fill_random().quantized, offset=1)


@pytest.mark.parametrize("format", ["mxfp8_32x32", "mxfp4", "nvfp4", "fp8_row", "fp8_1x128"])
def test_ragged_round_trip_in_the_other_direction(device, format):
    (direction,) = set(DIRECTIONS) - {TURNS[format].direction}
    x = sample_of(format, RAGGED, device)
    check_round_trip(x.T if format in ("mxfp4", "fp8_row") else x, format, direction)


@kernels_only
@pytest.mark.parametrize("columns", [4104, LONGEST_BLOCK, LONGEST_BLOCK + 8])
def test_long_rows_as_blocks(device, columns):
    """The largest value of each row is at its start, in its middle or at its very end."""
    x = sample((3, columns))
    x[[0, 1, 2], [0, columns // 2, -1]] = torch.tensor([3000.0, -5000.0, 7000.0]).bfloat16()
    (q,) = check_cast("rowwise", x.to(device), "fp8_row")
    if columns >= LONGEST_BLOCK:
        check_decode(q)
        check_round_trip(x.to(device), "fp8_row")


@kernels_only
def test_long_columns_as_blocks(device):
    x = sample((515, 149))
    x[-1, ::2], x[0, 1::4] = 3000.0, -5000.0
    check_cast("columnwise", x.to(device), "fp8_row", offset=1)


@pytest.mark.parametrize("format", ["mxfp6_e3m2", "nvfp4"])
def test_swizzle_padding_is_written_on_every_call(device, format):
    """Also under an amax that makes the scale of a block of zeros NaN."""
    x = sample_of(format, RAGGED, device)
    options = {"amax": torch.tensor(torch.inf, device=device)} if format == "nvfp4" else {}
    (q,) = check_cast("rowwise", x, format, "swizzled", offset=1, **options)
    as_bytes(q.scales).fill_(0xFF)
    cast("rowwise", x, format, "swizzled", out=[q], **options)
    check_results([q], "rowwise", x, format, "swizzled", **options)
    assert as_bytes(q.scales).count_nonzero() == bs.unswizzle(q).scales.numel()


@pytest.mark.parametrize("format", ["mxfp4", "fp8_row", "fp8_1x128", "fp8_128x128"])
def test_linear_scales_in_a_slice_of_a_padded_buffer(device, format):
    """fp32 scales may have any strides, so theirs is a transposed slice with steps."""
    x = sample_of(format, RAGGED, device)
    (plain,) = check_cast("rowwise", x, format, offset=1)
    (rows, columns), byte = plain.scales.shape, plain.format.has_byte_scales
    padded = torch.full((301, 301), 0xFF if byte else -1.0, device=device)
    padded = padded.to(torch.uint8) if byte else padded
    scales = (padded if byte else padded[::2, ::2].T)[:rows, :columns]
    before = padded.clone()
    out = bs.QuantizedTensor.from_buffers(plain.data, scales, format, shape=RAGGED, dtype=x.dtype)

    check_results([bs.quantize(x, format, out=out)], "rowwise", x, format)
    assert (padded != before).sum() == scales.numel()
    check_decode(out, offset=1)


@pytest.mark.parametrize(
    ("format", "call", "dtype"),
    [
        ("mxfp6", "rowwise", torch.int32),
        ("nvfp4", "both_transposed", torch.float32),
        ("fp8", "rowwise", torch.int32),
        ("fp8_row", "both", torch.float32),
    ],
)
def test_skip(device, format, call, dtype):
    x, layout = sample_of(format, RAGGED, device), TURNS[format].layout
    guards = guarded_results(call, x, format, layout)
    outs, skip = [guard.quantized for guard in guards], torch.ones(1, dtype=dtype, device=device)
    assert untouched(cast(call, x, format, layout, out=outs, skip=skip))
    cast(call, x, format, layout, out=outs, skip=skip.zero_())
    check_results(guards, call, x, format, layout)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_both_directions_may_share_the_tensors_scale(device, format):
    x, layout = sample_of(format, RAGGED, device), other_layout(format)
    out = TestTensor(RAGGED, format, direction="both", layout=layout, device=device, offset=1)
    bs.quantize_both(x, format, layout=layout, out=out.quantized)
    check_results(out.quantized, "both", x, format, layout)
    out.check_guards()


@kernels_only
def test_small_view_with_a_huge_row_stride(device):
    """The last row lies past 2^31 elements. The pages between the rows are never touched."""
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    x = memory.as_strided((3, 64), (2**30, 1))
    x.copy_(sample((3, 64)))[2, 63] = 5000
    check_cast("rowwise", x, "nvfp4")
    check_cast("rowwise", x, "fp8_row")
    assert_same_bytes(bs.amax(x), x[2, 63].float())


@kernels_only
@pytest.mark.parametrize("shape", [(130, 141), (136, 144)], ids=str)
def test_round_trip_of_large_squares_in_a_transposed_view(device, shape):
    check_round_trip(sample(shape, device=device).T, "fp8_128x128")
