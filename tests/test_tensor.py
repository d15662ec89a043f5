"""`QuantizedTensor` and `Format` as values."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from helpers import DATA, check_results, sample
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.testing import assert_same_bytes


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


def test_a_format_is_a_frozen_value():
    e4m3, e5m2 = bs.get_format("mxfp8"), bs.get_format("mxfp8_e5m2")
    assert (e4m3.element.max, e5m2.element.max, e4m3.block) == (448, 57344, (1, 32))
    assert {e5m2: "found"}[e4m3.replace(element=e5m2.element)] == "found"
    assert pickle.loads(pickle.dumps(e4m3)) == e4m3 != e5m2
    with pytest.raises(dataclasses.FrozenInstanceError):
        e4m3.scale_rule = "floor"
    with pytest.raises(ValueError, match=r"no format has .* scale_rule='down'"):
        e4m3.replace(scale_rule="down")
