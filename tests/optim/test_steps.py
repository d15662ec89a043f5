"""A step is taken whole or not at all, and with every option of its groups."""

import copy
import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from blockscale import optim, te
from tests.support.lists import (
    assert_close_lists,
    assert_same_lists,
    random_list,
    set_grads,
    snapshot,
)

KINDS = {
    "AdamW": optim.AdamW,
    "clipped AdamW": functools.partial(optim.AdamW, max_grad_norm=1.0),
    "SGD": functools.partial(optim.SGD, momentum=0.9, dampening=0.5),
    "FusedAdam": te.FusedAdam,
    "capturable FusedAdam": functools.partial(te.FusedAdam, capturable=True),
    "FusedSGD": functools.partial(te.FusedSGD, momentum=0.9, dampening=0.5),
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


class Subclass(torch.nn.Parameter):
    pass


def counts(optimizer):
    return [int(group.get("step", 0)) for group in optimizer.param_groups]


@every_kind
@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("fault", ["alias", "subclass", "expanded", "shape", "dtype", "freed"])
def test_a_refused_step_leaves_no_trace(native, kind, fault, earlier_steps):
    wrap = Subclass if fault == "subclass" else torch.nn.Parameter
    params = [*map(wrap, random_list(native, sizes=[6] * 3))]
    optimizer = kind([{"params": params[:1]}, {"params": params[1:]}], lr=0.1)
    set_grads(params, random_list(native, sizes=[6] * 3))
    for _ in range(earlier_steps):
        optimizer.step()
    before, sound = (snapshot(optimizer), counts(optimizer)), params[2].data
    params[2].data = {
        "expanded": sound[:1].expand(6),
        "shape": sound[:5],
        "dtype": sound.double(),
        "freed": sound.clone(),
    }.get(fault, params[1].data)
    if fault == "freed":
        params[2].untyped_storage().resize_(0)
    with pytest.raises((TypeError, ValueError)):
        optimizer.step()
    params[2].data = sound
    assert_same_lists(snapshot(optimizer), before[0])
    assert counts(optimizer) == before[1]
    assert len(optimizer.state) == 3 * earlier_steps
    optimizer.step()
    assert not any(map(torch.equal, params, before[0]))


@every_kind
@pytest.mark.parametrize("requires_grad", [False, True])
def test_parameters_without_gradients_lie_anywhere(native, kind, requires_grad):
    param, twin = (torch.ones(4, device=native, requires_grad=True) for _ in range(2))
    idle = [torch.ones(4, device=d, requires_grad=requires_grad) for d in ("meta", "cpu", "meta")]
    mixed = kind([{"params": idle[:1]}, {"params": [*idle[1:], param]}], lr=0.1)
    alone = kind([twin], lr=0.1)
    if hasattr(mixed, "init_state"):
        mixed.init_state()
        mixed.step(grad_scale=torch.ones((), device=native))
    for _ in range(2):
        set_grads([param, twin], [twin.detach()] * 2)
        mixed.step()
        alone.step()
    assert_same_lists([param], [twin])


@every_kind
def test_a_limit_for_one_group_is_refused(kind):
    param = torch.ones(4)
    param.grad = torch.ones(4)
    with pytest.raises((ValueError, NotImplementedError), match="max_grad_norm"):
        kind([{"params": [param], "max_grad_norm": 1.0}], lr=0.1)
    optimizer = kind([param], lr=0.1)
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises((ValueError, NotImplementedError), match="max_grad_norm"):
        optimizer.step()
    assert param.eq(1).all()


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        (te.FusedAdam, "adam_w_mode", False),
        (te.FusedAdam, "master_weights", True),
        (te.FusedAdam, "exp_avg_dtype", torch.bfloat16),
        (te.FusedSGD, "wd_after_momentum", True),
    ],
)
def test_tes_groups_must_agree_with_their_optimizer(kind, option, value):
    kind([{"params": [torch.ones(1)], option: value}], lr=0.1, **{option: value})
    with pytest.raises(NotImplementedError, match=f"{option}=.* for one group"):
        kind([{"params": [torch.ones(1)], option: value}], lr=0.1)


def test_a_dispatch_mode_changes_no_step():
    params, twins = (list(torch.ones(2, 4)) for _ in range(2))
    set_grads(params + twins, params + twins)
    optim.AdamW(twins, max_grad_norm=1.0).step()
    with FlopCounterMode(display=False):
        optim.AdamW(params, max_grad_norm=1.0).step()
    assert_same_lists(params, twins)


def test_a_group_overrides_each_further_option(native):
    further = {"master_weights": True, "bias_correction": False, "moment_dtype": torch.bfloat16}
    plain = {"master_weights": False, "bias_correction": True, "moment_dtype": torch.float32}
    for defaults, options in ((further, plain), (plain, further)):
        param = torch.ones(9, dtype=torch.bfloat16, device=native)
        twin = param.clone()
        grouped = optim.Adam([{"params": [param], **options}], lr=0.1, **defaults)
        direct = optim.Adam([twin], lr=0.1, **options)
        set_grads([param, twin], [twin, twin])
        grouped.step()
        direct.step()
        assert_same_lists(snapshot(grouped), snapshot(direct))


def test_moments_follow_a_change_of_their_dtype(native):
    param = torch.ones(9, device=native)
    optimizer, param.grad = optim.Adam([param], betas=(0.5, 0.5)), param.clone()
    for dtype, moment in ((torch.float32, 0.5), (torch.bfloat16, 0.75), (torch.float32, 0.875)):
        optimizer.param_groups[0]["moment_dtype"] = dtype
        optimizer.step()
        assert_close_lists(
            [optimizer.state[param]["exp_avg"]], [param.to(dtype).clone().fill_(moment)]
        )


def test_adamw_keeps_each_groups_kind_of_decay():
    groups = [{"params": [torch.ones(1)]}, {"params": [], "decoupled_weight_decay": False}]
    adam = optim.Adam([{"params": group["params"]} for group in groups])
    optimizer = copy.deepcopy(optim.AdamW(groups))
    optimizer.load_state_dict(adam.state_dict())
    assert [group["decoupled_weight_decay"] for group in optimizer.param_groups] == [True, False]


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_fused_adam_counts_the_steps_of_an_empty_group(native, capturable):
    param = torch.ones(4, device=native, requires_grad=True)
    groups = [{"params": []}, {"params": [param]}, {"params": []}]
    optimizer, scaler = te.FusedAdam(groups, capturable=capturable), torch.amp.GradScaler(native)
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.load_state_dict(optimizer.state_dict())
    assert counts(optimizer) == [2, 2, 2]
