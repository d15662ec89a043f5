"""Named states of the random generator, for values that must differ between ranks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

__all__ = ["CudaRNGStatesTracker", "get_all_rng_states"]

_latest: dict[str, Any] = {}


def get_all_rng_states() -> dict[str, Any]:
    """The states of the tracker that was last given any."""
    return _latest


def _default_generator() -> torch.Generator:
    if not torch.cuda.is_available():
        return torch.default_generator
    index = torch.cuda.current_device()  # which fills the list
    return torch.cuda.default_generators[index]


class CudaRNGStatesTracker:
    """Named states of the current GPU's generator or, without a GPU, of the CPU's."""

    def __init__(self) -> None:
        self.states_: dict[str, Any] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        """Forget all states."""
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Any]:
        """By name. Later draws leave them as they are."""
        return dict(self.states_)

    def set_states(self, states: dict[str, Any]) -> None:
        """Each is a generator's state, or a generator to take it from."""
        self._hold(states)

    def add(self, name: str, seed: int) -> None:
        """Start a state. Its name and its seed must both be new."""
        if seed in self.seeds_:
            raise RuntimeError(f"the tracker has a state with the seed {seed} already")
        if name in self.states_:
            raise RuntimeError(f"the tracker has a state named {name!r} already")
        generator = torch.Generator(_default_generator().device).manual_seed(seed)
        self.seeds_.add(seed)
        self._hold(self.states_ | {name: generator})

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Within it, random values come from the named state, and advance only that."""
        if name not in self.states_:
            raise KeyError(f"the tracker has no state named {name!r}; add it first")
        generator = _default_generator()
        outer = generator.get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outer)

    def _hold(self, states: dict[str, Any]) -> None:
        global _latest
        _latest = self.states_ = {
            name: each.get_state() if isinstance(each, torch.Generator) else each
            for name, each in states.items()
        }
