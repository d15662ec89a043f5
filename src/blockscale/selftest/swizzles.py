"""Swizzles and their inverses against the reference on the CPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import reference
from ..layouts import block_axis
from ..ops import swizzle_scales, unswizzle_scales
from ..reference.swizzle import swizzle_groups
from ..testing import assert_same_bytes


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    """A shape that can be read wide, and one that cannot."""
    for direction, shape, check in itertools.product(
        ("rowwise", "columnwise"), ((256, 48), (131, 45)), (_tensor, _list, _groups)
    ):
        generator = torch.Generator().manual_seed(0)
        scales = torch.randint(1, 256, shape, dtype=torch.uint8, generator=generator)
        name = f"swizzle {direction} {shape[0]}x{shape[1]} {check.__name__[1:]}"
        yield name, functools.partial(check, scales, direction, device)


def _tensor(scales: torch.Tensor, direction: Any, device: torch.device) -> None:
    flat = swizzle_scales(scales.to(device), direction)
    assert_same_bytes(flat, reference.swizzle(scales, block_axis(direction)))
    assert_same_bytes(unswizzle_scales(flat, scales.shape, direction), scales)


def _list(scales: torch.Tensor, direction: Any, device: torch.device) -> None:
    items = [scales, scales[:0], scales[16:]]
    flats = swizzle_scales([item.to(device) for item in items], direction)
    backs = unswizzle_scales(flats, [item.shape for item in items], direction)
    for item, flat, back in zip(items, flats, backs, strict=True):
        assert_same_bytes(flat, reference.swizzle(item, block_axis(direction)))
        assert_same_bytes(back, item)


def _groups(scales: torch.Tensor, direction: Any, device: torch.device) -> None:
    sizes = torch.tensor([1, 0, len(scales) - 2, 1])
    flat = swizzle_scales(scales.to(device), direction, sizes.to(device))
    assert_same_bytes(flat, swizzle_groups(scales, block_axis(direction), sizes))
    assert_same_bytes(unswizzle_scales(flat, scales.shape, direction, sizes.to(device)), scales)
