"""torch's own checkpoint recomputes outside `autocast`, and must still give the same values."""

import weakref
from typing import Any, NamedTuple

import torch

from ...nn.step.recomputation import current_regions
from ...torch_private import current_graph_task
from ..quantization import Settings, state


class _Call(NamedTuple):
    settings: Settings
    #: The backward pass that it was in, which tells the runs of a region apart.
    task: int
    #: How many contexts were open.
    depth: int


#: For each checkpointed region, a call of each of its modules in its first run, by their ids.
_calls: weakref.WeakKeyDictionary[Any, dict[int, _Call]] = weakref.WeakKeyDictionary()


def settings_of(module: torch.nn.Module) -> Settings:
    """Those of the open `autocast` or, in a recomputation without one, of the first run."""
    settings, regions = state.settings, current_regions()
    if not regions:
        return settings
    key, task, depth = id(module), current_graph_task(), settings.depth
    kept = [_calls.setdefault(region, {}) for region in regions]
    if task >= 0 and not depth:
        earlier = (calls[key] for calls in kept if key in calls)
        settings = next((call.settings for call in earlier if call.task != task), settings)
    for calls in kept:
        # The outermost call counts, since a context within the region is entered again anyway.
        if key not in calls or (calls[key].task == task and depth < calls[key].depth):
            calls[key] = _Call(settings, task, depth)
    return settings
