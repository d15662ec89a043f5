"""Bytes that Transformer Engine gives, and hand-picked blocks at the edges of the rules."""

import struct

import pytest
import torch
from safetensors.torch import load_file

import blockscale as bs
from blockscale.reference import codec
from blockscale.testing import assert_same_bytes
from tests.support.helpers import DATA, DIRECTIONS, LAYOUTS, MXFP8_FORMATS, as_bytes, scalar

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
    assert len(GOLDEN) == len(CASES) * (1 + len(MXFP8_FORMATS) * len(DIRECTIONS) * 3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", MXFP8_FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_golden_bytes(device, case, format, layout):
    x = GOLDEN[f"{case}.input"].to(device)
    for direction, both in zip(DIRECTIONS, bs.quantize_both(x, format, layout=layout), strict=True):
        expected = golden(case, format, direction, layout)
        assert_same_bytes(bs.quantize(x, format, direction=direction, layout=layout), expected)
        assert_same_bytes(both, expected)


FROM_REFERENCES = load_file(DATA / "transformer_engine_references.safetensors")
REFERENCE_CASTS = sorted(
    {
        (case, format, view == "hadamard")
        for case, format, view, _ in (k.split(".") for k in FROM_REFERENCES if k.count(".") == 3)
    }
)


@pytest.mark.parametrize(("case", "format", "hadamard"), REFERENCE_CASTS)
def test_golden_bytes_under_tensor_and_fp32_scales(device, case, format, hadamard):
    x = FROM_REFERENCES[f"{case}.input"].to(device)
    layout = "swizzled" if case.startswith("nv-bfloat16") else "linear"
    results = bs.quantize_both(x, format, layout=layout, transposed=True, hadamard=hadamard)
    views = dict(zip(["rowwise", "hadamard" if hadamard else "transposed"], results, strict=True))
    stored = [key.split(".") for key in FROM_REFERENCES if key.startswith(f"{case}.{format}.")]
    compared = [key for key in stored if (key[2] == "hadamard") == hadamard]
    assert compared
    for key in compared:
        q, expected = views[key[2]], FROM_REFERENCES[".".join(key)]
        relayout = bs.swizzle if key[3] == "swizzled" else bs.unswizzle
        actual = q.data if key[3] == "data" else relayout(q).scales
        assert_same_bytes(actual.view(expected.dtype), expected)
    if case.startswith("nv"):
        assert_same_bytes(results[0].tensor_scale, (x.cpu().abs().max().double() / 2688).float())


def test_every_stored_key_of_the_references_is_compared():
    inputs = [key for key in FROM_REFERENCES if key.count(".") != 3]
    assert (len(FROM_REFERENCES), len(inputs), len(REFERENCE_CASTS)) == (53, 3, 11)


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


@pytest.mark.interpreted
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", VECTORS)
def test_vector(device, name, direction):
    format, values, scale, codes = VECTORS[name]
    block = torch.tensor([*values, *[0.0] * (32 - len(values))], dtype=torch.float32, device=device)
    x = block[None, :] if direction == "rowwise" else block[:, None]
    q = bs.quantize(x, format, direction=direction)
    assert bytes(as_bytes(q.scales).flatten().tolist()) == bytes.fromhex(scale)
    assert bytes(as_bytes(q.data).flatten().tolist()) == bytes.fromhex(codes).ljust(32, b"\0")


TIES = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
#: Format, the amax that is given, values, scale and packed codes. An fp32 scale is its bits.
FURTHER_VECTORS = {
    "nibble order and ties": ("mxfp4", None, [6, 0.25, 0.75, 2.5, 5, -0.1], "7F", "07 42 86"),
    "3.5 ties to 4": ("mxfp4", None, [7, 1], "80", "16"),
    "all seven ties": ("mxfp4", None, [6, *TIES], "7F", "07 22 44 66"),
    "the even index is low": ("mxfp4", None, [0.5, 6], "7F", "71"),
    "NaN takes an FP4 block": ("mxfp4", None, [6, NAN, -1], "FF", ""),
    "Inf in FP4": ("mxfp4", None, [-INF, 1], "FE", "0F"),
    "E2M3 ties": ("mxfp6", None, [7.5, 0.0625, 0.1875, -1], "7F", "1F 20 A0"),  # 1F 00 02 28
    "E3M2 ties": ("mxfp6_e3m2", None, [28, 0.03125, 0.09375, -1], "7F", "1F 20 B0"),  # 1F 00 02 2C
    "NaN outranks Inf in FP6": ("mxfp6", None, [INF, NAN, -1], "FF", ""),
    "unit tensor scale": ("nvfp4", 2688.0, [6, *TIES], "38", "07 22 44 66"),
    "largest scale": ("nvfp4", 2688.0, [2688, -1344, 224, -100], "7E", "D7 81"),
    "scale ties down and element clips": ("nvfp4", 2688.0, [6.375, 1], "38", "27"),
    "subnormal scale": ("nvfp4", 2688.0, [3 * 2**-8, 2**-9], "01", "27"),
    "scale underflows": ("nvfp4", 2688.0, [2**-8, -(2**-20)], "00", "F7"),
    "negative zero": ("nvfp4", 2688.0, [6, -0.0], "38", "87"),
    "NaN takes the block": ("nvfp4", 2688.0, [6, NAN], "7F", ""),
    "zero tensor": ("nvfp4", 0.0, [0, 0], "00", ""),
    "ordinary": ("nvfp4", 1.0, [1, 0.5, -0.25, 0.1], "7E", "57 1B"),
    "grouping of the multiplier": ("nvfp4", 3.0, [1, 0.5625], "71", "57"),
    "amax of Inf": ("nvfp4", INF, [INF, 448], "7F", ""),
    "Inf takes the block": ("nvfp4", None, [INF, 448], "7F", ""),
    "encoding scale capped": ("nvfp4", 2.0**-120, [2**-120, 2**-122], "63", "37"),
    "grouping of the scale": ("nvfp4", 3.0, [0.28125], "63", "07"),
    "four wins": ("nvfp4_4over6", 2688.0, [6, 4.5, 3, 1.5], "3C", "56 24"),
    "six wins a draw": ("nvfp4_4over6", 2688.0, [6, 3], "38", "57"),
    "exact scale": ("fp8", None, [3, 1, -0.1], "3BDB6DB7", "7E 71 D7"),
    "power of two": ("fp8:pow2", None, [3, 1, -0.1], "3C000000", "7C 70 D5"),
    "power of two in a square": ("fp8_128x128", None, [3, 1, -0.1], "3C000000", "7C 70 D5"),
    "scale of zeros": ("fp8", None, [0], "3F800000", "00"),
    "scale capped": ("fp8:pow2", None, [2**-126], "00400000", "40"),
    "scale of a square capped": ("fp8_128x128", None, [2**-126], "00400000", "40"),
    "Inf becomes NaN": ("fp8", None, [INF, 1], "3B124925", "7F 7E"),
    "rounded once and saturated": ("fp8", 448.0, [1.0625001, 1.97, 465], "3F800000", "39 40 7E"),
}


@pytest.mark.parametrize("name", FURTHER_VECTORS)
def test_further_vector(device, in_interpreter, name):
    """The block starts the first row of a matrix of zeros, and then the first column."""
    format, amax, values, scale, codes = FURTHER_VECTORS[name]
    side_length = 32 if in_interpreter else 128
    x = torch.zeros(side_length, side_length)
    x[0, : len(values)] = torch.tensor(values, dtype=torch.float32)
    amax = None if amax is None else scalar(amax, device)
    for side, source in enumerate([x, x.T.contiguous()]):
        q = bs.quantize_both(source.to(device), format, layout="linear", amax=amax)[side].to("cpu")
        element = q.format.element
        stored = q.scales[0, 0].view(torch.uint8 if q.format.has_byte_scales else torch.int32)
        assert stored.item() == int(scale, 16)
        line = codec.unpack(as_bytes(q.data), element, side_length).movedim(side, 0)[:1]
        packed = codec.pack(line, element)[0].tolist()
        assert bytes(packed) == bytes.fromhex(codes).ljust(len(packed), b"\0")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("floor", [127, 127, 127, 127, 127, 254]),
        ("even", [127, 127, 127, 127, 128, 254]),
        ("up", [127, 127, 127, 128, 128, 254]),
    ],
)
def test_scale_rule(device, rule, expected):
    x = torch.zeros(128, 128, dtype=torch.float16)
    x[:6, 0] = torch.tensor([256, 257, 448, 449, 496, INF])
    q, _ = bs.quantize_both(x.to(device), f"mxfp8:{rule}", layout="linear")
    assert as_bytes(q.scales)[:6, 0].tolist() == expected
