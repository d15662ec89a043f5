"""The rarer formats, the rules of four over six, `min_amax` and the transform without signs.

Each case is a compilation on a GPU, so these formats stay out of the tests that take every format.
"""

import itertools
import math
import pickle
import zlib

import pytest
import torch

import blockscale as bs
from blockscale.formats import FORMATS, NAMED, VARIANTS
from blockscale.testing import assert_same_bytes, reference_dequantize, reference_quantize
from tests.support.cases import kernels_only
from tests.support.helpers import (
    CALLS,
    RAGGED,
    as_bytes,
    check_cast,
    check_decode,
    check_round_trip,
    sample,
    scalar,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
#: A format, and the dtype, call and layout of its case on a GPU.
CASES = [
    ("mxfp8_e5m2_32x32", BF16, "both", "swizzled"),
    ("fp8_e5m2_1x128", BF16, "both_transposed", "linear"),
    ("fp8_e5m2_128x128:exact", FP32, "rowwise", "linear"),
    ("nvfp4_row", BF16, "both_transposed", "swizzled"),
    ("nvfp4_row:4over6_256_mse", FP32, "both", "linear"),
    ("nvfp4_16x16:4over6_mse_fast", BF16, "both_transposed", "linear"),
    ("nvfp4_16x16:4over6_256", FP16, "columnwise", "swizzled"),
    ("nvfp4:4over6_256_fast", BF16, "rowwise", "linear"),
]
each_case = pytest.mark.parametrize(
    ("format", "dtype", "call", "layout"), CASES, ids=[case[0] for case in CASES]
)
on_the_cpu = pytest.mark.not_on("reference", "interpreter", "cuda", "sm89", "sm80")
#: The CRC-32 of the codes and then the scales that Transformer Engine 2.20.0.dev0's references in
#: PyTorch give for `hashed()`, rowwise.
DIGESTS = {
    "nvfp4_4over6": 0xA7E33671,
    "nvfp4_row": 0x1130CBF2,
    "nvfp4:4over6_fast": 0xA7E33671,
    "nvfp4:4over6_mse": 0x02587916,
    "nvfp4:4over6_mse_fast": 0x02587916,
    "nvfp4:4over6_256": 0xAF20AFDB,
    "nvfp4:4over6_256_fast": 0xAF20AFDB,
    "nvfp4:4over6_256_mse": 0x1E3EEDE7,
    "nvfp4:4over6_256_mse_fast": 0x1E3EEDE7,
    "nvfp4_16x16:4over6": 0x1F584F58,
    "nvfp4_16x16:4over6_fast": 0x1F584F58,
    "nvfp4_16x16:4over6_mse": 0x71DBB061,
    "nvfp4_16x16:4over6_mse_fast": 0x71DBB061,
    "nvfp4_16x16:4over6_256": 0x65D39C43,
    "nvfp4_16x16:4over6_256_fast": 0x65D39C43,
    "nvfp4_16x16:4over6_256_mse": 0x7D67FA92,
    "nvfp4_16x16:4over6_256_mse_fast": 0x7D67FA92,
    "nvfp4_row:4over6": 0x383E0E00,
    "nvfp4_row:4over6_fast": 0x79B5CE3D,
    "nvfp4_row:4over6_mse": 0x87B07346,
    "nvfp4_row:4over6_mse_fast": 0x6403BE3F,
    "nvfp4_row:4over6_256": 0xB5C268DF,
    "nvfp4_row:4over6_256_fast": 0x849277F9,
    "nvfp4_row:4over6_256_mse": 0xA005716F,
    "nvfp4_row:4over6_256_mse_fast": 0xA005716F,
    "nvfp4 unsigned": 0x75697E19,
    "fp8_e5m2_1x128": 0xCAB8C3B9,
    "fp8_e5m2_128x128:exact": 0xF2B7A60D,
    "fp8_1x128:exact min_amax": 0x1171D7D8,
}


def hashed():
    """Bell-shaped bf16 values that no release of torch changes. Rows differ in size."""
    index = torch.arange(256 * 512).view(256, 512)
    parts = [(index * index % 1000003 * factor >> 7) % 255 for factor in (40503, 69069, 48271)]
    return ((sum(parts) - 381.5) * (index // 512 % 7 + 1) / 1024).bfloat16()


def digest(codes, scales):
    parts = [as_bytes(part.contiguous()).flatten() for part in (codes, scales)]
    return zlib.crc32(torch.cat(parts).numpy().tobytes())


def test_every_rare_format_has_a_case():
    assert {case[0].partition(":")[0] for case in CASES} >= NAMED.keys() - FORMATS.keys()
    assert DIGESTS.keys() >= {name for name in VARIANTS if "4over6" in name}
    assert DIGESTS["nvfp4_row:4over6"] != DIGESTS["nvfp4_row:4over6_fast"], "the input needs ties"


@pytest.mark.parametrize("name", DIGESTS)
def test_the_reference_has_transformer_engines_bytes(name):
    format, _, option = name.partition(" ")
    options = {"unsigned": {"hadamard": "unsigned"}, "min_amax": {"min_amax": scalar(1.0)}, "": {}}
    q = reference_quantize(hashed(), format, **options[option])
    assert digest(q.data, q.scales) == DIGESTS[name]


def with_special_values(shape, dtype):
    """Lines of zeros, of a NaN, of an Inf, and of values too large or too small to square."""
    x, limits = torch.randn(shape) * 2.0 ** torch.randint(-2, 2, (shape[0], 1)), torch.finfo(dtype)
    x[3], x[:, 5], x[20, 40], x[40, 70], x[41, 100] = 0, 0, math.nan, math.inf, -0.0
    x[50] *= limits.tiny
    return x.to(dtype), (x.clamp(-4, 4).where(x.isfinite(), 1) * (limits.max / 4)).to(dtype)


@kernels_only
@each_case
def test_casts_equal_the_reference(device, in_interpreter, format, dtype, call, layout):
    shape = (67, 117) if in_interpreter else RAGGED
    tied = hashed()[: shape[0], : shape[1]].to(dtype).contiguous()
    for x in (tied, sample(shape, dtype), *with_special_values(shape, dtype)):
        check_cast(call, x.to(device), format, layout)


@kernels_only
@pytest.mark.not_on("sm89", "sm80")
@pytest.mark.parametrize("format", ["nvfp4_row", "nvfp4_16x16:4over6_256"])
def test_whole_tiles_equal_the_reference(device, in_interpreter, format):
    """There a GPU packs its codes in words."""
    x = hashed()[:128, :256] if in_interpreter else hashed().repeat(2, 4)
    check_cast("both_transposed", x.contiguous().to(device), format)


@on_the_cpu
@pytest.mark.parametrize("format", ["nvfp4_row:4over6_256_mse", "nvfp4_16x16:4over6_mse_fast"])
def test_several_panels_and_any_strides(device, format):
    dtype = next(case[1] for case in CASES if case[0] == format)
    for shape, call in itertools.product([(300, 2100), (2100, 33), (1, 9000), (0, 32)], CALLS[2:]):
        check_cast(call, sample(shape, dtype), format)
    check_cast("both", sample((80, 300), dtype).T, format)
    check_round_trip(sample((300, 2100), dtype), format, "columnwise")
    check_round_trip(sample((3, 20000), dtype), format)


@kernels_only
@pytest.mark.not_on("sm89")
@pytest.mark.parametrize("direction", ["rowwise", "columnwise"])
def test_line_scales_decode(device, direction):
    x = with_special_values((67, 117), BF16)[0]
    check_decode(reference_quantize(x, "nvfp4_row", direction=direction).to(device))
    check_round_trip(x.to(device), "nvfp4_row", direction)


@on_the_cpu
def test_each_line_is_an_nvfp4_tensor(device):
    x = sample((5, 48))
    maxima = torch.tensor([1, -300, math.inf, 0, 2.0**-130])
    for amax in None, maxima:
        q = bs.quantize(x, "nvfp4_row", amax=amax)
        for row in range(len(x)):
            alone = bs.quantize(x[row], "nvfp4", amax=None if amax is None else amax[row])
            assert_same_bytes(q.tensor_scale[row, 0], alone.tensor_scale)
            assert_same_bytes(bs.dequantize(q)[row], bs.dequantize(alone))


@kernels_only
@pytest.mark.not_on("sm89")
@pytest.mark.parametrize(
    ("format", "dtype", "call"),
    [("fp8_1x128", FP16, "both_transposed"), ("fp8_128x128:exact", BF16, "rowwise")],
)
def test_min_amax(device, format, dtype, call):
    x = sample(RAGGED, dtype) / 4096
    x[:, 128:], x[5, 5] = 0, math.nan
    # With the second, the scale of a block of zeros overflows.
    for least in 0.25, 1e-38, 3e38, 0.0, -1.0, math.nan, math.inf:
        check_cast(call, x.to(device), format, min_amax=scalar(least, device))


def test_min_amax_scales_a_block_as_if_it_held_that_value():
    x, least = sample((4, 128)) / 4096, scalar(3.0)
    x[:, 0] = 0
    q = bs.quantize(x, "fp8_1x128:exact", min_amax=least)
    assert_same_bytes(bs.fake_quantize(x, q.format, min_amax=least), bs.dequantize(q))
    x[:, 0] = least
    expected = bs.quantize(x, q.format)
    assert_same_bytes(q.scales, expected.scales)
    assert_same_bytes(q.data[:, 1:], expected.data[:, 1:])


@kernels_only
@pytest.mark.not_on("sm89")
def test_the_transform_without_signs(device):
    x = sample((48, 144), device=device)
    _, q = check_cast("both_transposed", x, "nvfp4", hadamard="unsigned")
    assert q.hadamard == "unsigned"
    check_decode(q)


def test_the_signs_are_all_that_differs():
    x = sample((16, 32), FP32)
    signs = torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--" * 2])
    assert_same_bytes(bs.amax(x, "unsigned"), bs.amax(x * signs, True))
    signed = bs.fake_quantize(x * signs, "mxfp4", hadamard=True)
    assert torch.equal(bs.fake_quantize(x, "mxfp4", hadamard="unsigned"), signed * signs)


def test_they_are_saved_and_traced(tmp_path):
    def casts(x):
        return {
            "row": bs.quantize(x, "nvfp4_row", direction="columnwise"),
            "unsigned": bs.quantize(x, "nvfp4", hadamard="unsigned", amax=bs.amax(x, "unsigned")),
            "least": bs.quantize(x, "fp8_e5m2_1x128", min_amax=x.new_full((), 512, dtype=FP32)),
        }

    expected = casts(x := sample((32, 64)))
    bs.checkpoint.save(expected, tmp_path / "casts")
    traced = torch.compile(casts, backend="aot_eager", fullgraph=True)(x)
    for copy in (
        pickle.loads(pickle.dumps(expected)),
        bs.checkpoint.load(tmp_path / "casts"),
        traced,
    ):
        for name, q in expected.items():
            assert_same_bytes(copy[name], q)


@kernels_only
@pytest.mark.not_on("sm89", "sm80")
@pytest.mark.parametrize("format", ["nvfp4_row", "nvfp4_16x16:4over6_256", "fp8_e5m2_1x128"])
def test_lists_groups_and_fused_casts(device, format):
    x, sizes = sample((64, 128), device=device), [40, 0, 24]
    expected = [reference_quantize(part.cpu(), format) for part in x.split(sizes)]
    for q, wanted in zip(bs.quantize(x.split(sizes), format), expected, strict=True):
        assert_same_bytes(q, wanted)
    if format == "nvfp4_row":
        q, _ = bs.fused.bias_backward(x, format, amax=bs.amax(x, per_line=True))
        assert_same_bytes(q, reference_quantize(x.cpu(), format))
    else:
        groups = bs.quantize_grouped(x, scalar(sizes, device), format)
        decoded = torch.cat([reference_dequantize(q) for q in expected])
        assert_same_bytes(bs.dequantize(groups), decoded)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("nvfp4_row", "nvfp4:4over6_256"),
        ("nvfp4", "nvfp4_row"),
        ("nvfp4_row", "nvfp4_row"),
        ("fp8_e5m2_1x128", "fp8_e5m2_128x128:exact"),
    ],
)
def test_products(native, first, second):
    x, weight = (sample((rows, 256), FP32, native).clamp(-1, 1) for rows in (3, 48))
    x, weight = x * x[:, :1], weight * weight[:, :1]
    a, b = bs.quantize(x, first), bs.quantize(weight, second)
    for left, values in (a, bs.dequantize(a)), (x, x):
        expected = values.double() @ bs.dequantize(b).double().T
        product = bs.matmul(left, b, out_dtype=FP32)
        assert ((product - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all()


X, SIZES, ONE = torch.ones(32, 128), scalar([32]), scalar(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.quantize_grouped(X, SIZES, "nvfp4_row"), "in groups cannot take nvfp4_row"),
        (
            lambda: bs.grouped_matmul(*bs.quantize([X, X[None]], "nvfp4_row"), SIZES),
            "grouped product cannot take nvfp4_row",
        ),
        (lambda: bs.quantize(X, "nvfp4_row", amax=ONE), "vector of 32, one for each row"),
        (lambda: bs.quantize_both(X, "nvfp4_row", amax=X[0, :32]), "must be a pair"),
        (lambda: bs.fused.bias_backward(X, "nvfp4_row"), "needs the maximum"),
        (lambda: bs.quantize(X, "nvfp4_row:search"), "unknown format"),
        (lambda: bs.quantize(X, "nvfp4:4over6_mse", hadamard=True), "does not apply"),
        (lambda: bs.quantize(X, "fp8", min_amax=ONE), "applies to fp8_1x128, fp8_128x128"),
        (lambda: bs.quantize([X], "fp8_1x128", min_amax=ONE), "does not apply to a list"),
        (lambda: bs.quantize(X, "fp8_1x128", min_amax=X), "must have one element"),
        (lambda: bs.nn.get_recipe("nvfp4").replace(hadamard="unsigned"), "True or False"),
        (
            lambda: bs.matmul(*(bs.quantize(X, "nvfp4", hadamard=h) for h in (True, "unsigned"))),
            "only the same transform cancels",
        ),
    ],
)
def test_what_cannot_take_them_says_so(call, message):
    with pytest.raises(ValueError, match=message):
        call()
