"""`QuantizedTensor` and `Format` as values."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.formats import VARIANTS
from blockscale.testing import assert_same_bytes, reference_quantize
from tests.support.helpers import DATA, LAYOUTS, check_results, guarded, sample


@pytest.mark.parametrize(
    ("direction", "layout", "scale_shape"),
    [
        ("rowwise", "linear", (130, 5)),
        ("columnwise", "linear", (5, 150)),
        ("rowwise", "swizzled", (256 * 8,)),
        ("columnwise", "swizzled", (256 * 8,)),
    ],
)
def test_attributes(direction, layout, scale_shape):
    x = sample((2, 65, 150), torch.float16)
    options = {"direction": direction, "layout": layout}
    blank = bs.empty(x.shape, "mxfp8_e5m2", dtype=x.dtype, device="cpu", **options)
    for q in (blank, bs.quantize(x, "mxfp8_e5m2", **options)):
        assert (q.format.name, q.direction, q.layout) == ("mxfp8_e5m2", direction, layout)
        assert (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
        assert (q.data.shape, q.data.dtype) == (x.shape, torch.float8_e5m2)
        assert (q.scales.shape, q.scales.dtype) == (scale_shape, torch.float8_e8m0fnu)
        assert (q.tensor_scale, q.group_sizes, q.hadamard) == (None, None, False)
        assert q.nbytes == x.numel() + q.scales.numel()
    with pytest.raises(AttributeError):
        blank.layout = "linear"


FP4, FP8, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu


@pytest.mark.parametrize(
    ("format", "data", "scale_dtype", "rowwise", "columnwise"),
    [
        ("mxfp8_32x32", (FP8, 261), E8M0, [(130, 9), (9, 1)], [(5, 261), (261, 1)]),
        ("mxfp6", (torch.uint8, 198), E8M0, [(130, 9), (9, 1)], [(5, 261), (261, 1)]),
        ("mxfp4", (FP4, 131), E8M0, [(130, 9), (9, 1)], [(5, 261), (261, 1)]),
        ("nvfp4_16x16", (FP4, 131), FP8, [(130, 17), (17, 1)], [(9, 261), (261, 1)]),
        ("fp8", (FP8, 261), torch.float32, [(1, 1), (1, 1)], [(1, 1), (1, 1)]),
        ("fp8_row", (FP8, 261), torch.float32, [(130, 1), (1, 1)], [(1, 261), (261, 1)]),
        ("fp8_1x128", (FP8, 261), torch.float32, [(130, 3), (1, 132)], [(2, 261), (261, 1)]),
        ("fp8_128x128", (FP8, 261), torch.float32, [(2, 3), (4, 1)], [(2, 3), (4, 1)]),
    ],
)
def test_shapes_and_strides_of_buffers(native, format, data, scale_dtype, rowwise, columnwise):
    """Moved tensors keep the strides, though some have gaps."""
    x = torch.empty(2, 65, 261, device="meta")
    for q, scales in zip(
        bs.quantize_both(x, format, layout="linear"), (rowwise, columnwise), strict=True
    ):
        blank = bs.empty(x.shape, format, direction=q.direction, device=native)
        for one in (q, blank, blank.to("cpu"), blank.to("meta")):
            assert (one.shape, one.data.dtype, one.data.shape) == (
                x.shape,
                data[0],
                (2, 65, data[1]),
            )
            assert [one.scales.dtype, one.scales.shape, one.scales.stride()] == [
                scale_dtype,
                *scales,
            ]
        assert (q.tensor_scale.shape == ()) if "nv" in format else (q.tensor_scale is None)


def test_views_decode_with_torch_alone():
    q = bs.quantize(sample((4, 64)), "mxfp8")
    by_torch = q.data.float() * q.scales.float().repeat_interleave(32, dim=1)
    assert_same_bytes(bs.dequantize(q, torch.float32), by_torch)


def test_pytree_leaves_are_the_bytes():
    q = bs.quantize(sample((4, 64)), "mxfp8")
    assert [leaf.dtype for leaf in pytree.tree_leaves(q)] == [torch.uint8] * 2
    assert_same_bytes(pytree.tree_map(torch.clone, q), q)
    assert [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(q)] == [
        ".data",
        ".scales",
    ]


def through_torch_save(q):
    file = io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q)), through_torch_save]
)
def test_copies_are_equal_and_independent(native, duplicate):
    q = bs.quantize(sample((4, 64), torch.float32, native), "mxfp8", layout="swizzled")
    twin = duplicate(q)
    assert_same_bytes(bs.dequantize(twin), bs.dequantize(q))
    assert twin.device == q.device
    assert twin.data.data_ptr() != q.data.data_ptr()


def through_buffers(q):
    fields = {name: getattr(q, name) for name in ("direction", "shape", "dtype", "hadamard")}
    return bs.QuantizedTensor.from_buffers(
        q.data, q.scales, q.format, tensor_scale=q.tensor_scale, **fields
    )


def through_a_stored_structure(q):
    leaves, structure = pytree.tree_flatten(q)
    return pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(structure)))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_torch_save, through_buffers, through_a_stored_structure]
)
@pytest.mark.parametrize("format", ["mxfp6:even", "nvfp4", "fp8", "fp8_128x128"])
def test_copies_keep_the_rule_the_transform_the_strides_and_an_odd_length(format, duplicate):
    q = reference_quantize(
        sample((144, 149), torch.float16), format, direction="columnwise", hadamard=True
    )
    twin = duplicate(q)
    assert_same_bytes(twin, q)
    assert (twin.dtype, twin.scales.stride()) == (q.dtype, q.scales.stride())


def test_nvfp4_keeps_its_tensor_scale_through_swizzles(native):
    x = sample((40, 70), device=native)
    linear, swizzled = (reference_quantize(x, "nvfp4", layout=layout) for layout in LAYOUTS)
    assert [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(linear)][2:] == [
        ".tensor_scale"
    ]
    assert_same_bytes(bs.swizzle(linear), swizzled)
    out = guarded(x, "nvfp4")
    bs.unswizzle([swizzled], out=[out.quantized])
    assert_same_bytes(out, linear)


def test_version_1_pickles_still_load():
    stored = torch.load(DATA / "pickle-v1.pt", weights_only=True)
    first, second = stored["quantized"]
    check_results([first], "rowwise", stored["x"])
    check_results([second], "columnwise", stored["x"], "mxfp8_e5m2", "swizzled")
    assert first.dtype == second.dtype == torch.float16


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "upgrade blockscale"), ({"shape": (8, 64)}, "shape")]
)
def test_newer_or_inconsistent_pickles_are_refused(change, message):
    q = bs.quantize(sample((4, 64)), "mxfp8")
    with pytest.raises(ValueError, match=message):
        object.__new__(bs.QuantizedTensor).__setstate__(q.__getstate__() | change)


def test_to(native):
    q = bs.quantize(sample((4, 64)), "mxfp8")
    moved = q.to(native)
    assert moved.data.device.type == moved.scales.device.type == native
    assert_same_bytes(bs.dequantize(moved), bs.dequantize(q))
    with pytest.raises(TypeError, match="takes a device"):
        q.to(torch.float16)


def test_from_buffers_wraps_without_a_copy():
    q = bs.quantize(sample((4, 64)), "mxfp8")
    wrapped = bs.QuantizedTensor.from_buffers(q.data, q.scales, "mxfp8", shape=(4, 64))
    assert (wrapped.data.data_ptr(), wrapped.scales.data_ptr()) == (
        q.data.data_ptr(),
        q.scales.data_ptr(),
    )
    assert_same_bytes(wrapped, q)


def zeros(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.uint8} | options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"data": zeros(4, 64, dtype=torch.float8_e5m2)},
            TypeError,
            "float8_e4m3fn or torch.uint8",
        ),
        ({"data": zeros(64, 4).T}, ValueError, "data must be contiguous"),
        ({"scales": zeros(4, 2, dtype=torch.float32)}, TypeError, "scales must have dtype"),
        ({"scales": zeros(128, 4)}, ValueError, r"scales must have shape \(4, 2\), got \(128, 4\)"),
        ({"scales": zeros(2, 4).T}, ValueError, "scales must have contiguous rows"),
        ({"scales": zeros(4, 2, device="meta")}, ValueError, "scales must be on device cpu"),
        ({"scales": None}, TypeError, "scales must be a torch.Tensor"),
        ({"shape": (4, 60)}, ValueError, "data must have shape"),
        ({"tensor_scale": torch.ones(())}, ValueError, "does not apply to mxfp8"),
    ],
)
def test_from_buffers_refuses(change, error, message):
    with pytest.raises(error, match=message):
        bs.QuantizedTensor.from_buffers(
            **{"data": zeros(4, 64), "scales": zeros(4, 2)} | change, format="mxfp8"
        )


def test_from_buffers_of_nvfp4():
    def wrap(**options):
        return bs.QuantizedTensor.from_buffers(zeros(4, 16), zeros(4, 2), "nvfp4", **options)

    one = torch.ones(1)
    assert (wrap(tensor_scale=one).shape, wrap(tensor_scale=one).tensor_scale.shape) == (
        (4, 32),
        (),
    )
    assert wrap(tensor_scale=one, shape=(4, 31)).shape == (4, 31)
    with pytest.raises(ValueError, match="nvfp4 needs tensor_scale"):
        wrap()
    with pytest.raises(TypeError, match=r"tensor_scale must have dtype torch\.float32"):
        wrap(tensor_scale=one.half())
    with pytest.raises(ValueError, match="tensor_scale must not be a negated view"):
        wrap(tensor_scale=one._neg_view())


def test_names_of_scale_rules():
    floor = bs.get_format("mxfp4").replace(scale_rule="floor")
    assert floor == bs.get_format("mxfp4:floor") and floor.name == "mxfp4:floor"
    assert bs.get_format("mxfp4:up").name == "mxfp4"
    rules = {"mx": 3, "nv": 9, "fp": 2}
    searched = [name.partition(":")[0] for name in VARIANTS if name.endswith(":search")]
    assert searched == ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4", "nvfp4"]
    named = bs.formats.NAMED.keys() - {"nvfp4_4over6"}  # which is one of nvfp4's nine
    assert len(VARIANTS) == sum(rules[name[:2]] for name in named) + len(searched)
    assert bs.get_format("nvfp4:4over6").name == "nvfp4_4over6"
    assert bs.get_format("nvfp4:nearest").name == "nvfp4"
    assert all(pickle.loads(pickle.dumps(format)) == format for format in VARIANTS.values())
    for name in ("nvfp4:floor", "mxfp4:pow2", "fp8:even"):
        with pytest.raises(ValueError, match=f"unknown format '{name}'.* up, floor or even"):
            bs.get_format(name)


def test_a_format_is_a_frozen_value():
    e4m3, e5m2 = bs.get_format("mxfp8"), bs.get_format("mxfp8_e5m2")
    assert (e4m3.element.max, e5m2.element.max, e4m3.block) == (448, 57344, (1, 32))
    assert {e5m2: "found"}[e4m3.replace(element=e5m2.element)] == "found"
    assert pickle.loads(pickle.dumps(e4m3)) == e4m3 != e5m2
    with pytest.raises(dataclasses.FrozenInstanceError):
        e4m3.scale_rule = "floor"
    with pytest.raises(ValueError, match=r"no format has .* scale_rule='down'"):
        e4m3.replace(scale_rule="down")
