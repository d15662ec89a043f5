"""Transformer Engine's multi-tensor functions, against torch and the formulas."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from blockscale import te

apply = te.multi_tensor_applier


def randoms(device):
    return [torch.randn(shape, device=device) for shape in ((3, 5), (130,))]


def flag(device, value=0):
    return torch.tensor([value], dtype=torch.int32, device=device)


@pytest.mark.parametrize("by_tensor", [False, True])
def test_clipping(native, by_tensor):
    grads, found = [torch.empty(0, device=native), *randoms(native)], flag(native)
    joined = torch.cat([grad.flatten() for grad in grads])
    norm, each = apply(te.multi_tensor_l2norm, found, [grads], False)
    assert_close(norm, joined.norm().view(1))
    assert each.shape == (0,)
    op = te.multi_tensor_scale_tensor if by_tensor else te.multi_tensor_scale
    apply(op, found, [grads, grads], 1 / norm if by_tensor else 1 / norm.item())
    assert_close(torch.cat([grad.flatten() for grad in grads]), joined / joined.norm())
    assert len(grads) == 3 and found == 0


def test_norms_of_each_tensor_and_the_flag(native):
    xs, found, half = randoms(native), flag(native), torch.tensor([0.5], device=native)
    norm, each = apply(te.multi_tensor_unscale_l2norm, found, [xs], half, True)
    expected = torch.stack([x.norm() / 2 for x in xs])
    assert_close((norm, each, found), (expected.norm().view(1), expected, flag(native)))
    xs[1][7] = math.inf
    apply(te.multi_tensor_unscale_l2norm, found, [xs], half, True)
    assert found == 1


def test_shapes_may_differ_but_not_sizes(native):
    xs, outs = randoms(native), [torch.zeros(n, device=native) for n in (15, 130)]
    apply(te.multi_tensor_scale, flag(native), [xs, outs], 3.0)
    assert_close(outs, [x.flatten() * 3 for x in xs])
    with pytest.raises(ValueError, match="must have shape"):
        apply(te.multi_tensor_scale, flag(native), [xs, outs[::-1]], 3.0)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("kind", ["", "_capturable", "_capturable_master", "_param_remainder"])
def test_adam(native, kind, mode):
    start, grad = torch.randn(2, 130, device=native).bfloat16().float()
    expected = start.clone()
    expected.grad = grad.clone()
    (torch.optim.AdamW if mode else torch.optim.Adam)([expected], 0.1, weight_decay=0.5).step()
    has_master = kind.endswith(("master", "remainder"))
    tensors = [grad, start.bfloat16() if has_master else start, grad * 0, grad * 0]
    if has_master:
        tensors.append(start if "master" in kind else torch.zeros_like(start, dtype=torch.int16))
    op, lists = getattr(te, f"multi_tensor_adam{kind}"), [[tensor] for tensor in tensors]
    scalars = [0.1, 0.9, 0.999, 1e-8, 1, mode, 1, 0.5]
    unscaled = grad.clone()
    if "capturable" in kind:
        grad *= 4
        scalars[0], scalars[4] = torch.tensor(0.1, device=native), flag(native, 1)
        scalars.append(torch.tensor([0.25], device=native))
        apply(op, flag(native, 1), lists, *scalars)  # skipped
        assert torch.equal(grad, 4 * unscaled)
    apply(op, flag(native, "capturable" not in kind), lists, *scalars)
    if "remainder" in kind:
        start = ((tensors[1].view(torch.int16).int() << 16) + tensors[4]).view(torch.float32)
    assert_close(start, expected)
    assert torch.equal(grad, unscaled)


def capturable_adam(grads, params, inv_scale):
    moments = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    scalars = 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0, inv_scale
    te.multi_tensor_adam_capturable(0, params[0].new_zeros(1), [grads, params, *moments], *scalars)


def test_a_capturable_adam_compiles_whole(native):
    grad, param = torch.ones(8, device=native), torch.ones(8, device=native)
    compiled = torch.compile(capturable_adam, fullgraph=True, backend="aot_eager")
    compiled([grad], [param], torch.tensor([0.25], device=native))
    assert_close((grad, param), (torch.full_like(grad, 0.25), torch.full_like(param, 0.9)))


def test_a_gradient_that_would_be_unscaled_twice_is_refused_before_the_update(native):
    grad, *params = tensors = torch.ones(3, 8, device=native)
    with pytest.raises(ValueError, match="memory"):
        capturable_adam([grad, grad], params, 0.25)
    assert tensors.eq(1).all()


def test_sgd_with_a_half_copy(native):
    grad, param, buffer = torch.randn(3, 130, device=native)
    expected_buffer = 0.9 * buffer + 0.8 * (3 * grad + 0.01 * param)
    expected, copy = param - 0.1 * expected_buffer, torch.zeros_like(param).half()
    for skip in (1, 0):
        lists = [[grad], [param], [buffer], [copy]]
        scalars = 0.01, 0.9, 0.2, 0.1, False, False, False, 3.0
        apply(te.multi_tensor_sgd, flag(native, skip), lists, *scalars)
    assert_close((param, buffer, copy), (expected, expected_buffer, param.half()))


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("epsilon", [0.0, 0.25])
def test_scales_from_amaxes(native, pow2, epsilon):
    amax = torch.cat([torch.rand(200), torch.tensor([0, math.inf, math.nan, 1e-38, 3e38])])
    expected = []
    for value in np.maximum(amax.numpy(), np.float32(epsilon)).tolist():
        scale = min(448 / value, torch.finfo().max) if 0 < value < math.inf else 1.0
        expected.append(2.0 ** (math.frexp(scale)[1] - 1) if pow2 else scale)
    outs = torch.zeros(2, 205, device=native)
    lists = [tensor.split([5, 200]) for tensor in (amax.to(native), *outs)]
    apply(te.multi_tensor_compute_scale_and_scale_inv, None, lists, 448.0, pow2, epsilon)
    scales = torch.tensor(expected)
    assert torch.equal(outs.cpu(), torch.stack([scales, (1 / scales.double()).float()]))


def test_e8m0_of_every_magnitude(native):
    amax = torch.arange(2**15, dtype=torch.int16).view(torch.bfloat16)
    out = torch.zeros(2**15, dtype=torch.uint8, device=native)
    apply(te.multi_tensor_compute_scale_inv_e8m0, None, [[amax.to(native)], [out]])
    limits = torch.tensor([448 * 2.0 ** (b - 127) for b in range(254)], dtype=torch.float64)
    expected = torch.bucketize(amax.double(), limits).masked_fill(amax.isnan(), 255)
    assert torch.equal(out.cpu().long(), expected)


def test_refusals():
    x = [torch.ones(2)]
    assert apply(te.multi_tensor_l2norm, None, [[torch.ones(0)]], False) is None
    with pytest.raises(RuntimeError, match="equally long"):
        apply(te.multi_tensor_scale, None, [x, []], 1.0)
    with pytest.raises(ValueError, match="got 1 lists"):
        apply(te.multi_tensor_scale, None, [x], 1.0)
    with pytest.raises(NotImplementedError, match="adam_fp8"):
        apply(te.multi_tensor_adam_fp8, None, [x])
    with pytest.raises(TypeError, match=r"amaxes\[0\] must have dtype"):
        apply(te.multi_tensor_compute_scale_inv_e8m0, None, [x, x])
