"""The arithmetic of the formats beyond MXFP8. Shapes of whole tiles share a GPU's compilations."""

import pytest
import torch

import blockscale as bs
from blockscale.reference import codec
from blockscale.testing import reference_dequantize
from tests.support.cases import kernels_only
from tests.support.helpers import (
    DIRECTIONS,
    TURNS,
    WHOLE_TILES,
    as_bytes,
    check_cast,
    check_decode,
    check_round_trip,
    every_value,
    sample,
    scalar,
)

pytestmark = kernels_only

#: A format with another scale rule, and the dtype that it is tried on.
RULES = {
    "mxfp8:floor": torch.float16,
    "mxfp8:even": torch.float16,
    "mxfp6:even": torch.float32,
    "mxfp6_e3m2:floor": torch.float32,
    "mxfp4:floor": torch.bfloat16,
    "mxfp4:even": torch.bfloat16,
    "fp8:pow2": torch.float32,
    "fp8_row:pow2": torch.float16,
    "fp8_1x128:exact": torch.float32,
}
DTYPE_OF = {format: turn.dtype for format, turn in TURNS.items()} | RULES
every_format = pytest.mark.parametrize("format", TURNS)
every_rule = pytest.mark.parametrize("format", DTYPE_OF)


def patterns(dtype):
    """Each 16-bit pattern in order (of fp32, each upper half), some shuffled, and a sample."""
    values = every_value(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    if dtype == torch.float32:
        values.view(torch.int32)[::3] |= torch.randint(2**16, (21846,), dtype=torch.int32)
    shuffled = values[torch.randperm(2**16)[: 2**14]]
    return torch.cat([values, shuffled, sample((2**14,), dtype)]).view(-1, 256)


@every_rule
def test_every_value_among_near_and_far_ones(device, format):
    check_cast("both", patterns(DTYPE_OF[format]).to(device), format)


@every_rule
def test_values_near_their_blocks_largest(device, in_interpreter, format):
    """These reach every code, and in every binade of the dtype down to its subnormals."""
    dtype = DTYPE_OF[format]
    info, shape = torch.finfo(dtype), (64, 64) if in_interpreter else (128, 128)
    for magnitude in (info.tiny / 8, 1, info.max / 8):
        check_cast("both", (torch.randn(shape) * magnitude).to(dtype).to(device), format)


@every_format
def test_round_trip(device, format):
    dtype, _, direction = TURNS[format]
    for x in (patterns(dtype)[::3].contiguous(), torch.randn(WHOLE_TILES).to(dtype)):
        check_round_trip(x.to(device), format, direction)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4"])
def test_fp32_around_every_scale_threshold_and_tie(device, format):
    element = bs.get_format(format).element

    def with_neighbours(values):
        bits = values.float().view(torch.int32)[:, None] + torch.arange(-2, 3)
        return bits.int().view(torch.float32).flatten()

    grid = torch.tensor([element.magnitude(code) for code in range(element.max_code + 1)])
    ties = torch.cat([grid, with_neighbours((grid[:-1] + grid[1:]) / 2)])
    powers = 2.0 ** torch.arange(-130, 127 - element.max_exponent, dtype=torch.float64)
    thresholds = with_neighbours(element.max * powers)
    blocks = torch.zeros(2048, 32)
    blocks[: len(ties), :3] = torch.stack([ties, -ties, torch.full_like(ties, element.max)], dim=1)
    blocks[-len(thresholds) :, 0] = thresholds
    check_cast("both", blocks.view(256, 256).to(device), format)


@pytest.mark.parametrize("format", ["nvfp4", "nvfp4_16x16", "nvfp4_4over6", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize("amax", [0.0, 2.0**-140, 2.0**-118, 0.37, 3e38])
def test_values_under_a_given_amax(device, amax, format):
    """A quarter of the values lie around it, on both sides."""
    dtype = TURNS[format].dtype
    x = torch.cat([patterns(dtype)[torch.randperm(384)[:96]], torch.randn(32, 256) * amax / 2])
    check_cast("both", x.to(dtype).to(device), format, amax=scalar(amax, device))


@every_format
def test_every_code_under_every_scale(device, format):
    (dtype, _, direction), described = TURNS[format], bs.get_format(format)
    element = described.element
    codes = (torch.arange(256) % 2**element.bits).to(torch.uint8)
    codes = codes.repeat(256 if described.has_byte_scales else 128, 1)
    shape = bs.empty(codes.shape, format, device="cpu").scales.shape
    if described.has_byte_scales:
        steps = 1 + described.block_length * torch.arange(shape[1]) // 2**element.bits
        byte = (torch.arange(256)[:, None] + steps).to(torch.uint8)
        tensor_scales = [0.0123, 2.0**-130, 1e36] if described.has_tensor_scale else [None]
        choices = [(byte, value and scalar(value)) for value in tensor_scales]
    else:
        magnitudes = [0.0123, 2.0**-135, 1e37, torch.nan]
        choices = [((1 + torch.rand(shape)) * magnitude, None) for magnitude in magnitudes]
    data = codec.pack(codes if direction == "rowwise" else codes.T.contiguous(), element)
    for scales, tensor_scale in choices:
        scales = scales if direction == "rowwise" else scales.T.contiguous()
        q = bs.QuantizedTensor.from_buffers(
            data, scales, format, direction=direction, tensor_scale=tensor_scale
        )
        check_decode(q.to(device), dtype)


def decoded(x, format):
    """By the kernels in the format's own direction, and by the reference in the other."""
    results = check_cast("both", x, format)
    own = TURNS[format].direction if format in TURNS else None
    return [
        bs.dequantize(q).cpu() if direction == own else reference_dequantize(q.to("cpu"))
        for direction, q in zip(DIRECTIONS, results, strict=True)
    ]


@every_rule
def test_nan_and_inf_never_decode_to_finite_numbers(device, in_interpreter, format):
    x = torch.ones((32, 160) if in_interpreter else WHOLE_TILES, dtype=DTYPE_OF[format])
    x[3, 5], x[10, 37], x[20, 70] = torch.nan, torch.inf, -torch.inf
    x[29, 98:100] = torch.tensor([torch.inf, -torch.nan])
    for y in decoded(x.to(device), format):
        assert not y[~x.isfinite()].isfinite().any()
        torch.testing.assert_close(y[:, 128:], x[:, 128:])  # other blocks are unharmed


@every_rule
def test_zeros_decode_to_zeros(device, in_interpreter, format):
    x = torch.zeros((16, 64) if in_interpreter else (128, 128), dtype=DTYPE_OF[format])
    x[1::3, ::5] = -0.0
    for y in decoded(x.to(device), format):
        assert torch.equal(as_bytes(y), as_bytes(x))
