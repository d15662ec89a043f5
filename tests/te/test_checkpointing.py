"""Activation checkpoints around te's modules, and the tracker of random states."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from blockscale import te
from tests.support.te_modules import WIDTH, assert_equal, inputs, module_step, options, step, under

CPU = options("cpu", torch.float32)


def nested(function, x, use_reentrant):
    inner = functools.partial(torch_checkpoint, function, use_reentrant=use_reentrant)
    return torch_checkpoint(inner, x, use_reentrant=use_reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("checkpoint", [te.checkpoint, torch_checkpoint, nested])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_gives_the_same_bits(native, checkpoint, reentrant):
    sizes, given = (WIDTH, WIDTH), options(native)
    plain = torch.nn.ModuleList([te.LayerNormMLP(*sizes, **given), te.Linear(*sizes, **given)])
    other = copy.deepcopy(plain)

    def block(model, x):
        with under(None):
            x = model[1](x)
        return model[1](F.dropout(model[0](x), 0.5))

    def recomputed(x):
        return checkpoint(functools.partial(block, other), x, use_reentrant=reentrant)

    for seed in range(3):
        x = inputs(native, seed=seed) * (1 + seed)
        torch.manual_seed(seed)
        expected = step(functools.partial(block, plain), x, plain.parameters(), "fp8_delayed")
        torch.manual_seed(seed)
        assert_equal(step(recomputed, x, other.parameters(), "fp8_delayed"), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_rewinds_the_tracker_and_takes_keywords(reentrant):
    tracker, phases = te.CudaRNGStatesTracker(), []
    tracker.add("model-parallel-rng", 5)
    x = torch.ones(64, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)

    def dropped(x, *, rate):
        with tracker.fork():
            return F.dropout(x, rate) * x

    @contextlib.contextmanager
    def noting(name):
        phases.append(name)
        yield

    given = {"use_reentrant": reentrant, "context_fn": lambda: (noting("first"), noting("second"))}
    y = te.checkpoint(dropped, x, rate=0.5, get_rng_state_tracker=lambda: tracker, **given)
    dropped(x, rate=0.5)
    before = tracker.get_states()
    y.sum().backward()
    assert_equal([x.grad, *tracker.get_states().values()], [2 * y, *before.values()])
    assert phases == ["first", "second"]


def test_an_mlp_checkpoints_itself():
    plain, x = te.LayerNormMLP(WIDTH, WIDTH, **CPU), inputs("cpu", torch.float32)
    other = te.LayerNormMLP(WIDTH, WIDTH, checkpoint=True, **CPU)
    other.load_state_dict(plain.state_dict())
    assert_equal(module_step(other, x, "mxfp8", True), module_step(plain, x, "mxfp8", True))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, print), under("mxfp8"):
        other(x)
    assert sum(tensor.numel() for tensor in saved) == x.numel()


def test_weights_are_drawn_from_the_tracker():
    def drawn(outer_seed):
        torch.manual_seed(outer_seed)
        tracker = te.CudaRNGStatesTracker()
        tracker.add("experts", 5)
        given = {"get_rng_state_tracker": lambda: tracker, "rng_tracker_name": "experts"}
        first, second = (te.Linear(8, 8, **given).weight for _ in range(2))
        assert not torch.equal(first, second)
        after = torch.rand(4, device=first.device)
        torch.manual_seed(outer_seed)
        assert_equal([after], [torch.rand(4, device=first.device)])
        return first, second

    assert_equal(drawn(1), drawn(2))


def test_the_tracker_refuses_a_repeat_and_an_unknown_name():
    tracker = te.CudaRNGStatesTracker()
    tracker.add("a", 1)
    assert list(te.get_all_rng_states()) == ["a"]
    for name, seed in ("a", 2), ("b", 1):
        with pytest.raises(RuntimeError, match="already"):
            tracker.add(name, seed)
    with pytest.raises(KeyError, match="no state named 'b'"), tracker.fork("b"):
        pass
    with pytest.raises(NotImplementedError, match="distribute_saved_activations"):
        te.checkpoint(abs, torch.ones(1), distribute_saved_activations=True)


def test_the_options_may_precede_the_arguments():
    module, tracker = te.Linear(WIDTH, WIDTH, **CPU), te.CudaRNGStatesTracker()
    x = torch.randn(4, WIDTH, requires_grad=True)
    y = te.checkpoint(module, False, lambda: tracker, None, x)
    y.sum().backward()
    assert torch.equal(y, module(x))
    torch.testing.assert_close(x.grad, module.weight.sum(0).expand_as(x))
    with pytest.raises(NotImplementedError, match="distribute_saved_activations"):
        te.checkpoint(module, True, lambda: tracker, None, x)
