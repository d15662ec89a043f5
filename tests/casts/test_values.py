"""The arithmetic of each backend, on all the values that can be enumerated."""

import pytest
import torch

import blockscale as bs
from blockscale.testing import assert_same_bytes, reference_dequantize
from tests.support.cases import kernels_only
from tests.support.helpers import (
    DIRECTIONS,
    DTYPES,
    MXFP8_FORMATS,
    as_bytes,
    check_cast,
    check_round_trip,
    every_value,
)

every_16_bit_dtype = pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
every_format = pytest.mark.parametrize("format", MXFP8_FORMATS)


@kernels_only
@every_format
@every_16_bit_dtype
def test_every_value_among_near_and_far_ones(device, dtype, format):
    """Rowwise blocks hold neighbours, columnwise ones span many binades, and shuffled ones all."""
    values = every_value(dtype)
    x = torch.cat([values, values[torch.randperm(2**16)]]).view(-1, 256).to(device)
    check_cast("both", x, format)
    check_round_trip(x, format)


@kernels_only
@every_format
@every_16_bit_dtype
def test_every_magnitude_as_the_amax(device, in_interpreter, dtype, format):
    amax = every_value(dtype)[2**15 :].to(device)
    if in_interpreter:  # each quarter of a binade, where scales change, and its two neighbours
        amax = amax.view(-1, int(0.25 / torch.finfo(dtype).eps))[:, [0, 1, -1]].flatten()
    check_cast("rowwise", amax.view(-1, 1), format)
    check_cast("columnwise", amax.view(1, -1), format)


@kernels_only
@every_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_at_every_distance_below_the_amax(device, in_interpreter, dtype, format):
    """Each block has one small value, so the CPU's shortcut meets its limit from both sides."""
    info, blocks = torch.finfo(dtype), 512 if in_interpreter else 4096
    lowest, highest = torch.tensor([info.tiny * info.eps, info.max], dtype=torch.float64).log2()
    amax = 2 ** torch.empty(blocks, 1, dtype=torch.float64).uniform_(lowest, highest)
    x = amax * torch.empty(blocks, 32).uniform_(0.5, 1) * (2 * torch.randint(2, (blocks, 32)) - 1)
    x[:, 7] *= 2 ** torch.empty(blocks).uniform_(-36, 0)
    x[::3, 9] = -0.0
    x = x.to(dtype).to(device)
    check_cast("rowwise", x, format)
    check_cast("columnwise", x[amax[:, 0].argsort().to(device)].T.contiguous(), format)


@kernels_only
@every_format
def test_fp32_around_every_scale_threshold_and_tie(device, format):
    element = bs.get_format(format).element

    def with_neighbours(values):
        return (
            (values.float().view(torch.int32)[:, None] + torch.arange(-2, 3))
            .int()
            .view(torch.float32)
        )

    thresholds = element.max * 2.0 ** torch.arange(-130, 112, dtype=torch.float64)
    check_cast("rowwise", with_neighbours(thresholds).view(-1, 1).to(device), format)

    grid = torch.tensor([element.magnitude(code) for code in range(element.max_code + 1)])
    ties = with_neighbours((grid[:-1] + grid[1:]) / 2)
    x = torch.cat([ties, -ties, torch.full((len(ties), 1), element.max)], dim=1)
    check_cast("rowwise", torch.cat([x, x * 2.0**-100, x * 2.0**100]).to(device), format)


@kernels_only
@every_format
def test_random_fp32_patterns(device, format):
    x = torch.randint(-(2**31), 2**31, (128, 256)).int().view(torch.float32).to(device)
    check_cast("both", x, format)
    check_round_trip(x, format, "columnwise")


@kernels_only
@every_format
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code_under_every_scale(device, dtype, direction, format):
    byte = torch.arange(256).to(torch.uint8)
    codes, scales = byte.repeat(256, 1), byte[:, None].repeat(1, 8)
    if direction == "columnwise":
        codes, scales = codes.T.contiguous(), scales.T.contiguous()
    q = bs.QuantizedTensor.from_buffers(codes, scales, format, direction=direction)
    assert_same_bytes(bs.dequantize(q.to(device), dtype), reference_dequantize(q, dtype))


@pytest.mark.interpreted
def test_one_under_the_extreme_scales(device):
    codes = torch.ones(3, 32).to(torch.float8_e4m3fn)
    scales = torch.tensor([[0], [254], [255]], dtype=torch.uint8)
    q = bs.QuantizedTensor.from_buffers(codes, scales, "mxfp8").to(device)
    small, large, nan = bs.dequantize(q, torch.float32)[:, 0].cpu()
    assert (small.item(), large.item()) == (2.0**-127, 2.0**127)
    assert nan.view(torch.int32) == 0x7FFFFFFF


@pytest.mark.interpreted
@every_format
@pytest.mark.parametrize("value", [0.0, 2.0**-120])
def test_zeros_and_tiny_blocks_are_exact(device, value, format):
    x = torch.full((2, 64), value, device=device)
    q = bs.quantize(x, format)
    assert not as_bytes(q.scales).any()
    assert_same_bytes(bs.dequantize(q), x)


def test_decode_multiplies_before_it_rounds_to_fp16(device):
    q = bs.quantize(torch.full((1, 32), 1e-5, device=device), "mxfp8")
    assert bs.dequantize(q, torch.float16)[0, 0].item() == pytest.approx(1e-5, rel=2**-4)


@every_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_and_inf_never_decode_to_finite_numbers(device, dtype, format):
    x = torch.ones(3, 32, dtype=dtype, device=device)
    x[:, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    y = bs.dequantize(bs.quantize(x, format))
    torch.testing.assert_close(y[:, 5], x[:, 5], equal_nan=True)
    assert (y[0, 6:] == 1).all()
