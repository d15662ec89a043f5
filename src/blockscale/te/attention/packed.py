"""Attention over packed sequences (`thd`), as a few padded batches.

Sequences whose lengths round up to the same power of two make one batch, so that padding at most
doubles one. Their lengths are read on the host.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .masks import Band, Padding
from .sdpa import Softmax, attend

#: Shorter sequences share this batch, since each batch costs launches.
_SHORTEST = 64


class Span(NamedTuple):
    start: int
    length: int


def spans_of(name: str, x: Tensor, cu_seqlens: Tensor | None, padded: Tensor | None) -> list[Span]:
    """Where each sequence lies among the tokens of `x`."""
    if cu_seqlens is None or cu_seqlens.dim() != 1:
        raise ValueError(f"thd needs {name}, a vector of the sequences' cumulative lengths")
    ends = cu_seqlens.tolist()
    starts = ends if padded is None or padded is cu_seqlens else padded.tolist()
    lengths = [last - first for first, last in pairwise(ends)]
    rooms = [last - first for first, last in pairwise([*starts[:-1], min(starts[-1], len(x))])]
    fits = len(starts) == len(ends) and starts[0] >= 0
    if not (fits and all(0 <= n <= room for n, room in zip(lengths, rooms, strict=True))):
        raise ValueError(
            f"{name} gives lengths {lengths}, which do not fit {len(x)} tokens from {starts[:-1]}"
        )
    return list(map(Span, starts, lengths))


def _padded_length(span: Span) -> int:
    return max(_SHORTEST, 1 << (span.length - 1).bit_length())


def _places(spans: list[Span], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The token at each place of a batch, and whether it is real. Padding repeats the first."""
    starts, lengths = torch.tensor(spans, device=device)[:, :, None].unbind(1)
    steps = torch.arange(width, device=device)
    real = steps < lengths
    return starts + steps * real, real


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax: Softmax,
    band: Band,
    query_spans: list[Span],
    key_spans: list[Span],
) -> Tensor:
    """Of `[tokens, heads, features]`. A token outside the sequences gives zeros."""
    if len(query_spans) != len(key_spans):
        raise ValueError(f"queries have {len(query_spans)} sequences, and keys {len(key_spans)}")
    batches = defaultdict(list)
    for queries, keys in zip(query_spans, key_spans, strict=True):
        if queries.length and keys.length:
            batches[_padded_length(queries), _padded_length(keys)].append((queries, keys))
    if not batches:
        raise ValueError("cu_seqlens_q and cu_seqlens_kv leave no sequence with a token")
    places, results = [], []
    for (query_width, key_width), pairs in batches.items():
        rows, real_rows = _places([queries for queries, _ in pairs], query_width, q.device)
        columns, real_columns = _places([keys for _, keys in pairs], key_width, q.device)
        # A causal query never looks as far as the padding, so no mask need hide it.
        is_causal = band.after == 0 and all(one.length == other.length for one, other in pairs)
        padding = None if is_causal else Padding(real_rows, real_columns)
        a, b, c = (x.transpose(1, 2) for x in (q[rows], k[columns], v[columns]))
        results.append(attend(a, b, c, softmax, band, padding).transpose(1, 2).flatten(0, 1))
        places.append(rows.where(real_rows, len(q)).flatten())  # padding goes to a spare row
    out = results[0].new_zeros(len(q) + 1, *results[0].shape[1:])
    return out.index_copy_(0, torch.cat(places), torch.cat(results))[:-1]
