"""Stochastic rounding of bf16 moments and parameters."""

import math

import pytest
import torch

from blockscale import multi_tensor, optim
from blockscale.reference import philox
from tests.support.lists import (
    assert_same_lists,
    clones,
    guarded_copies,
    random_list,
    set_grads,
    snapshot,
)

BF16 = torch.bfloat16
BOTH = {"stochastic_moments": True, "stochastic_params": True}


def random_bits(step, size):
    """Of the first moment, the second and the parameter."""
    low, high = philox.noise(torch.tensor(step), size, 2, 2).unbind(1)
    return low, high, low ^ high


def rounded(values, bits):
    return ((values.view(torch.int32) + bits) >> 16).to(torch.int16).view(BF16)


def check_sgd(device, size, offset):
    """Each result is one rounding of exact terms, so every backend has the same."""
    p, g, m = random_list("cpu", [BF16], [size] * 3)
    first, _, of_param = random_bits(6, size)
    buffer = m.float() / 2 + g.float()
    expected = rounded(p.float() - buffer / 64, of_param), rounded(buffer, first)
    (p, g, m), _ = guarded_copies(clones([p, g, m], device), [offset] * 3)
    steps = [torch.tensor(5.0, device=device)]
    multi_tensor.sgd([p], [g], [m], lr=2**-6, momentum=0.5, first_run=steps, **BOTH)
    assert_same_lists([p, m], expected)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.interpreted
def test_sgd_takes_the_bits_of_its_step_and_place(device, offset):
    check_sgd(device, 4096 + 77, offset)


def test_the_bits_go_on_through_a_long_tensor(native):
    check_sgd(native, 2**18 + 100, 0)


def test_adam_takes_the_bits_of_its_step_and_place(device):
    size = 2048 + 76
    p, g, m, v, largest = random_list("cpu", [BF16], [size] * 5)
    v, largest = v.abs(), largest.abs()
    first, second, of_param = random_bits(9, size)
    new_v = v.float() / 2 + g.float().square() / 2
    expected = [
        rounded(m.float() / 2 + g.float() / 2, first),
        rounded(new_v, second),
        rounded(new_v.maximum(largest.float()), second),
    ]
    # The second item is transposed, and has an fp32 parameter, which stays as it is computed.
    lists = [clones([t, t.view(4, -1).T], device) for t in (p, g, m, v, largest)]
    lists[0][1] = lists[0][1].float()
    options = {"step": 9, "beta1": 0.5, "beta2": 0.5, "max_exp_avg_sqs": lists[4]}
    multi_tensor.adam(*lists[:4], **options, **BOTH)
    assert_same_lists([role[0] for role in lists[2:]], expected)
    assert_same_lists([role[1].T.flatten() for role in lists[2:]], expected)
    assert_same_lists([lists[0][0]], [rounded(lists[0][1].T.flatten().cpu(), of_param)])


def test_an_empty_shard_and_a_scalar(device):
    p, g = ([torch.ones(s, dtype=BF16, device=device) for s in ((0, 3), ())] for _ in "pg")
    steps = [torch.zeros((), device=device) for _ in p]
    multi_tensor.sgd(p, g, lr=0.25, first_run=steps, **BOTH)
    assert p[1] == 0.75
    assert steps == [1, 1]


def test_special_values_stay(device):
    grad = torch.tensor([0, 0x7F800000, 0x7FFFFFFF, -1, -0x800000], dtype=torch.int32).repeat(20)
    grad = grad.view(torch.float32).to(device)
    p, m = (torch.zeros_like(grad, dtype=BF16) for _ in "pm")
    steps = [torch.zeros((), device=device)]
    multi_tensor.sgd([p], [grad], [m], lr=1, momentum=0.5, first_run=steps, **BOTH)
    assert_same_lists([p, m], clones([0 - grad, grad], dtype=BF16))


def test_a_bf16_second_moment_decays(native):
    param = torch.zeros(4096, device=native)
    optimizer = optim.AdamW([param], moment_dtype=BF16)
    for step in range(301):
        param.grad = torch.full_like(param, step == 0)
        optimizer.step()
    moment = optimizer.state[param]["exp_avg_sq"].float().mean().item()
    assert moment == pytest.approx(0.001 * 0.999**300, rel=0.01)


def test_a_bf16_momentum_decays(native):
    param = torch.zeros(4096, device=native)
    optimizer = optim.SGD([param], momentum=0.999, moment_dtype=BF16)
    for step in range(101):
        param.grad = torch.full_like(param, step == 0)
        optimizer.step()
    moment = optimizer.state[param]["momentum_buffer"].float().mean().item()
    assert moment == pytest.approx(0.999**100, rel=0.01)


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_small_updates_of_bf16_parameters_add_up(native, kind):
    chosen, plain = (torch.ones(4096, dtype=BF16, device=native) for _ in range(2))
    optimizer = kind([{"params": [chosen], "stochastic_rounding": True}, {"params": [plain]}], 5e-4)
    set_grads([chosen, plain], [plain, plain])
    for _ in range(100):
        optimizer.step()
    assert chosen.float().mean().item() == pytest.approx(0.95, abs=0.001)
    assert plain.eq(1).all()


@pytest.mark.parametrize(("kind", "options"), [(optim.AdamW, {}), (optim.SGD, {"momentum": 0.9})])
def test_replicas_agree_whatever_else_they_hold_or_skip(native, kind, options):
    options = options | {"moment_dtype": BF16, "stochastic_rounding": True}
    other, param = random_list(native, [BF16], [50, 300])
    twin = param.clone()
    alone, second = kind([param], **options), kind([other, twin], **options)
    generator = torch.get_rng_state()
    for _ in range(3):
        twin.grad = torch.full_like(twin, math.inf)
        second.step(grad_scale=1.0)
        set_grads([param, other, twin], [param, other, param])
        alone.step()
        second.step()
    assert_same_lists(snapshot(alone), [twin, *second.state[twin].values()])
    assert torch.equal(torch.get_rng_state(), generator)


def test_what_cannot_be_rounded_stochastically_is_refused():
    param = torch.ones(2, dtype=torch.float16)
    param.grad = param.clone()
    with pytest.raises(TypeError, match="parameter 0 of group 0 is fp16"):
        optim.SGD([param], stochastic_rounding=True).step()
    with pytest.raises(ValueError, match="without masters"):
        optim.AdamW([param], stochastic_rounding=True, store_param_remainders=True)
    with pytest.raises(ValueError, match="list of step counts"):
        multi_tensor.sgd([param], [param.grad], stochastic_params=True)
    with pytest.raises(ValueError, match="without masters"):
        multi_tensor.sgd(
            [param],
            [param.grad],
            masters=[None],
            first_run=[torch.zeros(())],
            stochastic_params=True,
        )
