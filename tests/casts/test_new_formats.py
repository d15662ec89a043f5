"""A format is one definition: no backend needs a line for it."""

import pytest
import torch

import blockscale as bs
from blockscale import formats
from blockscale.testing import assert_same_bytes, reference_dequantize
from tests.support.helpers import MXFP8_FORMATS, RAGGED, TURNS, check_cast, sample

DEFINITIONS = {
    "mxfp4_1x16": (formats.E2M1, (1, 16), torch.float8_e8m0fnu, "up", False),
    "fp8_e5m2_row": (formats.E5M2, (1, formats.WHOLE), torch.float32, "exact", False),
}


def test_the_tests_of_formats_take_every_format():
    assert {*MXFP8_FORMATS, *TURNS} == set(formats.FORMATS), "add the new format to TURNS"


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_definition_is_enough(shape_device, monkeypatch, name):
    monkeypatch.setitem(formats._NAMES, DEFINITIONS[name], name)
    format = bs.Format(*DEFINITIONS[name])
    monkeypatch.setitem(formats.VARIANTS, name, format)
    x = sample(RAGGED, device=shape_device)
    check_cast("both", x, format)
    q = bs.quantize(x, format)
    assert_same_bytes(bs.dequantize(q), reference_dequantize(q))
    assert (bs.dequantize(q) - x).norm() < 0.3 * x.norm()
