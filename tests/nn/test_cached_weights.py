"""`cached_weights` casts a weight once, and never serves a stale cast."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import blockscale as bs
from blockscale.nn import Linear
from tests.support.nn import (
    assert_all_equal,
    each_recipe,
    mlp,
    randn,
    recorded_jobs,
    step,
)

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")


@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.Adam(p, 0.1, fused=True), lambda p: bs.optim.SGD(p, 0.1)]
)
def test_no_weight_goes_stale(native, make):
    model, x = mlp("mxfp8", native), randn(16, 64, device=native)
    with torch.no_grad():
        before = model(x)
    with bs.nn.cached_weights(model):
        assert torch.equal(step(model, x)[0], before)
    make(model.parameters()).step()
    fresh = mlp("mxfp8", native)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(model(x), fresh(x))
    assert not torch.equal(model(x), before)


class ThroughData(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(2)


@pytest.mark.parametrize("make", [lambda p: torch.optim.Adam(p, 0.1, fused=True), ThroughData])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cached_weights_notice_any_optimizers_step(native, make, compiled):
    model, x = mlp("mxfp8", native), randn(16, 64, device=native)
    run = model
    if compiled:
        torch.compiler.reset()
        run = torch.compile(model, fullgraph=True, backend="aot_eager")
    with bs.nn.cached_weights(model):
        before = step(run, x)[0]
        make(model.parameters()).step()
        after = run(x)
    assert torch.equal(after, model(x))
    assert not torch.equal(after, before)


@pytest.mark.slow
def test_a_compiled_model_refuses_a_weight_written_within_cached_weights(native):
    torch.compiler.reset()
    model, x = mlp("mxfp8", native), randn(16, 64, device=native)
    compiled = torch.compile(model, fullgraph=True)
    with bs.nn.cached_weights(model), torch.no_grad():
        assert torch.equal(compiled(x), model(x))
        model[2].weight.mul_(2)
        with pytest.raises(RuntimeError, match="written within cached_weights"):
            compiled(x)


@each_recipe
def test_cached_weights_are_not_cast_again(native, recipe, monkeypatch):
    jobs, x = recorded_jobs(monkeypatch), randn(16, 64, device=native)
    plain, cached = mlp(recipe, native)[0], mlp(recipe, native)[0]
    expected = step(plain, x)
    casts = [(job.rows, job.columns, len(job.results)) for job in jobs]
    assert casts == [(16, 64, 2), (96, 64, 1), (16, 96, 2), (96, 64, 1)]
    with bs.nn.cached_weights(cached), bs.nn.cached_weights(cached):
        jobs.clear()
        assert_all_equal(step(cached, x), expected)
        step(cached, x)
        assert [(job.rows, job.columns) for job in jobs] == [(16, 64), (16, 96)] * 2
        with torch.no_grad():
            cached.weight.zero_()
        assert torch.equal(cached(x), cached.bias.expand(16, 96))


def test_cached_weights_notice_new_data():
    layer, x = Linear(32, 16), torch.randn(4, 32)
    with bs.nn.cached_weights(layer):
        torch.nn.utils.vector_to_parameters(torch.zeros(32 * 16 + 16), layer.parameters())
        assert not layer(x).any()


def test_a_copy_made_within_cached_weights_has_no_cache():
    model, x = mlp("mxfp8"), randn(16, 64, device="cpu")
    with bs.nn.cached_weights(model):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in copies:
        other[2].weight.data.zero_()  # as a fused optimizer writes, with no new version
        assert torch.equal(other(x), other[2].bias.expand(16, 48))


def test_cached_weights_serve_no_other_weight():
    layer, other, x = Linear(32, 16), Linear(32, 16), torch.randn(4, 32)
    with bs.nn.cached_weights(layer):
        swapped = torch.func.functional_call(layer, dict(other.named_parameters()), x)
        layer.load_state_dict(other.state_dict(), assign=True)
        assert_all_equal([swapped, layer(x)], [other(x)] * 2)


@each_recipe
def test_cached_weights_and_inference_mode(recipe):
    model, x = mlp(recipe), randn(16, 64, device="cpu")
    expected = step(mlp(recipe), x)
    with contextlib.ExitStack() as stack:
        with torch.inference_mode():
            stack.enter_context(bs.nn.cached_weights(model))
            served = mlp(recipe)
            with bs.nn.cached_weights(served):
                assert torch.equal(served(x), expected[0])
        assert_all_equal(step(model, x), expected)


@pytest.mark.slow
def test_cached_weights_when_compiled(native):
    torch.compiler.reset()
    model, x = mlp("fp8", native), randn(16, 64, device=native)
    compiled = torch.compile(model, fullgraph=True)
    for _ in range(2):
        expected = step(model, x)
        with bs.nn.cached_weights(model):
            assert_all_equal(step(compiled, x)[:3], expected[:3])
        model[0].weight.data.mul_(2)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed"])
def test_a_checkpoint_may_be_recomputed_after_the_context(native, recipe):
    model, x = mlp(recipe, native), randn(16, 64, device=native).requires_grad_()
    with bs.nn.cached_weights(model):
        y = checkpoint(model, x, use_reentrant=False)
    y.backward(y.detach())
    assert torch.equal(x.grad, step(mlp(recipe, native), x)[1])
