"""Makes a module of experts one that multiplies in a recipe, and the original again.

It stays the same object, with the same parameters, gate and hooks. Pickles name this module.
"""

from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.nn import Module

from ...checks import check_device, check_input, is_dtensor
from ...formats import FLOAT_DTYPES
from ...layouts import group_edges
from ...ops.blocks.choices import Routing, route
from ...ops.casts.groups import group_of_rows
from ...ops.planning.plans import PLAIN_TYPES
from ..delayed import Scaling
from ..grouped import check_experts, grouped_linear, projection_of
from ..recipes import Recipe, get_recipe, name_of
from ..stacks import result_dtype
from ..step.choices import gather, weighted_sum
from ..step.description import check_features
from ..step.experts import ExpertNeeds, ExpertsStep, ExpertTensors, run_experts_step
from . import gates
from .classes import add_base, empty_with_base, is_restored, remove_base
from .experts_interface import Experts, check_routing, has_the_interface, projections
from .fusion import Finding, Unrecognised
from .parallel_forwards import has_unknown_forward, rebinding

WHAT = "gate and weighted sum of experts"
_UNFUSED = "convert has not fused it"
_STATE = "_recipe", "_scalings", "_gate"


class RecipeExperts(Experts):
    """It reads its parameters on each call, so they may be sharded, offloaded or parametrized."""

    _own_class: Any
    _recipe: Recipe
    #: Under delayed scaling, by the name of the projection.
    _scalings: dict[str, Scaling]
    #: The confirmed gate, or why there is none.
    _gate: gates.Gate | str = _UNFUSED

    @property
    def recipe(self) -> Recipe:
        """How the operands are cast. Assigning a `Recipe` or a name restarts delayed scaling."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._recipe, self._scalings = get_recipe(recipe), {}
        self.scalings()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, names = hidden_states, projections(self)
        up, down = [getattr(self, name) for name in names]
        self._check(x, up, down)
        check_routing(x, top_k_index, top_k_weights)
        routing, weights = route(top_k_index, up.shape[0]), top_k_weights.float()
        if self._fusion_obstacle() is None:
            return self._run_fused(ExpertTensors(x, weights, up, down), routing)

        y = self._project(names[0], up, gather(x, routing), routing)
        y = self._project(names[1], down, self._gate_or_activate(y), routing)
        rows = routing.tokens.shape[0]
        if self._has_norm:
            experts = group_of_rows(group_edges(routing.sizes, rows), rows)
            y = self._apply_post_expert_norm(y, experts.clamp(max=up.shape[0] - 1))
            check_input(y, "the result of the experts' norm")
            if y.dim() != 2 or y.shape[0] != rows or y.device != x.device:
                raise ValueError(f"the experts' norm must give {rows} rows on {x.device}")
        return weighted_sum(y, routing, weights, x.dtype)

    def _check(self, x: Tensor, up: Tensor, down: Tensor) -> None:
        for name, weight in zip(projections(self), (up, down), strict=True):
            check_experts(name, weight)
            check_device(name, weight, up.device)
        check_features(x, self._out_by_in(up).shape[2], up.device)
        if x.dim() != 2:
            raise ValueError(f"hidden_states must be [tokens, features], got {tuple(x.shape)}")

    def _out_by_in(self, weight: Tensor) -> Tensor:
        return weight.mT if self.is_transposed else weight

    def _project(self, name: str, weight: Tensor, x: Tensor, routing: Routing) -> Tensor:
        # Evaluation updates no history, so there an outlier would be clipped for good.
        scaling = self._scaling_of(name, weight) if self._recipe.history and self.training else None
        weight, bias = self._out_by_in(weight), self._bias_of(name)
        return grouped_linear(x, routing.sizes, weight, bias, self._recipe, scaling)

    def _run_fused(self, tensors: ExpertTensors, routing: Routing) -> Tensor:
        gate_up, down = self._out_by_in(tensors.gate_up), self._out_by_in(tensors.down)
        if gate_up.shape[:2] != (down.shape[0], 2 * down.shape[2]):
            raise ValueError(
                f"gate_up_proj of shape {tuple(tensors.gate_up.shape)} does not fit down_proj of "
                f"shape {tuple(tensors.down.shape)}"
            )
        assert not isinstance(self._gate, str)
        trains = torch.is_grad_enabled()
        step = ExpertsStep(
            projection_of(self._recipe, gate_up, None, is_delayed=False),
            self._gate.activation,
            ExpertNeeds(*[trains and tensor.requires_grad for tensor in tensors]),
            result_dtype(tensors.x),
            bool(self.is_transposed),
        )
        return run_experts_step(step, tensors, routing)

    def _fusion_obstacle(self) -> str | None:
        if self._recipe.history:
            return "its scales are delayed"
        if not self.has_gate:
            return "it has no gate"
        if self.has_bias or self._has_norm:
            return "it has biases" if self.has_bias else "it has a norm"
        return self._gate if isinstance(self._gate, str) else self._gate.obstacle(self)

    def finding(self) -> Finding:
        return Finding(WHAT, self._fusion_obstacle())

    def fuse(self) -> None:
        try:
            width = self._out_by_in(getattr(self, projections(self)[0])).shape[1]
            self._gate = gates.recognise(self, width)
        except Unrecognised as refusal:
            self._gate = str(refusal)

    def unfuse(self) -> None:
        vars(self).pop("_gate", None)

    def scalings(self) -> dict[str, Scaling]:
        """The state of delayed scaling, by the name of the projection."""
        names = projections(self) if self._recipe.history else ()
        return {name: self._scaling_of(name, getattr(self, name)) for name in names}

    def _scaling_of(self, name: str, weight: Tensor) -> Scaling:
        """FSDP2 and accelerate move weights without `_apply`, and expert parallelism cuts them."""
        count = weight.shape[0]
        if is_dtensor(weight):  # a call will see only this rank's experts, or all under FSDP2
            count = getattr(self, "num_experts", count)
        scaling = self._scalings.get(name)
        if scaling is None or scaling.scales.shape[1] != count:
            self._scalings[name] = Scaling(self._recipe.history, weight.device, (count,))
        elif scaling.scales.device != weight.device and not weight.is_meta:
            self._scalings[name] = scaling.on(weight.device)
        return self._scalings[name]

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"recipe={name_of(self._recipe)}")))

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        for scaling in self._scalings.values():
            scaling.clear()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.scalings()
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = dict(self.__getstate__())  # type: ignore[no-untyped-call]
        if "_gate" in state:
            state["_gate"] = "this copy needs convert again"
        return empty_with_base, (RecipeExperts, self._own_class), state

    def __setstate__(self, state: Any) -> None:
        """The gate is confirmed anew, since its class may have other code where it is loaded."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_gate" in state and is_restored(self):
            self.fuse()


def is_experts(module: Module) -> bool:
    """Whether it has transformers' interface and its 3-D weights, converted or not."""
    is_converted = (
        isinstance(module, RecipeExperts) and type(module).forward is RecipeExperts.forward
    )
    if not (is_converted or has_the_interface(module)):
        return False
    weights = (getattr(module, name, None) for name in projections(module))
    return all(isinstance(weight, Tensor) and weight.dim() == 3 for weight in weights)


def why_left(module: Module) -> str | None:
    """Why a module of experts cannot take a recipe."""
    for weight in (getattr(module, name) for name in projections(module)):
        if weight.dtype not in FLOAT_DTYPES:
            return f"its weight is {weight.dtype}"
        if type(weight) not in PLAIN_TYPES and not is_dtensor(weight):
            return f"its weight is a {type(weight).__name__}"
    if not isinstance(module, RecipeExperts):
        added = {*dir(RecipeExperts), *_STATE} - {*dir(Module)}
        if taken := added.intersection(dir(module)):
            return f"convert would hide its {min(taken)}"
    return "it has a forward of its own" if has_unknown_forward(module) else None


def give_recipe(module: Any, recipe: Recipe) -> None:
    if not isinstance(module, RecipeExperts):
        with rebinding(module):
            add_base(module, RecipeExperts)
    module.recipe = recipe


def drop_recipe(module: Module) -> None:
    if isinstance(module, RecipeExperts):
        for name in _STATE:
            vars(module).pop(name, None)
        with rebinding(module):
            remove_base(module, RecipeExperts)
