"""Two gloo processes with uneven shards against one process."""

import copy
import datetime
import math

import pytest
import torch

from blockscale import optim
from blockscale.distributed.shards import local
from tests.support.lists import assert_close_lists, assert_same_lists, clones, snapshot


def check_fsdp(mesh):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.fsdp import fully_shard

    whole = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)  # the second rank lacks the last layer
    options = {"lr": 0.05, "eps": 0.01, "max_grad_norm": 0.1}
    one, many = (optim.AdamW(model.parameters(), **options) for model in (whole, sharded))
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for step in range(6):
        x = torch.randn(2, 3, 4)
        for model, optimizer, batch in ((whole, one, x), (sharded, many, x[mesh.get_rank()])):
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean()).backward()
        if step in (1, 4):
            whole[0].bias.grad[-1] = math.inf
            if mesh.get_rank() == 1:
                sharded[0].bias.grad.to_local()[-1] = math.inf
        one.step(grad_scale=scaler.get_scale())
        if step < 3:
            many.step(grad_scale=scaler.get_scale())
        else:
            many.max_grad_norm = one.max_grad_norm = None if step == 4 else one.max_grad_norm
            unscaled = sharded[0].weight.grad.to_local() / scaler.get_scale()
            scaler.step(many)
            assert torch.equal(sharded[0].weight.grad.to_local(), unscaled)
            scaler.update()
        assert many.overflowed == one.overflowed == (step in (1, 4))
        many.load_state_dict(many.state_dict())
    assert_close_lists([p.full_tensor() for p in sharded.parameters()], whole.parameters())
    moment = get_optimizer_state_dict(sharded, many)["state"]["0.weight"]["exp_avg"]
    assert_close_lists([moment.full_tensor()], [one.state[whole[0].weight]["exp_avg"]])


def check_placements(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    whole = [torch.randn(5, 3).bfloat16(), torch.randn(4), torch.randn(3), torch.randn(2)]
    placements = [Shard(1)], [Replicate()], [Replicate()]
    spread = [*map(distribute_tensor, clones(whole), [mesh] * 3, placements), whole[3].clone()]

    def give_gradients():
        for param, other in zip(whole, spread, strict=True):
            param.grad = torch.randn_like(param)
            grad = param.grad.clone()
            if other is spread[2]:
                other.grad = DTensor.from_local(grad / 2, mesh, [Partial()])
            else:
                is_plain = other is spread[3]
                other.grad = grad if is_plain else distribute_tensor(grad, mesh, other.placements)

    def gathered(tensors):
        return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]

    give_gradients()
    version = spread[0]._version
    for params in (whole, spread):
        optim.SGD(params, 0.5, 0.9, max_grad_norm=1.0, store_param_remainders=True).step()
    assert spread[0]._version > version
    assert_close_lists(gathered(spread), whole)
    for order in (2, math.inf):
        give_gradients()
        norms = [optim.clip_grad_norm_(params, 0.5, order) for params in (spread, whole)]
        assert_close_lists(*zip(norms))
        assert_close_lists(gathered(p.grad for p in spread), [p.grad for p in whole])
    if mesh.get_rank() == 1:
        spread[0].grad.to_local()[0] = math.nan
    assert_same_lists([optim.clip_grad_norm_(spread, 1, math.inf)], [torch.tensor(math.nan)])


def check_checkpoints(mesh, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.fsdp import fully_shard

    def start(options):
        model = fully_shard(torch.nn.Linear(4, 5, dtype=torch.bfloat16), mesh=mesh)
        return model, optim.AdamW(model.parameters(), moment_dtype=torch.bfloat16, **options)

    def train(model, optimizer):
        model(torch.ones(3, 4, dtype=torch.bfloat16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    remainders, masters = {"store_param_remainders": True}, {"master_weights": True}
    for number, (saver, loader, whole) in enumerate(
        [
            (remainders, remainders, None),
            (remainders, masters, None),
            (masters, masters, {}),
            (remainders, masters, {}),
            (remainders, remainders, {"cpu_offload": True, "broadcast_from_rank0": True}),
        ]
    ):
        first, second = start(saver), start(loader)
        train(*first)
        options = states.StateDictOptions(full_state_dict=whole is not None, **whole or {})
        model_state, state = states.get_state_dict(*first, options=options)
        if whole is None:
            checkpoint.save({"0": model_state, "1": state}, checkpoint_id=folder / str(number))
            model_state, state = states.get_state_dict(*second)
            checkpoint.load({"0": model_state, "1": state}, checkpoint_id=folder / str(number))
        # One call for both would skip the model on a rank that waits for a broadcast.
        states.set_optimizer_state_dict(*second, state, options=options)
        states.set_model_state_dict(second[0], model_state, options=options)
        second[1].param_groups[0].update(saver)
        train(*first)
        train(*second)
        assert_same_lists(local(snapshot(second[1])), local(snapshot(first[1])))


def worker(rank, store):
    timeout = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", f"file://{store}", timeout, 2, rank)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    check_fsdp(mesh)
    check_placements(mesh)
    check_checkpoints(mesh, store.parent)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), 2)
