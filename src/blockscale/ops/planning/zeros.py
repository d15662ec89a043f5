"""Zeroed scalars for maxima to be raised in. Zeroing many at once saves a launch for each."""

import functools
from collections import defaultdict

import torch

from ... import torch_private
from ...memory import Allocator

_BATCH = 512
#: By device and stream, on which they were zeroed. Each is handed out once.
_unused: defaultdict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)


def zero_allocator(device: torch.device) -> Allocator:
    """Each call of it gives an fp32 zero of shape `(1,)`, which may share its storage."""
    zeros = functools.partial(torch.zeros, dtype=torch.float32, device=device)
    if device.type != "cuda":
        return functools.partial(zeros, 1)

    def new() -> torch.Tensor:
        if torch_private.is_capturing():  # each replay must zero it again
            return zeros(1)
        stream = torch_private.current_raw_stream(device.index)
        unused = _unused[device.index, stream]
        try:
            return unused.pop()
        except IndexError:
            # `torch.compile` runs a graph's first call in the graph's pool, where nothing may stay.
            if stream == torch_private.cuda_graph_stream(device.index):
                return zeros(1)
            first, *others = zeros(_BATCH, 1).unbind()
            unused += others
            return first

    return new
