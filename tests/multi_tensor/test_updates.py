"""The functional `adam` and `sgd` against their formulas in fp64."""

import math

import pytest
import torch

from blockscale import multi_tensor
from tests.support.helpers import DTYPES, zero_tensor
from tests.support.lists import (
    assert_close_lists,
    assert_same_lists,
    clones,
    flag,
    guarded_copies,
    random_list,
)
from tests.support.ops import opchecked

#: Exact in fp32, so that fp64 starts from the same values.
ADAM = {"lr": 0.125, "beta1": 0.75, "beta2": 1 - 2**-10, "eps": 2**-10, "weight_decay": 0.25}
SGD = {"lr": 0.125, "momentum": 0.75, "dampening": 0.25, "weight_decay": 0.5}


def adam_lists(device, dtypes=(torch.float32,), moments=torch.float32, **options):
    p, g, m, v = (random_list(device, dtypes, **options) for _ in range(4))
    return p, g, clones(m, dtype=moments), [x.square().to(moments) for x in v]


def expected_adam(lists, step, factor=1, decoupled_weight_decay=False, bias_correction=True):
    lr, beta1, beta2, eps, decay = ADAM.values()
    c1, c2 = (1 - beta**step if bias_correction else 1 for beta in (beta1, beta2))
    for tensors in zip(*lists, strict=True):
        p, g, m, v = clones(tensors, "cpu", torch.float64)
        g = g * factor + (0 if decoupled_weight_decay else decay * p)
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        u = m / c1 / ((v / c2).sqrt() + eps) + (decay * p if decoupled_weight_decay else 0)
        yield [x.to(t.dtype) for x, t in zip((p - lr * u, tensors[1], m, v), tensors, strict=True)]


def check_lists(lists, expected):
    for actual, wanted in zip(zip(*lists, strict=True), expected, strict=True):
        assert_close_lists(actual, wanted)


@pytest.mark.parametrize("step", [1, 2, 777, 2**24])
@pytest.mark.parametrize(
    "options", [{}, {"decoupled_weight_decay": True}, {"bias_correction": False}], ids=str
)
def test_adam(device, step, options):
    lists = adam_lists(device)
    expected = list(expected_adam(lists, step, **options))
    multi_tensor.adam(*lists, step=step, **ADAM, **options)
    check_lists(lists, expected)


@pytest.mark.parametrize("moments", [torch.float32, torch.bfloat16])
def test_adam_on_mixed_dtypes_at_odd_offsets(device, moments):
    plain = adam_lists(device, DTYPES, moments, sizes=(4096 + 9, 0, 3))
    expected = list(expected_adam(plain, 3))
    offsets = [[int(item == 3 * role) for item in range(9)] for role in range(4)]
    lists, buffers = zip(*map(guarded_copies, plain, offsets), strict=True)
    multi_tensor.adam(*lists, step=3, **ADAM)
    check_lists(lists, expected)
    for role in buffers:
        for buffer in role:
            buffer.to_host().check_guards()


@pytest.mark.parametrize(("norm", "factor"), [(8.0, 2 / 8 / 3), (1.0, 1 / 3)])
@pytest.mark.parametrize("step_dtype", [torch.int32, torch.float32])
def test_numbers_and_tensors_give_the_same_bytes(device, norm, factor, step_dtype):
    numbers = ADAM | {"grad_scale": 3.0, "grad_norm": norm, "max_grad_norm": 2.0}
    tensors = {name: torch.tensor(value, device=device) for name, value in numbers.items()}
    first = adam_lists(device)
    second, expected = list(map(clones, first)), list(expected_adam(first, 5, factor))
    multi_tensor.adam(*first, step=5, skip=False, **numbers)
    multi_tensor.adam(*second, step=flag(device, step_dtype, 5), skip=flag(device), **tensors)
    check_lists(first, expected)
    for a, b in zip(first, second, strict=True):
        assert_same_lists(a, b)


def test_a_large_tensor_in_another_memory_order(native):
    lists = [[x.view(600, 500).T for x in role] for role in adam_lists(native, sizes=[300_000])]
    expected = list(expected_adam(lists, 2))
    multi_tensor.adam(*lists, step=2, **ADAM)
    check_lists(lists, expected)


@pytest.mark.interpreted
def test_each_parameter_has_its_own_count(device):
    lists = adam_lists(device, sizes=(2100, 0, 5))
    steps = [torch.tensor(count, device=device) for count in (0.0, 4.0, 9.0)]
    expected = [list(expected_adam(lists, step))[i] for i, step in enumerate((1, 5, 10))]
    multi_tensor.adam(*lists, step=steps, **ADAM)
    check_lists(lists, expected)
    assert [step.item() for step in steps] == [1, 5, 10]


@pytest.mark.parametrize("skip", [True, (torch.int32, -(2**31)), (torch.float32, 0.5)], ids=str)
def test_skip_writes_nothing(device, skip):
    skip = skip if skip is True else flag(device, *skip)
    p, g, m, v = adam_lists(device)
    steps = [torch.zeros((), device=device) for _ in p]
    before = clones([*p, *m, *v, *steps])
    multi_tensor.adam(p, g, m, v, step=steps, skip=skip)
    multi_tensor.sgd(p, g, m, momentum=0.9, first_run=steps, skip=skip)
    assert_same_lists([*p, *m, *v, *steps], before)


def test_tensors_with_other_strides_than_their_parameter(device):
    lists = [[x.view(6, 8) for x in role] for role in adam_lists(device, sizes=[48] * 4)]
    for role in range(4):
        lists[role][role] = lists[role][role].T.contiguous().T
    lists[0][1] = torch.randn(6, 16, device=device)[:, ::2]
    lists[1][2] = lists[1][2][:1].expand(6, 8)
    expected = list(expected_adam(lists, 1))
    multi_tensor.adam(*lists, step=1, **ADAM)
    check_lists(lists, expected)


def test_masters_and_remainders_hold_the_fp32_trajectory(device):
    params = random_list(device, [torch.bfloat16, *DTYPES], sizes=(2100,))
    grads, weights = [torch.randn_like(p) for p in params], clones(params, dtype=torch.float32)
    masters = [torch.zeros_like(params[0], dtype=torch.int16), *clones(weights[1:3]), None]
    for tensors, extra in ((params, {"masters": masters}), (weights, {})):
        m, v = ([torch.zeros_like(weight) for weight in weights] for _ in "mv")
        for step in (1, 2, 3):
            multi_tensor.adam(tensors, grads, m, v, step=step, **extra)
            multi_tensor.sgd(tensors, grads, **extra)
    joined = ((params[0].view(torch.int16).int() << 16) + masters[0]).view(torch.float32)
    assert_same_lists([joined, *masters[1:3], params[3]], weights)
    assert_same_lists(params[1:3], [weights[1].bfloat16(), weights[2].half()])


def test_a_remainders_tie_goes_away_from_zero_and_its_nan_shows(device):
    param = torch.tensor([1.0, -1.0, 1.0], dtype=torch.bfloat16, device=device)
    grad = torch.tensor([-(2**-8), 2**-8, math.nan], device=device)
    remainder = torch.zeros(3, dtype=torch.int16, device=device)
    multi_tensor.sgd([param], [grad], lr=1, masters=[remainder])
    assert param[:2].tolist() == [1 + 2**-7, -1 - 2**-7]
    assert remainder[:2].tolist() == [-(2**15)] * 2
    assert param[2].isnan()


def test_a_zeroed_parameter_ignores_a_negative_remainder(device):
    param = torch.tensor([0.0, -0.0], dtype=torch.bfloat16, device=device)
    remainder = torch.full((2,), -5, dtype=torch.int16, device=device)
    multi_tensor.sgd([param], [torch.ones_like(param)], lr=1, masters=[remainder])
    assert (param.tolist(), remainder.tolist()) == ([-1, -1], [0, 0])


@pytest.mark.parametrize("first_run", [False, True])
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("after", [False, True])
def test_sgd(device, first_run, nesterov, after):
    lists = [random_list(device, sizes=(2100, 3)) for _ in range(3)]
    lr, momentum, dampening, decay = SGD.values()
    expected = []
    for tensors in zip(*lists, strict=True):
        p, g, buffer = clones(tensors, "cpu", torch.float64)
        g = g / 4 + (0 if after else decay * p)
        buffer = g if first_run else buffer * momentum + (1 - dampening) * g
        g = (g + momentum * buffer if nesterov else buffer) + (decay * p if after else 0)
        expected.append(clones([p - lr * g, tensors[1], buffer], dtype=torch.float32))
        if first_run:
            tensors[2].fill_(math.nan)
    options = {"first_run": first_run, "nesterov": nesterov, "wd_after_momentum": after}
    multi_tensor.sgd(*lists, grad_scale=4, **SGD, **options)
    check_lists(lists, expected)


def test_opcheck():
    p, g, m, v = adam_lists("cpu", sizes=(5, 3))
    found, steps = flag("cpu"), [torch.zeros(()) for _ in p]
    names = [f"multi_tensor_{name}" for name in ("scale", "norm", "adam", "sgd", "update_scales")]
    with opchecked(*names):
        multi_tensor.scale(g, 0.5, found_inf=found)
        multi_tensor.norms(g, found_inf=found)
        multi_tensor.adam(p, g, m, v, step=steps, masters=[p[0].clone(), None], skip=found)
        multi_tensor.sgd(p, g, m, momentum=0.5)
        multi_tensor.update_scales(v, steps, "fp8")


@pytest.mark.parametrize("place", range(4))
def test_a_negated_view_is_not_taken_for_its_memory(native, place):
    expected = [torch.rand(70, device=native) for _ in range(4)]
    tensors = clones(expected)
    tensors[place] = (-tensors[place])._neg_view()
    for each in (expected, tensors):  # the first leaves a warm plan
        multi_tensor.adam(*zip(each), step=2, **ADAM)
    assert_same_lists([tensor.resolve_neg() for tensor in tensors], expected)


def test_a_gradient_without_memory_is_zeros(native):
    params = [torch.ones(70, device=native) for _ in range(2)]
    for param, make in zip(params, (torch.zeros_like, zero_tensor), strict=True):
        multi_tensor.sgd([param], [make(param)], lr=0.5, weight_decay=0.5)
        assert (param == 0.75).all() and multi_tensor.norm([make(param)]) == 0


def test_parameters_may_interleave(native):
    matrix, grad = torch.ones(5, 6, device=native), torch.ones(5, 2, device=native)
    multi_tensor.sgd(matrix.split(2, dim=1), [grad, 2 * grad, 3 * grad], lr=1.0)
    assert matrix.tolist() == [[0, 0, -1, -1, -2, -2]] * 5
