import pytest
import torch

import blockscale as bs
from blockscale.testing import assert_same_bytes
from tests.support.cases import kernels_only
from tests.support.helpers import (
    CALLS,
    DIRECTIONS,
    TURNS,
    check_results,
    guarded_results,
    sample,
    scalar,
    untouched,
)

#: Multiples of 16, so that they share a launch, with tiles that end early and one that is empty.
SHAPES = [(144, 272), (16, 32), (0, 64), (2, 24, 48)]


def cast(call, xs, format="mxfp8", layout="linear", out=None, **options):
    """As `helpers.cast`, with a tuple of results for each tensor."""
    if "seed" in options:
        options["rounding"] = "stochastic"
    if call in DIRECTIONS:
        out = out and [own[0] for own in out]
        return [
            (q,) for q in bs.quantize(xs, format, direction=call, layout=layout, out=out, **options)
        ]
    transposed = call == "both_transposed"
    return bs.quantize_both(xs, format, layout=layout, transposed=transposed, out=out, **options)


def check(call, xs, format="mxfp8", layout="linear", offset=0, hadamard=False, **vectors):
    guarded = [guarded_results(call, x, format, layout, offset, hadamard) for x in xs]
    outs = [tuple(one.quantized for one in own) for own in guarded]
    cast(call, xs, format, layout, outs, hadamard=hadamard, **vectors)
    for i, (x, own) in enumerate(zip(xs, guarded, strict=True)):
        scalars = {
            name: tuple(v[i].cpu() for v in value) if isinstance(value, tuple) else value[i].cpu()
            for name, value in vectors.items()
        }
        check_results(own, call, x, format, layout, hadamard=hadamard, **scalars)


def samples(shapes, device, dtype=torch.bfloat16):
    return [sample(shape, dtype, device) for shape in shapes]


@kernels_only
@pytest.mark.parametrize("call", CALLS)
def test_each_tensor_is_its_own_cast(shape_device, call):
    check(call, samples(SHAPES, shape_device), "mxfp8", "swizzled")


@kernels_only
@pytest.mark.parametrize("format", TURNS)
def test_every_format(shape_device, format):
    turn = TURNS[format]
    call = "both_transposed" if turn.direction == "rowwise" else "both"
    check(call, samples([*SHAPES, (16, 0)], shape_device, turn.dtype), format, turn.layout)


@kernels_only
def test_whole_tiles(shape_device):
    check("rowwise", samples([(128, 256), (256, 512)], shape_device), layout="swizzled")


@kernels_only
@pytest.mark.parametrize("format", ["mxfp6", "nvfp4"])
def test_tensors_of_every_kind_in_one_list(shape_device, format):
    def of(*shape, dtype=torch.bfloat16):
        return sample(shape, dtype, shape_device)

    xs = [of(20, 64), of(20, 40), of(7, 45), of(33), of(64, 32).T, of(3, 8, 32)[:, :5]]
    xs += [of(20, 64, dtype=torch.float32), of(1281)[1:].view(20, 64), of(9, 64)[:, ::2], xs[0]]
    for x, results in zip(xs, cast("rowwise", xs, format), strict=True):
        check_results(results, "rowwise", x, format)
    check("rowwise", xs[:1], format, offset=1)


def test_a_negated_view_is_not_taken_for_its_memory(native):
    x = sample((8, 32), device=native)
    for own in x, x._neg_view():
        assert_same_bytes(bs.quantize([own], "mxfp8")[0], bs.quantize(own.resolve_neg(), "mxfp8"))


@pytest.mark.interpreted
def test_options_have_an_element_for_each_tensor(shape_device):
    xs = samples([(32, 64), (16, 48)], shape_device)
    values, seeds = scalar([3.0, 700.0], shape_device), scalar([5, 6], shape_device)
    check("rowwise", xs, "nvfp4", amax=values)
    check("both_transposed", xs, "nvfp4", hadamard=True, seed=seeds)
    check("both", xs, "fp8", amax=(values, values * 2))
    check("rowwise", xs, "fp8", scale=values)
    seen = scalar([0.0, 1e9], shape_device)
    bs.quantize(xs, "fp8", scale=values, amax_out=seen)
    assert seen.tolist() == [xs[0].abs().max().item(), 1e9]


def test_seeds(native):
    x, seed = sample((32, 64), device=native), scalar(5, native)
    for q in bs.quantize([x, x], "mxfp4", rounding="stochastic", seed=seed):
        assert_same_bytes(q, bs.quantize(x, "mxfp4", rounding="stochastic", seed=seed))
    first, second = bs.quantize([x, x], "mxfp4", rounding="stochastic")
    assert not torch.equal(bs.dequantize(first), bs.dequantize(second))


@pytest.mark.interpreted
def test_skip(shape_device):
    xs = samples([(32, 64), (16, 48)], shape_device)
    out = [guarded_results("rowwise", x, "nvfp4")[0].quantized for x in xs]
    flag = scalar(1.0, shape_device)
    assert bs.quantize(xs, "nvfp4", out=out, skip=flag) is out and untouched(out)
    bs.quantize(xs, "nvfp4", out=out, skip=flag - 1)
    assert_same_bytes(tuple(out), tuple(bs.quantize(x, "nvfp4") for x in xs))


def test_no_tensors():
    assert bs.quantize([], "mxfp8") == bs.quantize_both((), "nvfp4") == []
    with pytest.raises(ValueError, match="unknown format"):
        bs.quantize([], "mxfp9")


def test_compiled(native):
    def run(xs):
        return bs.quantize(xs, "mxfp8"), bs.quantize_both(xs, "nvfp4", transposed=True)

    xs = samples([(32, 64), (16, 48)], native)
    results = torch.compile(run, fullgraph=True, backend="aot_eager")(xs)
    for actual, expected in zip(results, run(xs), strict=True):
        assert_same_bytes(tuple(actual), tuple(expected))


@pytest.mark.cuda
def test_a_models_weights_take_one_launch():
    xs = samples([(576, 576), (192, 576), (1536, 576), (576, 1536)] * 16, "cuda")
    bs.quantize_both(xs, "mxfp8", transposed=True)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        results = bs.quantize_both(xs, "mxfp8", transposed=True)
        torch.cuda.synchronize()
    assert [e.name for e in profile.events() if "kernel" in e.name] == ["list_quantize_kernel"]
    for x, pair in zip(xs, results, strict=True):
        assert_same_bytes(pair, bs.quantize_both(x, "mxfp8", transposed=True))


@pytest.mark.cuda
def test_a_graph_replays_after_an_eager_call():
    xs = samples(SHAPES, "cuda")
    bs.quantize(xs, "nvfp4")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = bs.quantize(xs, "nvfp4")
    bs.quantize(xs, "nvfp4")
    for x in xs:
        x.normal_()
    graph.replay()
    for x, q in zip(xs, results, strict=True):
        check_results((q,), "rowwise", x, "nvfp4")


X = torch.ones(32, 32)
Q = bs.quantize(X, "fp8")


@pytest.mark.parametrize(
    ("xs", "options", "error", "message"),
    [
        ([X, 3], {}, TypeError, "tensor 1 of the list: x must be a torch.Tensor, got int"),
        ([X, X.int()], {}, TypeError, "tensor 1 of the list: x's dtype"),
        ([X, X.to("meta")], {}, ValueError, r"x\[0\] is on cpu and x\[1\] on meta"),
        ([X], {"out": Q}, TypeError, "out must be a list"),
        ([X, X], {"out": [Q]}, ValueError, "out must have 2 items"),
        ([X, X], {"out": [Q, None]}, TypeError, "tensor 1 of the list: out must be a Quantized"),
        ([X, X[:8]], {"out": [Q, Q]}, ValueError, "tensor 1 of the list: out must have shape"),
        ([X, X], {"out": [Q, Q]}, ValueError, r"out\[1\]\.\w+ overlaps out\[0\]"),
        ([X, X], {"amax": X[0, 0]}, ValueError, "vector of 2, one for each tensor"),
        ([X, X], {"skip": X[0, 0]}, ValueError, "skip= needs out="),
    ],
)
def test_bad_arguments(xs, options, error, message):
    with pytest.raises(error, match=message):
        bs.quantize(xs, "fp8", **options)
