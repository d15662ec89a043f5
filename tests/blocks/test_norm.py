"""The RMS norm and its gradients, against autograd in fp64."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from blockscale.jobs.blocks import NormGradientJob
from blockscale.nn.step.norm import rms_norm
from blockscale.ops.blocks.norm import plan_norm_gradients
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

EPS = 1e-5
# Ada's path is Hopper's without the dependent launch, and Ampere's has that too.
pytestmark = pytest.mark.not_on("sm89")
native_only = pytest.mark.not_on("reference", "sm80")


def expected(x, weight, grad):
    """The result, dx and dw."""
    x, weight = exact(x), exact(torch.ones(x.shape[-1]) if weight is None else weight)
    y = x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight
    return y, *torch.autograd.grad(y, (x, weight), grad.cpu().double())


def assert_dw(dw, wanted, weight):
    # The interpreter's store truncates to bf16.
    assert_rounded(dw, wanted, weight.dtype, ulps=0.5 if dw.is_cuda else 1)


def check_gradients(grad, x, weight, needs_dx=True, needs_dw=True):
    dtype = None if weight is None else weight.dtype
    job = NormGradientJob(x.dtype, *x.shape, x.stride(0), grad.stride(0), dtype, needs_dx, needs_dw)
    gradients = plan_norm_gradients(job, x.device)
    rstd = (x.double().square().mean(1) + EPS).rsqrt().float()
    dx, dw = gradients(grad, x, weight, rstd)
    _, wanted_dx, wanted_dw = expected(x, weight, grad)
    assert (dx is not None, dw is not None) == (needs_dx, needs_dw)
    if needs_dx:
        assert dx.is_contiguous()
        assert_rounded(dx, wanted_dx, x.dtype)
    if needs_dw:
        assert_dw(dw, wanted_dw, weight)
        assert torch.equal(dw, gradients(grad, x, weight, rstd)[1])


def case(*values, marks=native_only):
    return pytest.param(*values, marks=marks, id="-".join(map(str, values)))


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "weight_dtype"),
    [
        case(300, 72, BF16, FP32, marks=pytest.mark.interpreted),
        case(3, 8200, FP16, FP16, marks=pytest.mark.interpreted),
        case(9, 4096, BF16, BF16, marks=()),
        case(5, 5120, BF16, FP32),
        case(7, 1001, FP32, BF16),
        case(70, 1, FP16, FP32),
        case(2, 16385, BF16, FP32),
        case(0, 64, BF16, FP32),
        case(4, 0, BF16, FP32),
    ],
)
def test_gradients_of_any_size(device, rows, columns, dtype, weight_dtype):
    grad, x = (random(rows, columns, dtype=dtype, device=device) for _ in range(2))
    check_gradients(grad, x, random(columns, dtype=weight_dtype, device=device))


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "columns"), [(1500, 4096), (40001, 128), (300, 5120)])
def test_programs_that_take_many_tiles(rows, columns):
    grad, x = (random(rows, columns, dtype=BF16, device="cuda") for _ in range(2))
    check_gradients(grad, x, random(columns, dtype=FP32, device="cuda"))


@native_only
@pytest.mark.parametrize(("offset", "padding"), [(0, 16), (1, 16), (0, 3)])
def test_gradients_of_padded_and_misaligned_rows(device, offset, padding):
    x = random(37, 128 + padding, dtype=BF16, device=device, offset=offset)
    grad = random(37, 128 + 2 * padding, dtype=BF16, device=device)
    x[:, 128:] = grad[:, 128:] = torch.nan
    weight = random(128, dtype=FP32, device=device, offset=offset)
    check_gradients(grad[:, :128], x[:, :128], weight)


@native_only
@pytest.mark.parametrize("columns", [128, 8200])
@pytest.mark.parametrize("wanted", ["dx", "dw", "no weight", "neither"])
def test_only_what_is_needed(device, columns, wanted):
    grad, x = (random(3, columns, dtype=BF16, device=device) for _ in range(2))
    weight = None if wanted == "no weight" else random(columns, dtype=FP32, device=device)
    check_gradients(grad, x, weight, wanted in ("dx", "no weight"), wanted == "dw")


def check_norm(x, weight, grad, norm=rms_norm):
    leaves = [tensor.requires_grad_() for tensor in (x, weight) if tensor is not None]
    y = norm(x, weight, EPS)
    dx, *dw = torch.autograd.grad(y, leaves, grad)
    wanted_y, wanted_dx, wanted_dw = expected(x, weight, grad)
    assert_rounded(y, wanted_y, x.dtype)
    assert_rounded(dx, wanted_dx, x.dtype)
    if weight is not None:
        assert_dw(dw[0], wanted_dw, weight)
    assert y._base is None
    assert dx.stride() == y.stride()
    return y


#: Tensors of shape [2, 3, 5, 128], from a function that makes contiguous ones.
LAYOUTS = {
    "contiguous": lambda new: new(2, 3, 5, 128),
    "transposed": lambda new: new(2, 5, 3, 128).transpose(1, 2),
    "padded": lambda new: new(2, 3, 5, 144)[..., :128],
    "some heads": lambda new: new(2, 5, 7, 128)[:, :, 2:5].transpose(1, 2),
    "strided rows": lambda new: new(2, 3, 128, 5).transpose(2, 3),
    "expanded": lambda new: new(128).expand(2, 3, 5, 128),
    "negated": lambda new: torch._neg_view(new(2, 3, 5, 128)),
}


def laid_out(name, device):
    return LAYOUTS[name](lambda *shape: random(*shape, dtype=BF16, device=device))


@native_only
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    weight = random(128, dtype=FP32, device=device)
    order = "transposed" if layout in ("transposed", "some heads") else "contiguous"
    for grad in (laid_out(name, device) for name in LAYOUTS):
        y = check_norm(laid_out(layout, device), weight, grad)
        assert y.stride() == laid_out(order, device).stride()


@native_only
@pytest.mark.parametrize("shape", [(128,), (1, 1, 128), (2, 0, 128), (3, 0)], ids=str)
def test_any_rank_and_no_elements(device, shape):
    x, grad = (random(*shape, dtype=BF16, device=device) for _ in range(2))
    check_norm(x, random(shape[-1], dtype=FP32, device=device), grad)


@native_only
@pytest.mark.parametrize("kind", ["none", "strided", "fp16", "negated"])
def test_any_weight(device, kind):
    weights = random(128, 2, dtype=FP32, device=device)
    strided = weights[:, 0]
    negated = torch._neg_view(strided.clone())
    weight = {"none": None, "strided": strided, "fp16": strided.half(), "negated": negated}[kind]
    check_norm(laid_out("transposed", device), weight, laid_out("contiguous", device))


def test_a_transposed_input_is_not_copied(native):
    x, grad = laid_out("transposed", native).requires_grad_(), laid_out("transposed", native)
    weight, saved = random(128, dtype=FP32, device=native), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = rms_norm(x, weight, EPS)
    assert [tensor.data_ptr() for tensor in saved[:2]] == [x.data_ptr(), weight.data_ptr()]
    assert [tensor.shape for tensor in saved[2:]] == [(30,)]
    y.mul_(2).backward(grad)
    assert_rounded(x.grad, expected(x, weight, 2 * grad)[1], BF16)


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "on cpu", "other strides"])
def test_saved_tensors_may_be_recomputed_or_moved(native, how):
    x, grad = laid_out("transposed", native).requires_grad_(), laid_out("contiguous", native)
    weight = random(128, dtype=FP32, device=native).requires_grad_()
    wanted = torch.autograd.grad(rms_norm(x, weight, EPS), (x, weight), grad)
    hooks = {
        "on cpu": torch.autograd.graph.save_on_cpu(pin_memory=native == "cuda"),
        "other strides": torch.autograd.graph.saved_tensors_hooks(spread_out, lambda t: t),
    }
    with hooks.get(how, contextlib.nullcontext()):
        if how in hooks:
            y = rms_norm(x, weight, EPS)
        else:
            y = checkpoint(rms_norm, x, weight, EPS, use_reentrant=how == "reentrant")
    y.backward(grad)
    assert all(map(torch.equal, (x.grad, weight.grad), wanted))


def test_without_gradients_there_is_no_node(native):
    x, weight = laid_out("transposed", native), random(128, dtype=FP32, device=native)
    plain = rms_norm(x, weight, EPS)
    tracked = rms_norm(x, weight.requires_grad_(), EPS)
    with torch.inference_mode():
        inferred = rms_norm(x, weight, EPS)
    assert [y.requires_grad for y in (plain, tracked, inferred)] == [False, True, False]
    assert torch.equal(plain, tracked) and torch.equal(plain, inferred)


@pytest.mark.cuda
def test_in_a_cuda_graph():
    x, grad = laid_out("transposed", "cuda"), laid_out("contiguous", "cuda")
    weight = random(128, dtype=FP32, device="cuda")

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
        y = rms_norm(*leaves, EPS)
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    assert_replays(step, (x, weight, grad))


def test_errors():
    x = torch.randn(4, 8, requires_grad=True)
    with pytest.raises(ValueError, match=r"weight must have shape \(8,\)"):
        rms_norm(x, torch.ones(4), EPS)
    with pytest.raises(TypeError, match="x's dtype must be"):
        rms_norm(x.double(), None, EPS)
    with pytest.raises(ValueError, match="eps must be"):
        rms_norm(x, None, -1.0)
    for mode in (FlopCounterMode(display=False), torch.autograd.forward_ad.dual_level()):
        with mode, pytest.raises(RuntimeError, match="takes plain tensors outside"):
            rms_norm(x, None, EPS)
    with pytest.raises(ValueError, match="has no weight"):
        plan_norm_gradients(NormGradientJob(FP32, 4, 8, 8, 8, None, True, True), x.device)
    y = rms_norm(changed := x.clone(), None, EPS)
    changed.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
