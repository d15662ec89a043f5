"""Lists and optimizers on a GPU: graphs, launches, waits and sizes past 2^31."""

import copy
import math
from pathlib import Path

import pytest
import torch

from blockscale import multi_tensor, optim, te
from tests.support.helpers import DTYPES
from tests.support.lists import assert_same_lists, clones, flag, random_list, set_grads, snapshot

pytestmark = pytest.mark.cuda


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def test_a_list_first_seen_in_capture_follows_its_factor():
    tensors, factor = random_list("cuda", DTYPES), torch.tensor(2.0, device="cuda")
    out = [torch.zeros_like(tensor) for tensor in tensors]
    graph, total = capture(lambda: multi_tensor.norm(multi_tensor.scale(tensors, factor, out)))
    multi_tensor.scale(tensors, factor, out)
    assert_same_lists(out, [tensor * 2 for tensor in tensors])
    for value in (0.5, -4.0):
        factor.fill_(value)
        graph.replay()
        assert_same_lists(out, [tensor * value for tensor in tensors])
        assert total == multi_tensor.norm(out)


@pytest.mark.parametrize(
    ("kind", "options"), [(optim.AdamW, {}), (optim.SGD, {"momentum": 0.9, "dampening": 0.5})]
)
def test_replays_with_a_changing_lr_equal_eager_steps(kind, options):
    lr, scale = torch.tensor(0.0, device="cuda"), torch.tensor(4.0, device="cuda")
    first = [param.requires_grad_() for param in random_list("cuda", DTYPES)]
    second = clones(first)
    eager, captured = (
        kind(params, lr=lr, max_grad_norm=1.0, master_weights=True, **options)
        for params in (second, first)
    )
    set_grads(first, first)
    with pytest.raises(RuntimeError, match="call init_state"):
        capture(lambda: captured.step(grad_scale=scale * 1))
    captured.init_state()
    graph, _ = capture(lambda: captured.step(grad_scale=scale))
    for value, overflows in ((0.1, True), (0.1, False), (0.02, False), (0.5, False)):
        lr.fill_(value)
        set_grads(second, random_list("cuda", DTYPES))
        second[0].grad[0] = math.inf if overflows else 1
        torch._foreach_copy_([p.grad for p in first], [p.grad for p in second])
        graph.replay()
        eager.step(grad_scale=scale)
        assert captured.overflowed.item() == overflows
        assert_same_lists(snapshot(captured), snapshot(eager))


def test_a_captured_backward_and_step_equal_eager_ones():
    model, x = torch.nn.Linear(64, 64, device="cuda"), torch.randn(8, 64, device="cuda")
    twin = copy.deepcopy(model)
    optimizers = [optim.AdamW(m.parameters(), max_grad_norm=0.1) for m in (model, twin)]

    def train(m, optimizer):
        optimizer.zero_grad()
        m(x).square().mean().backward()
        optimizer.step()

    train(model, optimizers[0])
    graph, _ = capture(lambda: train(model, optimizers[0]))
    for _ in range(3):
        graph.replay()
    for _ in range(4):
        train(twin, optimizers[1])
    assert_same_lists(*map(snapshot, optimizers))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.AdamW, {"master_weights": True}),
        (optim.AdamW, {"moment_dtype": torch.bfloat16, "stochastic_rounding": True}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "store_param_remainders": True}),
        (te.FusedAdam, {"capturable": True, "master_weights": True}),
    ],
)
def test_replays_follow_a_loaded_checkpoint_and_a_write(kind, options):
    def start(lr):
        params = random_list("cuda", [torch.bfloat16])
        groups = [{"params": params}, {"params": []}]
        optimizer = kind(groups, lr=torch.tensor(lr, device="cuda"), **options)
        set_grads(params, params)
        optimizer.step()
        return params, optimizer

    (first, captured), (second, eager) = start(0.5), start(0.01)
    graph, _ = capture(captured.step)
    eager.step()
    captured.load_state_dict(eager.state_dict())
    torch._foreach_copy_([*first, *(p.grad for p in first)], [*second, *(p.grad for p in second)])
    for _ in range(2):
        first[0][::2] = second[0][::2] = 3
        graph.replay()
        eager.step()
    assert_same_lists(first, second)
    for group, other in zip(captured.param_groups, eager.param_groups, strict=True):
        assert group.get("step") == other.get("step")


def test_the_manuals_training_step_learns():
    page = (Path(__file__).parents[2] / "docs/guides/optimizers.md").read_text(encoding="utf-8")
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["loss"] < names["first_loss"] / 2
    assert names["lr"] < 1e-6


def operations(count):
    params = random_list("cuda", DTYPES, [5000] * count)
    set_grads(params, params)
    factor, found = torch.tensor(2.0, device="cuda"), flag("cuda")
    m, v = ([torch.zeros_like(p, dtype=torch.float32) for p in params] for _ in "mv")
    grads, adamw = [p.grad for p in params], optim.AdamW(params, max_grad_norm=1.0)
    sgd = optim.SGD(params, momentum=0.9, dampening=0.1, store_param_remainders=True)
    return [
        (1, lambda: multi_tensor.scale(params, factor, found_inf=found)),
        (2, lambda: multi_tensor.norm(params, scale=factor, found_inf=found)),
        (2, lambda: multi_tensor.norms(params, math.inf)),
        (1, lambda: multi_tensor.adam(params, grads, m, v, step=1, skip=found)),
        (1, lambda: multi_tensor.sgd(params, grads, lr=factor)),
        (7, lambda: optim.clip_grad_norm_(params, 1.0)),
        (6, lambda: adamw.step(grad_scale=factor)),
        (3, sgd.step),
    ]


def test_nothing_waits_for_the_device_even_on_a_first_call():
    calls = operations(2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _, call in calls * 2:
            call()
        with pytest.raises(RuntimeError, match="synchronizing"):
            flag("cuda").item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_long_list_takes_few_launches():
    for launches, call in operations(200):
        call()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
        assert len([e for e in on_gpu if not e.is_user_annotation]) == launches


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    p, g, m, v = (torch.zeros(2**31 + 1, dtype=torch.bfloat16, device="cuda") for _ in range(4))
    g[0], g[-2], g[-1] = 1, 2, -2
    multi_tensor.scale([g], 2)
    assert multi_tensor.norm([g]).item() == multi_tensor.norms([g]).item() == 6
    multi_tensor.adam([p], [g], [m], [v], step=1, lr=1)
    assert [p[0].item(), *p[-3:].tolist()] == [-1, 0, -1, 1]
