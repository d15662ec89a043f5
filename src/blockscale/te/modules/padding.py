"""Transformer Engine's modules that pad each expert's rows, which no GEMM here needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...layouts import round_up
from ..quantization import FP8GlobalStateManager
from ..recipes import get_align_size_for_quantization


def checked_splits(m_splits: Sequence[int] | Tensor, count: int) -> list[int]:
    sizes: list[int] = m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
    if len(sizes) != count or any(size < 0 for size in sizes):
        raise ValueError(f"m_splits must be {count} counts of rows, one for each GEMM, got {sizes}")
    return sizes


def check_rows(sizes: Sequence[int], rows: int) -> None:
    if sum(sizes) != rows:
        raise ValueError(f"the groups of m_splits have {sum(sizes)} rows, and the input has {rows}")


class _Padding(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms, self.align_size = num_gemms, align_size

    def _sizes(self, m_splits: Sequence[int] | Tensor) -> tuple[list[int], list[int]]:
        """Without the padding, and with it."""
        if self.align_size is None:
            recipe = FP8GlobalStateManager.get_fp8_recipe()
            self.align_size = get_align_size_for_quantization(recipe)
        sizes = checked_splits(m_splits, self.num_gemms)
        return sizes, [round_up(size, self.align_size) for size in sizes]


class Fp8Padding(_Padding):
    """Adds rows of zeros to each of `num_gemms` groups, up to a multiple of `align_size`.

    By default that is what the recipe of the first call needs in Transformer Engine.
    """

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> tuple[Tensor, list[int]]:
        """The padded rows, and the padded sizes."""
        sizes, padded = self._sizes(m_splits)
        if sizes == padded:
            return inp, padded
        rows = inp.reshape(-1, inp.shape[-1])
        check_rows(sizes, len(rows))
        zeros, parts = rows.new_zeros(self.align_size or 0, rows.shape[1]), []
        for group, total in zip(rows.split_with_sizes(sizes), padded, strict=True):
            parts += [group, zeros[: total - len(group)]]
        return torch.cat(parts), padded


class Fp8Unpadding(_Padding):
    """Removes what an `Fp8Padding` with the same arguments has added."""

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> Tensor:
        """`m_splits` are the sizes without the padding."""
        sizes, padded = self._sizes(m_splits)
        if sizes == padded:
            return inp
        rows = inp.reshape(-1, inp.shape[-1])
        check_rows(padded, len(rows))
        runs = [n for size, total in zip(sizes, padded, strict=True) for n in (size, total - size)]
        return torch.cat(rows.split_with_sizes(runs)[::2])
