"""The scale rule "search", and its option `importance`."""

import math

import pytest
import torch

import blockscale as bs
from blockscale.formats import MAX_IMPORTANCE, VARIANTS
from blockscale.testing import (
    assert_same_bytes,
    reference_dequantize,
    reference_quantize,
)
from tests.support.helpers import (
    RAGGED,
    WHOLE_TILES,
    as_bytes,
    check_cast,
    check_round_trip,
    every_value,
    sample,
    scalar,
)

SEARCHED = [name for name, format in VARIANTS.items() if format.search_steps]
FOUR_BITS = "nvfp4:search", "mxfp4:search"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SPECIAL = torch.tensor([0.0, -0.0, -1.0, math.nan, math.inf, -math.inf, 3e38, 1e-44])


def weights(shape, dtype=BF16):
    """Rows differ by so much that NVFP4 has subnormal scales, and scales of zero."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-18, 4, (shape[0], 1))).to(dtype)


def importance_of(length):
    return torch.randn(length).mul(3).exp()


def block_errors(x, q, importance):
    """In fp64, from the decoded values."""
    errors = (reference_dequantize(q, FP32).double() - x.double()).square() * importance
    return errors.view(len(x), -1, q.format.block_length).sum(2)


@pytest.mark.parametrize(
    ("format", "call", "dtype", "layout", "shape"),
    [
        ("nvfp4:search", "rowwise", BF16, "swizzled", WHOLE_TILES),
        ("nvfp4:search", "both_transposed", FP32, "linear", RAGGED),
        ("mxfp4:search", "both", BF16, "linear", RAGGED),
        ("mxfp6:search", "rowwise", FP16, "swizzled", RAGGED),
        ("mxfp6_e3m2:search", "columnwise", FP32, "linear", WHOLE_TILES),
        ("mxfp8:search", "rowwise", BF16, "linear", WHOLE_TILES),
        ("mxfp8_e5m2:search", "columnwise", FP16, "swizzled", RAGGED),
    ],
)
def test_the_bytes_are_those_of_the_reference(device, format, call, dtype, layout, shape):
    check_cast(call, weights(shape, dtype).to(device), format, layout)


@pytest.mark.interpreted
@pytest.mark.parametrize("format", FOUR_BITS)
@pytest.mark.parametrize("direction", ["rowwise", "columnwise"])
def test_importance_goes_along_the_blocks(device, format, direction):
    x = weights((35, 149))
    importance = importance_of(x.shape[direction == "rowwise"])
    importance[torch.randperm(len(importance))[: len(SPECIAL)]] = SPECIAL
    check_cast(direction, x.to(device), format, importance=importance.to(device))


def test_importance_of_a_transposed_view_and_of_many_panels(device):
    x, importance = weights((300, 270)).to(device), importance_of(301).to(device)[1:]
    check_cast("rowwise", x.T, "nvfp4:search", importance=importance)
    wide, importance = weights((3, 8300)).to(device), importance_of(8300).to(device)
    check_round_trip(wide, "nvfp4:search", importance=importance)


@pytest.mark.parametrize("format", SEARCHED)
def test_every_value_and_special_blocks(device, format):
    values = every_value(BF16)
    mixed = weights((64, 256))
    mixed.view(-1)[torch.randperm(mixed.numel())[:160]] = SPECIAL.repeat(20).to(BF16)
    x = torch.cat([values.view(-1, 256), mixed, torch.zeros_like(mixed)]).to(device)
    check_cast("rowwise", x, format, importance=importance_of(256).to(device))


@pytest.mark.parametrize("amax", [0.0, 1e-42, 1e-35, 1e-3, 3e38, math.inf, math.nan])
def test_any_given_maximum(device, amax):
    x = torch.cat([weights((16, 128), FP32) * size for size in (1e-42, 1e-35, 1.0, 1e36)])
    check_cast("rowwise", x.to(device), "nvfp4:search", amax=scalar(amax, device))


@pytest.mark.parametrize("format", SEARCHED)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_no_block_is_worse_than_under_the_default_rule(format, is_weighted):
    x, importance = sample((64, 512), FP32), importance_of(512) if is_weighted else None
    searched = bs.quantize(x, format, importance=importance)
    default = bs.quantize(x, searched.format.with_default_rule)
    new, old = (block_errors(x, q, importance if is_weighted else 1) for q in (searched, default))
    assert (new <= old * 1.001).all()  # the rule's sums are in fp32
    steps = as_bytes(searched.scales).int() - as_bytes(default.scales).int()
    assert set(steps.unique().tolist()) <= set(searched.format.search_steps)
    if format in FOUR_BITS:
        assert new.sum() < 0.95 * old.sum()


def test_importance_decides_which_element_is_exact():
    x, importance = torch.zeros(1, 32), torch.ones(32)
    x[0, :2] = torch.tensor([6.0, 0.25])  # a scale of 1 holds the first, and 1/2 the second
    assert bs.fake_quantize(x, "mxfp4:search")[0, :2].tolist() == [6, 0]
    importance[1] = 1000
    assert bs.fake_quantize(x, "mxfp4:search", importance=importance)[0, :2].tolist() == [3, 0.25]


@pytest.mark.parametrize("format", FOUR_BITS)
def test_importance_is_clamped(format):
    x = weights((64, 64))

    def cast(value):
        return bs.quantize(x, format, importance=torch.full((64,), value))

    default = bs.quantize(x, format.partition(":")[0])
    for nothing in (0.0, -1.0, -math.inf, math.nan):  # all errors tie, and the first step is 0
        assert torch.equal(as_bytes(cast(nothing).scales), as_bytes(default.scales))
    for uniform in (1.0, MAX_IMPORTANCE, 3e38, math.inf):
        assert_same_bytes(cast(uniform), bs.quantize(x, format))


@pytest.mark.parametrize("format", FOUR_BITS)
@pytest.mark.parametrize("exponent", [-90, 120])
def test_the_choice_does_not_depend_on_the_size_of_the_tensor(format, exponent):
    x = torch.randn(64, 64)
    small_or_large = bs.quantize(x * 2.0**exponent, format)
    assert torch.equal(as_bytes(small_or_large.data), as_bytes(bs.quantize(x, format).data))


def test_no_block_decodes_to_inf_that_would_not_by_default(device):
    x = ((1 - torch.rand(64, 128) / 64) * 65200).to(FP16)
    amax = scalar(1.26e5)  # as when a larger tensor shares the scale

    def overflows(x, format):
        decoded = reference_dequantize(reference_quantize(x, format, amax=amax), FP16)
        return decoded.view(-1, 16).isinf().any(1)

    by_default = overflows(x, "nvfp4")
    assert (overflows(x.float(), "nvfp4:search") & ~by_default).any()  # fp32 has room for those
    assert not (overflows(x, "nvfp4:search") & ~by_default).any()
    check_cast("rowwise", x.to(device), "nvfp4:search", amax=amax.to(device))


@pytest.mark.parametrize("format", FOUR_BITS)
def test_lists_and_groups_search_too(device, format):
    x = weights((64, 128)).to(device)
    expected = [reference_quantize(part.cpu(), format) for part in x.split(32)]
    for actual, wanted in zip(bs.quantize(list(x.split(32)), format), expected, strict=True):
        assert_same_bytes(actual, wanted)
    grouped = bs.quantize_grouped(x, torch.tensor([32, 32], device=device), format)
    assert_same_bytes(bs.dequantize(grouped), torch.cat([*map(reference_dequantize, expected)]))


def test_a_fused_cast_searches_too(device):
    x = weights((64, 128)).to(device)
    q, values = bs.fused.silu(x, "mxfp4:search", return_output=True)
    assert_same_bytes(q, reference_quantize(values.cpu(), "mxfp4:search"))


@pytest.mark.parametrize("format", FOUR_BITS)
def test_products_see_only_the_bytes(native, format):
    x, w = torch.randn(2, 128, 128, dtype=BF16, device=native)
    searched = bs.quantize(w, format)
    plain = bs.QuantizedTensor.from_buffers(
        searched.data,
        searched.scales,
        searched.format.with_default_rule,
        tensor_scale=searched.tensor_scale,
    )
    for first in (x[:2], x, bs.quantize(x, plain.format)):
        assert_same_bytes(bs.matmul(first, searched), bs.matmul(first, plain))


def test_a_recipe_may_search_its_weights(native):
    recipe = bs.nn.get_recipe("nvfp4").replace(weight="nvfp4:search")
    layer = bs.nn.Linear(128, 64, bias=False, device=native, recipe=recipe)
    x = torch.randn(32, 128, device=native, requires_grad=True)
    expected = bs.matmul(bs.quantize(x, "nvfp4"), bs.quantize(layer.weight, "nvfp4:search"))
    y = layer(x)
    torch.testing.assert_close(y, expected.to(y.dtype), rtol=1e-2, atol=1e-2)
    y.sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()


def test_importance_is_traced():
    x, importance = weights((32, 64)), importance_of(64)

    def cast(x, importance):
        return bs.quantize(x, "nvfp4:search", importance=importance)

    compiled = torch.compile(cast, backend="aot_eager", fullgraph=True)
    assert_same_bytes(compiled(x, importance), cast(x, importance))


X, ONES = torch.ones(16, 64), torch.ones(64)


@pytest.mark.parametrize(
    ("x", "format", "options", "error", "message"),
    [
        (X, "nvfp4", {"importance": ONES}, ValueError, "to nvfp4; it needs the scale rule search"),
        ([X], "nvfp4:search", {"importance": ONES}, ValueError, "does not apply to a list"),
        (X.T, "nvfp4:search", {"importance": ONES}, ValueError, "of 16, one for each column"),
        (
            X,
            "mxfp4:search",
            {"importance": ONES.half()},
            TypeError,
            "must have dtype torch.float32",
        ),
        (X, "mxfp4:search", {"importance": [1.0] * 64}, TypeError, "must be a torch.Tensor"),
        (X, "mxfp4:search", {"importance": ONES.to("meta")}, ValueError, "must be on device cpu"),
        (X, "mxfp4:search", {"importance": ONES._neg_view()}, ValueError, "negated view"),
        (X, "mxfp4:search", {"hadamard": True}, ValueError, "does not apply to mxfp4:search"),
        (X, "mxfp4:search", {"rounding": "stochastic"}, ValueError, "not apply to mxfp4:search"),
        (X, "nvfp4_16x16:search", {}, ValueError, "blocks of one line also take search"),
        (X, "fp8_row:search", {}, ValueError, "unknown format"),
    ],
)
def test_what_a_search_refuses(x, format, options, error, message):
    with pytest.raises(error, match=message):
        bs.quantize(x, format, **options)
