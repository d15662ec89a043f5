"""The rotary embedding and its gradients, against autograd in fp64."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from blockscale.nn.step.rotary import can_rotate, rotate
from tests.blocks.helpers import (
    BF16,
    FP16,
    FP32,
    assert_replays,
    assert_rounded,
    exact,
    random,
    spread_out,
)

# Ada's path is Hopper's without the dependent launch, and Ampere's has that too.
pytestmark = pytest.mark.not_on("sm89")
native_only = pytest.mark.not_on("reference", "sm80")

#: Tensors of shape [b, h, s, d], from a function that makes contiguous ones.
LAYOUTS = {
    "contiguous": lambda new, b, h, s, d: new(b, h, s, d),
    "transposed": lambda new, b, h, s, d: new(b, s, h, d).transpose(1, 2),
    "some heads": lambda new, b, h, s, d: new(b, s, h + 3, d)[:, :, 1 : h + 1].transpose(1, 2),
    "odd strides": lambda new, b, h, s, d: new(b, h, s, d + 1)[..., :d],
    "misaligned": lambda new, b, h, s, d: new(b, h, s, d, offset=1),
    "strided rows": lambda new, b, h, s, d: new(b, h, d, s).transpose(2, 3),
    "expanded": lambda new, b, h, s, d: new(d).expand(b, h, s, d),
    "one value": lambda new, b, h, s, d: new().expand(b, h, s, d),
    "negated": lambda new, b, h, s, d: torch._neg_view(new(b, h, s, d)),
}


def laid_out(name, shape, dtype, device):
    return LAYOUTS[name](lambda *s, **o: random(*s, dtype=dtype, device=device, **o), *shape)


def operands(device, features=64, rotated=64, dtype=BF16, table_dtype=BF16, layout="transposed"):
    q, k = (laid_out(layout, (2, heads, 7, features), dtype, device) for heads in (3, 1))
    return q, k, *(random(2, 7, rotated, dtype=table_dtype, device=device) for _ in range(2))


def formula(x, cos, sin, interleaved):
    x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([x * cos[:, None] + turned * sin[:, None], rest], -1)


def check(q, k, cos, sin, interleaved=False, grad_layout="contiguous"):
    assert can_rotate(q, k, cos, sin)
    inputs = q.requires_grad_(), k.requires_grad_()
    results = rotate(q, k, cos, sin, interleaved)
    grads = [laid_out(grad_layout, y.shape, y.dtype, y.device) for y in results]
    gradients = torch.autograd.grad(results, inputs, grads)
    for x, y, grad, dx in zip(inputs, results, grads, gradients, strict=True):
        in_fp32 = formula(x.float(), cos.float(), sin.float(), interleaved)
        assert y.dtype == torch.promote_types(x.dtype, cos.dtype)
        assert torch.equal(y, in_fp32.to(y.dtype))
        wanted = formula(leaf := exact(x), exact(cos), exact(sin), interleaved)
        assert_rounded(y, wanted, y.dtype)
        assert_rounded(dx, torch.autograd.grad(wanted, leaf, grad.cpu().double())[0], x.dtype)
        assert y._base is None and dx._base is None
        assert dx.stride() == y.stride()
    return results


def case(*values, marks=native_only):
    return pytest.param(*values, marks=marks, id="-".join(map(str, values)))


@pytest.mark.parametrize(
    ("features", "rotated", "interleaved", "dtype", "table_dtype"),
    [
        case(128, 96, False, BF16, FP32, marks=pytest.mark.interpreted),
        case(128, 128, False, BF16, BF16),
        case(80, 80, False, FP16, FP16),
        case(96, 48, True, BF16, BF16, marks=()),
        case(80, 20, False, FP32, BF16),
        case(3, 2, True, FP16, BF16),
    ],
)
def test_any_head(device, features, rotated, interleaved, dtype, table_dtype):
    check(*operands(device, features, rotated, dtype, table_dtype), interleaved)


@native_only
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    for grad_layout in LAYOUTS:
        q, _ = check(*operands(device, layout=layout), grad_layout=grad_layout)
        assert (q.transpose(1, 2) if layout in ("transposed", "some heads") else q).is_contiguous()


@native_only
def test_each_operand_has_strides_of_its_own(device):
    q = laid_out("some heads", (2, 4, 9, 64), BF16, device)
    k = laid_out("contiguous", (2, 2, 9, 64), BF16, device)
    cos = random(1, 20, 128, dtype=BF16, device=device)[:, 3:12, 64:]
    sin = random(1, 64, 9, dtype=BF16, device=device).transpose(1, 2)
    q, k = check(q, k, cos, sin)
    assert q.transpose(1, 2).is_contiguous() and k.is_contiguous()


@native_only
@pytest.mark.parametrize(
    "sizes", [(0, 2, 2, 3), (2, 2, 2, 0), (2, 2, 0, 3), (2, 0, 2, 3), (1, 1, 1, 1)], ids=str
)
def test_one_element_or_none_along_an_axis(device, sizes):
    batch, *heads, length = sizes
    q, k = (random(batch, count, length, 64, dtype=BF16, device=device) for count in heads)
    check(q, k, *(random(1, length, 64, dtype=BF16, device=device) for _ in range(2)))


def test_one_tensor_may_be_several_operands(native):
    q, _, cos, _ = operands(native)
    expected = rotate(q, q.clone(), cos, cos.clone(), False)
    for _ in range(2):  # the second call is warm
        assert all(map(torch.equal, rotate(q, q, cos, cos, False), expected))


@pytest.mark.parametrize("index", [0, 1])
def test_a_gradient_for_one_of_the_two(native, index):
    tensors = operands(native)
    assert not any(y.requires_grad for y in rotate(*tensors, False))
    x = tensors[index].requires_grad_()
    results = rotate(*tensors, False)
    assert [y.requires_grad for y in results] == [index == 0, index == 1]
    results[index].mul_(2).sum().backward()
    (2 * formula(leaf := exact(x), *map(exact, tensors[2:]), False)).sum().backward()
    assert_rounded(x.grad, leaf.grad, BF16)


def test_only_the_tables_are_saved(native):
    (q, k, cos, sin), saved = operands(native), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        rotate(q.requires_grad_(), k.requires_grad_(), cos, sin, False)
    assert [tensor.data_ptr() for tensor in saved] == [cos.data_ptr(), sin.data_ptr()]


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "on cpu", "other strides"])
def test_saved_tensors_may_be_recomputed_or_moved(native, how):
    q, k, cos, sin = operands(native)
    arguments = q.requires_grad_(), k.requires_grad_(), cos[:1].expand_as(cos), sin, False
    grads = torch.randn_like(q), torch.randn_like(k)
    wanted = torch.autograd.grad(rotate(*arguments), (q, k), grads)
    hooks = {
        "on cpu": torch.autograd.graph.save_on_cpu(pin_memory=native == "cuda"),
        "other strides": torch.autograd.graph.saved_tensors_hooks(spread_out, lambda t: t),
    }
    with hooks.get(how, contextlib.nullcontext()):
        if how in hooks:
            results = rotate(*arguments)
        else:
            results = checkpoint(rotate, *arguments, use_reentrant=how == "reentrant")
    torch.autograd.backward(results, grads)
    assert all(map(torch.equal, (q.grad, k.grad), wanted))


@pytest.mark.cuda
def test_in_a_cuda_graph():
    q, k, cos, sin = operands("cuda")
    grads = torch.randn_like(q), torch.randn_like(k)

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in (q, k)]
        results = rotate(*leaves, cos, sin, False)
        return *(y.detach() for y in results), *torch.autograd.grad(results, leaves, grads)

    assert_replays(step, (q, k, cos, sin, *grads))


class Subclass(torch.Tensor):
    pass


UNSERVED = {
    "rank of q": lambda q, k, cos, sin: (q[0], k[0], cos, sin),
    "rank of cos": lambda q, k, cos, sin: (q, k, cos[0], sin[0]),
    "length of k": lambda q, k, cos, sin: (q, k[:, :, :3], cos, sin),
    "length of cos": lambda q, k, cos, sin: (q, k, cos[:, :1], sin[:, :1]),
    "batch of cos": lambda q, k, cos, sin: (q[:1], k[:1], cos, sin),
    "shape of sin": lambda q, k, cos, sin: (q, k, cos, sin[:1]),
    "odd": lambda q, k, cos, sin: (q, k, cos[..., :3], sin[..., :3]),
    "wider than a head": lambda q, k, cos, sin: (q[..., :8], k[..., :8], cos, sin),
    "huge heads": lambda q, k, cos, sin: (q.repeat(1, 1, 1, 17), k.repeat(1, 1, 1, 17), cos, sin),
    "fp64": lambda q, k, cos, sin: (q, k.double(), cos, sin),
    "dtype of sin": lambda q, k, cos, sin: (q, k, cos, sin.float()),
    "device": lambda q, k, cos, sin: (q, k, cos, sin.to("meta")),
    "learned": lambda q, k, cos, sin: (q, k, cos, sin.requires_grad_()),
    "subclass": lambda q, k, cos, sin: (q, k.as_subclass(Subclass), cos, sin),
}


@pytest.mark.parametrize("name", UNSERVED)
def test_what_is_not_served_is_refused(name):
    rotate(*operands("cpu"), False)
    tensors = UNSERVED[name](*operands("cpu"))
    assert not can_rotate(*tensors)
    with pytest.raises((ValueError, RuntimeError), match=r"cos and sin must be|ask can_rotate"):
        rotate(*tensors, False)


def test_modes_are_not_served():
    tensors = operands("cpu")
    for mode in (FlopCounterMode(display=False), torch.autograd.forward_ad.dual_level()):
        with mode:
            assert not can_rotate(*tensors)
