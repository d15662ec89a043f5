"""Two gloo processes against one."""

import contextlib
import datetime

import pytest
import torch

import blockscale as bs
from tests.support.nn import RECIPES, assert_all_equal, gated, mlp, randn, step, weight_only

#: Only the order of fp32 sums differs. The measure is the norm of the difference over the norm.
TOLERANCE = 1e-5


def assert_near(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        a = a.full_tensor() if hasattr(a, "full_tensor") else a
        assert (a - b).norm() <= TOLERANCE * b.norm()


def models(recipe, widths):
    return [mlp(recipe, widths=widths, dtype=torch.float32) for _ in range(2)]


def check_data_parallel(mesh, recipe):
    """The shards of 75 rows cut every block, and the second rank has none of the last layer."""
    from torch.distributed.fsdp import fully_shard

    widths = 40, 75, 1
    sharded, replicated = models(recipe, widths)
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=mesh)
    replicated = torch.nn.parallel.DistributedDataParallel(replicated)
    sharded[1].inplace = False
    alone = models(recipe, widths)
    compare_with_each_rank_alone([sharded, replicated], alone, mesh, bs.nn.cached_weights)


def compare_with_each_rank_alone(distributed, alone, mesh, context):
    """`alone` has a model for each rank's batches, as each rank has its own scales."""
    for x in torch.randn(2, 2, 24, 40):
        each = [step(model, batch) for model, batch in zip(alone, x, strict=True)]
        mean = [(a + b) / 2 for a, b in zip(each[0][2:], each[1][2:], strict=True)]
        for model in distributed:
            with context(model):
                results = step(model, x[mesh.get_rank()])
            assert_all_equal(results[:2], each[mesh.get_rank()][:2])
            assert_near(results[2:], mean)


def check_sharded_gated_mlp(mesh, recipe):
    from torch.distributed.fsdp import fully_shard

    inner, *alone = (gated(recipe, dtype=torch.float32, sizes=(40, 75)) for _ in range(3))
    sharded = fully_shard(torch.nn.Sequential(fully_shard(inner, mesh=mesh)), mesh=mesh)
    compare_with_each_rank_alone([sharded], alone, mesh, contextlib.nullcontext)


def parallel(model, mesh):
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    model[1].inplace = False
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def check_tensor_parallel(mesh, recipe, compiled=False):
    # Random bits are counted within a shard, so only rounding to nearest can equal the whole's.
    whole, split = models(bs.nn.get_recipe(recipe).replace(stochastic=False), (48, 256, 40))
    for model in (whole, split):
        model[0].weight.data[128:] *= 7  # the ranks' own maxima differ
        model[2].weight.data[:, :128] *= 5
    split = parallel(split, mesh)
    if compiled:
        split = torch.compile(split, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        x, dy = torch.randn(2, 9, 48), torch.randn(2, 9, 40)
        assert_near(step(split, x, dy), step(whole, x, dy))
    with bs.nn.cached_weights(split):
        assert_near(step(split, x, dy), step(whole, x, dy))


def check_refusals(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, distribute_tensor
    from torch.distributed.tensor import parallel as styles

    with pytest.raises(ValueError, match="shards of 48, which cut this recipe's blocks of 32"):
        parallel(mlp("mxfp8"), mesh)(torch.randn(4, 64).bfloat16())
    x = distribute_tensor(torch.randn(4, 32), mesh, [Replicate()])
    for cast in (bs.quantize, bs.quantize_both, bs.fake_quantize, lambda x, _: bs.amax(x)):
        with pytest.raises(TypeError, match=r"to_local\(\)"):
            cast(x, "mxfp8")
    plan = {"gate_up": styles.ColwiseParallel(), "down": styles.RowwiseParallel()}
    split = styles.parallelize_module(gated("fp8"), mesh, plan)
    for call in (split, fully_shard(gated("fp8"), mesh=mesh).forward):
        with pytest.raises(TypeError, match="takes no DTensors"):
            call(randn(4, 64))


def worker(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=300)
    torch.distributed.init_process_group("gloo", f"file://{store}", timeout, 2, rank)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    for recipe in RECIPES:
        check_data_parallel(mesh, recipe)
        check_sharded_gated_mlp(mesh, recipe)
        check_tensor_parallel(mesh, recipe)
    for left in ({"input": None, "gradient": None}, {"gradient": None}, {"weight": None}):
        check_tensor_parallel(mesh, bs.nn.get_recipe("nvfp4").replace(**left))
    check_data_parallel(mesh, weight_only("nvfp4"))
    check_tensor_parallel(mesh, "fp8_row", compiled=True)
    whole, split = models("fp8_row", (16, 5, 8))  # uneven shards
    x = torch.randn(3, 16)
    parallel(split, mesh)
    assert_near([split[0](x)], [whole[0](x).chunk(2, 1)[rank]])
    check_refusals(mesh)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), 2)
