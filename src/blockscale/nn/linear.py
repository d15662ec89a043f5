"""`Linear`: `torch.nn.Linear` with its three GEMMs in a recipe's formats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..checks import check_device, check_input, is_dtensor
from ..formats import HADAMARD_POINTS
from ..layouts import matrix_shape
from . import function, parallel
from .casts import Casts, Split
from .delayed import Scaling
from .recipes import Recipe, get_recipe, name_of


class _Cache(NamedTuple):
    casts: Casts
    weight: torch.Tensor
    #: When the casts were made. A tensor made in inference mode has none.
    version: int | None

    def is_of(self, weight: torch.Tensor) -> bool:
        return weight is self.weight and (self.version is None or self.version == weight._version)


class Linear(torch.nn.Linear):
    """Its parameters and its state dict are `torch.nn.Linear`'s, and stay in high precision."""

    _recipe: Recipe
    _scaling: Scaling | None
    #: Within `cached_weights`.
    _cached: _Cache | None = None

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

    def __getstate__(self) -> dict[str, Any]:
        # A copy is outside `cached_weights`, so nothing would ever drop its casts.
        return {**super().__getstate__(), "_cached": None}  # type: ignore[no-untyped-call]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not is_dtensor(weight):
            return _compute(input, weight, self.bias, self._setting(weight, None))
        setting = self._setting(weight, parallel.split_of(weight, self._recipe))
        return parallel.on_shards(
            lambda x, w, b: _compute(x, w, b, setting), input, weight, self.bias, setting.split
        )

    def _setting(self, weight: torch.Tensor, split: Split | None) -> function.Setting:
        if self._scaling is not None and self._scaling.scales[0].device != weight.device:
            self._scaling = self._scaling.on(weight.device)  # FSDP2 moves parameters by hand
        cache, casts = self._cached, None
        if cache is not None and (torch.compiler.is_compiling() or cache.is_of(weight)):
            casts = cache.casts
        return function.Setting(self._recipe, self._scaling, split, casts, self._is_sharded)

    @property
    def _is_sharded(self) -> bool:
        """FSDP frees the whole weight after forward, and a copy would undo that saving."""
        return bool(getattr(self, "_is_fsdp_managed_module", False))

    def _keep(self, weight: torch.Tensor, casts: Casts) -> None:
        self._cached = _Cache(casts, weight, None if weight.is_inference() else weight._version)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={name_of(self._recipe)}"


def _compute(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, setting: function.Setting
) -> torch.Tensor:
    matrix, dtype = as_matrix(x, weight.shape[1], weight.device)
    # The weight's gradient reduces over the rows, and zeros add nothing to it.
    rows = matrix.shape[0]
    is_padded = setting.recipe.hadamard and weight.requires_grad and torch.is_grad_enabled()
    is_padded = is_padded and rows % HADAMARD_POINTS != 0
    if is_padded:
        matrix = F.pad(matrix, (0, 0, 0, -rows % HADAMARD_POINTS))
    y = function.linear(matrix, weight, bias, dtype, setting)
    if is_padded:
        y = y[:rows]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])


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
