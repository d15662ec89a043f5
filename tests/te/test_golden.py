"""Transformer Engine's stored bytes, in its buffers and padded shapes."""

import pytest
import torch
from safetensors.torch import load_file

import blockscale.te as te
from blockscale.te.buffers import COLUMNWISE, ROWWISE
from blockscale.testing import assert_same_bytes
from tests.support.helpers import DATA, as_bytes
from tests.support.te import E4M3, QUANTIZERS, RHT

GOLDEN = load_file(DATA / "transformer_engine.safetensors")
REFERENCES = load_file(DATA / "transformer_engine_references.safetensors")


def padded(scales, rows, columns):
    return torch.nn.functional.pad(scales, (0, -scales.shape[1] % columns, 0, -len(scales) % rows))


@pytest.mark.parametrize("swizzled", [False, True])
def test_golden_mxfp8(native, swizzled):
    quantizer = te.MXFP8Quantizer(E4M3)
    quantizer.optimize_for_gemm = swizzled
    for case in [key.removesuffix(".input") for key in GOLDEN if key.endswith(".input")]:
        q = quantizer(GOLDEN[f"{case}.input"].to(native))
        assert q._with_gemm_swizzled_scales == swizzled
        for direction, multiples in ("rowwise", (128, 4)), ("columnwise", (4, 128)):
            key = f"{case}.mxfp8.{direction}"
            scales = padded(as_bytes(GOLDEN[f"{key}.scales"]), *multiples)
            if swizzled:
                scales = as_bytes(GOLDEN[f"{key}.swizzled"]).view(scales.shape)
            assert_same_bytes(getattr(q, f"_{direction}_data"), as_bytes(GOLDEN[f"{key}.data"]))
            assert_same_bytes(getattr(q, f"_{direction}_scale_inv"), scales)
            assert quantizer.get_scale_shape(q.shape, direction == "columnwise") == scales.shape


def test_golden_nvfp4_and_fp8(native):
    compared = set()
    for case, format, view, part in (key.split(".") for key in REFERENCES if key.count(".") == 3):
        if part != "data" or format not in QUANTIZERS:
            continue
        x, quantizer = REFERENCES[f"{case}.input"].to(native), QUANTIZERS[format]()
        vars(quantizer).update(RHT if view == "hadamard" else {})
        q, key = quantizer(x), f"{case}.{format}.{view}"
        names = q._NAMES[ROWWISE if view == "rowwise" else COLUMNWISE]
        data, scales = (getattr(q, name) for name in (names.data, names.scales))
        expected = REFERENCES[f"{key}.scales"]
        if format.startswith("nvfp4"):
            expected = padded(as_bytes(expected), 128, 4)
            assert_same_bytes(q._amax_rowwise, x.abs().max().float().view(1))
        elif format == "fp8":
            expected = expected.view(1)
        else:
            expected = padded(expected.T if format == "fp8_1x128" else expected, 1, 4)
        assert_same_bytes(data, as_bytes(REFERENCES[f"{key}.data"]))
        assert_same_bytes(scales, expected)
        compared.add((format, view))
    assert {("nvfp4", "hadamard"), ("fp8_1x128", "transposed"), ("fp8", "rowwise")} <= compared
