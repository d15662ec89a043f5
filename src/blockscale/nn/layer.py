"""What makes a layer with a weight and a bias run its three GEMMs in a recipe's formats."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..checks import check_device, check_input, is_dtensor
from ..distributed.maxima import Split
from ..formats import HADAMARD_POINTS
from ..layouts import matrix_shape
from ..torch_private import FSDP_MARK
from .delayed import Scaling
from .recipes import Recipe, get_recipe
from .step import tensor_parallel
from .step.linear import Setting, linear
from .step.recomputation import as_in_first_run
from .step.weight_cache import WeightCache


class RecipeLayer(torch.nn.Module):
    """The base of `Linear` and of a converted `Conv1D`. It adds nothing to their state dicts."""

    weight: torch.Tensor
    bias: torch.nn.Parameter
    _recipe: Recipe
    _scaling: Scaling | None = None
    #: Within `cached_weights`.
    _cached: WeightCache | None = None

    @property
    def recipe(self) -> Recipe:
        """How the operands are cast. Assigning a `Recipe` or a name restarts delayed scaling."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._recipe, self._cached = get_recipe(recipe), None
        steps = self._recipe.history
        self._scaling = Scaling(steps, self.weight.device) if steps else None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        parameter = self.weight
        weight = self._out_by_in(parameter)
        if not is_dtensor(weight):
            return _compute(input, weight, self.bias, self._setting(parameter, None, input))
        setting = self._setting(parameter, tensor_parallel.split_of(weight, self._recipe), input)
        return tensor_parallel.on_shards(
            lambda x, w, b: _compute(x, w, b, setting), input, weight, self.bias, setting.split
        )

    def _out_by_in(self, weight: torch.Tensor) -> torch.Tensor:
        return weight

    def _setting(
        self, weight: torch.Tensor, split: Split | None, *upstream: torch.Tensor | None
    ) -> Setting:
        """For a call whose input is computed from the tensors `upstream`."""
        scaling = scales = casts = None
        # Evaluation updates no history, so there an outlier would be clipped for good.
        if self._scaling is not None and self.training:
            scaling = self._scaling_on(weight.device)
            leaves = weight, self.bias, *upstream
            requires_grad = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
            scales = as_in_first_run(scaling.scales, requires_grad)
        if self._cached is not None:
            casts = self._cached.casts_of(weight, is_delayed=scaling is not None)
        return Setting(self._recipe, scaling, scales, split, casts, self._is_sharded)

    def _scaling_on(self, device: torch.device) -> Scaling:
        """FSDP2 and accelerate move parameters without `_apply`."""
        assert self._scaling is not None
        if self._scaling.scales.device != device:
            self._scaling = self._scaling.on(device)
        return self._scaling

    @property
    def _is_sharded(self) -> bool:
        """FSDP frees the whole weight after forward, and a copy would undo that saving."""
        return bool(getattr(self, FSDP_MARK, False))

    def _forget_weight(self) -> None:
        """Casts and maxima of the old values say nothing of the new ones."""
        self._cached = None
        if self._scaling is not None:
            self._scaling.clear()

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._forget_weight()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._cached = None
        if self._scaling is not None:
            self._scaling_on(self.weight.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A copy is outside `cached_weights`, so nothing would ever drop its casts.
        return {**super().__getstate__(), "_cached": None}  # type: ignore[no-untyped-call]


def _compute(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, setting: Setting
) -> torch.Tensor:
    matrix, dtype = as_matrix(x, weight.shape[1], weight.device)
    # The weight's gradient reduces over the rows, and zeros add nothing to it.
    rows = matrix.shape[0]
    is_padded = setting.recipe.hadamard and weight.requires_grad and torch.is_grad_enabled()
    is_padded = is_padded and rows % HADAMARD_POINTS != 0
    if is_padded:
        matrix = F.pad(matrix, (0, 0, 0, -rows % HADAMARD_POINTS))
    y = linear(matrix, weight, bias, dtype, setting)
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
