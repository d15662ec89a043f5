"""Swizzles of lists, and the plans and tables that every list operation uses."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale.caches import Cache
from blockscale.ops.planning import list_plans
from blockscale.testing import assert_same_bytes, reference_quantize
from tests.support.helpers import DIRECTIONS, guarded, sample
from tests.support.swizzles import by_formula, check_list, random_scales, scales_of


def check_swizzled(results, sources, direction="rowwise"):
    for result, source in zip(results, sources, strict=True):
        assert_same_bytes(result.view(torch.uint8), by_formula(source, direction))


@pytest.mark.parametrize(
    ("direction", "count", "data_shape"),
    [
        ("rowwise", 2, (128, 1024)),
        ("rowwise", 2, (128, 4352)),
        ("rowwise", 2, (128, 8192)),
        ("rowwise", 3, (256, 4096)),
        ("columnwise", 2, (512, 4096)),
    ],
)
def test_lists_that_transformer_engine_could_not_launch(device, direction, count, data_shape):
    check_list([scales_of(data_shape, direction)] * count, direction, device)


@given(
    items=st.lists(
        st.tuples(
            st.integers(0, 270) | st.sampled_from([0, 128, 144]),
            st.integers(0, 40) | st.sampled_from([0, 4, 36]),
            st.sampled_from([0, 0, 0, 1, 4]),
        ),
        min_size=1,
        max_size=4,
    ),
    direction=st.sampled_from(DIRECTIONS),
)
def test_any_list(device, items, direction):
    shapes = [(o, i) if direction == "rowwise" else (i, o) for o, i, _ in items]
    check_list(shapes, direction, device, [offset for _, _, offset in items])


@pytest.mark.parametrize("position", range(3))
def test_an_empty_tensor_at_each_position(device, position):
    shapes = [(130, 8), (128, 4)]
    shapes.insert(position, (0, 4))
    check_list(shapes, "rowwise", device)


def test_empty_lists(device):
    assert bs.swizzle_scales([]) == bs.unswizzle_scales((), (), out=[]) == []
    assert bs.swizzle([]) == bs.unswizzle([], out=[]) == []
    check_list([(0, 4), (5, 0)], "rowwise", device)


@pytest.mark.interpreted
def test_mixed_dtypes_and_strides_and_a_repeated_tensor(device):
    base = random_scales((144, 32), device)
    sources = [base, base.view(torch.float8_e8m0fnu).T, base[1:, 3:].view(torch.int8), base]
    flats = bs.swizzle_scales(tuple(sources))
    check_swizzled(flats, sources)
    flats[0] = flats[0].repeat_interleave(2)[::2]
    backs = bs.unswizzle_scales(flats, [source.shape for source in sources])
    for back, source in zip(backs, sources, strict=True):
        assert_same_bytes(back, source)


def test_results_are_aligned_slices_of_one_buffer(device):
    shapes = [(3, 5), (130, 1), (1, 1)]
    flats = bs.swizzle_scales([random_scales(shape, device) for shape in shapes])
    for results in (flats, bs.unswizzle_scales(flats, shapes)):
        assert len({result.untyped_storage().data_ptr() for result in results}) == 1
        assert all(result.data_ptr() % 16 == 0 and result.is_contiguous() for result in results)


def test_21000_tensors(native):
    values = random_scales((21000,), native)
    flats = torch.stack(bs.swizzle_scales(list(values.view(-1, 1, 1))))
    assert_same_bytes(flats, torch.nn.functional.pad(values[:, None], (0, 511)))


def test_other_tensors_at_the_same_addresses(device):
    memory = random_scales((2, 2048), device)
    for view in (
        lambda row: row.view(128, 16),
        lambda row: row.view(16, 128).T,
        lambda row: row.view(256, 8),
        lambda row: row.view(128, 16).view(torch.int8),
        lambda row: row.view(128, 16),
    ):
        sources = [view(row) for row in memory]
        flats = bs.swizzle_scales(sources)
        check_swizzled(flats, sources)
        assert flats[0].dtype == sources[0].dtype
    with pytest.raises(TypeError, match=r"scales\[0\] must have a one-byte dtype"):
        bs.swizzle_scales([row.view(128, 16).view(torch.int16) for row in memory])


def test_the_same_tensors_at_other_addresses(device):
    sources, outs = [random_scales((130, 8), device) for _ in range(2)], None
    for _ in range(3):
        outs = bs.swizzle_scales(sources, out=outs)
        check_swizzled(outs, sources)
        sources[1].data = random_scales((130, 8), device)
        outs[0] = torch.empty_like(outs[0])


def test_a_warm_call_checks_nothing_again_and_keeps_no_tensor(native, monkeypatch):
    sources = [random_scales((130, 8), native) for _ in range(2)]
    outs = bs.swizzle_scales(sources, out=bs.swizzle_scales(sources))
    monkeypatch.setattr(list_plans, "_find_by_signature", None)
    sources[0].copy_(random_scales((130, 8)))
    version = outs[1]._version
    assert bs.swizzle_scales(sources, out=outs) is outs
    assert outs[1]._version > version
    check_swizzled(outs, sources)
    references = [weakref.ref(tensor) for tensor in (*sources, *outs)]
    del sources, outs
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_caches_are_bounded_by_weight():
    cache = Cache(10)
    for key in "abcd":
        cache.put(key, key, 4)
    assert list(cache) == ["c", "d"]
    cache.put("d", 0, 6)
    assert cache == {"c": "c", "d": 0}
    cache.put("e", 1, 11)
    assert cache == {"e": 1}


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_lists_of_quantized_tensors(device, direction):
    xs = [sample(shape, device=device) for shape in [(130, 96), (0, 32), (2, 3, 64), (64, 160)]]

    def casts(*layouts):
        pairs = zip(xs, layouts, strict=True)
        return [reference_quantize(x, "mxfp8", direction=direction, layout=y) for x, y in pairs]

    mixed = casts("linear", "swizzled", "swizzled", "linear")
    for convert, layout in ((bs.swizzle, "swizzled"), (bs.unswizzle, "linear")):
        outs = [guarded(x, "mxfp8", direction, layout) for x in xs]
        given_outs = [out.quantized for out in outs]
        assert convert(mixed, out=given_outs) is given_outs
        for result, out, expected in zip(convert(mixed), outs, casts(*[layout] * 4), strict=True):
            assert_same_bytes(result, expected)
            assert_same_bytes(out, expected)
