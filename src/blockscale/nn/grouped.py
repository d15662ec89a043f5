"""`GroupedLinear`, and the same as a function of any experts' weights."""

import math

import torch

from ..checks import check_input, checked_grouping
from ..ops.gemm.product import check_like
from .delayed import Group, Scaling
from .layer import RecipeLayer
from .recipes import Recipe, name_of
from .stacks import result_dtype, weight_and_bias
from .step.description import Needs, Projection, casts_of, check_features
from .step.grouped import GroupedStep, run_grouped_step
from .step.recomputation import as_in_first_run


def grouped_linear(
    x: torch.Tensor,
    group_sizes: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: Recipe,
    scaling: Scaling | None = None,
    receiver: torch.Tensor | None = None,
) -> torch.Tensor:
    """What `GroupedLinear` computes. Experts held as `[G, K, N]` come as `weight.mT`, at no cost.

    `scaling` is the state of a delayed recipe, with an element for each group. Without it, each
    scale comes from the values at hand. A `receiver` of the weight's shape gets its gradient in
    its place, and in its own dtype.
    """
    _check(x, group_sizes, weight, bias)
    trains = torch.is_grad_enabled()
    receiver = weight if receiver is None else receiver
    wanted = [t is not None and t.requires_grad for t in (x, receiver, bias)]
    needs = Needs(*[trains and is_wanted for is_wanted in wanted])
    group = scales = None
    if scaling is not None:
        group = Group([scaling], recipe)
        scales = as_in_first_run(scaling.scales, scaling.scales, any(wanted))
    projection = projection_of(recipe, receiver, bias, scaling is not None)
    is_transposed = bool(weight.stride(1) == 1 and weight.stride(2) != 1)
    step = GroupedStep(projection, needs, x.dtype, result_dtype(x), is_transposed)
    if is_transposed:
        weight, receiver = weight.mT, receiver.mT
    return run_grouped_step(step, group, receiver, x, group_sizes, weight.detach(), bias, scales)


def projection_of(
    recipe: Recipe, weight: torch.Tensor, bias: torch.Tensor | None, is_delayed: bool
) -> Projection:
    """Of one expert."""
    return Projection(
        *casts_of(recipe),
        is_delayed,
        widths=(weight.shape[1],),
        depth=weight.shape[2],
        weight_dtype=weight.dtype,
        bias_dtype=None if bias is None else bias.dtype,
        split=None,
        is_cached=False,
    )


def check_experts(name: str, weight: torch.Tensor) -> None:
    check_input(weight, name)
    if weight.dim() != 3:
        raise ValueError(f"{name} must be [groups, out, in], got shape {tuple(weight.shape)}")


def _check(
    x: torch.Tensor, sizes: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> None:
    check_experts("the weight", weight)
    count, width, depth = weight.shape
    check_features(x, depth, weight.device)
    if x.dim() != 2:
        raise ValueError(f"the input must be [tokens, {depth}], got shape {tuple(x.shape)}")
    if checked_grouping(sizes, x.device, x.shape) is None or sizes.shape[0] != count:
        given = None if sizes is None else sizes.shape[0]
        raise ValueError(f"group_sizes must have {count} sizes, one for each expert, got {given}")
    if bias is not None:
        check_like("the bias", bias, (count, width), x.device)


class GroupedLinear(RecipeLayer):
    """`groups` layers like `Linear`, each for its own run of the input's rows.

    `weight` is `[groups, out_features, in_features]`, and any `bias` is `[groups, out_features]`.
    Each expert has scales of its own, as in a loop of `Linear`s. The host never reads the sizes.
    """

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        recipe: Recipe | str = "fp8_row",
    ) -> None:
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(groups, *shape, device=device, dtype=dtype))

        self.weight = parameter(out_features, in_features)
        self.register_parameter("bias", parameter(out_features) if bias else None)
        self.reset_parameters()
        self.recipe = recipe

    def forward(self, input: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """`input` is `[tokens, in_features]`, sorted by expert. `group_sizes` counts each expert's
        rows, as in `grouped_matmul`. Rows past the last group give zeros, and get no gradient."""
        weight, bias = weight_and_bias(self)
        # Evaluation updates no history, so there an outlier would be clipped for good.
        is_delayed = self._scaling is not None and self.training
        scaling = self._scaling_on(weight.device) if is_delayed else None
        return grouped_linear(input, group_sizes, weight, bias, self._recipe, scaling)

    def reset_parameters(self) -> None:
        """Each expert is drawn as `torch.nn.Linear` would draw it."""
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)
        self._forget_weight()

    def extra_repr(self) -> str:
        sizes = f"groups={self.groups}, in_features={self.in_features}"
        rest = f"bias={self.bias is not None}, recipe={name_of(self._recipe)}"
        return f"{sizes}, out_features={self.out_features}, {rest}"

    def _new_scaling(self, steps: int) -> Scaling:
        return Scaling(steps, self.weight.device, (self.groups,))
