"""`GroupedTensor`, and the functions on groups. A member must be the cast of its rows alone."""

import copy
import io
import pickle

import pytest
import torch

import blockscale.te as te
from blockscale.testing import assert_same_bytes
from tests.support.helpers import sample, scalar
from tests.support.te import BOTH, E4M3, E5M2, RHT, assert_same_buffers, make_quantizer

BF16 = te.DType.kBFloat16
#: A format, the quantizer's other attributes, and sizes that leave rows over.
CASES = {
    "mxfp8": ("mxfp8", {}, [130, 0, 33]),
    "nvfp4": ("nvfp4", RHT | {"optimize_for_gemm": True}, [144, 0, 32]),
    "fp8_1x128": ("fp8_1x128", {}, [130, 0, 33]),
    "mxfp8-swizzled": ("mxfp8_32x32", {"optimize_for_gemm": True}, [130, 0, 33]),
    "nvfp4-unsigned": ("nvfp4", RHT | {"with_random_sign_mask": False}, [0, 16, 160]),
    "nvfp4_16x16": ("nvfp4_16x16", {"nvfp4_use_4over6": True, "nvfp4_e4m3_max": 256}, [80, 96, 0]),
    "fp8": ("fp8", {"amax_epsilon": 200.0}, [130, 0, 33]),
    "fp8_128x128": ("fp8_128x128", {}, [130, 0, 33]),
}
_ON_A_GPU = [pytest.param(name, "cuda", marks=pytest.mark.cuda) for name in list(CASES)[:3]]
each_case = pytest.mark.parametrize(
    ("case", "place"), [*((name, "cpu") for name in CASES), *_ON_A_GPU]
)


def problem(case, device):
    format, attributes, sizes = CASES[case]
    return make_quantizer(format, **attributes), sample((192, 160), device=device), sizes


def assert_members(grouped, quantizer, x, sizes):
    members, parts = grouped.split_into_quantized_tensors(), x[: sum(sizes)].cpu().split(sizes)
    for member, part in zip(members, parts, strict=True):
        assert type(member) is quantizer._TENSOR
        assert_same_buffers(member, quantizer(part))


@each_case
def test_each_member_is_a_cast_of_its_own(case, place):
    quantizer, x, sizes = problem(case, place)
    grouped = te.group_quantize(x, quantizer, 3, scalar(sizes, place))
    assert grouped.tensor_offsets.tolist() == [160 * sum(sizes[:n]) for n in range(4)]
    assert_members(grouped, quantizer, x, sizes)
    te.grouped_swizzle_for_gemm(grouped, True, False)
    quantizer.optimize_for_gemm = True
    assert_members(grouped, quantizer, x, sizes)


def test_fp8_tells_each_groups_maximum_and_scale():
    quantizer, x, sizes = problem("fp8", "cpu")
    grouped = te.group_quantize(x, quantizer, 3, scalar(sizes))
    maxima = [x[:130].abs().max().item(), 0, x[130:163].abs().max().item()]
    assert grouped.amax.tolist() == maxima
    assert_same_bytes(torch.ones(3) / grouped.scale, grouped.scale_inv)


@pytest.mark.parametrize("case", CASES)
def test_equal_groups_take_no_spare_room(case):
    quantizer, x, _ = problem(case, "cpu")
    grouped = te.group_quantize(x, quantizer, 2, None)
    made = te.GroupedTensor.make_grouped_tensor_with_shapes(2, [(96, 160)] * 2, quantizer, "cpu")
    made.quantize(x.chunk(2))
    assert grouped.all_same_shape() and grouped.get_common_first_dim() == 96
    for name in "rowwise_data", "scale_inv", "columnwise_data", "columnwise_scale_inv":
        assert_same_bytes(getattr(grouped, name), getattr(made, name))


@each_case
def test_either_direction_decodes(case, place):
    quantizer, x, sizes = problem(case, place)
    for rowwise in True, False:
        quantizer.set_usage(rowwise=rowwise, columnwise=not rowwise)
        grouped = te.group_quantize(x, quantizer, 3, scalar(sizes, place))
        decoded = te.group_dequantize(grouped, BF16)
        parts = x[: sum(sizes)].cpu().split(sizes)
        for values, part in zip(decoded.split_into_quantized_tensors(), parts, strict=True):
            assert_same_bytes(values, quantizer(part).dequantize())
        assert not decoded.rowwise_data[160 * sum(sizes) :].any()


@pytest.mark.parametrize("case", ["mxfp8", "nvfp4", "fp8"])
def test_an_output_is_filled_unless_the_flag_is_set(case):
    quantizer, x, sizes = problem(case, "cpu")
    grouped = te.group_quantize(x, quantizer, 3, scalar(sizes))
    address, others = grouped.rowwise_data.data_ptr(), scalar(sizes[::-1])
    te.group_quantize(-x, quantizer, 3, others, noop_flag=scalar(1.0), output=grouped)
    assert_members(grouped, quantizer, x, sizes)
    for flag, values in (scalar(0.0), -x), (None, 2 * x):
        result = te.group_quantize(values, quantizer, 3, others, noop_flag=flag, output=grouped)
        assert result is grouped and grouped.rowwise_data.data_ptr() == address
        assert_members(grouped, quantizer, values, sizes[::-1])
    with pytest.raises(ValueError, match="differs in format"):
        te.group_quantize(x, te.MXFP8Quantizer(E5M2), 3, others, output=grouped)
    assert_members(grouped, quantizer, 2 * x, sizes[::-1])


@pytest.mark.cuda
@pytest.mark.parametrize("case", list(CASES)[:3])
def test_a_graph_takes_new_sizes(case):
    quantizer, x, sizes = problem(case, "cuda")
    on_device, graph = scalar(sizes, "cuda"), torch.cuda.CUDAGraph()
    te.group_quantize(x, quantizer, 3, on_device)
    with torch.cuda.graph(graph):
        grouped = te.group_quantize(x, quantizer, 3, on_device)
    on_device.copy_(scalar(sizes[::-1]))
    graph.replay()
    assert_members(grouped, quantizer, x, sizes[::-1])


def test_the_sums_of_each_group(native):
    quantizer, x, sizes = problem("mxfp8", native)
    grouped, sums = te.bgrad_group_quantize(x, quantizer, 3, scalar(sizes, native))
    assert_members(grouped, quantizer, x, sizes)
    expected = [part.double().sum(0) for part in x[: sum(sizes)].split(sizes)]
    torch.testing.assert_close(sums, torch.stack(expected).to(x.dtype), rtol=2**-7, atol=2**-8)


def test_requantizing_adds_the_columnwise_cast_of_the_values():
    quantizer, x, sizes = problem("mxfp8", "cpu")
    grouped = te.group_quantize(x, te.MXFP8Quantizer(E4M3, columnwise=False), 3, scalar(sizes))
    quantizer.optimize_for_gemm = True
    arguments = grouped, quantizer, 3, scalar(sizes), BF16
    values = te.group_requantize_inplace(*arguments, return_dequantized=True)
    parts = (tensor[: sum(sizes)].split(sizes) for tensor in (x, values))
    for member, part, decoded in zip(grouped.split_into_quantized_tensors(), *parts, strict=True):
        assert_same_bytes(decoded, quantizer(part).dequantize())
        assert_same_bytes(member._rowwise_scale_inv, quantizer(part)._rowwise_scale_inv)
        assert_same_bytes(member._columnwise_data, quantizer(decoded)._columnwise_data)
        assert_same_bytes(member._columnwise_scale_inv, quantizer(decoded)._columnwise_scale_inv)
    assert te.group_requantize_inplace(*arguments) is None


@pytest.mark.parametrize("format", ["nvfp4_row", "fp8", None])
def test_members_of_any_shapes_view_the_buffers(format):
    shapes, quantizer = [(16, 32), (5, 64)], format and make_quantizer(format)
    grouped = te.GroupedTensor.make_grouped_tensor_with_shapes(2, shapes, quantizer, "cpu")
    assert grouped.varying_both_dims() and grouped.tensor_offsets.tolist() == [0, 512, 832]
    xs = [sample(shape, torch.float32) for shape in shapes]
    for member, x in zip(grouped.quantized_tensors, xs, strict=True):
        member.copy_(x)
    torch.save(grouped, file := io.BytesIO())
    file.seek(0)
    for member, x in zip(torch.load(file).split_into_quantized_tensors(), xs, strict=True):
        assert torch.equal(member, quantizer(x) if quantizer else x)


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))]
)
def test_the_members_of_a_copy_view_its_buffers(copied):
    quantizer, x = make_quantizer("mxfp8"), sample((32, 64), torch.float32)
    make = te.GroupedTensor.make_grouped_tensor_with_shapes
    grouped = copied(make(1, [x.shape], quantizer, "cpu"))
    grouped.quantize([x])
    assert_same_buffers(grouped.quantized_tensors[0], quantizer(x))


@pytest.mark.parametrize("change", ["format", "layout", "usage", "member swizzle", "group swizzle"])
def test_a_write_that_the_group_would_misread_is_refused(change):
    quantizer, x = make_quantizer("mxfp8"), sample((128, 64))
    grouped = te.group_quantize(x, quantizer, 2, None)
    member, other = grouped.split_into_quantized_tensors()[1], quantizer.copy()
    other.update_quantized(x[64:], member)
    writes = [lambda: other.update_quantized(4 * x[:64], member)]
    if change == "format":
        other.dtype = E5M2
    elif change == "layout":
        other.optimize_for_gemm = True
    elif change == "usage":
        other.set_usage(columnwise=False)
    else:
        writes += [lambda: member[:32].mul_(4), lambda: member.copy_(quantizer(x[:64]))]
        if change == "member swizzle":
            te.swizzle_scales_for_gemm_(member)
        else:
            te.grouped_swizzle_for_gemm(grouped, True, True)
            quantizer.optimize_for_gemm = True
    for write in writes:
        with pytest.raises(ValueError, match="would misread its member"):
            write()
    assert_members(grouped, quantizer, x, [64, 64])
    other.update_quantized(x[:64], member.clone())
    del grouped
    for write in writes:
        write()


@pytest.mark.parametrize("write", ["quantize", "output", "member", "part of a member"])
@pytest.mark.parametrize("change", ["group swizzle", "copy swizzle", "member swizzle", "direction"])
@pytest.mark.parametrize("internal", [False, True])
def test_earlier_members_and_copies_follow_a_write(change, write, internal):
    quantizer = make_quantizer("nvfp4_16x16" if change == "direction" else "mxfp8")
    quantizer.set_usage(columnwise=change != "direction")
    quantizer.internal, x = internal and write != "part of a member", sample((128, 64))
    grouped = te.group_quantize(x, quantizer, 2, None)
    twin, earlier = grouped.copy(), copy.copy(grouped.split_into_quantized_tensors()[1])
    if change == "direction":
        earlier.update_usage(columnwise_usage=True)
    elif change == "member swizzle":
        te.swizzle_scales_for_gemm_(earlier)
    else:
        te.grouped_swizzle_for_gemm(twin if change == "copy swizzle" else grouped, True, True)
        quantizer.optimize_for_gemm = True
    new = x.flip(0) * torch.arange(128)[:, None]
    if write == "quantize":
        grouped.quantize(new.chunk(2))
    elif write == "output":
        te.group_quantize(new, quantizer, 2, None, output=grouped)
    elif write == "member":
        grouped.split_into_quantized_tensors()[1].quantize_(new[64:])
    else:
        grouped.split_into_quantized_tensors()[1][:32].copy_(new[64:96])
    expected = grouped.split_into_quantized_tensors()[1]
    assert not torch.equal(expected.dequantize(), quantizer(x[64:]).dequantize())
    assert_same_buffers(earlier, expected)
    assert_same_buffers(twin.split_into_quantized_tensors()[1], expected)


def test_a_copy_takes_the_sizes_of_a_later_cast():
    quantizer, x = make_quantizer("mxfp8"), sample((192, 64))
    grouped = te.group_quantize(x, quantizer, 2, scalar([64, 128]), None, scalar([0, 4096, 12288]))
    twin = grouped.copy()
    te.group_quantize(-x, quantizer, 2, scalar([128, 64]), output=grouped)
    grouped.clear()
    assert twin.tensor_offsets.tolist() == [0, 8192, 12288]
    assert_members(twin, quantizer, -x, [128, 64])


def test_columnwise_nvfp4_needs_whole_blocks():
    quantizer, x, _ = problem("nvfp4", "cpu")
    for count, sizes in (8, None), (2, scalar([100, 92])):
        with pytest.raises(ValueError, match="multiples of 16 rows"):
            te.group_quantize(x, quantizer, count, sizes)


@pytest.mark.cuda
def test_partial_blocks_that_the_host_cannot_see_decode_to_nan():
    quantizer, x, _ = problem("nvfp4", "cuda")
    quantizer.set_usage(rowwise=False)
    grouped = te.group_quantize(x, quantizer, 2, scalar([100, 92], "cuda"))
    assert te.group_dequantize(grouped, BF16).rowwise_data[: 176 * 160].isnan().all()
    with pytest.raises(ValueError, match="multiples of 16 rows"):
        grouped.split_into_quantized_tensors()


@pytest.mark.parametrize(
    ("quantizer", "options"),
    [
        (te.MXFP8Quantizer(E4M3), {"last_dims": scalar([32])}),
        (te.Float8Quantizer(scalar(1.0), scalar(0.0), E4M3), {}),
        (te.NVFP4Quantizer(row_scaled_nvfp4=True), {}),
        (te.Float8BlockQuantizer(E4M3, amax_epsilon=1e-4, **BOTH), {}),
    ],
)
def test_what_is_not_supported_says_so(quantizer, options):
    with pytest.raises(NotImplementedError, match="does not support"):
        te.group_quantize(torch.ones(32, 32), quantizer, 1, scalar([32]), **options)


def test_offsets():
    options = {"strides": [1, 8], "include_leading_zero": [False, True]}
    sizes, (ends, edges) = te.splits_to_offsets_multi(
        scalar([3, 0, 2]).int(), "cpu", dtypes=[torch.int32, torch.int64], **options
    )
    assert (sizes.dtype, ends.dtype, edges.dtype) == (torch.int64, torch.int32, torch.int64)
    assert (ends.tolist(), edges.tolist()) == ([3, 3, 5], [0, 24, 24, 40])
