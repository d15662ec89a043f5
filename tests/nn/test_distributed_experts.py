"""Converted experts in two gloo processes against one."""

import contextlib
import copy
import datetime
import warnings

import pytest
import torch
import torch.distributed as dist

import blockscale as bs
from tests.support.expert_lists import Masked, OwnForward, block
from tests.support.experts import batch, experts, mixture, step, tiny_mixture
from tests.support.nn import RECIPES, assert_all_equal, nearest, relative_error
from tests.support.nn import step as model_step

pytestmark = pytest.mark.slow
FP32 = torch.float32


def assert_near(actual, expected):
    """Only the order of fp32 sums differs."""
    for a, b in zip(actual, expected, strict=True):
        assert relative_error(a.full_tensor() if hasattr(a, "full_tensor") else a, b) < 1e-5


def check_sharded(mesh, recipe, form, is_converted_first):
    from torch.distributed.fsdp import fully_shard

    model, *alone = (mixture(None, form, FP32) for _ in range(3))
    for each in [*alone, model][: 2 + is_converted_first]:
        bs.nn.convert(each, nearest(recipe))
    for module in (model.experts, model):
        fully_shard(module, mesh=mesh)
    if not is_converted_first:
        bs.nn.convert(model, nearest(recipe))
    for x in torch.randn(2, 2, 24, 144):
        each = [model_step(one, rows) for one, rows in zip(alone, x, strict=True)]
        results = model_step(model, x[mesh.get_rank()])
        assert_all_equal(results[:2], each[mesh.get_rank()][:2])
        assert_near(results[2:], [(a + b) / 2 for a, b in zip(*each, strict=True)][2:])
    state = bs.nn.scaling_state_dict(alone[mesh.get_rank()])
    assert_all_equal(bs.nn.scaling_state_dict(model).values(), state.values())
    assert torch.equal(bs.nn.revert(model)(x[0]), bs.nn.revert(alone[0])(x[0]))


def check_own_experts(rank, recipe, form):
    whole, part = experts(recipe, form, dtype=FP32), experts(recipe, form, dtype=FP32)
    own = slice(2 * rank, 2 * rank + 2)
    for parameter in part.parameters():
        parameter.data = parameter.data[own].clone()
    for x, chosen, weights, dy in [batch(dtype=FP32) for _ in range(2)]:
        actual = step(part, x, chosen - 2 * rank, weights, dy)
        expected = step(whole, x, chosen, weights, dy)
        for tensor in actual[:3]:
            dist.all_reduce(tensor)
        assert_near(actual[:3], expected[:3])
        assert_all_equal(actual[3:], [gradient[own] for gradient in expected[3:]])


@contextlib.contextmanager
def two_ranks(rank, store):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "the recipe .* is emulated")
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=300), 2, rank)
    yield dist.device_mesh.init_device_mesh("cpu", (2,))
    dist.barrier()
    dist.destroy_process_group()


def worker(rank, store):
    with two_ranks(rank, store) as mesh:
        for recipe in RECIPES:
            for form in ("gated", "biases"):
                check_sharded(mesh, recipe, form, is_converted_first=form == "gated")
                check_own_experts(rank, recipe, form)
        check_sharded(mesh, "fp8_row", "gated", is_converted_first=False)


def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), 2)


def lists_worker(rank, store):
    from torch.distributed.fsdp import fully_shard

    with two_ranks(rank, store) as mesh:
        for kind, is_converted_first in (Masked, True), (Masked, False), (OwnForward, True):
            alone = block(kind, "fp8_row", dtype=FP32)
            model = block(kind, "fp8_row" if is_converted_first else None, dtype=FP32)
            for module in (model.experts, model)[kind is Masked :]:
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
            if not is_converted_first:
                bs.nn.convert(model, "fp8_row")
            for x in torch.randn(2, 2, 24, 144):
                each = [model_step(alone, rows) for rows in x]
                results = model_step(model, x[rank])
                assert_all_equal(results[:2], each[rank][:2])
                for actual, a, b in list(zip(results, *each, strict=True))[2:]:
                    torch.testing.assert_close(actual.full_tensor(), (a + b) / 2)
            assert torch.equal(bs.nn.revert(model)(x[0]), bs.nn.revert(alone)(x[0]))


def test_sharded_lists_of_experts_equal_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(lists_worker, (tmp_path / "store",), 2)


def transformers_worker(rank, folder):
    import transformers
    from transformers.distributed import DistributedConfig

    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(24).view(2, 12)

    def gradients(model):
        model.train().zero_grad()
        model(ids, labels=ids).loss.backward()
        return [p.grad for p in model.model.layers[0].mlp.parameters()]

    with two_ranks(rank, folder / "store"):
        config = DistributedConfig(tp_size=2, enable_expert_parallel=True)
        split, plain = load(folder, distributed_config=config), load(folder)
        # Its scales lie within a token or an expert, however the tokens reach their experts.
        for model in (split, whole := copy.deepcopy(plain)):
            bs.nn.convert(model, "mxfp8", skip="self_attn")
        assert "the recipe mxfp8 (2)" in bs.nn.summary(split)
        with torch.no_grad():
            assert_near([split(ids).logits], [whole(ids).logits])
            assert relative_error(whole(ids).logits, plain(ids).logits) > 1e-4
        for ours, theirs in zip(gradients(split), gradients(whole), strict=True):
            ours = ours.full_tensor() if hasattr(ours, "full_tensor") else ours
            assert relative_error(ours, theirs) < 0.15
        assert_near(gradients(bs.nn.revert(split)), gradients(plain))


def test_the_expert_parallelism_of_transformers(tmp_path, monkeypatch):
    tiny_mixture("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(transformers_worker, (tmp_path,), 2)
