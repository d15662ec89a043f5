"""The shortcuts that stand in for exact arithmetic on a GPU, against that arithmetic."""

import pytest
import torch

from blockscale.formats import E2M1, FORMATS, TENSOR_RANGE
from tests.support.helpers import check_cast, scalar

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from blockscale.gpu import ptx
from blockscale.gpu.math import codec, packed, scaling

pytestmark = pytest.mark.cuda


@triton.jit
def divide_kernel(x_ptr, out_ptr, DIVISOR: tl.constexpr):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out_ptr + offsets, ptx.divide(tl.load(x_ptr + offsets), DIVISOR))


def test_division_by_the_tensor_range_is_exact_for_every_finite_magnitude():
    out, divisor = torch.empty(2**23, device="cuda"), scalar(TENSOR_RANGE, "cuda")
    mantissas = torch.arange(2**23, dtype=torch.int32, device="cuda")
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for exponent in range(255):
        x = (mantissas + (exponent << 23)).view(torch.float32)
        divide_kernel[(2**13,)](x, out, TENSOR_RANGE, enable_fp_fusion=False)
        wrong += (out != x / divisor).sum()
    assert wrong == 0


@triton.jit
def every_float(ROWS: tl.constexpr):
    """Between them, the programs have all 2^32."""
    number = tl.arange(0, ROWS)[:, None] * 8 + tl.arange(0, 8)[None, :]
    return codec.float_of(tl.program_id(0) * (8 * ROWS) + number)


@triton.jit
def count(wrong_ptr, differs):
    if tl.max(differs.to(tl.int32)) > 0:
        tl.atomic_add(wrong_ptr, 1)


@triton.jit
def tensor_factors_kernel(wrong_ptr, FORMAT: tl.constexpr):
    amax = tl.abs(every_float(128))
    quick = scaling.tensor_factors(amax, FORMAT, 89)
    exact = scaling.tensor_factors(amax, FORMAT, 80)
    for number in tl.static_range(2):
        count(wrong_ptr, codec.bits_of(quick[number]) != codec.bits_of(exact[number]))


@triton.jit
def e2m1_kernel(wrong_ptr, ELEMENT: tl.constexpr):
    values = every_float(128)
    values = tl.where(
        codec.is_nan(values), codec.float_of(tl.full((), 2**31 - 1, tl.int32)), values
    )
    codes = codec.encode(values, None, ELEMENT, 80) << 4 * tl.arange(0, 8)[None, :]
    words = packed.encode(values, None, False, ELEMENT, 89)
    count(wrong_ptr, words != tl.sum(codes, 1, keep_dims=True))


def wrong_programs(kernel, *constants):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    wrong = scalar(0, "cuda").int()
    kernel[(2**22,)](wrong, *constants, enable_fp_fusion=False)
    return wrong.item()


def test_the_factors_of_every_maximum_are_those_of_exact_divisions():
    assert wrong_programs(tensor_factors_kernel, FORMATS["nvfp4"]) == 0


def test_every_float_gets_the_same_e2m1_code_in_a_word_as_alone():
    assert wrong_programs(e2m1_kernel, E2M1) == 0


@pytest.mark.parametrize("power", [-146, -135, -127, -116, 0, 116, 117, 119, 127])
def test_four_over_six_where_its_errors_underflow_or_overflow(power):
    amax = 1.37 * 2.0**power
    x = (torch.rand(128, 256) * 2 - 1) * 2.0 ** -torch.randint(12, (128, 1)) * amax
    check_cast("both", x.cuda(), "nvfp4_4over6", amax=scalar(amax, "cuda"))
