"""te's modules on two gloo processes, against one."""

import copy
import datetime
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from blockscale import te
from tests.support.te_modules import (
    RECIPES,
    WIDTH,
    assert_equal,
    assert_near,
    inputs,
    module_step,
    options,
    under,
    varied,
)

CPU = options("cpu", torch.float32)
INNER = 2 * WIDTH


def pair(**ranks):
    modes = [{"parallel_mode": mode} if ranks else {} for mode in ("column", "row")]
    return torch.nn.Sequential(
        te.LayerNormLinear(WIDTH, INNER, **modes[0], **ranks, **CPU),
        te.Linear(INNER, WIDTH, **modes[1], **ranks, **CPU),
    )


def mlp(activation, normalization):
    kind = {"activation": activation, "normalization": normalization}
    return lambda **ranks: te.LayerNormMLP(
        WIDTH, INNER, set_parallel_mode=True, **kind, **ranks, **CPU
    )


def shard_of(whole, parameter):
    if not getattr(parameter, "tensor_model_parallel", False):
        return whole
    if len(whole) == 2 * INNER:  # each rank has a part of the gate, and one of `up`
        return torch.cat([half.chunk(2)[dist.get_rank()] for half in whole.chunk(2)])
    return whole.chunk(2, parameter.partition_dim)[dist.get_rank()]


def check_parallel(build, name, sequence_parallel):
    torch.manual_seed(0)
    whole = varied(build())
    split = build(tp_group=dist.group.WORLD, sequence_parallel=sequence_parallel)
    pairs = list(zip(whole.parameters(), split.parameters(), strict=True))
    for source, parameter in pairs:
        parameter.data.copy_(shard_of(source, parameter))

    def own(x):
        return x.chunk(2)[dist.get_rank()] if sequence_parallel else x

    # Stochastic rounding draws by the place in a shard.
    recipe = {"disable_stochastic_rounding": True} if name == "nvfp4" else {}
    for seed in range(2):
        x, dy = (inputs("cpu", torch.float32, seed + n, (32, 2, WIDTH)) for n in (0, 9))
        part = own(x).clone().requires_grad_()
        with under(name, **recipe):
            y, own_y = whole(x.requires_grad_()), split(part)
        y.backward(dy)
        own_y.backward(own(dy))
        for _, parameter in pairs:
            if getattr(parameter, "sequence_parallel", False):
                dist.all_reduce(parameter.grad)
        expected = [own(y), own(x.grad), *[shard_of(one.grad, shard) for one, shard in pairs]]
        assert_near([own_y, part.grad, *[shard.grad for _, shard in pairs]], expected, 1e-5)
        whole.zero_grad()
        split.zero_grad()


def check_main_grads(name):
    """As Megatron calls them."""
    ranks = {"tp_group": dist.group.WORLD}
    plain = mlp("swiglu", "RMSNorm")(**ranks)
    fused = mlp("swiglu", "RMSNorm")(fuse_wgrad_accumulation=True, **ranks)
    fused.load_state_dict(plain.state_dict())
    for weight in (weights := [fused.fc1_weight, fused.fc2_weight]):
        weight.main_grad = torch.ones_like(weight)
    x = inputs("cpu", torch.float32, shape=(32, 2, WIDTH))
    expected, actual = module_step(plain, x, name), module_step(fused, x, name, True)
    actual[3::2] = [weight.main_grad for weight in weights]
    assert_near(actual, expected, 1e-6)


def check_gathered_norm():
    returns = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
    ranks = {"tp_size": 2, "sequence_parallel": True, "parallel_mode": "column"}
    layer, x = te.LayerNormLinear(WIDTH, WIDTH, **returns, **ranks, **CPU), torch.randn(8, WIDTH)
    layer.set_tensor_parallel_group(dist.group.WORLD)
    normed = layer(x.chunk(2)[dist.get_rank()])[1]
    assert_near([normed], [torch.nn.functional.layer_norm(x, [WIDTH])], 1e-5)


def has_equal_states(model):
    states = [None, None]
    dist.all_gather_object(states, [layer.get_extra_state().tolist() for layer in model])
    return states[0] == states[1]


def check_shared_maxima(reduce_amax):
    """Only the first rank runs the last layer's backward, and checkpoints nest their passes."""
    layers = [te.Linear(WIDTH, WIDTH, **CPU), te.GroupedLinear(2, WIDTH, WIDTH, **CPU)]
    layers.append(te.Linear(WIDTH, WIDTH, **CPU))
    for seed in range(2):
        x = inputs("cpu", torch.float32, seed + 5 * dist.get_rank()).requires_grad_()
        with under("fp8_delayed", reduce_amax=reduce_amax, amax_history_len=4):
            hidden = te.checkpoint(layers[1], te.checkpoint(layers[0], x), [24, 40])
            y = layers[2](layers[2](hidden))
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            (hidden if dist.get_rank() else y).square().sum().backward()
        assert all_reduce.call_count == reduce_amax
        assert has_equal_states(layers) == reduce_amax


def check_data_parallel():
    """With their maxima shared, two ranks cast as one process would cast both batches."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    alone, x = te.Linear(WIDTH, WIDTH, **CPU), inputs("cpu", torch.float32)
    sharded = fully_shard(copy.deepcopy(alone))
    for _ in range(2):
        expected = module_step(alone, x, "fp8_delayed", reduce_amax=False)[0]
        actual = module_step(sharded, x.chunk(2)[dist.get_rank()], "fp8_delayed", True)[0]
    assert_equal([actual], [expected.chunk(2)[dist.get_rank()]])


def worker(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    builds = pair, mlp("gelu", "LayerNorm"), mlp("swiglu", "RMSNorm")
    for case in itertools.product(builds, [None, *RECIPES], [False, True]):
        check_parallel(*case)
    for name in (None, "fp8", "fp8_delayed"):
        check_main_grads(name)
    check_gathered_norm()
    check_shared_maxima(True)
    check_shared_maxima(False)
    check_data_parallel()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), 2)
