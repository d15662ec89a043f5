"""The arithmetic of calibration, on single matrices."""

import pytest
import torch

import tests.hf.helpers  # noqa: F401  isort: skip

import blockscale as bs
from blockscale.formats import E2M1, E2M3, E3M2, E4M3, E5M2
from blockscale.hf.calibration import hessian, matrices, rounding
from blockscale.hf.calibration.hessian import Moments, factorize
from blockscale.reference import codec

FORMATS = [
    *("nvfp4:search", "nvfp4", "nvfp4_4over6", "nvfp4_16x16", "mxfp4:search", "mxfp4:even"),
    *("mxfp6", "mxfp8", "fp8", "fp8_row", "fp8_128x128"),
]
on_cpus_and_gpus = pytest.mark.not_on("reference", "interpreter")


def problem(columns=288, tokens=4096, device="cpu"):
    """A weight, and inputs whose channels are correlated and differ in size."""
    torch.manual_seed(0)
    x = torch.randn(tokens, 24) @ torch.randn(24, columns) + torch.randn(tokens, columns)
    return torch.randn(160, columns).to(device), (x * torch.randn(columns).exp()).to(device)


def rounded(weight, moments, format):
    format = bs.get_format(format)
    amax = bs.amax(weight) if format.takes_amax else None
    factor = factorize(moments, rounding.block_of(format))
    return rounding.round_matrix(weight, factor, format, amax)


def loss(q, weight, x):
    return (x @ (bs.dequantize(q) - weight).T).square().sum().item()


@pytest.mark.parametrize("element", [E2M1, E2M3, E3M2, E4M3, E5M2], ids=lambda e: e.name)
def test_every_bf16_rounds_and_packs_as_in_the_reference(element):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float().view(-1, 32)
    values = values.nan_to_num(0.0)
    expected = codec.decode(codec.encode(values, element), element)
    assert torch.equal(rounding._round_(values.clone(), element, values.clone()), expected)
    codes = rounding._encode(expected, element).view(torch.uint8)
    assert torch.equal(codes, codec.pack(codec.encode(expected, element), element))


@on_cpus_and_gpus
@pytest.mark.parametrize("format", FORMATS)
def test_the_outputs_lose_far_less_than_under_a_plain_cast(format, device):
    weight, x = problem(288 if bs.get_format(format).has_byte_scales else 300, device=device)
    q = rounded(weight, Moments.of(x[:2048].split(500)), format)
    assert loss(q, weight, x[2048:]) < 0.4 * loss(bs.quantize(weight, format), weight, x[2048:])
    again = rounded(weight, Moments.of(x[:2048].split(500)), format)
    bs.testing.assert_same_bytes(q, again)


@pytest.mark.parametrize(
    "format", ["nvfp4", "nvfp4:4over6_256", "mxfp4:even", "fp8_row", "fp8_128x128"]
)
def test_independent_inputs_give_the_plain_cast(format):
    weight, _ = problem()
    q = rounded(weight, Moments(torch.rand(288).diag(), 1000), format)
    # A quotient and a product with the reciprocal differ only near a tie.
    differs = bs.dequantize(q) != bs.dequantize(bs.quantize(weight, format))
    assert differs.float().mean() < 1e-4


def test_it_is_gptq_with_the_inverse_hessian():
    weight, x = problem(304)
    moments = Moments.of([x])
    torch.testing.assert_close(moments.hessian, x.T @ x, rtol=1e-4, atol=1)
    factor = factorize(moments, 16)
    lower = (torch.block_diag(*factor.corners) @ factor.feedback).double()
    upper = torch.linalg.cholesky((lower.T @ lower).inverse(), upper=True)
    columns, scales = weight.T[factor.order].double(), bs.quantize(weight, "fp8_row").scales[:, 0]
    for j, column in enumerate(columns):
        nearest = (column / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scales
        columns[j + 1 :] -= upper[j, j + 1 :, None] * (column - nearest) / upper[j, j]
        column.copy_(nearest)
    actual = bs.dequantize(rounded(weight, moments, "fp8_row")).T[factor.order]
    assert torch.isclose(actual, columns.float(), rtol=1e-5).float().mean() > 0.99


def test_a_matrix_makes_up_for_errors_in_its_inputs(monkeypatch):
    weight, exact = problem()
    x = exact * 0.8

    def error():
        q = rounded(weight, Moments.of([x], [exact]), "mxfp8")
        return (x @ bs.dequantize(q).T - exact @ weight.T).norm()

    corrected = error()
    monkeypatch.setattr(hessian, "_CORRECTED", 0.0)
    assert corrected < 0.7 * error()


@pytest.mark.parametrize("format", ["nvfp4:search", "mxfp4:search", "fp8_row"])
@pytest.mark.parametrize("case", ["two tokens", "one repeated", "dead", "zeros", "tiny"])
def test_poor_inputs_do_no_harm_on_others(case, format):
    weight, x = problem()
    seen = {
        "two tokens": x[:2],
        "one repeated": x[:1].expand(4096, -1),
        "dead": x * (torch.arange(288) % 3 == 0),
        "zeros": x * 0,
        "tiny": x * 1e-22,
    }[case]
    q, plain = rounded(weight, Moments.of([seen]), format), bs.quantize(weight, format)
    assert loss(q, weight, torch.eye(288)) < 3 * loss(plain, weight, torch.eye(288))


@pytest.mark.parametrize("format", ["nvfp4:search", "mxfp4:search", "fp8_row"])
@pytest.mark.parametrize("size", [1e2, 1e4, 1e8])
def test_a_huge_channel_does_not_spoil_the_result(size, format):
    weight, x = problem()
    x[:, 5] *= size
    q, plain = rounded(weight, Moments.of([x[:2048]]), format), bs.quantize(weight, format)
    assert loss(q, weight, x[2048:]) < loss(plain, weight, x[2048:])


@pytest.mark.parametrize("format", ["nvfp4:search", "mxfp4:search", "fp8_row"])
def test_zeros_stay_zeros(format):
    weight, x = problem()
    weight[:8] = 0
    values = bs.dequantize(rounded(weight, Moments.of([x]), format))
    assert values.isfinite().all() and not values[:8].any()


def test_rows_are_found_in_any_order_and_only_with_their_columns_in_order():
    weight, _ = problem()
    weight[0] = 0
    running = torch.cat([torch.randn(7, 288), weight[torch.randperm(160)]])
    rows = matrices.common_rows(running, weight)
    assert len(rows.running) == 159 and torch.equal(running[rows.running], weight[rows.stored])
    assert matrices.common_rows(running.flip(1), weight) is None
    assert matrices.common_rows(running.T, weight) is None


def test_a_hessian_that_rounding_left_indefinite_is_shrunk_further():
    weight, x = problem()
    noise = torch.randn(288, 288).triu(1) * 0.2
    q = rounded(weight, Moments(noise + noise.T + torch.eye(288), 10**6), "nvfp4:search")
    assert loss(q, weight, x) < 3 * loss(bs.quantize(weight, "nvfp4"), weight, x)


def test_a_few_huge_tokens_do_not_drown_the_others(monkeypatch):
    weight, x = problem()
    seen = torch.cat([x[:2048], torch.randn(8, 288) * 1e6])
    limited = loss(rounded(weight, Moments.of([seen]), "nvfp4"), weight, x[2048:])
    monkeypatch.setattr(hessian, "_LARGEST_TOKEN", 1e30)
    assert limited < 0.5 * loss(rounded(weight, Moments.of([seen]), "nvfp4"), weight, x[2048:])
