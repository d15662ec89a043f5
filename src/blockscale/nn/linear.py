"""`Linear`: `torch.nn.Linear` with its three GEMMs in a recipe's formats."""

import torch

from .layer import RecipeLayer
from .recipes import Recipe, name_of


class Linear(RecipeLayer, torch.nn.Linear):
    """`torch.nn.Linear`, with its three GEMMs in the formats of `recipe`, a `Recipe` or its name.

    The other arguments, the parameters and the state dict are torch's, and stay in high precision.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str = "mxfp8",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._forget_weight()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={name_of(self._recipe)}"
