"""Stochastic rounding: one seed gives the same bytes everywhere, and the mean is the input."""

import math

import pytest
import torch

import blockscale as bs
from blockscale.testing import assert_same_bytes, reference_dequantize
from tests.support.cases import kernels_only
from tests.support.helpers import (
    RAGGED,
    WHOLE_TILES,
    as_bytes,
    check_cast,
    check_round_trip,
    every_value,
    scalar,
)

#: A format for each element type, and its dtype.
ELEMENTS = {
    "mxfp8": torch.bfloat16,
    "mxfp8_e5m2": torch.float32,
    "mxfp6": torch.float32,
    "mxfp6_e3m2": torch.float16,
    "mxfp4": torch.bfloat16,
}
#: Both words of the key count, and so does the sign bit.
SEED = -0x123456789ABCDEF0
every_element = pytest.mark.parametrize("format", ELEMENTS)


def grid_of(format):
    element = bs.get_format(format).element
    return torch.tensor([element.magnitude(code) for code in range(element.max_code + 1)])


def rounded(x, format, device, seed=SEED):
    """With the largest element at the start of each block, so that every scale is 1."""
    x = x.to(ELEMENTS[format])
    x[:, ::32] = grid_of(format)[-1]
    (q,) = check_cast("rowwise", x.to(device), format, seed=scalar(seed, device))
    return x.float(), reference_dequantize(q.to("cpu"), torch.float32)


@kernels_only
@every_element
def test_unbiased(device, format):
    """Each column holds one value. By Hoeffding's inequality the mean of its n draws strays by
    more than t gaps with probability 2 exp(-2 n t^2), which is 1e-9 here. So does that of all."""
    grid = grid_of(format)
    below = torch.arange(256) * (len(grid) - 1) // 256  # from zero to the last gap
    signs = 1 - 2 * torch.randint(2, (256,))
    low, gap = grid[below], grid.diff()[below]
    fraction = torch.randint(1, 8, (256,)) / 16  # nearest would always round down
    x, y = rounded((signs * (low + fraction * gap)).repeat(256, 1), format, device)
    free = torch.arange(256) % 32 > 0
    assert ((y * signs == low) | (y * signs == low + gap))[:, free].all()
    errors = ((y - x) * signs / gap)[:, free].double()

    def bound(draws):
        return math.sqrt(math.log(2 / 1e-9) / (2 * draws))

    assert errors.mean(0).abs().max() < bound(len(errors))
    assert errors.mean().abs() < bound(errors.numel())


@kernels_only
@every_element
def test_exact_values_are_left_alone(device, format):
    grid = torch.cat([grid_of(format), -grid_of(format)])
    x, y = rounded(grid[torch.randint(len(grid), WHOLE_TILES)], format, device)
    assert_same_bytes(y, x)


@kernels_only
@every_element
def test_every_value(device, format):
    dtype = ELEMENTS[format]
    x = every_value(torch.float16).to(dtype) * (1.0001 if dtype == torch.float32 else 1)
    x = torch.cat([x[::2], x[torch.randperm(2**16)[::2]]]).view(256, 256)
    check_cast("rowwise", x.to(device), format, seed=scalar(2**40 + 1, device))


@pytest.mark.parametrize(
    ("format", "call", "shape", "transposed"),
    [
        ("mxfp4", "rowwise", RAGGED, False),
        ("mxfp8", "columnwise", (64, 100), False),
        ("mxfp8_32x32", "both", RAGGED, False),
        ("mxfp6", "rowwise", RAGGED, True),
        ("nvfp4", "both_transposed", WHOLE_TILES, False),
        ("nvfp4", "both_transposed", RAGGED, False),
        ("nvfp4_16x16", "both", WHOLE_TILES, True),
        ("fp8", "both_transposed", (36, 44), True),
        ("fp8_row", "rowwise", RAGGED, False),
        ("fp8_1x128", "columnwise", WHOLE_TILES, False),
    ],
    ids=str,
)
def test_same_bytes_from_one_seed(shape_device, format, call, shape, transposed):
    """In a row that is no multiple of 8, a counter's elements straddle rows and tiles."""
    x = torch.randn(shape).bfloat16().to(shape_device)
    check_cast(call, x.T if transposed else x, format, seed=scalar(SEED, shape_device))


@pytest.mark.parametrize(("format", "transposed"), [("nvfp4", False), ("fp8_e5m2", True)])
def test_round_trip(shape_device, format, transposed):
    x = torch.randn(RAGGED).bfloat16().to(shape_device)
    check_round_trip(x.T if transposed else x, format, seed=scalar(SEED, shape_device))


def test_the_two_results_draw_other_bits(native):
    x = torch.randn(RAGGED).bfloat16().to(native)
    row, column = bs.quantize_both(x, "mxfp8_32x32", layout="linear", rounding="stochastic")
    assert (as_bytes(row.data) != as_bytes(column.data)).float().mean() > 0.2


def test_calls_differ_and_repeat_under_a_seed(native):
    x = torch.randn(WHOLE_TILES).bfloat16().to(native)

    def two_calls(**options):
        casts = [bs.quantize(x, "mxfp4", rounding="stochastic", **options) for _ in range(2)]
        return torch.stack([as_bytes(q.data) for q in casts])

    torch.manual_seed(1)
    first = two_calls()
    assert (first[0] != first[1]).float().mean() > 0.3
    torch.manual_seed(1)
    assert torch.equal(two_calls(), first)

    torch.manual_seed(2)
    assert torch.equal(two_calls(generator=torch.Generator(native).manual_seed(1)), first)
    given = two_calls(seed=scalar(1, native))
    assert torch.equal(given[0], given[1])
    after = two_calls()
    torch.manual_seed(2)
    assert torch.equal(two_calls(), after)  # neither option drew from the default generator
