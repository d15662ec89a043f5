"""The casts' paths for GPUs that are not at hand.

The interpreter runs Hopper's and Blackwell's with their own PTX. A Hopper runs Blackwell's, with
models for the instructions that it lacks.
"""

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale.formats import E2M1, E2M3, E3M2
from blockscale.ops.planning import backends
from blockscale.testing import use_backend
from tests.conftest import INTERPRETS
from tests.support import blackwell, ptx_machine
from tests.support.helpers import (
    RAGGED,
    check_cast,
    check_decode,
    check_round_trip,
    every_value,
    sample,
    scalar,
)

pytest.importorskip("triton")

ELEMENTS = {E2M1: "float4_e2m1fn", E2M3: "float6_e2m3fn", E3M2: "float6_e3m2fn"}
PACKED = ("nvfp4", "mxfp4", "mxfp6", "mxfp6_e3m2")
INTERPRETED = [pytest.param(arch, id=f"interpreter-sm{arch}") for arch in (90, 100)]
ON_HOPPER = [pytest.param(100, id="models", marks=pytest.mark.cuda)]


@pytest.fixture(params=INTERPRETED if INTERPRETS else ON_HOPPER)
def where(request, monkeypatch):
    """The device of tensors that take the path."""
    if INTERPRETS:
        ptx_machine.install(monkeypatch, blackwell.with_models)
    elif torch.cuda.get_device_capability() == (9, 0):
        blackwell.install(monkeypatch)
    else:
        pytest.skip("the models are for Hopper")
    monkeypatch.setattr(backends, "_triton_arch", lambda device: request.param)
    with use_backend("triton"):
        yield "cpu" if INTERPRETS else "cuda"


def awkward(dtype, device, shape=(128, 256)):
    """Blocks of ties, of zeros, of the least and the largest values, and with NaN and Inf."""
    x = sample(shape, dtype)
    x[:32] = torch.randint(-48, 49, x[:32].shape) / 8
    x[32:64, :32] = torch.randint(-3, 4, (32, 32)) * torch.finfo(dtype).smallest_normal / 4
    x[32:64, 32:64] *= 0
    x[64:96, :32] = (torch.rand(32, 32) * 2 - 1) * torch.finfo(dtype).max / 2**8
    for number, value in enumerate(("nan", "-nan", "inf", "-inf")):
        x[97 + 9 * number, 3 + 37 * number] = float(value)
    return x.to(device)


def run_model(instruction, constraints, *inputs):
    registers = [np.asarray(each).astype(np.uint64) for each in inputs]
    (output,) = ptx_machine.run(blackwell.with_models(instruction), constraints, registers)
    return output


@pytest.mark.parametrize("element", ELEMENTS, ids=lambda element: element.name)
def test_the_models_of_conversions_agree_with_ml_dtypes(element):
    dtype = getattr(pytest.importorskip("ml_dtypes"), ELEMENTS[element])
    width = 4 if element.bits == 4 else 8
    exact = every_value(torch.bfloat16).float().numpy().view(np.uint32)
    bits = np.concatenate([exact - 1, exact, exact + 1])
    values = bits.view(np.float32)
    with np.errstate(all="ignore"):
        saturated = np.where(np.isnan(values), element.max, values.clip(-element.max, element.max))
    codes = saturated.astype(dtype).view(np.uint8).astype(np.uint16)
    pairs = codes << width | codes[::-1]

    encode = f"cvt.rn.satfinite.{element.name}x2.f32 $0, $1, $2;"
    assert np.array_equal(run_model(encode, "=h,f,f", bits, bits[::-1]), pairs)
    halves = saturated.astype(dtype).astype(np.float16).view(np.uint16).astype(np.uint32)
    decode = f"cvt.rn.f16x2.{element.name}x2 $0, $1;"
    assert np.array_equal(run_model(decode, "=r,h", pairs), halves << 16 | halves[::-1])


def test_the_model_of_e8m0_rounds_up_and_saturates():
    cases = {0.0: 0, 2.0**-149: 0, 2.0**-127: 0, 1.01 * 2.0**-127: 1, 1.0: 127, 1 + 2.0**-23: 128}
    cases |= {2.0**127: 254, 1.5 * 2.0**127: 254, float("inf"): 254, float("nan"): 255}
    bits = np.array([*cases], np.float32).view(np.uint32)
    convert = "cvt.rp.satfinite.ue8m0x2.f32 $0, 0f3F800000, $1;"
    assert run_model(convert, "=h,f", bits).tolist() == [127 << 8 | byte for byte in cases.values()]


@pytest.mark.parametrize("format", PACKED)
@pytest.mark.parametrize("call", ["both", "both_transposed"])
def test_words(where, format, call):
    check_cast(call, awkward(torch.bfloat16, where), format, "swizzled")


def test_fp32_beside_each_tie_and_each_change_of_the_anchor(where):
    centres = torch.tensor([*(eighths / 8 for eighths in range(1, 48)), 0.175, 1.775, 4.975])
    x = (centres.view(torch.int32)[:, None] + torch.arange(-64, 64).int()).view(torch.float32)
    x[:, ::32] = 6  # so that every scale is 1
    check_cast("rowwise", torch.cat([x, -x]).to(where), "mxfp4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("nvfp4_16x16", torch.bfloat16),
        ("nvfp4_4over6", torch.bfloat16),
        ("nvfp4_row:4over6_mse", torch.bfloat16),
        ("nvfp4_16x16:4over6_256_fast", torch.bfloat16),
        ("nvfp4:search", torch.float32),
        ("mxfp4:floor", torch.float16),
        ("mxfp6", torch.float32),
        ("mxfp8", torch.bfloat16),
    ],
)
def test_other_formats_and_dtypes_in_masked_tiles(where, format, dtype):
    check_cast("both_transposed", awkward(dtype, where, (160, 224)), format)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_tiles_of_a_large_rowwise_cast(where, format):
    check_cast("rowwise", awkward(torch.bfloat16, where, (520, 3072)), format, "swizzled")


@pytest.mark.slow
@pytest.mark.parametrize("call", ["rowwise", "columnwise"])
def test_a_transposed_view(where, call):
    check_cast(call, awkward(torch.bfloat16, where).T, "nvfp4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "call", "dtype"),
    [
        ("nvfp4", "both_transposed", torch.bfloat16),
        ("mxfp4", "both", torch.bfloat16),
        ("mxfp4", "rowwise", torch.float32),
        ("mxfp6", "columnwise", torch.float16),
    ],
)
def test_noise_and_the_hadamard_transform(where, format, call, dtype):
    check_cast(call, awkward(dtype, where), format, hadamard=True, seed=scalar(-12345, where))


@pytest.mark.slow
@pytest.mark.parametrize("amax", [0.0, 1e-44, 1.3 * 2.0**-116, 1.7 * 2.0**-115, 0.01, 3e38, "inf"])
@pytest.mark.parametrize("seed", [None, 7])
def test_a_maximum_that_does_not_fit(where, amax, seed):
    options = {} if seed is None else {"seed": scalar(seed, where)}
    x = awkward(torch.float32, where)
    check_cast("rowwise", x, "nvfp4", amax=scalar(float(amax), where), **options)


@pytest.mark.slow
@pytest.mark.parametrize("format", PACKED)
def test_bytes_decodes_and_round_trips(where, format):
    x = awkward(torch.bfloat16, where)
    check_cast("rowwise", awkward(torch.bfloat16, where, RAGGED), format)
    check_decode(bs.quantize(x, format))
    check_round_trip(x, format, "columnwise")
