"""The Hadamard transform, fused into casts and undone by decodes."""

import pytest
import torch

from blockscale.reference import hadamard
from blockscale.testing import assert_same_bytes, reference_dequantize, reference_quantize
from tests.support.cases import kernels_only
from tests.support.helpers import (
    DIRECTIONS,
    WHOLE_TILES,
    check_cast,
    check_decode,
    check_round_trip,
    every_value,
    sample,
    scalar,
)

SIGNS = [1 if sign == "+" else -1 for sign in "+++-+------+-+--"]
MATRIX = torch.tensor(
    [[SIGNS[i] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]
)


def test_the_transform_is_the_signed_orthonormal_matrix():
    """Sums of small integers are exact in any order."""
    x = torch.randint(-500, 500, (8, 48)).float()
    y = (x.view(8, 3, 16) @ MATRIX).view(8, 48)
    assert_same_bytes(hadamard.forward(x, torch.float32), y + 0.0)
    assert_same_bytes(hadamard.forward(x, torch.float16), y + 0.0)
    assert_same_bytes(hadamard.forward(x, torch.bfloat16), y.bfloat16().float() + 0.0)
    assert_same_bytes(hadamard.inverse(y), x)


@kernels_only
@pytest.mark.parametrize(
    ("format", "call", "dtype"),
    [
        ("nvfp4", "both_transposed", torch.bfloat16),
        ("mxfp8", "rowwise", torch.float32),
        ("fp8_1x128", "columnwise", torch.float16),
    ],
    ids=str,
)
def test_values(device, format, call, dtype):
    """Inexact sums show the order of the butterflies. Others overflow, are NaN or are -0.0."""
    special = every_value(torch.float16 if dtype == torch.float16 else torch.bfloat16)[::2]
    x = torch.cat([sample((96, 256), dtype), torch.zeros(32, 256, dtype=dtype)])
    x[96:112] = -0.0
    for source in (x, special.view(WHOLE_TILES).to(dtype)):
        q = check_cast(call, source.to(device), format, hadamard=True)[-1]
        assert q.hadamard
        check_decode(q)


@kernels_only
@pytest.mark.parametrize(
    ("format", "call", "shape", "transposed"),
    [
        ("mxfp4", "rowwise", (131, 144), False),
        ("mxfp6", "both", (144, 149), False),
        ("nvfp4_16x16", "rowwise", (144, 149), True),
        ("fp8", "both", (3, 48, 37), False),
        ("fp8_row", "rowwise", (131, 144), False),
        ("fp8_row", "both_transposed", (144, 149), False),
        ("fp8_128x128", "columnwise", (131, 144), True),
    ],
    ids=str,
)
def test_ragged_shapes(shape_device, format, call, shape, transposed):
    x = torch.randn(shape).bfloat16().to(shape_device)
    results = check_cast(call, x.T if transposed else x, format, offset=1, hadamard=True)
    assert [q.hadamard for q in results] == [False, True][-len(results) :]
    if format in ("mxfp4", "mxfp6"):
        check_decode(results[-1], offset=1)


@pytest.mark.interpreted
@pytest.mark.parametrize(("format", "direction"), [("mxfp4", "rowwise"), ("nvfp4", "columnwise")])
def test_round_trip_undoes_it(shape_device, format, direction):
    x = torch.randn(48, 80).bfloat16().to(shape_device)
    y = check_round_trip(x, format, direction, hadamard=True)
    assert (y - x).float().norm() < 0.15 * x.float().norm()


def test_with_stochastic_rounding_and_given_maxima(device):
    """The cast of a gradient in NVFP4 training."""
    x = torch.randn(WHOLE_TILES).bfloat16().to(device)
    options = {"amax": (scalar(4.5, device), scalar(3.25, device)), "seed": scalar(7, device)}
    check_cast("both_transposed", x, "nvfp4", "swizzled", hadamard=True, **options)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4:floor", "nvfp4", "fp8", "fp8_1x128"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_nan_and_inf_stay_so(direction, format):
    x = torch.ones(96, 96)
    x[3, 5], x[40, 37], x[70, 70] = torch.nan, torch.inf, -torch.inf
    q = reference_quantize(x, format, direction=direction, hadamard=True)
    assert not reference_dequantize(q)[~x.isfinite()].isfinite().any()


def test_it_cancels_in_a_product():
    def as_stored(x):
        q = reference_quantize(x, "mxfp8", hadamard=True)
        return q.data.float() * q.scales.float().repeat_interleave(32, dim=1)

    a, b = torch.randn(2, 16, 64)
    assert (as_stored(a) - a).norm() > a.norm()
    assert (as_stored(a) @ as_stored(b).T - a @ b.T).norm() < 0.06 * (a @ b.T).norm()
