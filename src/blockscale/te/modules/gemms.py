"""What a module keeps for one of its GEMMs, which to the step of `blockscale.nn` is a layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import torch_private
from ...distributed.maxima import Split
from ...nn.delayed import Scaling
from ...nn.peers import Peers
from ...nn.recipes import Recipe
from ...nn.stacks import Stack, result_dtype
from ...nn.step.casts import Casts
from ...nn.step.description import WEIGHT
from ...nn.step.recomputation import as_in_first_run, current_regions
from ..dtypes import refuse
from ..quantization import Settings
from ..views import QuantizedView
from . import main_grads, quantized_weights, shared_maxima
from .main_grads import Sink
from .quantized_weights import decoded
from .weights import as_one, stamp


class Gemm:
    """Its names with an underscore are those that `nn.stacks` reads of a layer."""

    _recipe: Recipe
    _scaling: Scaling | None = None
    _cached = None
    _peers = Peers()
    training = True
    #: The gradient's format and the margin, which the stored scales depend on.
    limits: tuple[str, int] | None = None
    #: Whether `_scaling` is as `_recipe` needs it. A restored one may not be.
    _is_fitted = False
    #: What `is_first_microbatch` keeps, after all that it was made from.
    _kept: tuple[object, Any] | None = None
    #: Whether no gradient has reached `main_grad` since the first micro-batch began.
    _is_first_gradient = False
    _pool: shared_maxima.Pool | None = None
    _recorder: Any = None

    def __init__(self, experts: tuple[int, ...] = ()) -> None:
        self.experts = experts

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("experts", "_scaling", "limits")}

    def follow(self, settings: Settings, training: bool, device: torch.device) -> None:
        """Before each call under an enabled `autocast`."""
        recipe, self.training = settings.planned, training
        assert recipe is not None
        if not (self._is_fitted and recipe is self._recipe):
            self._recipe, self._kept, self._is_fitted = recipe, None, True
            self._fit_scaling(device)
        if recipe.history and training:
            self._share_maxima(settings, self._scaling_on(device))

    def _fit_scaling(self, device: torch.device) -> None:
        recipe, old = self._recipe, self._scaling
        assert recipe.gradient is not None  # no recipe of Transformer Engine leaves an operand out
        limits, steps = (recipe.gradient.name, recipe.margin), recipe.history
        if old is None or limits != self.limits or not steps:
            self._scaling = Scaling(steps, device, self.experts) if steps else None
        elif old.histories.shape[-1] != steps:
            self._scaling = new = Scaling(steps, old.scales.device, self.experts)
            new.scales.copy_(old.scales)
            # The first slot is for the next step, and the newest maxima come last.
            if kept := min(steps, old.histories.shape[-1]) - 1:
                new.histories[..., -kept:] = old.histories[..., -kept:]
        self.limits = limits

    def _share_maxima(self, settings: Settings, scaling: Scaling) -> None:
        if not getattr(settings.recipe, "reduce_amax", False):
            scaling.recorder = None
            return
        if self._pool is None and (pool := shared_maxima.pool_of(settings.group)):
            self._pool, self._recorder = pool, pool.join(self, scaling.scales.numel())
        scaling.recorder = self._recorder
        if self._pool is not None and torch_private.current_graph_task() >= 0:
            self._pool.await_backward(scaling.scales.device)

    def _scaling_on(self, device: torch.device) -> Scaling:
        assert self._scaling is not None
        self._scaling = self._scaling.on(device)
        return self._scaling

    def forget_casts(self) -> None:
        self._kept = None

    def forget_weights(self) -> None:
        """Casts and maxima of the old values say nothing of the new ones."""
        self._kept = None
        if self._scaling is not None:
            self._scaling.clear()

    def restore(self, scaling: Scaling, limits: tuple[str, int]) -> None:
        old = self._scaling
        if old and old.histories.shape == scaling.histories.shape and not old.scales.is_meta:
            old.scales.copy_(scaling.scales)  # in place, so that a captured graph follows
            old.histories.copy_(scaling.histories)
        else:
            self._scaling = scaling
        self.limits, self._is_fitted = limits, False

    def kept(
        self, make: Callable[[], Any], weights: Sequence[Tensor], is_first: bool | None, *facts: Any
    ) -> Any:
        """What `make` gave for the first micro-batch, unless the weights have changed since."""
        if is_first is None:
            self._kept = None
            return make()
        key = stamp(weights), facts
        if is_first or self._kept is None or self._kept[0] != key:
            self._kept = None  # its memory can serve the new one
            self._kept = key, make()
        return self._kept[1]

    def sink(self, weights: Sequence[Tensor], is_first: bool | None) -> Sink | None:
        """For `fuse_wgrad_accumulation`, if any of the weights will get a gradient."""
        trains = torch.is_grad_enabled()
        # A checkpoint's first run counts, and not its second, which other gradients may precede.
        if is_first and torch_private.current_graph_task() < 0 and (trains or current_regions()):
            self._is_first_gradient = True
        if not (trains and any(weight.requires_grad for weight in weights)):
            return None
        return functools.partial(self._accumulate, is_first is not None)

    def _accumulate(
        self, may_overwrite: bool, weights: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> list[Tensor | None]:
        # Of a module's several calls, the first one's backward comes last, and must add.
        overwrites, self._is_first_gradient = may_overwrite and self._is_first_gradient, False
        return [
            main_grads.accumulate(weight, gradient, overwrites) if weight.requires_grad else None
            for weight, gradient in zip(weights, gradients, strict=True)
        ]

    def stack(
        self,
        weights: list[Tensor],
        biases: Sequence[Tensor],
        split: Split | None,
        is_first: bool | None,
        sink: Sink | None,
    ) -> Stack:
        """`is_first` is `None` where no cast may be kept."""
        first = weights[0]
        is_quantized = isinstance(first, QuantizedView)
        stack = Stack((self,), weights, biases, split)
        if is_first is None and sink is None and not is_quantized:
            self._kept = None
            return stack
        # A reentrant checkpoint's first run has no gradients, and its second reuses the casts.
        trains = torch.is_grad_enabled() or (self.training and is_first is not None)
        is_delayed = self._scaling is not None and self.training
        if isinstance(first, QuantizedView):
            if len(weights) > 1:
                raise refuse("parameters_split with quantized weights")
            format, trains = self._recipe.weight, torch.is_grad_enabled()
            assert format is not None
            casts = quantized_weights.casts_of(first, format, trains, is_delayed)
        else:
            cast = functools.partial(self._cast_weights, stack, trains, is_delayed)
            casts = self.kept(cast, weights, is_first, trains, is_delayed)
        if is_quantized or sink is not None:
            weights = main_grads.stand_ins(weights, sink)
        return Stack((self,), weights, biases, split, casts)

    def _cast_weights(self, stack: Stack, transposed: bool, is_delayed: bool) -> Casts:
        stored = None
        if is_delayed:
            scales = self._scaling_on(stack.weights[0].device).scales
            stored = as_in_first_run(scales, scales, requires_grad=True)[WEIGHT]
        return stack.cast_weights(stored, transposed)


def values_of(weights: Sequence[Tensor]) -> Tensor:
    """As one matrix, without a gradient."""
    with torch.no_grad():
        return as_one([*map(decoded, weights)]).detach()


def plain_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    standing: Sequence[Tensor] | None,
) -> Tensor:
    """The GEMM outside `autocast`. Any stand-ins get the weights' gradients."""
    bias = None if not biases else biases[0] if len(biases) == 1 else torch.cat(list(biases))
    if standing is None:
        return F.linear(x, as_one([*map(decoded, weights)]), bias)
    dtype = result_dtype(x)
    bias = None if bias is None else bias.to(dtype)
    return main_grads.plain_product(x.to(dtype), values_of(weights).to(dtype), bias, standing)
