"""The formats and options that few calls have. Paired with all others, they would take more of the
audit's time than they are worth, so each gets a few casts: whole and aligned, and neither.
"""

from collections.abc import Iterator

import torch

from ...formats import FORMATS, NAMED, Format, Hadamard, get_format
from ...jobs.casts import Blocking, DequantizeJob, Options, QuantizeJob

_RULES = "nvfp4_row:4over6_256_mse", "nvfp4_16x16:4over6_mse_fast", "nvfp4_16x16:4over6_256"


def is_rare(format: Format) -> bool:
    is_other_rule = format.is_four_over_six and format.name not in FORMATS
    return is_other_rule or format.with_default_rule.name not in FORMATS


def casts() -> Iterator[tuple[QuantizeJob, bool]]:
    """Each with whether its addresses are aligned."""
    plain, floored = Options[torch.dtype](), Options(min_amax=torch.float32)
    cases: list[tuple[str, Options[torch.dtype], Hadamard]] = [
        *((name, plain, False) for name in (*NAMED, *_RULES) if name not in FORMATS),
        ("fp8_1x128", floored, False),
        ("fp8_128x128", floored, False),
        ("nvfp4", plain, "unsigned"),
    ]
    for name, options, hadamard in cases:
        format = get_format(name)
        layout = "swizzled" if format.has_byte_scales else "linear"
        results = Blocking(1, layout), Blocking(0, layout, format.scale_type != "e8m0", hadamard)
        for dtype, columns in (torch.bfloat16, 4096), (torch.float32, 4095):
            matrix = dtype, 4096, columns, columns, 1
            yield QuantizeJob(*matrix, results, format, ((0, 0),) * 2, options), columns % 2 == 0


def decodes() -> Iterator[DequantizeJob]:
    for axis in (0, 1):
        blocking = Blocking(axis, "linear")
        yield DequantizeJob(NAMED["nvfp4_row"], torch.bfloat16, 4096, 4095, blocking, (0, 0))
