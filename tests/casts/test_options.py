"""`out=`, `skip=`, result dtypes and autograd."""

import pytest
import torch
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.ops.planning import plans
from blockscale.testing import Buffer, assert_same_bytes
from tests.support.helpers import (
    CALLS,
    DTYPES,
    as_bytes,
    cast,
    check_results,
    guarded,
    results_of,
    sample,
)


@pytest.mark.parametrize("call", ["rowwise", "both"])
@pytest.mark.parametrize(
    ("flag", "skips"),
    [(0, False), (-3, True), (0.0, False), (-0.0, False), (0.5, True), (torch.nan, True)],
)
def test_skip(device, flag, skips, call):
    x = sample((40, 70), device=device)
    outs = [
        guarded(x, direction=direction, layout="swizzled") for _, direction in results_of(call, x)
    ]
    skip = torch.tensor([flag], dtype=torch.int32 if isinstance(flag, int) else torch.float32)
    results = cast(
        call, x, layout="swizzled", out=[o.quantized for o in outs], skip=skip.to(device)
    )
    if skips:
        assert all((leaf == Buffer.POISON).all() for leaf in pytree.tree_leaves(results))
    else:
        check_results(outs, call, x, layout="swizzled")


@pytest.mark.parametrize("call", CALLS)
def test_out_is_returned_and_its_version_raised(native, call):
    x = sample((2, 16, 64), device=native)
    outs = cast(call, x)
    versions = [leaf._version for leaf in pytree.tree_leaves(outs)]
    assert all(a is b for a, b in zip(cast(call, x, out=outs), outs, strict=True))
    assert all(
        leaf._version > v for leaf, v in zip(pytree.tree_leaves(outs), versions, strict=True)
    )


def test_decode_into_a_saved_tensor_is_noticed_by_autograd(native):
    weight, saved = (torch.ones(2, 32, device=native) for _ in range(2))
    loss = (weight.requires_grad_() * saved).sum()
    bs.dequantize(bs.quantize(weight, "mxfp8"), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_defaults(native):
    x = sample((4, 64), device=native)
    q, blank = bs.quantize(x, "mxfp8"), bs.empty(x.shape, "mxfp8")
    assert (q.direction, q.layout) == (blank.direction, blank.layout) == ("rowwise", "linear")
    assert blank.dtype == torch.bfloat16
    assert blank.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    check_results(bs.quantize_both(x, "mxfp8"), "both", x, layout="swizzled")
    assert_same_bytes(bs.quantize(x, bs.get_format("mxfp8")), q)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtype_of_a_decode(native, dtype):
    q = bs.quantize(sample((4, 64), dtype, native), "mxfp8")
    assert bs.dequantize(q).dtype == dtype
    assert bs.dequantize(q, torch.float32).dtype == torch.float32
    out = bs.dequantize(q, out=torch.empty(4, 64, dtype=torch.float16, device=native))
    assert_same_bytes(out, bs.dequantize(q, torch.float16))


def test_buffers_carry_no_gradient(device):
    x = torch.nn.Parameter(sample((4, 64), device=device))
    for source in (x, x * 1, x.view(2, 2, 64).transpose(0, 1)):
        q = bs.quantize(source, "mxfp8")
        check_results([q], "rowwise", source.detach())
        assert not (
            q.data.requires_grad or q.scales.requires_grad or bs.dequantize(q).requires_grad
        )


def test_inference_mode(device):
    outside = sample((4, 64), device=device)
    out = bs.quantize(outside, "mxfp8")
    with torch.inference_mode():
        x = outside * 3
        q = bs.quantize(x, "mxfp8")
        for given in (q, out):
            check_results([bs.quantize(x, "mxfp8", out=given)], "rowwise", x)
        assert_same_bytes(bs.dequantize(out, out=torch.empty_like(x)), bs.fake_quantize(x, "mxfp8"))
    assert_same_bytes(bs.quantize(x, "mxfp8"), q)


def test_fake_quantize_passes_the_gradient_straight_through(native):
    x = sample((4, 64), torch.float32, native).requires_grad_()
    gradient = torch.randn_like(x)
    y = bs.fake_quantize(x, "mxfp8")
    y.backward(gradient)
    assert_same_bytes(y, bs.dequantize(bs.quantize(x, "mxfp8")))
    assert_same_bytes(x.grad, gradient)
    by_func = torch.func.grad(lambda x: (bs.fake_quantize(x, "mxfp8") * gradient).sum())(x)
    assert_same_bytes(by_func, gradient)


def test_fake_quantize_passes_the_tangent_straight_through(native):
    x, tangent = sample((2, 4, 64), torch.float32, native)
    y, passed = torch.func.jvp(lambda x: bs.fake_quantize(x, "mxfp8"), (x,), (tangent,))
    assert_same_bytes(y, bs.fake_quantize(x, "mxfp8"))
    assert_same_bytes(passed, tangent)
    jacobian = torch.func.jacfwd(lambda x: bs.fake_quantize(x, "mxfp8"))(x)
    assert torch.equal(jacobian.reshape(256, 256), torch.eye(256, device=native))


def test_default_device_does_not_move_results(native):
    x = sample((4, 64), device=native)
    with torch.device("meta"):
        q = bs.quantize(x, "mxfp8")
        y = bs.dequantize(q)
    assert as_bytes(q.scales).device == y.device == x.device


def test_a_warm_call_plans_nothing_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plans.cache, "limit", 8)
    plans.cache.clear()
    for rows in range(1, 30):
        x = sample((rows, 32))
        check_results(cast("rowwise", x), "rowwise", x)
    assert len(plans.cache) == 8
    monkeypatch.setattr(plans, "Plan", None)
    check_results(cast("rowwise", x + 1), "rowwise", x + 1)
