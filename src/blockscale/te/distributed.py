"""Activation checkpointing, whose second forward sees the recipe and the random states again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from ..torch_private import disable_dynamo
from .dtypes import refuse
from .quantization import state, under

__all__ = [
    "activation_recompute_forward",
    "checkpoint",
    "in_fp8_activation_recompute_phase",
    "is_fp8_activation_recompute_enabled",
]

#: Whether a checkpoint is running, and whether for the second time.
_phase = False, False


@contextlib.contextmanager
def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> Iterator[None]:
    """Marks the two runs of a client's own checkpoint. Modules recognise them without it too."""
    global _phase
    outer, _phase = _phase, (activation_recompute, recompute_phase)
    try:
        yield
    finally:
        _phase = outer


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether this call is in a checkpoint, under an enabled `autocast`."""
    return _phase[0] and state.settings.planned is not None


def in_fp8_activation_recompute_phase() -> bool:
    """Whether this call is in a checkpoint's second run."""
    return _phase[1]


@contextlib.contextmanager
def _rewound(tracker: Any, states: dict[str, Any]) -> Iterator[None]:
    newest = tracker.get_states()
    tracker.set_states(dict(states))
    try:
        yield
    finally:
        tracker.set_states(newest)


def _is_group(value: object) -> bool:
    return value is None or isinstance(value, torch.distributed.ProcessGroup)


@disable_dynamo
def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    use_reentrant: bool = True,
    context_fn: Callable[[], tuple[Any, Any]] = torch.utils.checkpoint.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """torch's checkpoint of `function(*args, **kwargs)`.

    The second run gets the first one's `autocast`, delayed scales and states of the tracker.
    `distribute_saved_activations` is not supported, and so `tp_group` has no effect. In the
    deprecated form, those two and the tracker's getter between them precede the arguments.
    """
    if len(args) > 3 and isinstance(args[0], bool) and callable(args[1]) and _is_group(args[2]):
        distribute_saved_activations, get_rng_state_tracker, args = args[0], args[1], args[3:]
    if distribute_saved_activations:
        raise refuse("distribute_saved_activations=True")
    settings, tracker = state.settings, get_rng_state_tracker and get_rng_state_tracker()
    states = {} if tracker is None else tracker.get_states()
    # torch takes these only where it is not reentrant.
    contexts = context_fn() if use_reentrant else torch.utils.checkpoint.noop_context_fn()
    options: dict[str, Any] = {"determinism_check": determinism_check, "debug": debug}
    options = {} if use_reentrant else options | {"context_fn": context_fn}
    has_run = False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        is_repeat, has_run = has_run, True
        with contextlib.ExitStack() as stack:
            stack.enter_context(contexts[is_repeat])
            stack.enter_context(activation_recompute_forward(True, is_repeat))
            stack.enter_context(under(settings))
            if is_repeat and tracker is not None:
                stack.enter_context(_rewound(tracker, states))
            return function(*inputs, **kwargs)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=use_reentrant, **options)
