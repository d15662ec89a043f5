"""Layers that engines join share the scale of a whole weight, on whichever path they run."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import blockscale as bs
from tests.support import blocks
from tests.support.nn import assert_all_equal, nearest, observed_weights, step, weight_only

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
SHARING = [nearest("nvfp4"), nearest("fp8"), weight_only("nvfp4")]
each_sharing = pytest.mark.parametrize("recipe", SHARING, ids=["nvfp4", "fp8", "weight-only"])


def block(recipe, device="cpu", is_hooked=True, **options):
    torch.manual_seed(0)
    model = blocks.Block().to(device)
    model.attention.k.weight.data *= 3.3
    model.mlp.up.weight.data *= 1.7
    bs.nn.convert(model, recipe, **options)
    for layer in (model.attention.q, model.mlp.gate) if is_hooked else ():
        layer.register_forward_hook(ignore)
    return model


def ignore(*_):
    return None


def rows_of_forward(model, device="cpu"):
    with observed_weights() as seen, torch.no_grad():
        model(blocks.sample(device))
    return len(seen), torch.cat([weight.flatten() for weight in seen])


@each_sharing
def test_called_layers_have_the_casts_of_their_stack(device, recipe):
    stacks, fused = rows_of_forward(block(recipe, device, is_hooked=False), device)
    layers, called = rows_of_forward(block(recipe, device), device)
    assert (stacks, layers) == (4, 7)
    assert torch.equal(called, fused)
    assert not torch.equal(rows_of_forward(block(recipe, device, fuse=False), device)[1], fused)


def test_backward_takes_the_shared_scale_too(native):
    attention = block(weight_only("nvfp4"), native).attention
    weights = torch.cat([attention.q.weight, attention.k.weight, attention.v.weight])
    identity = torch.eye(blocks.WIDTH, device=native)
    expected = bs.fake_quantize(weights, "nvfp4_16x16")[: blocks.WIDTH]
    assert torch.equal(step(attention.q, identity, identity)[1], expected)


@each_sharing
def test_cached_compiled_and_copied(native, recipe):
    attention, x = block(recipe, native).attention, blocks.sample(native)
    expected = step(attention.q, x)
    torch.compiler.reset()
    compiled = torch.compile(attention.q, fullgraph=True, backend="aot_eager")
    for layer in (compiled, copy.deepcopy(attention).q, pickle.loads(pickle.dumps(attention)).q):
        assert_all_equal(step(layer, x), expected)
    with bs.nn.cached_weights(attention):
        assert_all_equal(step(attention.q, x), expected)
        with torch.no_grad():
            attention.k.weight *= 1.3
        after = step(attention.q, x)
    assert not torch.equal(after[0], expected[0])
    assert_all_equal(step(attention.q, x), after)
    assert_all_equal(step(compiled, x), after)


def test_sharded_and_exported_blocks_share_too(one_rank):
    model, x = block(weight_only("nvfp4")), blocks.sample()
    expected = step(model, x)[:2]
    assert torch.equal(
        torch.export.export(model.attention.k, (x,)).module()(x), model.attention.k(x)
    )
    assert_all_equal(step(blocks.shard(model, ["attention", "mlp", ""]), x)[:2], expected)


def test_they_are_parted_again_and_make_no_cycle():
    model = block("fp8")
    alone = rows_of_forward(block("fp8", fuse=False))[1]
    assert torch.equal(rows_of_forward(bs.nn.convert(model, "fp8", fuse=False))[1], alone)
    bs.nn.revert(bs.nn.convert(model, "fp8"))
    assert not any("_peers" in vars(module) for module in model.modules())

    layers = torch.nn.ModuleDict({name: torch.nn.Linear(16, 16) for name in "qkv"})
    weight = weakref.ref(bs.nn.convert(layers, "fp8").q.weight)
    gc.collect()
    gc.disable()
    try:
        del layers
        assert weight() is None
    finally:
        gc.enable()
