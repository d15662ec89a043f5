"""The reference against ml_dtypes and against the layout's published offsets."""

import ml_dtypes
import numpy as np
import pytest
import torch

from blockscale import reference
from blockscale.formats import E4M3, E5M2
from blockscale.reference import codec

ELEMENTS = [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2)]


@pytest.mark.parametrize(("element", "oracle"), ELEMENTS)
def test_every_code_decodes_as_in_ml_dtypes(element, oracle):
    codes = np.arange(256, dtype=np.uint8)
    values = codec.decode(torch.from_numpy(codes), element).numpy()
    np.testing.assert_array_equal(values, codes.view(oracle).astype(np.float32))
    assert element.max == ml_dtypes.finfo(oracle).max


@pytest.mark.parametrize(("element", "oracle"), ELEMENTS)
def test_every_tie_and_its_neighbours_round_as_in_ml_dtypes(element, oracle):
    grid = np.arange(element.max_code + 1, dtype=np.uint8).view(oracle).astype(np.float32)
    ties = (grid[:-1] + grid[1:]) / 2
    values = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values])
    codes = codec.encode(torch.from_numpy(values), element).numpy()
    np.testing.assert_array_equal(codes, values.astype(oracle).view(np.uint8))


def test_values_past_the_largest_saturate():
    values = torch.tensor([465, 1e30, torch.inf, -torch.inf])
    assert codec.encode(values, E4M3).tolist() == [0x7E, 0x7E, 0x7E, 0xFE]
    assert codec.encode(values[1:], E5M2).tolist() == [0x7B, 0x7B, 0xFB]


def test_every_scale_decodes_as_in_ml_dtypes():
    scales = np.arange(256, dtype=np.uint8)
    expected = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    np.testing.assert_array_equal(codec.decode_scale(torch.from_numpy(scales)).numpy(), expected)


def test_swizzle_offsets():
    scales = torch.arange(1, 651).view(130, 5)
    flat = reference.swizzle(scales, axis=1)
    offsets = {(0, 0): 0, (0, 3): 3, (32, 0): 4, (1, 0): 16, (33, 2): 22, (127, 3): 511}
    offsets |= {(0, 4): 512, (128, 0): 1024, (129, 4): 1552}
    assert all(flat[offset] == scales[place] for place, offset in offsets.items())
    assert (len(flat), flat.count_nonzero()) == (2048, 650)
    assert torch.equal(reference.swizzle(scales.T, axis=0), flat)
    assert torch.equal(reference.unswizzle(flat, (130, 5), axis=1), scales)
