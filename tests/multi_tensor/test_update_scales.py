"""The update of delayed scaling."""

import math

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale.multi_tensor import update_scales
from blockscale.testing import assert_same_bytes, reference_quantize
from tests.support.helpers import sample
from tests.support.lists import clones, guarded_copies

pytestmark = pytest.mark.not_on("reference")  # the CPU backend runs the same code

FMAX = torch.finfo(torch.float32).max
#: Around the 1024 slots that a program takes at a time.
LENGTHS = (1, 2, 3, 16, 1023, 1024, 1025, 1026, 5000)


def by_the_specification(history, scale, largest=448, margin=0, algorithm="max"):
    slots = history.cpu().numpy()
    if slots[0] == 0:
        return history.cpu().clone(), scale.cpu().clone()
    amax = slots[0] if algorithm == "most_recent" else np.fmax.reduce(slots)
    scale = scale.cpu().clone()
    if 0 < amax < math.inf:
        with np.errstate(all="ignore"):
            scale.fill_(min(float(np.float32(largest * 2.0**-margin) / amax), FMAX))
    rotated = np.concatenate([np.zeros(1, np.float32), slots[2:], slots[:1]])
    return torch.from_numpy(rotated[: len(slots)]), scale


def check(histories, scales, format="fp8", **options):
    largest = bs.get_format(format).element.max
    items = list(zip(histories, scales, strict=True))
    expected = [by_the_specification(*item, largest, **options) for item in items]
    update_scales(histories, scales, format, **options)
    for item, wanted in zip(items, expected, strict=True):
        assert_same_bytes(item, wanted)


def ones(count, device):
    return list(torch.ones(count, device=device))


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
@pytest.mark.parametrize(("format", "margin"), [("fp8", 0), ("fp8_e5m2", 3), ("fp8", -2)])
def test_histories_of_any_length_and_alignment(device, format, margin, algorithm):
    values = [sample((length,), torch.float32, device).abs() for length in LENGTHS]
    histories, guards = guarded_copies(values, range(len(values)))
    scales, more = guarded_copies([h.new_ones(1) for h in histories], range(len(values)))
    for _ in range(3):
        check(histories, scales, format, margin=margin, algorithm=algorithm)
        for history in histories[::2]:  # the others were not cast in this step
            history[0] = torch.rand(())
    for buffer in guards + more:
        buffer.check_guards()


@pytest.mark.parametrize(
    ("before", "algorithm", "after", "scale"),
    [
        ([1, 2, 3, 4], "max", [0, 3, 4, 1], 112),
        ([1, 8, 3, 4], "max", [0, 3, 4, 1], 56),  # the slot that drops out still counts
        ([1, 2, 3, 4], "most_recent", [0, 3, 4, 1], 448),
        ([2], "max", [0], 224),
        ([2, 4], "max", [0, 2], 112),
        ([0, 2, 3], "max", [0, 2, 3], 5),
        ([-0.0, 2, 3], "max", [-0.0, 2, 3], 5),
        ([math.nan, 2, -math.nan], "max", [0, -math.nan, math.nan], 224),
        ([math.nan, 2], "most_recent", [0, math.nan], 5),
        ([math.nan, math.nan], "max", [0, math.nan], 5),
        ([1, math.inf, 2], "max", [0, 2, 1], 5),
        ([-1, -2], "max", [0, -1], 5),
        ([2.0**-140, 0], "max", [0, 2.0**-140], FMAX),
    ],
)
def test_vectors(device, before, algorithm, after, scale):
    history, actual, *expected = (
        torch.tensor(values, dtype=torch.float32, device=device)
        for values in (before, 5, after, scale)
    )
    update_scales([history], [actual], "fp8", algorithm=algorithm)
    assert_same_bytes((history, actual), tuple(expected))


@pytest.mark.parametrize("margin", [0, 100])
def test_the_division_is_exact_down_to_subnormals(device, margin):
    amaxes = torch.randint(1, 0x7F800000, (200, 1), dtype=torch.int32).view(torch.float32)
    check(list(amaxes.to(device)), ones(200, device), margin=margin)


@pytest.mark.interpreted
def test_columns_of_one_matrix(device):
    check(list(torch.rand(16, 3, device=device).T), ones(3, device))


def test_an_empty_list():
    update_scales([], [], "fp8")


def step(x, history, scale):
    q = bs.quantize(x, "fp8", scale=scale, amax_out=history[0])
    update_scales([history], [scale], "fp8")
    return q


def check_steps(run, x, history, scale):
    """`run` is `step` on the other arguments."""
    for size in (1, 100, 0.01, 0, 3, 1, 1):
        x.copy_(sample(x.shape) * size)
        recorded, used = clones([history, scale], "cpu")
        recorded[0] = x.abs().max().item()
        assert_same_bytes(run(), reference_quantize(x.cpu(), "fp8", scale=used))
        assert_same_bytes((history, scale), by_the_specification(recorded, used))


def state(device):
    x = torch.zeros(64, 128, dtype=torch.bfloat16, device=device)
    return x, torch.zeros(4, device=device), torch.ones((), device=device)


def test_casts_and_updates_in_turn(device):
    tensors = state(device)
    check_steps(lambda: step(*tensors), *tensors)


def test_compiled_as_one_graph(native):
    tensors, compiled = state(native), torch.compile(step, fullgraph=True, backend="aot_eager")
    check_steps(lambda: compiled(*tensors), *tensors)


@pytest.mark.cuda
def test_captured_in_a_graph():
    tensors, graph = state("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = step(*tensors)

    def replay():
        graph.replay()
        return q

    check_steps(replay, *tensors)
    check_steps(lambda: step(*tensors), *tensors)
    check_steps(replay, *tensors)


@pytest.mark.cuda
def test_it_never_waits_for_the_device():
    histories, scales = list(torch.rand(300, 1024, device="cuda")), ones(300, "cuda")
    check(histories, scales)
    torch.cuda.set_sync_debug_mode("error")
    try:
        update_scales(histories[1:], scales[1:], "fp8")
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "fp8_row"}, ValueError, "it applies to fp8, fp8_e5m2$"),
        ({"format": "fp8:pow2"}, ValueError, "gives exact scales"),
        ({"margin": 0.5}, TypeError, "margin must be an int"),
        ({"margin": 101}, ValueError, "margin must be from -100 to 100"),
        ({"algorithm": "mean"}, ValueError, "algorithm must be 'max' or 'most_recent'"),
        ({"histories": torch.ones(1, 4)}, TypeError, "histories must be a list"),
        ({"histories": [torch.ones(4).half()]}, TypeError, "must have dtype torch.float32"),
        ({"histories": [torch.ones(4, 2)]}, ValueError, r"histories\[0\] must be a vector"),
        ({"histories": [torch.ones(0)]}, ValueError, "at least one element"),
        ({"scales": []}, ValueError, "scales must have 1 items"),
        ({"scales": [1.0]}, TypeError, r"scales\[0\] must be a torch.Tensor"),
        ({"scales": [torch.ones(2)]}, ValueError, "must have one element"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"histories": [torch.ones(4)], "scales": [torch.ones(())], "format": "fp8"}
    with pytest.raises(error, match=message):
        update_scales(**arguments | change)


def test_shared_memory_is_refused():
    history, scale = torch.ones(4), torch.ones(())
    for histories, scales in (([history], [history[3]]), ([history, history + 1], [scale] * 2)):
        with pytest.raises(ValueError, match="overlaps"):
            update_scales(histories, scales, "fp8")
    assert history.tolist() == [1] * 4
