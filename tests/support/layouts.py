"""Random codes and scales with their values, decoded without any of blockscale."""

import ml_dtypes
import numpy as np
import torch

E8M0 = torch.float8_e8m0fnu
_NARROW = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
}


def codes(element, shape):
    """Stored codes, and their values. Narrow ones fill bytes from the lowest bit up."""
    if element not in _NARROW:
        stored = torch.randn(shape).to(
            {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[element]
        )
        return stored, stored.float()
    bits = 4 if element == "e2m1" else 6
    single = torch.randint(1 << bits, shape, dtype=torch.uint8).numpy()
    stream = np.unpackbits(single[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(*shape[:-1], -1), axis=-1, bitorder="little")
    return torch.from_numpy(packed), torch.from_numpy(
        single.view(_NARROW[element]).astype("float32")
    )


def scales(dtype, shape):
    if dtype in (torch.uint8, E8M0):
        stored = torch.randint(118, 126, shape, dtype=torch.uint8)
        return stored.view(dtype), torch.exp2(stored.float() - 127)
    stored = (0.02 + 0.1 * torch.rand(shape)).to(dtype)
    return stored, stored.float()


def blocked(element, block, dtype, shape):
    """Codes, scales and the values of both. A side of `None` spans the matrix."""
    (rows, columns), (height, width) = shape[-2:], block
    height, width = height or rows, width or columns
    data, values = codes(element, shape)
    stored, factors = scales(dtype, (*shape[:-2], -(-rows // height), -(-columns // width)))
    factors = factors.repeat_interleave(height, -2).repeat_interleave(width, -1)
    return data, stored, values * factors[..., :rows, :columns]


def swizzled(stored):
    """Whole tiles of 128 rows and 4 columns, each as 32 rows of 16."""
    *lead, rows, columns = stored.shape
    tiles = stored.view(torch.uint8).view(-1, rows // 128, 4, 32, columns // 4, 4)
    return tiles.permute(0, 1, 4, 3, 2, 5).reshape(*lead, -1).view(stored.dtype)
