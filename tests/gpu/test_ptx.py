"""The shortcuts that stand in for exact arithmetic on a GPU, against that arithmetic."""

import pytest
import torch

from blockscale.formats import TENSOR_RANGE
from tests.support.helpers import check_cast, scalar

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from blockscale.gpu import ptx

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


@pytest.mark.parametrize("power", [-146, -135, -127, -116, 0, 116, 117, 119, 127])
def test_four_over_six_where_its_errors_underflow_or_overflow(power):
    amax = 1.37 * 2.0**power
    x = (torch.rand(128, 256) * 2 - 1) * 2.0 ** -torch.randint(12, (128, 1)) * amax
    check_cast("both", x.cuda(), "nvfp4_4over6", amax=scalar(amax, "cuda"))
