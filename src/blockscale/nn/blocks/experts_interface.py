"""transformers' interface for experts, by which any implementation may stand in for a module's own.

The flags and the gate of such a module say all that it computes.
"""

from collections.abc import Callable

from torch import Tensor
from torch.nn import Module

from ...checks import check_device

_FLAGS = frozenset({"has_gate", "has_bias", "is_transposed"})


def has_the_interface(module: Module) -> bool:
    """Whether it has the flags, and its class the `forward` that looks an implementation up."""
    if not vars(module).keys() >= _FLAGS:
        return False
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and "_experts_implementation" in code.co_names


def projections(module: Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def check_routing(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> None:
    if top_k_index.is_floating_point():
        raise TypeError(f"top_k_index must hold integers, got {top_k_index.dtype}")
    shape = hidden_states.shape[0], top_k_index.shape[-1]
    if top_k_index.shape != shape or top_k_weights.shape != shape:
        raise ValueError(
            f"top_k_index and top_k_weights must both be [{shape[0]}, top_k], "
            f"got {tuple(top_k_index.shape)} and {tuple(top_k_weights.shape)}"
        )
    check_device("top_k_index", top_k_index, hidden_states.device)
    check_device("top_k_weights", top_k_weights, hidden_states.device)


class Experts(Module):
    """A base that goes before such a module's own class, to replace its `forward`."""

    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]

    @property
    def _has_norm(self) -> bool:
        return bool(getattr(self, "has_post_expert_norm", False))

    def _bias_of(self, projection: str) -> Tensor | None:
        return getattr(self, f"{projection}_bias") if self.has_bias else None

    def _gate_or_activate(self, y: Tensor) -> Tensor:
        return self._apply_gate(y) if self.has_gate else self.act_fn(y)
