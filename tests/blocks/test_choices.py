"""The sort of a mixture's choices, and its weighted sum and gradients against autograd in fp64."""

import pytest
import torch
import torch.nn.functional as F

from blockscale.ops.blocks import choices
from blockscale.testing import use_backend
from tests.support.nn import randn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EXPERTS = 5
#: Tokens, choices of each, columns, and the dtypes of the rows and of the sums.
CASES = [
    pytest.param(3, 5, 1040, BF16, BF16, marks=pytest.mark.interpreted),
    (4, 2, 35, FP16, FP32),
]
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
pytestmark = pytest.mark.not_on("sm89", "sm80")


def routed(tokens, top_k, device):
    """Choices without an expert have NaN for their weight."""
    chosen = torch.randint(EXPERTS, (tokens, top_k))
    chosen[0, 0], chosen[-1, 1] = -1, EXPERTS
    places = choices.route(chosen.to(device), EXPERTS).places
    weights = torch.rand(tokens, top_k).to(device)
    weights[1, 0] = 0
    return places, weights.masked_fill(places < 0, torch.nan)


def sorted_rows(places, columns, dtype):
    """And for their row."""
    rows = randn(places.numel(), columns, device=places.device, dtype=dtype)
    return rows.index_fill(0, ~places[places < 0], torch.nan)


def leaves(*tensors):
    return [t.double().nan_to_num(0).requires_grad_() for t in tensors]


def assert_rounded(actual, expected):
    tolerance = max(torch.finfo(actual.dtype).eps, 2e-5)
    torch.testing.assert_close(actual.double(), expected.detach(), rtol=tolerance, atol=1e-4)


@pytest.mark.parametrize("experts", [EXPERTS, 40_000])
def test_choices_are_sorted_by_expert_and_then_by_token(native, experts):
    chosen = torch.tensor([[4, 0], [2**32, 0], [-1, 4], [experts, 1]], device=native)
    sizes, tokens, places = choices.route(chosen, experts)
    assert sizes.tolist() == [2, 1, 0, 0, 2] + [0] * (experts - 5)
    assert tokens.tolist() == [0, 1, 3, 0, 2, 1, 2, 3]
    assert places.tolist() == [[3, 0], [~5, 1], [~6, 4], [~7, 2]]


@pytest.mark.parametrize(("tokens", "top_k", "columns", "dtype", "sum_dtype"), CASES)
def test_the_weighted_sum(device, tokens, top_k, columns, dtype, sum_dtype):
    places, weights = routed(tokens, top_k, device)
    rows, grad = sorted_rows(places, columns, dtype), randn(tokens, columns, device=device)
    wide_weights, wide_rows = leaves(weights, rows)
    terms = wide_rows[places.clamp(min=0)] * (places >= 0)[..., None]
    expected = (terms * wide_weights[..., None]).sum(1)
    for factors, sums in (weights, expected), (None, terms.sum(1)):
        actual = choices.weighted_sum(rows, places, factors, sum_dtype)
        assert_rounded(actual, sums)
        with use_backend("reference"):
            assert torch.equal(actual, choices.weighted_sum(rows, places, factors, sum_dtype))
    gradients = choices.sum_gradients(grad.to(sum_dtype), rows, places, weights)
    wanted = torch.autograd.grad(expected, [wide_weights, wide_rows], grad.double())
    for pair in zip(gradients, wanted, strict=True):
        assert_rounded(*pair)


@pytest.mark.parametrize(
    ("activation", "columns", "dtype"),
    [
        pytest.param("silu", 1040, BF16, marks=pytest.mark.interpreted),
        ("gelu", 35, FP32),
        ("gelu_tanh", 8, FP16),
    ],
)
def test_the_gradients_of_a_weighted_gate(device, activation, columns, dtype):
    places, weights = routed(3, 2, device)
    gate_up, grad = (sorted_rows(places, n * columns, dtype) for n in (2, 1))
    wide_weights, wide = leaves(weights, gate_up)
    order = torch.where(places < 0, ~places, places).view(-1).argsort()
    gate, up = wide.chunk(2, 1)
    values = ACTIVATIONS[activation](gate) * up * wide_weights.view(-1, 1)[order]
    wanted = torch.autograd.grad(values, [wide_weights, wide], grad.double().nan_to_num(0))
    actual = choices.gate_gradients(activation, grad, gate_up, places, weights)
    for pair in zip(actual, [*wanted, values], strict=True):
        assert_rounded(*pair)
