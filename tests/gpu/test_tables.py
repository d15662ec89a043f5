"""A list's table on a GPU: one launch, no wait, and right across graphs and streams."""

import gc
import operator

import pytest
import torch

import blockscale as bs
from blockscale.testing import use_backend
from tests.support.swizzles import random_scales
from tests.swizzles.test_lists import check_swizzled

pytestmark = pytest.mark.cuda

SLEEP_CYCLES = 1_000_000_000


@pytest.fixture
def tables():
    from blockscale.gpu.runtime import tables

    tables.cache.clear()
    return tables


def new_list():
    sources = [random_scales(shape, "cuda") for shape in [(130, 8), (256, 36), (5, 4)]]
    return sources, [
        torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in (2048, 9216, 512)
    ]


def refill(sources, outs):
    for source, out in zip(sources, outs, strict=True):
        source.copy_(random_scales(source.shape))
        out.fill_(255)


def churn(tables):
    """Evict every table, and overwrite whatever device and pinned memory that frees."""
    tables.cache.clear()
    torch.cuda.synchronize()
    gc.collect()
    for options in ({"device": "cuda"}, {"pin_memory": True}):
        junk = [torch.full((size,), -1, **options) for size in (8, 16, 32, 64) * 50]
    del junk
    torch.cuda.synchronize()


def test_capture_then_an_eager_call_then_replay(tables):
    sources, outs = new_list()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bs.swizzle_scales(sources, out=outs)
        backs = bs.unswizzle_scales(outs, [source.shape for source in sources])
    assert not tables.cache
    check_swizzled(bs.swizzle_scales(sources, out=outs), sources)
    for _ in range(2):
        churn(tables)
        refill(sources, outs)
        graph.replay()
        check_swizzled(outs, sources)
        assert all(map(torch.equal, backs, sources))


def test_a_capture_reuses_an_eager_table_and_keeps_it_alive(tables):
    sources, outs = new_list()
    bs.swizzle_scales(sources, out=outs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bs.swizzle_scales(sources, out=outs)
    assert {upload.tensor for upload in tables.cache.values()} <= tables._captured
    churn(tables)
    refill(sources, outs)
    graph.replay()
    check_swizzled(outs, sources)


def test_freed_graphs_give_their_memory_back(tables):
    """One table that stays in a graph's pool keeps 2 MiB of it."""

    def held_after(graphs):
        for _ in range(graphs):
            sources, outs = new_list()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                bs.swizzle_scales(sources, out=outs)
            graph.replay()
            check_swizzled(outs, sources)
        del graph, sources, outs
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    before = held_after(1)
    assert all(map(operator.le, held_after(10), before))


def test_a_graph_reuses_a_tables_memory_after_its_launch(tables):
    lists = [new_list() for _ in range(3)]
    graph, fillers = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for sources, outs in lists:
            bs.swizzle_scales(sources, out=outs)
            fillers += [torch.full((16,), -1, device="cuda") for _ in range(4)]
    for _ in range(3):
        for sources, outs in lists:
            refill(sources, outs)
        graph.replay()
        for sources, outs in lists:
            check_swizzled(outs, sources)
        assert all((filler == -1).all() for filler in fillers)


def test_compiled_graphs_find_no_table_in_their_pool(tables):
    """`torch.compile` warms a graph up in its pool, and refuses or overwrites what stays there."""

    def scaled(tensors):
        return bs.multi_tensor.scale([tensor + 1 for tensor in tensors], 2.0)

    compiled = torch.compile(scaled, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        tensors = [torch.randn(size, device="cuda") for size in (5, 300, 9000)]
        for result, tensor in zip(compiled(tensors), tensors, strict=True):
            assert torch.equal(result, (tensor + 1) * 2)
    assert not tables.cache


def test_a_miss_does_not_wait_and_another_stream_does_not_use_a_table_in_flight(tables):
    bs.swizzle_scales(new_list()[0], out=new_list()[1])  # compiles
    sources, outs = new_list()
    slow, fast = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (slow, fast):  # first uses of a stream allocate, which may wait
        with torch.cuda.stream(stream):
            bs.swizzle_scales(sources, out=outs)
            copies = [out.clone() for out in outs]
    churn(tables)
    refill(sources, outs)
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(SLEEP_CYCLES)
        bs.swizzle_scales(sources, out=outs)
    with torch.cuda.stream(fast):
        for copy, out in zip(copies, bs.swizzle_scales(sources, out=outs), strict=True):
            copy.copy_(out)
    assert not slow.query()
    torch.cuda.synchronize()
    check_swizzled(copies, sources)


def test_a_table_evicted_while_another_stream_still_needs_it(tables):
    sources, outs = new_list()
    bs.swizzle_scales(sources, out=outs)
    refill(sources, outs)
    torch.cuda.synchronize()
    addresses = {upload.address for upload in tables.cache.values()}
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        bs.swizzle_scales(sources, out=outs)
    assert {upload.address for upload in tables.cache.values()} == addresses
    tables.cache.clear()
    junk = [torch.full((32,), -1, device="cuda") for _ in range(200)]
    assert addresses.isdisjoint(tensor.data_ptr() for tensor in junk)
    torch.cuda.synchronize()
    check_swizzled(outs, sources)


def test_a_warm_list_is_one_kernel_and_no_copy(tables):
    sources, outs = new_list()
    for out in (outs, None):
        bs.swizzle_scales(sources, out=out)
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            bs.swizzle_scales(sources, out=out)
            torch.cuda.synchronize()
        on_device = [e.name for e in profile.events() if e.device_type.name == "CUDA"]
        assert on_device == ["swizzle_list_kernel"]


@pytest.mark.parametrize("shape", [(128, 128), (4096, 1024)])
def test_chains_of_dependent_swizzles_do_not_race(shape):
    """Each kernel starts before the last one ends, and overwrites what that one reads."""
    start = random_scales(shape, "cuda")
    sizes = torch.tensor([shape[0]], device="cuda")

    def chain(linear, flat, grouped):
        for _ in range(5):
            bs.swizzle_scales(linear, out=flat)
            bs.unswizzle_scales([flat], [shape], "columnwise", out=[linear])
            bs.swizzle_scales(linear, "rowwise", sizes, out=grouped)
            bs.unswizzle_scales(grouped[: flat.numel()], shape, "columnwise", out=linear)
        return linear

    buffers = start.clone(), bs.swizzle_scales(start), bs.swizzle_scales(start, group_sizes=sizes)
    with use_backend("reference"):
        expected = chain(*(buffer.clone() for buffer in buffers))
    chain(*buffers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain(*buffers)
    for _ in range(20):
        buffers[0].copy_(start)
        graph.replay()
        assert torch.equal(buffers[0], expected)


def test_moved_tensors_share_their_owners_and_keep_no_pinned_memory(tables):
    lists = [new_list() for _ in range(20)]
    for index, (sources, outs) in enumerate(lists):
        if index == 2:
            before = torch.cuda.host_memory_stats()["num_host_alloc"]
        check_swizzled(bs.swizzle_scales(sources, out=outs), sources)
        torch.cuda.synchronize()
    assert len(tables.cache) == 1 + len(lists)
    assert torch.cuda.host_memory_stats()["num_host_alloc"] == before
