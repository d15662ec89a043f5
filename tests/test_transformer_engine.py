"""Bytes that Transformer Engine gives, and hand-picked blocks at the edges of the rules."""

import struct

import pytest
import torch
from helpers import DATA, DIRECTIONS, FORMATS, LAYOUTS, as_bytes
from safetensors.torch import load_file

import blockscale as bs
from blockscale.testing import assert_same_bytes

GOLDEN = load_file(DATA / "transformer_engine.safetensors")
CASES = sorted(key.removesuffix(".input") for key in GOLDEN if key.endswith(".input"))


def golden(case, format, direction, layout):
    prefix = f"{case}.{format}.{direction}"
    data, scales = (
        GOLDEN[f"{prefix}.data"],
        GOLDEN[f"{prefix}.{layout.replace('linear', 'scales')}"],
    )
    return bs.QuantizedTensor.from_buffers(data, scales, format, direction=direction, layout=layout)


def test_every_stored_key_is_compared():
    assert len(CASES) == 9
    assert len(GOLDEN) == len(CASES) * (1 + len(FORMATS) * len(DIRECTIONS) * 3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_golden_bytes(device, case, format, layout):
    x = GOLDEN[f"{case}.input"].to(device)
    for direction, both in zip(DIRECTIONS, bs.quantize_both(x, format, layout=layout), strict=True):
        expected = golden(case, format, direction, layout)
        assert_same_bytes(bs.quantize(x, format, direction=direction, layout=layout), expected)
        assert_same_bytes(both, expected)


def bits(pattern):
    return struct.unpack("<f", struct.pack("<I", pattern))[0]


INF, NAN, FMAX = float("inf"), float("nan"), bits(0x7F7FFFFF)
VECTORS = {
    "zero block": ("mxfp8", [0.0, -0.0], "00", "00 80"),
    "1 maps to 256": ("mxfp8", [1, -1, 0.5], "77", "78 F8 70"),
    "exact fit and ties": ("mxfp8", [448, 17, 19], "7F", "7E 58 5A"),
    "one ulp above 448": ("mxfp8", [bits(0x43E00001), 1], "80", "76 30"),
    "subnormal codes": (
        "mxfp8",
        [448, 2**-9, 2**-10, 3 * 2**-10, -(2**-11)],
        "7F",
        "7E 01 00 02 80",
    ),
    "subnormal inputs": ("mxfp8", [2**-120, 2**-127, 2**-133], "00", "70 38 08"),
    "last amax with scale 0": ("mxfp8", [bits(0x04600001)], "00", "7E"),
    "first amax with scale 1": ("mxfp8", [bits(0x04600002)], "01", "76"),
    "largest fp32": ("mxfp8", [FMAX, 1], "F7", "78 00"),
    "subnormal multiplier": ("mxfp8", [INF, -INF, 1, -1, 2.0**127], "FE", "7E FE 00 80 38"),
    "NaN skipped": ("mxfp8", [NAN, 1, -2], "78", "7F 70 F8"),
    "NaN among zeros": ("mxfp8", [NAN], "00", "7F"),
    "1 maps to 32768": ("mxfp8_e5m2", [1, -1], "70", "78 F8"),
    "ties and subnormals": ("mxfp8_e5m2", [57344, 9, 11, 2**-16, 2**-17], "7F", "7B 48 4A 01 00"),
    "Inf saturates": ("mxfp8_e5m2", [INF, NAN, -1], "FE", "7B 7F 80"),
    "only NaN": ("mxfp8", [NAN, -NAN] * 16, "00", "7F" * 32),
    "rounded once": ("mxfp8", [448, 1.0625001, 1.97], "7F", "7E 39 40"),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", VECTORS)
def test_vector(device, name, direction):
    format, values, scale, codes = VECTORS[name]
    block = torch.tensor([*values, *[0.0] * (32 - len(values))], dtype=torch.float32, device=device)
    x = block[None, :] if direction == "rowwise" else block[:, None]
    q = bs.quantize(x, format, direction=direction)
    assert bytes(as_bytes(q.scales).flatten().tolist()) == bytes.fromhex(scale)
    assert bytes(as_bytes(q.data).flatten().tolist()) == bytes.fromhex(codes).ljust(32, b"\0")
