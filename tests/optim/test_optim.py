"""The optimizers and `clip_grad_norm_` beside torch's."""

import copy
import io
import math

import pytest
import torch

from blockscale import optim
from tests.support.lists import (
    assert_close_lists,
    assert_same_lists,
    clones,
    random_list,
    set_grads,
    snapshot,
)

SIZES = (40, 3, 17)
OPTIONS = [
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "maximize": True, "betas": (0.9, 0.5)}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
]
STATEFUL = [OPTIONS[3], OPTIONS[4], OPTIONS[6], OPTIONS[7]]


def pair(name, options, device, **further):
    """Ours on `device` and torch's on the CPU, over two groups of equal parameters."""
    theirs = random_list("cpu", sizes=SIZES)
    for family, params, extra in (
        (optim, clones(theirs, device), further),
        (torch.optim, theirs, {}),
    ):
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.003}]
        yield getattr(family, name)(groups, lr=0.01, **options, **extra)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step_all(*optimizers, missing=None):
    grads = [None if i == missing else torch.randn(size) for i, size in enumerate(SIZES)]
    for optimizer in optimizers:
        set_grads(params_of(optimizer), grads)
        optimizer.step()


def check_follows(name, options, device, steps):
    both = ours, theirs = list(pair(name, options, device))
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps) for optimizer in both]
    for step in range(steps):
        step_all(*both, missing=step % 7)
        for schedule in schedules:
            schedule.step()
    assert_close_lists(params_of(ours), params_of(theirs), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_100_steps_follow_torch(native, name, options):
    check_follows(name, options, native, 100)


@pytest.mark.not_on("numba")  # which has just taken 100 steps
@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_every_backend_follows_torch(device, name, options):
    check_follows(name, options, device, 4)


@pytest.mark.parametrize(("name", "options"), STATEFUL, ids=str)
def test_unscaling_and_clipping_leave_the_gradients_alone(native, name, options):
    ours, theirs = pair(name, options, native, max_grad_norm=7.5)
    for step in range(20):
        grads = [torch.randn(size) for size in SIZES]
        scaled = [grad * 1000 for grad in grads]
        set_grads(params_of(ours), scaled)
        ours.step(grad_scale=torch.tensor(1000.0, device=native) if step % 2 else 1000)
        assert_same_lists([param.grad for param in params_of(ours)], scaled)
        set_grads(params_of(theirs), grads)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 7.5)
        theirs.step()
        assert_close_lists([ours.grad_norm, *params_of(ours)], [norm, *params_of(theirs)])


@pytest.mark.parametrize("limit", [None, 1e9])
@pytest.mark.parametrize(("name", "options"), STATEFUL[::3], ids=str)
def test_an_overflow_skips_every_group_and_is_no_first_step(device, name, options, limit):
    ours, theirs = pair(name, options, device, max_grad_norm=limit)
    for bad in (math.inf, math.nan):
        set_grads(params_of(ours), random_list("cpu", sizes=SIZES))
        params_of(ours)[2].grad[5] = bad
        ours.step(grad_scale=2.0)
        assert ours.overflowed.item() == 1
        step_all(ours, theirs)
        assert ours.overflowed.item() == 0
    assert_close_lists(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(native, unscale_first, limit):
    ours, theirs = pair("AdamW", {"eps": 0.1}, native, max_grad_norm=limit)
    scaler = torch.amp.GradScaler(native, init_scale=64.0)

    def step(grads):
        set_grads(params_of(ours), [scaler.scale(grad.to(native)) for grad in grads])
        if unscale_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()

    for _ in range(3):
        grads = random_list("cpu", sizes=SIZES)
        step(grads)
        assert_same_lists([param.grad.cpu() for param in params_of(ours)], grads)
        set_grads(params_of(theirs), grads)
        torch.nn.utils.clip_grad_norm_(params_of(theirs), limit or math.inf)
        theirs.step()
        assert not ours.overflowed
        before, grads[1][0] = snapshot(ours), math.inf
        step(grads)
        assert ours.overflowed
        assert_same_lists(snapshot(ours), before)
    assert scaler.get_scale() == 8
    assert not hasattr(ours, "found_inf") and not hasattr(ours, "grad_scale")
    assert_close_lists(params_of(ours), params_of(theirs))


def test_a_small_model_trains_to_torchs_loss_through_closures(native):
    x = torch.randn(64, 8, device=native)
    layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8)
    start = torch.nn.Sequential(*layers).to(native)

    def train(family):
        model = copy.deepcopy(start)
        optimizer = family.AdamW(model.parameters(), lr=torch.tensor(0.01, dtype=torch.float64))

        def closure():
            optimizer.zero_grad()
            loss = (model(x) - x.sin()).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(100)]

    ours, theirs = train(optim), train(torch.optim)
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert ours[-1] < ours[0] / 10


def test_parameters_may_move_and_gradients_come_anew(device):
    ours, theirs = pair("AdamW", {}, device)
    old = []
    for _ in range(3):
        step_all(ours, theirs)
        for param in params_of(ours):
            old += [param.grad.fill_(math.nan), param.data]
            param.data = param.data.clone()
    assert_close_lists(params_of(ours), params_of(theirs))


def test_a_parameter_without_a_gradient_gets_no_state(native):
    ours, _ = pair("AdamW", {}, native, max_grad_norm=1.0)
    ours.step()
    assert not ours.state
    step_all(ours, missing=1)
    assert list(ours.state_dict()["state"]) == [0, 2]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("name", "options"), STATEFUL, ids=str)
@pytest.mark.parametrize("to_torch", [False, True])
def test_state_moves_to_and_from_torch(native, name, options, to_torch):
    source, target = list(pair(name, options, native))[:: 1 if to_torch else -1]
    for _ in range(3):
        step_all(source)
    target.load_state_dict(through_a_file(source.state_dict()))
    for new, old in zip(params_of(target), params_of(source), strict=True):
        new.copy_(old)
    for _ in range(3):
        step_all(source, target)
    assert_close_lists(params_of(target), params_of(source))


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        ({"master_weights": True}, [torch.float32] * 3),
        ({"store_param_remainders": True}, [torch.float32, torch.float32, torch.int16]),
        ({"moment_dtype": torch.bfloat16}, [torch.bfloat16] * 2),
    ],
    ids=str,
)
def test_bf16_training_resumes_bit_for_bit(native, options, dtypes, copied):
    params = random_list(native, [torch.bfloat16], SIZES)
    params[1] = params[1].float()
    first = optim.AdamW(params, max_grad_norm=1.0, **options)
    step_all(first)
    second = copy.deepcopy(first)
    if not copied:
        second = optim.AdamW(clones(params), max_grad_norm=1.0, **options)
        second.load_state_dict(through_a_file(first.state_dict()))
    assert [t.dtype for t in second.state[params_of(second)[0]].values()][1:] == dtypes
    for _ in range(3):
        step_all(first, second)
    assert_same_lists(snapshot(second), snapshot(first))


def test_a_master_that_torch_left_behind_is_made_anew():
    params = random_list("cpu", [torch.bfloat16], SIZES)
    ours, theirs = optim.AdamW(params, lr=0.5, master_weights=True), torch.optim.AdamW(params)
    step_all(ours)
    theirs.load_state_dict(ours.state_dict())
    step_all(theirs)
    ours.load_state_dict(theirs.state_dict())
    before, ours.param_groups[0]["lr"] = clones(params), 0
    step_all(ours)
    assert_same_lists(params, before)


def test_loading_keeps_how_this_run_stores_its_state():
    params = random_list("cpu", [torch.bfloat16], SIZES)
    plain = optim.AdamW(params)
    step_all(plain)
    plain.state["epoch"] = 3
    ours = optim.AdamW(params, master_weights=True, moment_dtype=torch.bfloat16)
    ours.load_state_dict(plain.state_dict())
    step_all(ours)
    state = ours.state[params[0]]
    assert (state["exp_avg"].dtype, state["master_param"].dtype) == (torch.bfloat16, torch.float32)
    assert ours.state["epoch"] == 3

    plain.load_state_dict(ours.state_dict())
    assert plain.param_groups[0]["master_weights"]
    wide = optim.AdamW(clones(params, dtype=torch.float32))
    wide.load_state_dict(ours.state_dict())
    assert "master_param" not in wide.state[params_of(wide)[0]]
    with pytest.raises(ValueError, match="another kind of optimizer"):
        optim.SGD(params).load_state_dict(ours.state_dict())


def test_momentum_that_torch_gathered_is_past_its_first_step():
    ours, theirs = pair(*OPTIONS[7], "cpu")
    for param in params_of(ours):
        param.requires_grad_()
    ours.init_state()
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    step_all(theirs)
    ours.load_state_dict(theirs.state_dict())
    assert [state["step"] for state in ours.state.values()] == [1, 1, 1]


def test_built_in_inference_mode_or_before_the_weights_exist():
    param = torch.nn.Parameter(torch.ones(2, device="meta"))
    late = optim.SGD([param], lr=0.25)
    torch.utils.swap_tensors(param, torch.nn.Parameter(torch.ones(2)))
    with torch.inference_mode():
        early = optim.SGD([param], lr=0.25)
    param.grad = torch.ones(2)
    late.step()
    early.step()
    assert param.tolist() == [0.5, 0.5]


def test_a_tied_weight_counts_once():
    param = torch.ones(1)
    param.grad = torch.tensor([4.0])
    assert optim.clip_grad_norm_([param, param], 2.0) == 4
    assert param.grad.item() == pytest.approx(2)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="0 of group 0 is listed twice"):
        optim.SGD([param, param])


def test_state_of_another_model_is_refused_whole():
    ours, _ = pair("AdamW", {}, "cpu")
    step_all(ours)
    state, before = through_a_file(ours.state_dict()), snapshot(ours)
    state["state"][0]["exp_avg"].zero_()
    state["state"][2]["exp_avg"] = torch.zeros(1)
    with pytest.raises(ValueError, match=r"exp_avg of parameter 2 must have shape \(17,\)"):
        ours.load_state_dict(state)
    assert_same_lists(snapshot(ours), before)


@pytest.mark.parametrize("order", [2, "inf", 1])
@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_clip_grad_norm(device, order, limit):
    ours, theirs = (params_of(optimizer) for optimizer in pair("SGD", {}, device))
    grads = [torch.randn(40), None, torch.randn(17)]
    results = []
    for clip, params in ((optim.clip_grad_norm_, ours), (torch.nn.utils.clip_grad_norm_, theirs)):
        set_grads(params, grads)
        results.append([clip(iter(params), limit, order), params[0].grad, params[2].grad])
    assert_close_lists(*results)


def test_clipping_nothing_and_clipping_a_nan(native):
    param = torch.ones(2, device=native)
    assert optim.clip_grad_norm_(param, 1.0) == 0
    with pytest.warns(UserWarning, match="empty generator"):
        optim.clip_grad_norm_((p for p in []), 1.0)
    param.grad = torch.tensor([1.0, math.nan], device=native)
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert param.grad[0] == 1
    assert optim.clip_grad_norm_(param, 1.0).isnan() and param.grad.isnan().all()
