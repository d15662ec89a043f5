"""Swizzles under torch.compile and without data, and their registered ops."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

import blockscale as bs
from blockscale.testing import assert_same_bytes, reference_quantize
from tests.support.helpers import DIRECTIONS, LAYOUTS, guarded, sample
from tests.support.ops import opchecked
from tests.support.swizzles import by_formula, grouped_by_loop, random_scales


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.slow
def test_compiled_with_changing_rows(native, direction):
    def function(scales, sizes):
        flat = bs.swizzle_scales(scales, direction)
        grouped = bs.swizzle_scales(scales, direction, sizes)
        return flat, grouped, bs.unswizzle_scales(grouped, scales.shape, direction, sizes)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for rows in (128, 129, 300, 33):
        scales = random_scales((rows, 12), native)
        results = compiled(scales, torch.tensor([20, 11], device=native))
        expected = by_formula(scales, direction), *grouped_by_loop(scales, direction, [20, 11])
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bytes(result, wanted)
    assert counter.frame_count == 2


@pytest.mark.slow
def test_compiled_lists_with_and_without_out(native):
    @torch.compile(fullgraph=True)
    def function(sources, outs):
        flats = bs.swizzle_scales(sources)
        bs.swizzle_scales(sources, out=outs)
        return flats, bs.unswizzle_scales(outs, [source.shape for source in sources])

    for rows in (128, 129):
        sources = [random_scales(shape, native) for shape in [(rows, 12), (3, 5)]]
        expected = [by_formula(source, "rowwise") for source in sources]
        outs = [torch.full_like(flat, 255, device=native) for flat in expected]
        flats, backs = function(sources, outs)
        for actual, wanted in zip(flats + outs + backs, 2 * expected + sources, strict=True):
            assert_same_bytes(actual, wanted)


@pytest.mark.slow
def test_compiled_quantized_tensors(native):
    @torch.compile(fullgraph=True)
    def function(x):
        swizzled = bs.swizzle([bs.quantize(x, "mxfp8"), bs.quantize(x * 2, "mxfp8")])
        return swizzled[0], bs.unswizzle(swizzled[1])

    for rows in (128, 129):
        x = sample((rows, 96), device=native)
        swizzled, linear = function(x)
        assert_same_bytes(swizzled, reference_quantize(x, "mxfp8", layout="swizzled"))
        assert_same_bytes(linear, reference_quantize(x * 2, "mxfp8"))


def test_compiled_quantized_tensors_of_both_layouts_with_out():
    x = sample((130, 96))
    linear, swizzled = (reference_quantize(x, "nvfp4", layout=layout) for layout in LAYOUTS)
    outs = [guarded(x, "nvfp4", layout="swizzled").quantized for _ in range(3)]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(qs, outs):
        return [*bs.swizzle(qs), *bs.swizzle(qs, out=outs[1:]), bs.swizzle(qs[0], out=outs[0])]

    for result in function([linear, swizzled], outs) + outs:
        assert_same_bytes(result, swizzled)


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data(kind):
    real = random_scales((130, 5)).view(torch.float8_e4m3fn), torch.tensor([9, 121])
    mode = FakeTensorMode() if kind == "fake" else torch.no_grad()
    scales, sizes = (t.to("meta") if kind == "meta" else mode.from_tensor(t) for t in real)
    with mode:
        flats = bs.swizzle_scales([scales, scales])
        results = [*flats, bs.swizzle_scales(scales, group_sizes=sizes)]
        results += [bs.unswizzle_scales(flats[0], (130, 5))]
    assert [result.shape for result in results] == [(2048,), (2048,), (3072,), (130, 5)]
    assert all((r.dtype, r.device) == (scales.dtype, scales.device) for r in results)


def test_opcheck(native):
    sources = [random_scales(shape, native) for shape in [(130, 5), (4, 4)]]
    sizes = torch.tensor([9, 121], device=native)
    grouped = bs.swizzle_scales(sources[0], group_sizes=sizes)
    flats = [flat.clone() for flat in bs.swizzle_scales(sources)]
    with opchecked("swizzle_into", "swizzle_list_into"):
        bs.unswizzle_scales(grouped, (130, 5), group_sizes=sizes)
        bs.swizzle_scales(sources, "columnwise")
        bs.unswizzle_scales(flats, [(130, 5), (4, 4)], out=sources)
