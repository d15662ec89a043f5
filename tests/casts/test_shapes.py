"""Any shape, stride and alignment gives the bytes of zero-pad, cast, crop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale.testing import Buffer, TestTensor, assert_same_bytes, reference_dequantize
from tests.support.cases import crossed, kernels_only
from tests.support.helpers import (
    CALLS,
    DIRECTIONS,
    DTYPES,
    LAYOUTS,
    MXFP8_FORMATS,
    as_bytes,
    cast,
    check_cast,
    check_results,
    check_round_trip,
    guarded,
    sample,
)

RAGGED = [(1, 1), (3, 48), (2, 3, 64), (129, 2880), (17, 712), (64,), (130, 33)]
SHAPES = [*RAGGED, (128, 256), (256, 128), (96, 160), (0, 32), (4, 0)]
VIEWS = {
    "narrow": lambda x: x[:, :32],
    "offset": lambda x: x[1:, 3:],
    "transposed": lambda x: x.t(),
    "every other": lambda x: x[:, ::2],
    "transposed with steps": lambda x: x[::3, ::2].t(),
    "expanded rows": lambda x: x[:1].expand(70, -1),
    "expanded columns": lambda x: x[:, :1].expand(-1, 70),
    "channels last": lambda x: x.view(2, 8, 8, -1).contiguous(memory_format=torch.channels_last),
    "batch of transposes": lambda x: x.view(2, 64, -1).mT,
    "transposed batch": lambda x: x.view(128, 2, -1).permute(1, 2, 0),
    "sliced batch": lambda x: x.view(4, 32, -1)[:, :5],
    "negated": lambda x: x._neg_view(),
}


@kernels_only
@crossed(shape=SHAPES, layout=LAYOUTS, call=CALLS)
def test_cast_of_shape(shape_device, shape, call, layout):
    check_cast(call, sample(shape, device=shape_device), layout=layout)


@crossed(shape=SHAPES, direction=DIRECTIONS, layout=reversed(LAYOUTS))
def test_decode_of_shape(shape_device, shape, direction, layout):
    source = TestTensor(shape, "mxfp8", direction=direction, layout=layout, device=shape_device)
    q = source.fill_random().quantized
    memory = Buffer(2 * q.shape.numel(), shape_device)
    out = memory.device_view(torch.bfloat16, shape)
    assert bs.dequantize(q, out=out) is out
    assert_same_bytes(out, reference_dequantize(q.to("cpu")))
    memory.check_guards()


@crossed(shape=SHAPES, direction=DIRECTIONS)
def test_round_trip_of_shape(shape_device, shape, direction):
    check_round_trip(sample(shape, device=shape_device), direction=direction)


@kernels_only
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_short_and_very_wide(shape_device, in_interpreter, direction):
    columns = 2100 if in_interpreter and direction == "columnwise" else 8300
    x = sample((2, columns), device=shape_device)
    check_cast(direction, x)
    check_round_trip(x, direction=direction)
    q = bs.quantize(x, "mxfp8", direction=direction)
    assert_same_bytes(bs.dequantize(q), reference_dequantize(q))


@crossed(view=VIEWS, call=CALLS)
def test_cast_of_view(shape_device, view, call):
    x = VIEWS[view](sample((128, 256), device=shape_device))
    check_cast(call, x, layout="swizzled")
    check_results(cast(call, x), call, x)


@crossed(view=VIEWS, direction=DIRECTIONS)
def test_round_trip_of_view(shape_device, view, direction):
    check_round_trip(VIEWS[view](sample((128, 256), device=shape_device)), direction=direction)


@kernels_only
@crossed(shape=[(128, 256), (4, 32)], call=CALLS)
def test_misaligned_input_or_output_right_after_an_aligned_call(shape_device, shape, call):
    size = shape[0] * shape[1]
    flat = sample((size + 1,), device=shape_device)
    check_cast(call, flat[:size].view(shape))
    check_cast(call, flat[1:].view(shape))
    check_cast(call, flat[:size].view(shape), offset=1)


@kernels_only
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_misaligned_decode_right_after_an_aligned_one(shape_device, direction):
    for codes_offset, out_offset in [(0, 0), (1, 0), (0, 2)]:
        source = TestTensor(
            (32, 512), "mxfp8", direction=direction, device=shape_device, offset=codes_offset
        )
        q = source.fill_random().quantized
        memory = Buffer(2 * 32 * 512, shape_device, offset=out_offset)
        out = bs.dequantize(q, out=memory.device_view(torch.bfloat16, q.shape))
        assert_same_bytes(out, reference_dequantize(q.to("cpu")))
        memory.check_guards()


def test_swizzle_padding_is_written_on_every_call(shape_device):
    x = torch.ones(1, 32, device=shape_device)
    out = guarded(x, layout="swizzled").quantized
    for _ in range(2):
        as_bytes(out.scales).fill_(0xFF)
        bs.quantize(x, "mxfp8", layout="swizzled", out=out)
        assert as_bytes(out.scales).tolist() == [0x77] + [0] * 511


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_linear_scales_in_a_slice_of_a_padded_buffer(shape_device, direction, transposed):
    x = sample((96, 70), device=shape_device)
    x = x.T.contiguous().T if transposed else x
    plain = bs.quantize(x, "mxfp8", direction=direction)
    padded = torch.full((128, 131), 0xFF, dtype=torch.uint8, device=shape_device)
    scales = padded[: plain.scales.shape[0], : plain.scales.shape[1]]
    data = torch.empty_like(as_bytes(plain.data))
    out = bs.QuantizedTensor.from_buffers(data, scales, "mxfp8", direction=direction)

    bs.quantize(x, "mxfp8", direction=direction, out=out)
    check_results([out], direction, x)
    assert (padded != 0xFF).sum() == scales.numel()
    assert_same_bytes(bs.dequantize(out), bs.dequantize(plain))


@kernels_only
def test_small_view_with_a_huge_row_stride(shape_device):
    """The last row lies past 2^31 elements. The pages between the rows are never touched."""
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=shape_device)
    x = memory.as_strided((3, 64), (2**30, 1))
    x.copy_(sample((3, 64)))
    check_cast("both", x)
    check_cast("rowwise", x.T)


@kernels_only
@given(
    shape=st.tuples(st.integers(1, 200), st.integers(1, 300)),
    steps=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    transposed=st.booleans(),
    call=st.sampled_from(CALLS),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(DTYPES),
    format=st.sampled_from(MXFP8_FORMATS),
    offset=st.sampled_from([0, 0, 3]),
)
def test_any_matrix(device, shape, steps, transposed, call, layout, dtype, format, offset):
    x = sample(shape, dtype, device)[:: steps[0], :: steps[1]]
    check_cast(call, x.T if transposed else x, format, layout, offset)
