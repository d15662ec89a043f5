"""`Linear`: `torch.nn.Linear` with its three GEMMs in a recipe's formats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..checks import check_device, check_input, is_dtensor
from ..formats import HADAMARD_POINTS
from ..layouts import matrix_shape
from . import function, parallel
from .casts import Casts, Split
from .delayed import Scaling
from .recipes import Recipe, get_recipe, name_of


class Linear(torch.nn.Linear):
    """Its parameters and its state dict are `torch.nn.Linear`'s, and stay in high precision."""

    _recipe: Recipe
    _scaling: Scaling | None
    #: Within `cached_weights`: the weight's casts, and its version when they were made.
    _cached: tuple[Casts, int] | None = None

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
        self.recipe = get_recipe(recipe)

    @property
    def recipe(self) -> Recipe:
        """Setting it, also by name, starts delayed scaling anew."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._recipe, self._cached = get_recipe(recipe), None
        steps = self._recipe.history
        self._scaling = Scaling(steps, self.weight.device) if steps else None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._cached = None
        if self._scaling is not None:
            self._scaling = self._scaling.on(self.weight.device)
        return self

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not is_dtensor(weight):
            return self._compute(input, weight, self.bias, None)
        split = parallel.split_of(weight, self._recipe)
        return parallel.on_shards(
            lambda x, w, b: self._compute(x, w, b, split), input, weight, self.bias, split
        )

    def _compute(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, split: Split | None
    ) -> torch.Tensor:
        matrix, dtype = as_matrix(x, weight.shape[1], weight.device)
        # The weight's gradient reduces over the rows, and zeros add nothing to it.
        rows = matrix.shape[0]
        is_padded = self._recipe.hadamard and weight.requires_grad and torch.is_grad_enabled()
        is_padded = is_padded and rows % HADAMARD_POINTS != 0
        if is_padded:
            matrix = F.pad(matrix, (0, 0, 0, -rows % HADAMARD_POINTS))
        bias = None if bias is None else bias.to(dtype)
        y = function.linear(matrix, weight, bias, dtype, self._setting(split))
        if is_padded:
            y = y[:rows]
        return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])

    def _setting(self, split: Split | None) -> function.Setting:
        weight, cached = self.weight, None
        if self._scaling is not None and self._scaling.scales[0].device != weight.device:
            self._scaling = self._scaling.on(weight.device)  # FSDP2 moves parameters by hand
        if self._cached and (torch.compiler.is_compiling() or self._cached[1] == weight._version):
            cached = self._cached[0]
        return function.Setting(self._recipe, self._scaling, split, cached, self._is_sharded)

    @property
    def _is_sharded(self) -> bool:
        """FSDP frees the whole weight after forward, and a copy would undo that saving."""
        return bool(getattr(self, "_is_fsdp_managed_module", False))

    def _cache_weight(self) -> None:
        weight: Any = self.weight
        split = None
        if is_dtensor(weight):
            split, weight = parallel.split_of(weight, self._recipe), weight.to_local()
        casts = self._setting(split).cast_weight(weight.detach(), True, True)
        self._cached = casts, self.weight._version

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={name_of(self._recipe)}"


def as_matrix(
    x: torch.Tensor, features: int, device: torch.device
) -> tuple[torch.Tensor, torch.dtype]:
    """Checks a layer's input, and gives it as `[M, K]`, with the dtype of the output."""
    check_input(x)
    check_device("the input", x, device)
    if x.shape[-1] != features:
        raise ValueError(f"the input must have {features} features, got shape {tuple(x.shape)}")
    is_autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_autocast else x.dtype
    return x if x.dim() == 2 else x.reshape(matrix_shape(x.shape)), dtype
