"""Products with packed weights of every kind, for the launch audit."""

import random
from collections.abc import Iterator, Sequence

import torch

from ...formats import E2M1, E4M3, FLOAT_DTYPES, FORMATS
from ...jobs.gemm import MOST_STACKED, Operand, PackedJob
from ...jobs.packed_experts import ChosenExpertsJob
from ...layouts import scale_extents
from ..gemm import chosen_experts, packed, tile_rules
from ..runtime.launch import Launch

_FORMATS = [format for format in FORMATS.values() if format.element in (E2M1, E4M3)]
_MULTIPROCESSORS, _DRAWS = 132, 6000
_TOKENS = [2**power for power in range(9)]
_SIZES = [2**power - less for power in (7, 10, 11, 12, 13, 15) for less in (0, 0, 32, 8, 1)]


def launches(arch: int) -> Iterator[Launch]:
    draw = random.Random(0)
    for _ in range(_DRAWS):
        rows = draw.choices(_SIZES, k=draw.randint(1, MOST_STACKED))
        yield from of_sizes(draw.choice(_TOKENS), rows, draw.choice(_SIZES), arch, draw)
    for _ in range(_DRAWS):
        yield of_experts(draw.choice(_TOKENS), draw.choice(_SIZES), draw.choice(_SIZES), arch, draw)


def of_sizes(
    tokens: int, rows: Sequence[int], depth: int, arch: int, draw: random.Random
) -> list[Launch]:
    """With any format, layout, dtypes and alignment."""
    format, dtype = draw.choice(_FORMATS), draw.choice((torch.bfloat16, torch.float16))
    layout, strides = "linear", (scale_extents(format, 1, depth, 1)[1], 1)
    if format.has_byte_scales and draw.random() < 0.5:
        layout, strides = "swizzled", (0, 0)
    results = draw.choice((None, *FLOAT_DTYPES)), draw.choice(FLOAT_DTYPES)
    weights = [Operand(format, layout, count, strides) for count in rows]
    jobs = [PackedJob((tokens, depth), dtype, weight, False, *results) for weight in weights]
    chip = tile_rules.Chip(arch, arch, _MULTIPROCESSORS)
    tile = tile_rules.fit(tile_rules.choose(jobs, chip), jobs, chip, draw.random() < 0.8)
    return packed.describe(jobs, tile, arch)


def of_experts(choices: int, rows: int, depth: int, arch: int, draw: random.Random) -> Launch:
    """With any format, dtype and alignment."""
    format, dtype = draw.choice(_FORMATS), draw.choice((torch.bfloat16, torch.float16))
    sizes = 8, draw.randint(1, 2), rows, depth, choices, 1
    job = ChosenExpertsJob(format, *sizes, dtype, has_bias=draw.random() < 0.5)
    chip = tile_rules.Chip(arch, arch, _MULTIPROCESSORS)
    return chosen_experts.describe(job, chip, draw.random() < 0.8)
