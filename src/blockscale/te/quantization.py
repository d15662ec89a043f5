"""The contexts that say how modules compute, and how they hold their weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..nn import recipes as planned
from ..torch_private import disable_dynamo
from . import availability
from .dtypes import refuse
from .recipes import Recipe, as_planned

__all__ = [
    "FP8GlobalStateManager",
    "autocast",
    "fp8_autocast",
    "fp8_model_init",
    "quantized_model_init",
]


class Settings(NamedTuple):
    """Of the innermost `autocast`."""

    #: `None` unless it is enabled.
    planned: planned.Recipe | None = None
    calibrating: bool = False
    recipe: Recipe | None = None
    group: Any = None
    #: How many contexts are open.
    depth: int = 0


class InitSettings(NamedTuple):
    """Of the innermost `quantized_model_init`."""

    #: `None` unless it is enabled.
    planned: planned.Recipe | None = None
    keeps_initial_values: bool = False


class _State:
    """One for all threads, since backward recomputes on threads of its own."""

    def __init__(self) -> None:
        self.settings, self.init_settings, self.is_first_module = Settings(), InitSettings(), False


state = _State()


@contextlib.contextmanager
def under(settings: Settings) -> Iterator[None]:
    outer, state.settings = state.settings, settings
    try:
        yield
    finally:
        state.settings = outer


def _check_switch(enabled: object) -> None:
    """A recipe in the first place would count as true, and the default one would run."""
    if isinstance(enabled, Recipe):
        raise TypeError("the first argument is `enabled`; pass the recipe by its keyword")


class autocast(contextlib.ContextDecorator):
    """Within it, the modules of `te` run their GEMMs in a recipe's formats, and so does the
    backward pass of those calls. An inner context replaces all settings of an outer one.

    Args:
        calibrating: has no effect, as evaluation takes its scales from the values at hand.
        recipe: by default, `get_default_recipe()`. It is read on entry.
        amax_reduction_group: for `DelayedScaling`, the ranks that share their maxima; by default
            all. They must first run the same modules in the same order, and a module stays with
            the group that it first ran under.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: Any = None,
        _graph: bool = False,
    ) -> None:
        _check_switch(enabled)
        self._enabled, self._calibrating, self._recipe = enabled, calibrating, recipe
        self._group = amax_reduction_group
        self._outer: Settings | None = None

    @disable_dynamo
    def __enter__(self) -> autocast:
        if self._outer is not None:
            raise RuntimeError("an autocast object cannot be entered more than once at a time")
        recipe, outer, formats = self._recipe, state.settings, None
        if self._enabled:
            recipe = availability.get_default_recipe() if recipe is None else recipe
            formats = as_planned(recipe)
        state.settings = Settings(formats, self._calibrating, recipe, self._group, outer.depth + 1)
        state.is_first_module |= not outer.depth
        self._outer = outer
        return self

    @disable_dynamo
    def __exit__(self, *_: object) -> None:
        assert self._outer is not None
        state.settings, self._outer = self._outer, None

    def _recreate_cm(self) -> autocast:
        return autocast(self._enabled, self._calibrating, self._recipe, self._group)


def _warn_of_old_name(old: str, new: str) -> None:
    warnings.warn(f"{old} is deprecated; use {new}", DeprecationWarning, stacklevel=3)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> autocast:
    """The deprecated name of `autocast`."""
    _warn_of_old_name("fp8_autocast", "autocast")
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Modules that are built within it keep their GEMMs' weights only in the recipe's format.

    They have both directions, or only the rowwise one if gradients are off. With the last option, a
    weight's `get_high_precision_init_val()` gives a CPU copy of its values from before the cast,
    until `clear_high_precision_init_val()`.
    """
    _check_switch(enabled)
    formats = None
    if enabled:
        recipe = availability.get_default_recipe() if recipe is None else recipe
        formats = as_planned(recipe)
    outer = state.init_settings
    state.init_settings = InitSettings(formats, preserve_high_precision_init_val)
    try:
        with under(state.settings._replace(recipe=recipe) if enabled else state.settings):
            yield
    finally:
        state.init_settings = outer


def fp8_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> contextlib.AbstractContextManager[None]:
    """The deprecated name of `quantized_model_init`."""
    _warn_of_old_name("fp8_model_init", "quantized_model_init")
    return quantized_model_init(enabled, recipe, preserve_high_precision_init_val)


class FP8GlobalStateManager:
    """Tells which contexts are open."""

    is_fp8_available = staticmethod(availability.check_fp8_support)
    is_mxfp8_available = is_nvfp4_available = is_fp8_block_scaling_available = is_fp8_available

    @classmethod
    def is_fp8_enabled(cls) -> bool:
        """Whether the innermost `autocast` is enabled."""
        return state.settings.planned is not None

    @classmethod
    def is_fp8_calibration(cls) -> bool:
        """Whether it is calibrating."""
        return state.settings.calibrating

    @classmethod
    def get_fp8_recipe(cls) -> Recipe:
        """Its recipe, or the default one."""
        return state.settings.recipe or availability.get_default_recipe()

    @classmethod
    def get_fp8_group(cls) -> Any:
        """Its `amax_reduction_group`."""
        return state.settings.group

    @classmethod
    def is_first_fp8_module(cls) -> bool:
        """True once in each outermost `autocast`."""
        is_first, state.is_first_module = state.is_first_module, False
        return is_first

    @classmethod
    def with_fp8_parameters(cls) -> bool:
        """Whether the innermost `quantized_model_init` is enabled."""
        return state.init_settings.planned is not None

    @classmethod
    def with_high_precision_init_val(cls) -> bool:
        """Its `preserve_high_precision_init_val`."""
        return state.init_settings.keeps_initial_values

    @classmethod
    def reset(cls) -> None:
        """Forget all open contexts."""
        vars(state).update(vars(_State()))

    @classmethod
    def add_fp8_tensors_to_global_buffer(cls, fp8_meta: dict[str, Any]) -> None:
        """Not supported: it serves Megatron's own CUDA graphs, as the next two do."""
        raise refuse("add_fp8_tensors_to_global_buffer, for CUDA graphs of single layers")

    @classmethod
    def reduce_and_update_fp8_tensors(cls, forward: bool = True) -> None:
        """Not supported."""
        raise refuse("reduce_and_update_fp8_tensors; scales advance when backward ends")

    @classmethod
    def set_skip_fp8_weight_update_tensor(cls, skip: bool) -> None:
        """Not supported."""
        raise refuse("set_skip_fp8_weight_update_tensor, for CUDA graphs of single layers")
