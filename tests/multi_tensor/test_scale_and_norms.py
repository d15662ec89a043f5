"""`scale`, `norm` and `norms` against a loop in torch."""

import itertools
import math

import pytest
import torch

from blockscale import multi_tensor
from blockscale.ops.planning import list_plans
from tests.support.helpers import DTYPES
from tests.support.lists import (
    assert_close_lists,
    assert_same_lists,
    clones,
    flag,
    guarded_copies,
    random_list,
)

ORDERS = (2, math.inf)


def scaled(tensors, factor, dtype=None):
    return [(x.cpu().float() * factor).to(dtype or x.dtype) for x in tensors]


def check_norms(tensors, order, factor=None):
    values = [torch.cat([x.cpu().double().flatten(), torch.zeros(1)]) for x in tensors]
    each = torch.stack([x.norm(order) for x in values]) * abs(
        1 if factor is None else float(factor)
    )
    actual = [f(tensors, order, scale=factor) for f in (multi_tensor.norms, multi_tensor.norm)]
    assert_close_lists(actual, [each.float(), each.norm(order).float()], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(DTYPES, DTYPES)))
def test_scale_gives_torchs_bytes_for_every_16_bit_pattern(device, source, target):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if source == torch.float32:
        x = (bits << 16 | torch.randint(4, bits.shape, dtype=torch.int32) << 14).view(source)
    else:
        x = bits.short().view(source)
    tensors = [x.to(device), x[5:3000].to(device)]
    for factor in (0.3, torch.tensor(1.0, device=device)):
        out = [torch.empty_like(tensor, dtype=target) for tensor in tensors]
        assert multi_tensor.scale(tensors, factor, out) is out
        assert_same_lists(out, scaled(tensors, float(factor), target))


def test_mixed_dtypes_at_odd_offsets_stay_within_their_memory(device):
    originals = random_list(device, DTYPES)
    tensors, buffers = guarded_copies(originals, [0, 1, 3, 0, 1, 0, 4, 7, 2, 0, 1, 0])
    for order in ORDERS:
        check_norms(tensors, order)
    multi_tensor.scale(tensors, -3)
    assert_same_lists(tensors, scaled(originals, -3))
    for buffer in buffers:
        buffer.to_host().check_guards()


@pytest.mark.parametrize("place", range(3))
def test_an_empty_tensor_in_any_place(device, place):
    sizes = [5, 9]
    sizes.insert(place, 0)
    tensors = random_list(device, sizes=sizes)
    expected = scaled(tensors, 2)
    assert_same_lists(multi_tensor.scale(tensors, 2), expected)
    for order in ORDERS:
        check_norms(tensors, order)
        check_norms([tensors[place]], order)


def test_an_empty_list(native):
    assert multi_tensor.scale([], 2.0) == []
    total = multi_tensor.norm([], found_inf=flag(native))
    assert (total.shape, total.item(), total.device.type) == ((), 0, native)
    assert multi_tensor.norms([]).shape == (0,)


def test_21000_tensors_of_one_element(native):
    values = torch.randn(21000, device=native)
    tensors = list(values.clone().split(1))
    multi_tensor.scale(tensors, 0.3)
    assert_same_lists([torch.cat(tensors)], scaled([values], 0.3))
    assert torch.equal(multi_tensor.norms(tensors, math.inf), torch.cat(tensors).abs())
    torch.testing.assert_close(multi_tensor.norm(tensors), values.norm() * 0.3)


@pytest.mark.interpreted
def test_any_strides(device):
    def views(base):
        return [base[0].T, base[1, :, ::2], base[1, :, 1::2], base[2, 0, 0]]

    base = torch.randn(3, 6, 8, device=device)
    expected = scaled(views(base), 3)
    check_norms([*views(base), base[0, :1].expand(4, 8)], 2)
    out = [torch.empty(x.shape, device=device) for x in expected]
    assert_same_lists(multi_tensor.scale(views(base), 3, out), expected)
    untouched = base[2, 1:].clone()
    multi_tensor.scale(views(base), 3)
    assert_same_lists([*views(base), base[2, 1:]], [*expected, untouched])


def test_an_output_may_be_its_own_input(device):
    first, second = random_list(device, sizes=(9, 9))
    expected, out = scaled([first, second], 2), [first, torch.empty_like(second)]
    assert_same_lists(multi_tensor.scale([first, second], 2, out), expected)


@pytest.mark.parametrize("flag_dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize(
    ("value", "factor", "dtype", "raised"),
    [
        (65519.996, 1, torch.float16, 0),
        (-65520.0, 1, torch.float16, 1),
        (3.3961773e38, 1, torch.bfloat16, 0),
        (3.3961775e38, 1, torch.bfloat16, 1),
        (3.4e38, 1, torch.float32, 0),
        (3e38, 2, torch.float32, 1),
        (math.inf, 0, torch.float32, 1),
        (math.nan, 1, torch.bfloat16, 1),
        (1.0, 1e39, torch.float32, 1),
    ],
)
def test_found_inf_tells_of_a_stored_result(device, flag_dtype, value, factor, dtype, raised):
    for place in (100, 4100):
        x, found = torch.zeros(4200, device=device), flag(device, flag_dtype)
        x[place] = value
        (out,) = multi_tensor.scale([x], factor, [torch.empty_like(x, dtype=dtype)], found)
        assert found.item() == raised == (not out.isfinite().all())


def test_found_inf_is_never_cleared_nor_set_by_what_lies_past_the_end(device):
    tensors, found = random_list(device), flag(device, value=1)
    multi_tensor.scale(tensors, 2, found_inf=found)
    multi_tensor.norm(tensors, found_inf=found)
    assert found.item() == 1
    multi_tensor.scale([tensors[0][:0]], math.inf, found_inf=found.zero_())
    assert found.item() == 0
    assert multi_tensor.norm([tensors[3]], scale=math.inf).item() == math.inf


def test_norms_sum_their_squares_in_fp32(device):
    found = flag(device)
    halves = torch.full((4,), 60000, dtype=torch.float16, device=device)
    assert multi_tensor.norm([halves], found_inf=found).item() == 120000
    large = torch.tensor([1e20, 1, 1], device=device)
    assert multi_tensor.norm([large], math.inf, found_inf=found) == large[0]
    check_norms([large], 2, torch.tensor(-1e-10, device=device))
    assert found.item() == 0
    assert multi_tensor.norm([large], found_inf=found).item() == math.inf
    assert found.item() == 1


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("place", [3, -1])
def test_a_nan_outweighs_an_inf(device, order, place):
    tensors, found = random_list(device), flag(device, torch.float32)
    tensors[0][place], tensors[0][7], tensors[2][0] = -math.nan, math.inf, -math.inf
    each = multi_tensor.norms(tensors, order, found_inf=found).tolist()
    assert math.isnan(each[0]) and math.isfinite(each[1]) and each[2] == math.inf
    assert found.item() == 1
    assert multi_tensor.norm(tensors, order).isnan()


def test_a_norm_of_many_chunks_is_accurate_and_repeats(native):
    tensors = random_list(native, sizes=(9_000_001, 5, 70_000))
    check_norms(tensors, 2)
    assert len({multi_tensor.norm(clones(tensors)).item() for _ in range(10)}) == 1


def test_memory_that_is_used_again_with_another_dtype_or_size(device):
    memory = torch.zeros(64, dtype=torch.int16, device=device)
    for dtype, size in ((torch.bfloat16, 64), (torch.float16, 64), (torch.float16, 8)):
        whole = memory.view(dtype).fill_(1.5)
        multi_tensor.scale([whole[:size]], 3)
        assert whole.tolist() == [4.5] * size + [1.5] * (64 - size)


@pytest.mark.parametrize("places", [(0, 1, 2), (0, 1, 0), (0, 1, 1, 0, 1)])
def test_moved_and_repeated_tensors_find_their_plan_by_its_guard(native, places, monkeypatch):
    def check(sizes):
        tensors = random_list(native, sizes=sizes)
        check_norms([tensors[place] for place in places], 2)

    check((3, 4, 5))
    with monkeypatch.context() as patch:
        patch.setattr(list_plans, "_guards", None)
        check((3, 4, 5))
    check((3, 6, 5))


def test_a_change_at_the_end_of_a_long_list_is_seen(native):
    tensors = random_list(native, sizes=[2] * 600)
    check_norms(tensors, 2)
    tensors[-1] = torch.full((5,), 9.0, dtype=torch.float16, device=native)
    check_norms(tensors, 2)


def test_autograd_learns_of_the_write(device):
    x = torch.ones(3, device=device, requires_grad=True)
    loss = (x * x).sum()
    multi_tensor.scale([x], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled_as_one_graph(native):
    def step(params, grads, m, v, masters, steps, factor):
        found = torch.zeros((), dtype=torch.int32, device=factor.device)
        multi_tensor.scale(grads, factor, found_inf=found)
        total = multi_tensor.norm(grads)
        options = {"masters": [masters[0], None], "grad_norm": total, "max_grad_norm": 1.0}
        multi_tensor.adam(params, grads, m, v, step=steps, skip=found, lr=0.1, **options)
        multi_tensor.sgd(params[1:], grads[1:], lr=0.5)
        return total, multi_tensor.norms(params, math.inf)

    def arguments():
        torch.manual_seed(0)
        params, grads = (random_list(native, (torch.bfloat16, torch.float32), [40]) for _ in "pg")
        m, v, steps = ([torch.zeros(n, device=native) for _ in params] for n in (40, 40, 1))
        return params, grads, m, v, [params[0].float()], steps

    factor, eager, compiled = torch.tensor(0.5, device=native), arguments(), arguments()
    expected = step(*eager, factor)
    actual = torch.compile(step, fullgraph=True, backend="aot_eager")(*compiled, factor)
    assert_same_lists(itertools.chain(actual, *compiled), itertools.chain(expected, *eager))
