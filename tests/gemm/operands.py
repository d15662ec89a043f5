"""The pairs of formats and the sizes that the tests of `matmul` share."""

import torch

import blockscale as bs
from blockscale.testing import reference_quantize

NATIVE_PAIRS = [
    ("fp8", "fp8"),
    ("fp8_e5m2", "fp8"),
    ("fp8_row", "fp8_row"),
    ("fp8_row", "fp8"),
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_128x128", "fp8_1x128:exact"),
    ("fp8_1x128", "fp8_1x128"),
    ("mxfp8", "mxfp8_32x32"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4_16x16"),
]
PAIRS = [
    *NATIVE_PAIRS,
    ("fp8_e5m2", "fp8_e5m2"),
    ("mxfp8_e5m2", "mxfp8"),
    ("mxfp6", "nvfp4"),
    ("fp8_row", "fp8_1x128:exact"),
]
SIZES = [(128, 256, 512), (1, 1, 1), (17, 50, 712), (1, 128, 128), (130, 3, 33)]


def operands(pair, sizes, device, layout="linear", **options):
    """Cast by the reference, so that a GPU compiles only what `matmul` itself launches."""
    rows, columns, depth = sizes
    for name, lines in zip(pair, (rows, columns), strict=True):
        used = layout if bs.get_format(name).has_byte_scales else "linear"
        x = torch.randn(lines, depth) * 2.0 ** torch.randint(-3, 3, (lines, 1))
        yield reference_quantize(x.bfloat16(), name, layout=used, **options).to(device)


def shifted(q):
    """The same operand, with each buffer one element past an aligned address."""

    def shift(buffer):
        room = buffer.new_empty(buffer.untyped_storage().nbytes() + 1)[1:]
        return room.as_strided(buffer.shape, buffer.stride()).copy_(buffer)

    return torch.utils._pytree.tree_map(shift, q)
