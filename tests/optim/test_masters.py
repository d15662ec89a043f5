"""A write to a parameter wins over its master, and the other elements keep their extra bits."""

import functools
import math

import pytest
import torch

from blockscale import multi_tensor, optim, te
from tests.support.lists import assert_same_lists, clones

REMAINDERS = {"master_weights": True, "store_param_remainders": True}
KINDS = [optim.AdamW, optim.SGD, te.FusedAdam]
#: A whole chunk and a masked piece.
SIZE = 2048 + 77


def weight_of(optimizer, param):
    master = optimizer.state[param]["master_param"]
    if master.dtype == torch.int16:
        return (param.detach().float().view(torch.int32) + master).view(torch.float32)
    return master.clone()


def step(optimizer, param, lr):
    optimizer.param_groups[0]["lr"], param.grad = lr, torch.randn_like(param)
    optimizer.step()


def trained(kind, dtype, device, options):
    param = torch.nn.Parameter(torch.randn(SIZE).to(device, dtype))
    optimizer = kind([param], weight_decay=0, **options)
    step(optimizer, param, 1e-3)
    return param, optimizer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"master_weights": True}),
        (torch.float16, {"master_weights": True}),
        (torch.bfloat16, REMAINDERS),
    ],
    ids=["bf16", "fp16", "remainders"],
)
def test_a_write_to_some_elements(device, kind, dtype, options):
    param, optimizer = trained(kind, dtype, device, options)
    before, mask = weight_of(optimizer, param), torch.arange(SIZE, device=device) % 3 == 0
    assert (before != param).float().mean() > 0.9
    values = torch.tensor([0.0, 5.0, -0.0, -math.inf, math.inf, math.nan, -7.5]).repeat(SIZE)
    param.data[mask] = values[: int(mask.sum())].to(param)
    written = param.detach().clone()
    step(optimizer, param, 0)
    assert_same_lists([param + 0], [written + 0])  # the sign of a zero is the update's
    assert_same_lists([weight_of(optimizer, param)[~mask]], [before[~mask]])
    if options != REMAINDERS:
        assert_same_lists([weight_of(optimizer, param)[mask] + 0], [written[mask].float() + 0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_training_goes_on_from_a_loaded_model(native, kind, dtype):
    layer, other = (torch.nn.Linear(16, 16, False, native, dtype) for _ in range(2))
    optimizer = kind(layer.parameters(), master_weights=True)
    step(optimizer, layer.weight, 1e-5)
    layer.load_state_dict(other.state_dict())
    step(optimizer, layer.weight, 1e-5)
    torch.testing.assert_close(layer.weight, other.weight, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("option", ["master_weights", "store_param_remainders"])
def test_steps_without_masters_are_not_undone(native, option):
    param, optimizer = trained(optim.SGD, torch.bfloat16, native, {option: True})
    optimizer.param_groups[0][option] = False
    step(optimizer, param, 1)
    moved, optimizer.param_groups[0][option] = param.detach().clone(), True
    step(optimizer, param, 0)
    assert torch.equal(param, moved)


def test_masters_and_remainders_turn_into_each_other(native):
    param, optimizer = trained(optim.SGD, torch.bfloat16, native, {"master_weights": True})
    param.data[:4] = torch.tensor([1, 1 + 2**-6, -1, 9])
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8])
    optimizer.state[param]["master_param"][:3] = ties
    values, weight = param.detach().clone(), weight_of(optimizer, param)
    weight[3] = 9
    for dtype in (torch.int16, torch.float32):
        optimizer.param_groups[0]["store_param_remainders"] = dtype == torch.int16
        step(optimizer, param, 0)
        assert optimizer.state[param]["master_param"].dtype == dtype
        assert torch.equal(param, values)
        torch.testing.assert_close(weight_of(optimizer, param), weight, rtol=2**-23, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_master_that_is_set_holds_until_the_next_write(native, dtype):
    param, optimizer = trained(te.FusedAdam, dtype, native, {"master_weights": True})
    master = torch.randn(SIZE, device=native)
    optimizer.set_scaled_state(param, "master_param", master)
    param.data[0] = master[0] = 8
    assert torch.equal(optimizer.get_unscaled_state(param, "master_param"), master)
    step(optimizer, param, 0)
    assert_same_lists([param, weight_of(optimizer, param)], [master.to(dtype), master])


@pytest.mark.parametrize("follow", [False, True])
def test_the_functions_take_masters_as_given_unless_told(device, follow):
    zeros = [torch.zeros(5, device=device)]
    adam = functools.partial(
        multi_tensor.adam, exp_avgs=clones(zeros), exp_avg_sqs=clones(zeros), step=1
    )
    for update in (adam, multi_tensor.sgd):
        param, master = zeros[0].bfloat16() + 1, zeros[0] + 2
        update([param], zeros, masters=[master], **{"follow_params": True} if follow else {})
        assert param.tolist() == master.tolist() == [1 if follow else 2] * 5


def test_tes_optimizers_tell_autograd_of_a_write_to_a_dtensor(one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    param = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    param.grad = param.clone()
    for kind in (te.FusedAdam, te.FusedSGD):
        version = param._version
        kind([param], lr=0.1).step()
        assert param._version > version


def test_a_quantized_parameter_gets_no_master():
    param = torch.nn.Parameter(
        te.MXFP8Quantizer(te.DType.kFloat8E4M3)(torch.ones(32, 32).bfloat16())
    )
    param.grad = torch.ones(32, 32).bfloat16()
    optimizer = optim.AdamW([param], master_weights=True)
    with pytest.raises(TypeError, match="MXFP8Tensor, and a quantized one can have no master"):
        optimizer.step()
    assert not optimizer.state
