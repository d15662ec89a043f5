"""A bad argument is named, and nothing has changed."""

import random
from contextlib import nullcontext

import pytest
import torch

from blockscale import multi_tensor, optim
from blockscale.multi_tensor import adam, norm, scale, sgd
from tests.support.helpers import zero_tensor
from tests.support.lists import assert_same_lists, clones, random_list, set_grads

META = torch.ones(6, device="meta")
CASES = {
    "scale must have dtype torch.float32, got torch.float16": lambda x: scale(x, x[0][0].half()),
    r"scale must have one element, got shape \(2,\)": lambda x: scale(x, x[0][:2].clone()),
    "scale must be on device .* got meta": lambda x: scale(x, META[0]),
    "scale must be a number or a tensor, got str": lambda x: scale(x, "2"),
    "scale must be a number or a tensor, got None": lambda x: scale(x, None),
    r"scale overlaps tensors\[1\]": lambda x: scale(x, x[1][2]),
    "found_inf must be a tensor, got float": lambda x: scale(x, 2, found_inf=0.0),
    "found_inf must have dtype torch.int32 or": lambda x: norm(x, found_inf=x[0][0].long()),
    "tensors must be a list of tensors, got Tensor": lambda x: scale(x[0], 2),
    "out must have 4 items, as tensors has, got 3": lambda x: scale(x, 2, x[:3]),
    r"out\[1\] must have shape \(6,\), as tensors\[1\]": lambda x: scale(
        x[:2], 2, [x[2], x[3][1:]]
    ),
    r"out\[0\] overlaps tensors\[1\]": lambda x: scale(x[:2], 2, [x[1], x[2]]),
    r"tensors\[4\] overlaps tensors\[0\]": lambda x: scale([*x, x[0]], 2),
    r"tensors\[4\] must be on device .* got meta": lambda x: scale([*x, META], 2),
    r"tensors\[4\] must be a torch.Tensor, got NoneType": lambda x: scale([*x, None], 2),
    r"tensors\[0\] must be a torch.Tensor, got float": lambda x: norm([1.0]),
    r"tensors\[4\] must be a dense tensor": lambda x: norm([*x, x[0].to_sparse()]),
    r"tensors\[4\] must have dtype .* got torch.float64": lambda x: scale([*x, x[0].double()], 2),
    r"tensors\[1\] is written": lambda x: scale([x[0], x[1][:1].expand(3)], 2),
    r"params\[0\] is written": lambda x: sgd([x[0].unfold(0, 4, 2)], [torch.ones(2, 4)]),
    r"tensors\[1\] overlaps tensors\[0\]": lambda x: scale([x[0][:5:2], x[0][2::2]], 2),
    r"params\[1\] overlaps params\[0\]": lambda x: sgd([x[0][::2], x[0][3:]], [x[1][:3]] * 2),
    r"out\[0\] overlaps tensors\[0\]": lambda x: scale(
        [x[0][2:].view(2, 2)], 2, [x[0][:4].view(2, 2).T]
    ),
    "scale must not be a negated view": lambda x: scale(x[1:], x[0][0]._neg_view()),
    r"steps\[0\] must not be a negated": lambda x: sgd(
        *zip(x[:3]), momentum=0.5, first_run=[x[3][0]._neg_view()]
    ),
    "ZeroTensors": lambda x: scale([*x[:3], zero_tensor(x[3])], 2),
    "ord must be 2 or math.inf, got 1": lambda x: multi_tensor.norms(x, 1),
    "grads must have 2 items, as params has, got 1": lambda x: sgd(x[:2], x[2:3]),
    r"grads\[1\] must be a dense": lambda x: sgd(x[:2], [x[2], x[3].to_sparse()]),
    "momentum needs momentum_buffers": lambda x: sgd(x[:2], x[2:], momentum=0.9),
    "go together": lambda x: sgd(x[:2], x[2:], max_grad_norm=1.0),
    r"masters\[0\] holds int16 remainders": lambda x: sgd(x[:1], x[1:2], masters=[x[2].short()]),
    r"masters\[0\] must have dtype": lambda x: sgd(x[:1], x[1:2], masters=[x[2].bfloat16()]),
    "step must be a whole number": lambda x: adam(*zip(x), step=0),
    r"steps\[0\] must have one element": lambda x: adam(*zip(x), step=[x[0].clone()]),
    r"exp_avg_sqs\[0\] overlaps exp_avgs\[0\]": lambda x: adam(*zip([*x[:3], x[2]]), step=1),
}


@pytest.mark.parametrize("message", CASES)
def test_functions(native, message):
    tensors = random_list(native, sizes=[6] * 4)
    scale(tensors, torch.ones((), device=native))  # a warm plan must not let the fault through
    before = clones(tensors)
    with pytest.raises((TypeError, ValueError), match=message):
        CASES[message](tensors)
    assert_same_lists(tensors, before)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("fault", ["sparse", "device", "dtype", "grad_scale", "lr"])
def test_a_fault_in_the_last_group_leaves_the_first_alone(native, kind, fault):
    params = random_list(native, sizes=[6] * 3)
    params[2] = {"device": META.clone(), "dtype": params[2].double()}.get(fault, params[2])
    set_grads(params, random_list(native, sizes=[6] * 3))
    optimizer = kind([{"params": params[:1]}, {"params": params[1:]}])
    before, grad_scale = clones(params[:2]), None
    message = "parameter 1 of group 1 must"
    if fault == "sparse":
        params[2].grad, message = (
            params[2].grad.to_sparse(),
            f"the gradient of {message} be a dense",
        )
    elif fault == "grad_scale":
        grad_scale, message = torch.ones(2, device=native), "grad_scale must have one element"
    elif fault == "lr":
        optimizer.param_groups[1]["lr"], message = META[0], "lr must be on device"
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(grad_scale=grad_scale)
    assert_same_lists(params[:2], before)


def test_a_parameter_that_has_outgrown_its_state_is_placed():
    params = [torch.ones(2), torch.ones(2)]
    optimizer, params[1].grad = optim.Adam(params), torch.ones(2)
    optimizer.step()
    params[1].data = params[1].grad.data = torch.ones(3)
    with pytest.raises(ValueError, match=r"exp_avgs\[0\] must .* 0 is parameter 1 of group 0"):
        optimizer.step()


def test_a_named_parameter_is_called_by_its_name():
    model = torch.nn.Embedding(4, 2, sparse=True)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="the gradient of parameter weight must be a dense"):
        optim.Adam(model.named_parameters()).step()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.Adam, {"lr": -1}, "lr must be at least 0"),
        (optim.Adam, {"betas": (0.9, 1.0)}, "beta2 must be at least 0 and below 1"),
        (optim.Adam, {"betas": (0.9, 1 - 1e-8)}, "below 1 in fp32"),
        (optim.SGD, {"lr": torch.tensor(-0.1)}, "lr must be at least 0"),
        (optim.AdamW, {"lr": torch.ones(2)}, "lr must have one element"),
        (optim.AdamW, {"moment_dtype": torch.float16}, "moment_dtype must be"),
        (optim.AdamW, {"differentiable": True}, "not supported"),
        (optim.SGD, {"nesterov": True}, "nesterov needs a momentum"),
        (optim.SGD, {"max_grad_norm": -1}, "max_grad_norm must be at least 0"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind([torch.ones(1)], **options)


def test_written_views_are_refused_just_if_they_share_an_element():
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        matrix, views = torch.zeros(6, 8), []
        for _ in range(3):
            rows, columns = (
                slice(start, start + rng.randint(1, 5), rng.randint(1, 3))
                for start in (rng.randrange(6), rng.randrange(8))
            )
            view = matrix[rows, columns].add_(1)
            views.append(view.T if rng.random() < 0.5 else view)
        is_shared = bool(matrix.max() > 1)
        outcomes.add(is_shared)
        with pytest.raises(ValueError, match="overlaps") if is_shared else nullcontext():
            scale(views, 0.0)
        assert matrix.any() == is_shared
    assert outcomes == {False, True}


def test_no_view_that_overlaps_itself_is_written():
    rng, refused = random.Random(0), 0
    for _ in range(300):
        shape, strides = ([rng.randint(low, 6) for _ in range(3)] for low in (1, 0))
        strides[rng.randrange(3)] *= 8
        places = torch.arange(400.0).as_strided(shape, strides)
        if places.unique().numel() < places.numel():
            refused += 1
            with pytest.raises(ValueError, match="memory of their own"):
                scale([places], 2)
        dense = torch.ones(shape).permute(rng.sample(range(3), 3))
        view = dense[tuple(slice(None, None, rng.randint(1, 4)) for _ in range(3))]
        scale([view], 2)
        assert dense.sum() == dense.numel() + view.numel()
    assert refused > 100
