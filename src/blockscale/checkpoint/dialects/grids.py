"""FP8 under a grid of scales of any size, in terms of the formats that blockscale has."""

from dataclasses import replace

from ...formats import FORMATS, WHOLE
from ..storage import Storage
from .base import Unsupported

FLOAT_SCALES = ("F32", "BF16", "F16")
E8M0 = ("F8_E8M0", "U8")
#: The parameters of a Linear, and those of 3-D experts.
MATRICES = "weight|gate_up_proj|gate_proj|up_proj|down_proj|w13_weight|w2_weight"


def fp8_in_blocks(names: Storage, *block: int) -> tuple[Storage, ...]:
    """E4M3 codes with a scale for each `block`, under the names of another storage.

    A scale is repeated over the smaller blocks of a format that divide its own, so DeepSeek's
    E8M0 scales for 32x32 are MXFP8's.
    """
    if len(block) != 2 or not all(type(side) is int and side >= WHOLE for side in block):
        raise Unsupported(f"FP8 in blocks of {list(block)}")
    rows, columns = block

    def like(format: str, scale_dtypes: tuple[str, ...]) -> Storage:
        grid = None if FORMATS[format].block == block else (rows, columns)
        return replace(names, format_name=format, scale_dtypes=scale_dtypes, block=grid)

    if block == (128, 128) or columns == WHOLE:
        return (like("fp8_128x128" if columns else "fp8_row", FLOAT_SCALES + E8M0),)
    if columns % 32 == 0:
        return like("mxfp8", E8M0), like("fp8_1x128", FLOAT_SCALES)
    return (like("fp8_1x128", FLOAT_SCALES + E8M0),)
