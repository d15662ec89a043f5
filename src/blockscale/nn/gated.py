"""`GatedMLP`: a norm and two Linears around a gated activation, cast as they are computed."""

import math
import warnings
from typing import Literal

import torch
import torch.nn.functional as F

from ..checks import is_dtensor
from .linear import Linear
from .projections import Norm, feed_forward, is_plain
from .recipes import Recipe, get_recipe
from .step.recomputation import is_hooked

_ACTIVATIONS = "silu", "gelu", "gelu_tanh"
_NOT_PARALLEL = (
    "GatedMLP takes no DTensors: tensor parallelism would part the gate from its `up`. Build that "
    "layer from blockscale.nn.Linear; under FSDP2 call the module, and not its forward method"
)


class GatedMLP(torch.nn.Module):
    """`down(act(gate) * up)`, where `gate, up = gate_up(norm(x)).chunk(2, -1)`.

    It reads its submodules' parameters and recipes, and does not call them. If one is replaced or
    has a hook, it warns and calls all three, with no fused cast.

    Args:
        hidden_size: the features of the input and of the output.
        intermediate_size: the features of `gate`, and of `up`.
        bias: whether both Linears have one.
        device, dtype: of the parameters.
        recipe: of both Linears, a `Recipe` or its name.
        activation: the `act` above: "silu", "gelu", or "gelu_tanh", its approximation by tanh.
        eps: of the RMS norm.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str = "mxfp8",
        activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        _check_options(activation, eps)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation = activation
        self.norm = torch.nn.RMSNorm(hidden_size, eps, device=device, dtype=dtype)
        self.gate_up = Linear(
            hidden_size, 2 * intermediate_size, bias, device, dtype, recipe=recipe
        )
        self.down = Linear(intermediate_size, hidden_size, bias, device, dtype, recipe=recipe)

    @property
    def recipe(self) -> Recipe:
        """That of `gate_up`. Setting it, also by name, sets that of both Linears."""
        return self.gate_up.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        recipe = get_recipe(recipe)
        if not (isinstance(self.gate_up, Linear) and isinstance(self.down, Linear)):
            raise TypeError("gate_up or down was replaced; blockscale.nn.convert sets the recipes")
        self.gate_up.recipe = self.down.recipe = recipe

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        norm, gate_up, down = self.norm, self.gate_up, self.down
        # This is what torch's RMSNorm makes of no eps.
        eps = getattr(norm, "eps", None)
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        _check_options(self.activation, eps)
        if is_dtensor(input):
            raise TypeError(_NOT_PARALLEL)
        are_plain = is_plain(gate_up, Linear) and is_plain(down, Linear)
        if not (are_plain and is_plain(norm, torch.nn.RMSNorm)) or is_hooked(norm, gate_up, down):
            return self._call_submodules(input)
        if any(is_dtensor(module.weight) for module in (norm, gate_up, down)):
            raise TypeError(_NOT_PARALLEL)
        _check_fit(norm, gate_up.weight, down.weight)
        return feed_forward(input, (gate_up,), down, self.activation, Norm(norm.weight, eps))

    def _call_submodules(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.gate_up(self.norm(x))
        if is_dtensor(hidden) or (
            hidden.shape[-1] != 2 * self.intermediate_size and _has_dtensors(self.gate_up)
        ):
            raise TypeError(_NOT_PARALLEL)
        if not torch.compiler.is_compiling():  # which cannot trace a warning
            warnings.warn(
                "a submodule of this GatedMLP was replaced or has hooks, so it calls them in turn "
                "and fuses no cast",
                stacklevel=2,
            )
        gate, up = hidden.chunk(2, dim=-1)
        if self.activation == "silu":
            gate = F.silu(gate)
        else:
            gate = F.gelu(gate, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        y: torch.Tensor = self.down(gate * up)
        return y

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def _check_options(activation: str, eps: float) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'silu', 'gelu' or 'gelu_tanh', got {activation!r}")
    if not 0 < eps < math.inf:  # rows of padding are zeros, and must stay so
        raise ValueError(f"eps must be a positive number, got {eps!r}")


def _check_fit(norm: torch.nn.RMSNorm, up_weight: torch.Tensor, down_weight: torch.Tensor) -> None:
    """A submodule may have been replaced by another of its class."""
    fitting = 2 * down_weight.shape[1], *norm.normalized_shape
    if tuple(up_weight.shape) != fitting:
        raise ValueError(
            f"to fit norm and down, gate_up.weight must have shape {fitting}, "
            f"got {tuple(up_weight.shape)}"
        )


def _has_dtensors(module: torch.nn.Module) -> bool:
    return any(is_dtensor(parameter) for parameter in module.parameters())
