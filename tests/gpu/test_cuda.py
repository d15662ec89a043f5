"""What only a GPU can show: graphs, streams, allocations and very large tensors."""

import threading

import pytest
import torch
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale import reference, torch_private
from blockscale.testing import (
    assert_same_bytes,
    reference_dequantize,
    reference_quantize,
    use_backend,
)
from tests.support.helpers import (
    CALLS,
    as_bytes,
    cast,
    check_cast,
    check_results,
    guarded,
    results_of,
    sample,
)

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("call", CALLS)
def test_graph_replays_follow_the_input_and_rewrite_the_padding(call):
    """No warm-up: even the first call, which compiles and loads its kernel, may be captured."""
    x = sample((1, 32), torch.float16, "cuda")
    skip = torch.zeros((), device="cuda")
    outs = [guarded(s, "mxfp8_e5m2", d, "swizzled").quantized for s, d in results_of(call, x)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cast(call, x, "mxfp8_e5m2", "swizzled", out=outs, skip=skip)
        decoded = bs.dequantize(cast(call, x, "mxfp8_e5m2")[0])
    for skips in (False, True, False):
        x.copy_(sample((1, 32)))
        skip.fill_(skips)
        pytree.tree_map(lambda leaf: leaf.fill_(0xFF), outs)
        graph.replay()
        if skips:
            assert all((leaf == 0xFF).all() for leaf in pytree.tree_leaves(outs))
        else:
            check_results(outs, call, x, "mxfp8_e5m2", "swizzled")
            assert_same_bytes(decoded, reference_dequantize(outs[0]))


def test_compiled_with_cuda_graphs():
    compiled = torch.compile(lambda x: cast("both", x + 1), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = sample((128, 256), device="cuda")
        check_results(compiled(x), "both", x + 1)


def test_side_stream_behind_a_slow_producer():
    x, source = torch.zeros(256, 256, device="cuda"), sample((256, 256), torch.float32, "cuda")
    bs.dequantize(bs.quantize(x, "mxfp8"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.copy_(source)
        y = bs.dequantize(bs.quantize(x, "mxfp8"))
    torch.cuda.synchronize()
    assert_same_bytes(y, reference_dequantize(reference_quantize(source, "mxfp8")))


@pytest.mark.parametrize("shape", [(128, 256), (2048, 4096)])
def test_chains_of_dependent_kernels_do_not_race(shape):
    """Kernels start before their predecessor ends. Each step here reuses the last one's memory."""
    start = sample(shape, device="cuda")
    x, q = start.clone(), bs.empty(shape, "mxfp8", layout="swizzled")
    expected, graph = start, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(6):
            bs.dequantize(bs.quantize(x, "mxfp8", layout="swizzled", out=q), out=x)
            bs.dequantize(bs.quantize(x.T.view(shape[::-1]), "mxfp8"), out=x.view(shape[::-1]))
            x.mul_(1.1)
    for _ in range(6):
        expected = reference_dequantize(reference_quantize(expected, "mxfp8"))
        expected = reference_dequantize(reference_quantize(expected.T, "mxfp8")).view(shape) * 1.1
    for _ in range(20):
        x.copy_(start)
        graph.replay()
        assert_same_bytes(x, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_on_a_device_that_is_not_current():
    for device in ("cuda:0", "cuda:1"):
        check_cast("both", sample((64, 96), device=device))
    assert torch.cuda.current_device() == 0


def test_launch_switches_to_the_tensors_device(monkeypatch):
    """With one GPU: the launcher is told that another is current, and must enter the guard."""
    x, entered, guard = sample((64, 96), device="cuda"), [], torch.cuda.device
    with use_backend("triton"):
        with monkeypatch.context() as patch:
            real = torch_private.current_device
            patch.setattr(torch_private, "current_device", lambda: real() + (entered == ["armed"]))
            bs.quantize(x, "mxfp8")
        entered.append("armed")
        enter = guard.__enter__
        monkeypatch.setattr(
            guard, "__enter__", lambda self: entered.append(self.idx) or enter(self)
        )
        q = bs.quantize(x, "mxfp8")
        assert entered == ["armed", x.device.index]
    check_results([q], "rowwise", x)


def test_call_from_a_new_thread():
    x, results = sample((64, 96), device="cuda"), []
    out = bs.quantize(x + 1, "mxfp8")
    thread = threading.Thread(target=lambda: results.append(bs.quantize(x, "mxfp8", out=out)))
    thread.start()
    thread.join()
    check_results(results, "rowwise", x)


@pytest.mark.parametrize("call", CALLS)
def test_no_sync_and_no_allocation_but_the_results(call):
    x, skip = sample((200, 300), device="cuda").T, torch.zeros(1, device="cuda")
    outs, decoded = cast(call, x), torch.empty(x.shape, device="cuda")

    def allocations(function):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    assert allocations(lambda: cast(call, x, out=outs, skip=skip)) == 0
    assert allocations(lambda: bs.dequantize(outs[0], out=decoded)) == 0
    assert allocations(lambda: cast(call, x)) == 2 * len(outs)
    assert allocations(lambda: bs.fake_quantize(x, "mxfp8")) == 1


@pytest.mark.parametrize("call", CALLS)
def test_ordinary_launch_of_an_unknown_triton(monkeypatch, call):
    monkeypatch.setattr("blockscale.gpu.runtime.releases.is_known", lambda: False)
    with use_backend("triton"):
        for shape in [(128, 256), (1, 1), (33, 70)]:
            x = sample(shape, device="cuda")
            check_cast(call, x, layout="swizzled")
            q = cast(call, x)[-1]
            assert_same_bytes(bs.dequantize(q), reference_dequantize(q))


def test_the_reference_agrees_with_itself_on_the_gpu():
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(256, 256).cuda()
    with use_backend("reference"):
        check_cast("both", x, layout="swizzled")


@pytest.mark.parametrize(
    "shape",
    [(2**16 + 32, 2**15 + 32), (2**22 + 192, 256), (64, 2**24 + 256), (2**22 + 129, 40)],
    ids=[
        "past 2^31 elements",
        "past 65535 tiles down",
        "past 65535 tiles across",
        "ragged and tall",
    ],
)
def test_huge(shape):
    """Blocks are local, so each slab of the result must be the reference's cast of that slab."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 7 * shape[0] * shape[1] + 2**32:
        pytest.skip("needs more GPU memory")
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()
    axis = int(shape[1] > shape[0])
    step = 2**25 // shape[1 - axis] // 32 * 32
    for call in CALLS:
        for q, (source, direction) in zip(cast(call, x), results_of(call, x), strict=True):
            along = axis if source is x else 1 - axis
            per_scale = 32 if along == (direction == "rowwise") else 1
            decoded = bs.dequantize(q)
            slabs = zip(
                source.split(step, along),
                as_bytes(q.data).split(step, along),
                as_bytes(q.scales).split(step // per_scale, along),
                decoded.split(step, along),
                strict=True,
            )
            for values, codes, scales, decoded_values in slabs:
                expected = reference_quantize(values, "mxfp8", direction=direction)
                assert torch.equal(codes, as_bytes(expected.data))
                assert torch.equal(scales, as_bytes(expected.scales))
                assert torch.equal(decoded_values, reference_dequantize(expected))
            del decoded, slabs, decoded_values
    for q in cast("both", x, layout="swizzled"):
        linear = bs.quantize(x, "mxfp8", direction=q.direction)
        swizzled = reference.swizzle(as_bytes(linear.scales), int(q.direction == "rowwise"))
        assert torch.equal(as_bytes(q.scales), swizzled)
    torch.cuda.empty_cache()
