"""An option that does not suit the format or the call is refused, and nothing is written."""

import pytest
import torch
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.formats import NAMED
from blockscale.testing import TestTensor
from tests.support.helpers import guarded, scalar, untouched

X = torch.ones(16, 64, dtype=torch.bfloat16)
ONE = scalar(1.0)
CASTS = [bs.quantize, bs.quantize_both, bs.fake_quantize]
MX = [name for name in NAMED if name.startswith("mx")]
NV = [name for name in NAMED if name.startswith("nv")]
NOT_SEARCHED = [format for format in NAMED if format != "nvfp4_4over6"]


@pytest.mark.parametrize(
    ("options", "takers"),
    [
        ({"amax": 1.0}, [*NV[:-1], "fp8", "fp8_e5m2", "fp8_row", "nvfp4_row"]),
        ({"scale": 1.0}, ["fp8", "fp8_e5m2"]),
        ({"scale": 1.0, "amax_out": 0.0}, ["fp8", "fp8_e5m2"]),
        ({"layout": "swizzled"}, [name for name in NAMED if name in MX + NV]),
        ({"hadamard": True}, NOT_SEARCHED),
        ({"rounding": "stochastic"}, NOT_SEARCHED),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_an_error_names_the_formats_that_take_the_option(options, takers):
    options = {k: scalar(v, "meta") if isinstance(v, float) else v for k, v in options.items()}
    for cast in (bs.quantize, bs.quantize_both if "layout" in options else bs.fake_quantize):
        for format in NAMED:
            if format.endswith("_row") and "amax" in options:  # which takes one for each row
                cast(X.to("meta"), format, amax=torch.ones(len(X), device="meta"))
                continue
            if format in takers:
                cast(X.to("meta"), format, **options)
                continue
            message = f"{next(iter(options))}.* does not apply to {format}; it applies to "
            with pytest.raises(ValueError, match=message + ", ".join(takers) + "$"):
                cast(X.to("meta"), format, **options)


STOCHASTIC = {"rounding": "stochastic"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"amax": 1.0}, TypeError, "amax must be a torch.Tensor, got float"),
        ({"amax": ONE.bfloat16()}, TypeError, "amax must have dtype torch.float32, got torch.bf"),
        ({"amax": torch.ones(2)}, ValueError, r"amax must have one element, got shape \(2,\)"),
        ({"amax": ONE.to("meta")}, ValueError, "amax must be on device cpu, got meta"),
        ({"amax": (ONE,) * 3}, TypeError, "a tensor or a pair of them, got 3 items"),
        ({"amax": (ONE,) * 2}, TypeError, "only quantize_both takes a pair"),
        ({"amax": ONE, "scale": ONE}, ValueError, "scale= cannot go with amax="),
        ({"amax_out": ONE}, ValueError, "amax_out= needs scale="),
        ({"scale": ONE.double()}, TypeError, "scale must have dtype torch.float32"),
        ({"scale": ONE._neg_view()}, ValueError, "scale must not be a negated view"),
        ({"scale": ONE, "amax_out": ONE}, ValueError, "amax_out overlaps scale"),
        (
            {"hadamard": "columnwise"},
            TypeError,
            "hadamard must be True, False or 'unsigned', got 'columnwise'",
        ),
        ({"rounding": "up"}, ValueError, "rounding must be 'nearest' or 'stochastic', got 'up'"),
        ({"seed": scalar(1)}, ValueError, "need rounding='stochastic'"),
        ({"generator": torch.Generator()}, ValueError, "need rounding='stochastic'"),
        (STOCHASTIC | {"seed": 1}, TypeError, "seed must be a torch.Tensor, got int"),
        (STOCHASTIC | {"seed": scalar(1).int()}, TypeError, "seed must have dtype torch.int64"),
        (STOCHASTIC | {"seed": scalar(1)._neg_view()}, ValueError, "seed must not be a negated"),
        (STOCHASTIC | {"generator": 1}, TypeError, "generator must be a torch.Generator, got int"),
        (STOCHASTIC | {"seed": scalar(1), "generator": torch.Generator()}, ValueError, "not both"),
    ],
)
def test_bad_option(options, error, message):
    out = guarded(X, "fp8").quantized
    with pytest.raises(error, match=message):
        bs.quantize(X, "fp8", out=out, **options)
    assert untouched(out)
    with pytest.raises(error, match=message):
        bs.fake_quantize(X, "fp8", **options)


def test_a_warm_call_notices_a_negated_view():
    x, scale = X.to("meta"), ONE.to("meta")
    q = bs.quantize(x, "fp8", scale=scale)
    with pytest.raises(ValueError, match="scale must not be a negated view"):
        bs.quantize(x, "fp8", scale=scale._neg_view())
    bs.dequantize(q)
    negated = pytree.tree_map(lambda t: t._neg_view() if t.is_floating_point() else t, q)
    with pytest.raises(ValueError, match=r"q\.scales must not be a negated view"):
        bs.dequantize(negated)


@pytest.mark.parametrize(
    ("call", "length"),
    [
        (lambda x: bs.quantize(x, "nvfp4", hadamard=True), 40),
        (lambda x: bs.fake_quantize(x, "mxfp4", direction="columnwise", hadamard=True), 6),
        (lambda x: bs.quantize_both(x, "fp8", hadamard=True), 6),
        (lambda x: bs.quantize_both(x, "nvfp4", transposed=True, hadamard=True), 6),
        (lambda x: bs.amax(x, hadamard=True), 40),
        (lambda x: bs.empty(x.shape, "nvfp4", hadamard=True), 40),
    ],
)
def test_hadamard_needs_a_multiple_of_16_along_the_blocks(call, length):
    with pytest.raises(ValueError, match=f"multiple of 16 elements along the blocks, got {length}"):
        call(torch.ones(2, 3, 40))


def test_options_that_do_not_suit_the_transform():
    with pytest.raises(ValueError, match="with hadamard=True amax must be a pair"):
        bs.quantize_both(X, "nvfp4", hadamard=True, amax=ONE)
    with pytest.raises(ValueError, match="scale= cannot go with hadamard=True"):
        bs.quantize(X, "fp8", hadamard=True, scale=ONE)
    with pytest.raises(ValueError, match="out must have hadamard True for this call, got False"):
        bs.quantize(X, "nvfp4", hadamard=True, out=guarded(X, "nvfp4").quantized)


def test_out_must_have_the_rule_and_the_length_too():
    """63 and 64 codes take the same bytes."""
    out = guarded(X, "mxfp4").quantized
    with pytest.raises(ValueError, match="format mxfp4:floor for this call, got mxfp4"):
        bs.quantize(X, "mxfp4:floor", out=out)
    with pytest.raises(ValueError, match=r"shape \(16, 63\) for this call, got \(16, 64\)"):
        bs.quantize(X[:, :63], "mxfp4", out=out)
    assert untouched(out)


def test_an_option_must_not_overlap_what_is_written():
    x, out = X.float(), guarded(X.float(), "nvfp4").quantized
    with pytest.raises(ValueError, match=r"amax overlaps out\.tensor_scale"):
        bs.quantize(x, "nvfp4", out=out, amax=out.tensor_scale)
    assert untouched(out)
    for cast in CASTS:
        with pytest.raises(ValueError, match="amax_out overlaps x"):
            cast(x, "fp8", scale=ONE, amax_out=x[3, 3])


def test_results_with_maxima_of_their_own_must_not_share_a_scale():
    pair = TestTensor(X.shape, "nvfp4", direction="both", layout="swizzled").quantized
    with pytest.raises(ValueError, match=r"out\[1\].tensor_scale overlaps out\[0\].tensor_scale"):
        bs.quantize_both(X, "nvfp4", out=pair, amax=(ONE, ONE + 1))
    assert untouched(pair)


def test_fp32_scales_must_not_overlap_each_other_or_be_swizzled():
    data = guarded(X, "fp8_row").quantized.data
    out = bs.QuantizedTensor.from_buffers(data, ONE.expand(16, 1), "fp8_row")
    with pytest.raises(ValueError, match=r"rows of out\.scales overlap"):
        bs.quantize(X, "fp8_row", out=out)
    with pytest.raises(ValueError, match="the swizzled layout does not apply to fp8_row"):
        bs.swizzle(out)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X.double(),), TypeError, "x's dtype must be"),
        ((X, "columnwise"), TypeError, "hadamard must be True, False or 'unsigned'"),
        ((X, False, "down"), ValueError, "direction must be 'rowwise', 'columnwise' or 'both'"),
    ],
)
def test_bad_amax(arguments, error, message):
    with pytest.raises(error, match=message):
        bs.amax(*arguments)
