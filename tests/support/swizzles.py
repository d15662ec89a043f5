import torch

import blockscale as bs
from blockscale.layouts import span
from blockscale.testing import Buffer, assert_same_bytes
from tests.support.helpers import as_bytes


def scales_of(data_shape, direction):
    """The shape of the MXFP8 scales of a data matrix."""
    rows, columns = data_shape
    return (rows, -(-columns // 32)) if direction == "rowwise" else (-(-rows // 32), columns)


def random_scales(shape, device="cpu"):
    """No byte is padding's 0 or poison's 255."""
    return torch.randint(1, 255, shape, dtype=torch.uint8).to(device)


def by_formula(scales, direction):
    """The specification's offset of each scale, on the CPU, with no code of the package."""
    lines = as_bytes(scales).cpu() if direction == "rowwise" else as_bytes(scales).cpu().T
    bands, words = -(-lines.shape[0] // 128), -(-lines.shape[1] // 4)
    o, i = torch.arange(lines.shape[0])[:, None], torch.arange(lines.shape[1])
    flat = torch.zeros(512 * bands * words, dtype=torch.uint8)
    flat[512 * (o // 128 * words + i // 4) + 16 * (o % 32) + 4 * (o % 128 // 32) + i % 4] = lines
    return flat


class Target:
    """A poisoned view between guards. `check` also sees writes into the gaps between its rows."""

    def __init__(self, shape, device, strides=None, offset=0):
        self.shape, self.strides = shape, strides or (*shape[1:], 1)
        self.buffer = Buffer(span(shape, self.strides), device, offset=offset)
        self.tensor = self.buffer.device_view(torch.uint8, shape, self.strides)

    def filled(self, values):
        self.tensor.copy_(values)
        return self.tensor

    def check(self, expected):
        assert_same_bytes(self.tensor, expected)
        self.buffer.host_view(torch.uint8, self.shape, self.strides).copy_(expected)
        assert_same_bytes(self.buffer.device_view(), self.buffer.host_view())
        self.buffer.check_guards()


def with_dirty_padding(flat):
    return torch.where(flat == 0, 255, flat)


def check_both_ways(shape, direction, device, strides=None, offset=0):
    scales = random_scales(shape)
    expected = by_formula(scales, direction)
    source = Target(shape, device, strides, offset).filled(scales)
    flat = Target(expected.shape, device, offset=offset)
    bs.swizzle_scales(source, direction, out=flat.tensor)
    flat.check(expected)
    linear = Target(shape, device, strides, offset)
    bs.unswizzle_scales(
        flat.filled(with_dirty_padding(expected)), shape, direction, out=linear.tensor
    )
    linear.check(scales)


def check_list(shapes, direction, device, offsets=None):
    """Both ways, into one buffer and into guarded outputs."""
    offsets = offsets or [0] * len(shapes)
    originals = [random_scales(shape) for shape in shapes]
    swizzled = [by_formula(scales, direction) for scales in originals]

    def targets(values):
        return [Target(v.shape, device, offset=o) for v, o in zip(values, offsets, strict=True)]

    for function, values, expected in (
        (lambda sources, out: bs.swizzle_scales(sources, direction, out=out), originals, swizzled),
        (
            lambda sources, out: bs.unswizzle_scales(sources, shapes, direction, out=out),
            [with_dirty_padding(flat) for flat in swizzled],
            originals,
        ),
    ):
        sources = [t.filled(value) for t, value in zip(targets(values), values, strict=True)]
        outs = targets(expected)
        function(sources, [out.tensor for out in outs])
        for result, out, wanted in zip(function(sources, None), outs, expected, strict=True):
            assert_same_bytes(result, wanted)
            out.check(wanted)


def grouped_by_loop(scales, direction, sizes):
    """What a grouped swizzle gives, and what its inverse gives back."""
    (rows, columns), start, parts = scales.shape, 0, [torch.zeros(0, dtype=torch.uint8)]
    for size in sizes:
        stop = min(start + max(size, 0), rows)
        parts.append(by_formula(scales[start:stop], direction))
        start = stop
    down, across = (128, 4) if direction == "rowwise" else (4, 128)
    flat = torch.zeros(
        (rows + (down - 1) * len(sizes)) * -(-columns // across) * across, dtype=torch.uint8
    )
    used = torch.cat(parts)
    flat[: len(used)] = used
    back = scales.cpu().clone()
    back[start:] = 0
    return flat, back


def check_groups(shape, direction, sizes, device, dtype=torch.int64, strides=None, offset=0):
    scales = random_scales(shape)
    expected, back = grouped_by_loop(scales, direction, sizes)
    on_device = torch.tensor(sizes, dtype=dtype, device=device)
    source = Target(shape, device, strides, offset).filled(scales)
    flat = Target(expected.shape, device, offset=offset)
    bs.swizzle_scales(source, direction, on_device, out=flat.tensor)
    flat.check(expected)
    linear = Target(shape, device, strides, offset)
    source = flat.filled(with_dirty_padding(expected))
    bs.unswizzle_scales(source, shape, direction, on_device, out=linear.tensor)
    linear.check(back)
