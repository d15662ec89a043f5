"""The CPU kernels of lists and swizzles beside the reference: dtypes, panels and threads."""

import itertools
import math

import pytest
import torch

from blockscale import multi_tensor
from blockscale.testing import use_backend
from tests.support.helpers import DIRECTIONS, DTYPES
from tests.support.lists import (
    assert_close_lists,
    assert_same_lists,
    clones,
    flag,
    guarded_copies,
    random_list,
)
from tests.support.swizzles import check_both_ways, check_groups, check_list

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
#: Around a vector and a panel.
SIZES = (1, 31, 32, 33, 511, 512, 1100)
SPECIALS = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 65520.0, 3.4e38])
#: With these every product is exact, so no backend's fused multiply-adds change a bit.
EXACT_SGD = {"lr": 2**-4, "momentum": 0.5, "dampening": 0.5, "weight_decay": 0.25, "grad_scale": 4}


def with_specials(size, dtype):
    values = torch.randn(size)
    places = torch.rand(size) < 0.1
    return values.where(~places, SPECIALS[torch.randint(len(SPECIALS), (size,))]).to(dtype)


def mixed_lists(moments, has_masters):
    """An item for each mix of dtypes. Half of a master's elements no longer fit its parameter."""
    kinds = (None, FP32, torch.int16) if has_masters else (None,)
    mixes = itertools.product(DTYPES, DTYPES, kinds, *moments.values())
    lists = {name: [] for name in ("params", "grads", "masters", *moments, "steps")}
    for number, (param, grad, master, *dtypes) in enumerate(mixes):
        if master == torch.int16 and param != BF16:
            continue
        size = SIZES[number % len(SIZES)]
        weight = with_specials(size, FP32)
        lists["params"].append(weight.where(torch.rand(size) < 0.5, weight.flip(0)).to(param))
        lists["grads"].append(with_specials(size, grad))
        remainder = torch.randint(-(2**15), 2**15, (size,), dtype=torch.int16)
        lists["masters"].append({None: None, FP32: weight, torch.int16: remainder}[master])
        lists["steps"].append(torch.tensor([float(number % 4)]))
        for name, dtype in zip(moments, dtypes, strict=True):
            lists[name].append(with_specials(size, dtype).abs())
    return lists if has_masters else {k: v for k, v in lists.items() if k != "masters"}


def on_both_backends(update, lists):
    """Every tensor after `update(**lists)`: from the kernels, between guards, and the reference."""
    results = []
    for backend in "numba", "reference":
        present = [tensor for tensors in lists.values() for tensor in tensors if tensor is not None]
        views, buffers = guarded_copies(present, [i % 5 for i in range(len(present))])
        copies = iter(views)
        with use_backend(backend):
            update(**{k: [t if t is None else next(copies) for t in v] for k, v in lists.items()})
        for buffer in buffers:
            buffer.to_host().check_guards()
        results.append(views)
    return results


STORAGE = [
    (False, {}),
    (False, {"stochastic_moments": True, "stochastic_params": True}),
    (True, {}),
    (True, {"follow_params": True, "stochastic_moments": True}),
]


@pytest.mark.parametrize(("has_masters", "options"), STORAGE, ids=str)
def test_sgd_has_the_references_bits_for_every_mix_of_dtypes(has_masters, options):
    def update(steps, **lists):
        multi_tensor.sgd(**lists, first_run=steps, nesterov=has_masters, **EXACT_SGD, **options)

    lists = mixed_lists({"momentum_buffers": DTYPES}, has_masters)
    assert_same_lists(*on_both_backends(update, lists))


@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_follows_the_reference_for_every_mix_of_dtypes(decoupled):
    def update(steps, **lists):
        clipping = {"grad_scale": 3.0, "grad_norm": 4.0, "max_grad_norm": 1.0, "maximize": True}
        decay = {"weight_decay": 0.1, "decoupled_weight_decay": decoupled}
        multi_tensor.adam(**lists, step=steps, lr=0.1, follow_params=True, **clipping, **decay)

    moments = {
        "exp_avgs": (FP32, BF16),
        "exp_avg_sqs": (FP32, BF16),
        "max_exp_avg_sqs": (FP32, BF16),
    }
    results = on_both_backends(update, mixed_lists(moments, True))
    # A remainder holds the last bits of a weight, which torch's square root may change.
    floats = ([t for t in tensors if t.is_floating_point()] for tensors in results)
    assert_close_lists(*floats, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_parameter_with_gaps_and_no_master(dtype):
    base = torch.ones(2, 80, dtype=dtype)
    multi_tensor.sgd([base[:, ::2]], [torch.ones(2, 40)], lr=0.25, masters=[None])
    assert base.tolist() == [[0.75, 1] * 40] * 2


def test_results_do_not_depend_on_threads(four_threads):
    sizes = (3_000_001, 0, 5, *[3000] * 200, 700_000, 0)
    start = [random_list("cpu", [dtype], sizes) for dtype in (BF16, FP32, BF16, FP32)]
    start[1][-2][-1] = 1e38  # which only the scaling takes to Inf

    def results(threads):
        torch.set_num_threads(threads)
        (p, g, m, v), found = map(clones, start), flag("cpu")
        steps = [torch.tensor(float(i % 3)) for i in range(len(sizes))]
        multi_tensor.adam(p, g, m, [x.abs_() for x in v], step=steps, stochastic_moments=True)
        norms = [f(m, n) for f in (multi_tensor.norm, multi_tensor.norms) for n in (2, math.inf)]
        multi_tensor.scale(g, 4.0, found_inf=found)
        assert found == 1
        assert steps == [i % 3 + 1 for i in range(len(sizes))]
        return [torch.cat(tensors) for tensors in (p, g, m, v)] + norms

    expected = results(1)
    for threads in 3, 4:
        assert_same_lists(results(threads), expected)
    with use_backend("reference"):
        wanted = results(1)
    assert_same_lists(expected[1:2], wanted[1:2])
    assert_close_lists(expected[:4], wanted[:4])
    assert_close_lists(expected[4:], wanted[4:], rtol=1e-5, atol=0)


def test_a_norm_does_not_depend_on_alignment():
    (x,) = random_list("cpu", sizes=[10_001])
    views, _ = guarded_copies([x] * 5, range(5))
    assert len(set(multi_tensor.norms(views).tolist())) == 1


def test_a_new_mix_of_known_dtypes_compiles_nothing():
    from blockscale.cpu.runtime import compiler

    def step(*dtypes):
        multi_tensor.adam(*([torch.ones(3, dtype=dtype)] for dtype in dtypes), step=1)

    step(BF16, BF16, FP32, FP32)
    step(FP16, FP16, FP32, FP32)
    compiled = compiler._compile.cache_info().currsize
    for dtypes in itertools.product(DTYPES, DTYPES, (FP32, BF16), (FP32, BF16)):
        step(*dtypes)
    assert compiler._compile.cache_info().currsize == compiled


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_swizzles_across_panels_and_threads(four_threads, direction):
    """Panels end early along both axes, inside a run of tiles and inside a word."""
    shape = (4300, 1111) if direction == "rowwise" else (1111, 4300)
    check_both_ways(shape, direction, "cpu", offset=3)
    check_groups(shape, direction, [130, 0, 700, 256], "cpu")
    check_list([(300, 70), (0, 9), (2200, 4), (4, 2200), (9, 0), (128, 600)], direction, "cpu")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_swizzles_of_scales_with_gaps_along_both_axes(direction):
    check_both_ways((261, 150), direction, "cpu", strides=(460, 3))
