"""The reference against ml_dtypes, Philox's known answers and the layout's published offsets."""

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale import reference
from blockscale.formats import E2M1, E2M3, E3M2, E4M3, E5M2
from blockscale.reference import codec, philox
from blockscale.testing import use_backend

ELEMENTS = {
    "float8_e4m3fn": E4M3,
    "float8_e5m2": E5M2,
    "float6_e2m3fn": E2M3,
    "float6_e3m2fn": E3M2,
    "float4_e2m1fn": E2M1,
}


@pytest.fixture
def ml_dtypes():
    return pytest.importorskip("ml_dtypes")


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_code_decodes_as_in_ml_dtypes(ml_dtypes, name):
    element, oracle = ELEMENTS[name], getattr(ml_dtypes, name)
    codes = np.arange(2**element.bits, dtype=np.uint8)
    values = codec.decode(torch.from_numpy(codes), element).numpy()
    np.testing.assert_array_equal(values, codes.view(oracle).astype(np.float32))
    np.testing.assert_array_equal(np.signbit(values), codes >= element.sign_bit)
    assert element.max == ml_dtypes.finfo(oracle).max


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_tie_and_its_neighbours_round_as_in_ml_dtypes(ml_dtypes, name):
    element, oracle = ELEMENTS[name], getattr(ml_dtypes, name)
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
    for element in (E2M3, E3M2):
        assert codec.encode(values, element).tolist() == [0x1F, 0x1F, 0x1F, 0x3F]
    assert codec.encode(values, E2M1).tolist() == [0x7, 0x7, 0x7, 0xF]


@pytest.mark.parametrize(
    ("element", "codes", "packed"),
    [(E2M1, [1, 7, 0xA], "71 0A"), (E2M3, [0x01, 0x3F, 0x2A, 0x15, 0x33], "C1 AF 56 33 00 00")],
)
def test_codes_are_packed_from_the_lowest_bit_and_end_in_zeros(element, codes, packed):
    data = codec.pack(torch.tensor([codes], dtype=torch.uint8), element)
    assert bytes(data[0].tolist()) == bytes.fromhex(packed)
    assert codec.unpack(data, element, len(codes)).tolist() == [codes]


def test_every_scale_decodes_as_in_ml_dtypes(ml_dtypes):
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


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    def words(text):
        return [torch.tensor(int(word, 16)) for word in text.split()]

    assert philox.philox(words(counter), words(key)) == words(expected)


def test_an_element_takes_its_field_of_its_counter():
    first = philox.noise(torch.tensor(0), 2, 4, result=0).flatten().tolist()
    assert first == [0xE8D5, 0x6627, 0xC58D, 0xE169, 0xAC4C, 0xBC57, 0xDBD8, 0x9B00]

    noise = philox.noise(torch.tensor(0xA4093822_299F31D0 - 2**64), 5, 7, result=1).flatten()
    words = philox.philox(torch.tensor([3, 0, 1, 0]), torch.tensor([0x299F31D0, 0xA4093822]))
    assert noise[3 * 8 + 5] == words[2] >> 16


@pytest.mark.parametrize("element", ELEMENTS.values(), ids=ELEMENTS)
def test_the_share_of_random_bits_that_round_up_is_the_place_in_the_gap(element):
    """Over all 2^16 fields, so this is the exact mean, among subnormal and normal codes."""
    noise = torch.arange(2**16)
    for code in (0, 1 << element.mantissa_bits, element.max_code - 1):
        low, high = element.magnitude(code), element.magnitude(code + 1)
        for place in (0, 1, 12345, 2**16 - 1):
            values = torch.full((2**16,), -(low + (high - low) * place / 2**16))
            steps = codec.encode(values, element, noise).int() - element.sign_bit - code
            assert torch.equal(steps, (noise >= 2**16 - place).int())


@pytest.mark.parametrize("format", ["nvfp4", "nvfp4_4over6", "fp8", "fp8_row"])
@pytest.mark.parametrize("shape", [(0, 32), (4, 0)], ids=str)
def test_an_empty_cast_builds_no_table(monkeypatch, shape, format):
    """The reference casts empty tensors on a GPU too, where copying a table would wait."""
    monkeypatch.setattr(codec, "_magnitudes", None)
    assert bs.quantize(torch.empty(shape), format).shape == shape


@pytest.mark.parametrize("format", ["mxfp6:even", "nvfp4_4over6", "fp8_128x128"])
def test_torchs_default_dtype_and_device_change_nothing(format):
    x = torch.randn(20, 70)
    with use_backend("reference"):
        expected = bs.fake_quantize(x, format)
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"):
                assert torch.equal(bs.fake_quantize(x, format), expected)
        finally:
            torch.set_default_dtype(torch.float32)
