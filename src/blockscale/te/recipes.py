"""Transformer Engine's recipes, and the recipe of `blockscale.nn` that each one means."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ..nn import recipes as planned
from .dtypes import four_over_six_rule, nvfp4_name, refuse, with_e5m2

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "Recipe",
    "get_align_size_for_quantization",
]

_Class = TypeVar("_Class", bound=type)
_SCOPES = "none", "weights", "activations", "all"


class Largest(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """The elements of forward and of backward. `HYBRID` is E4M3, with E5M2 for gradients."""

    E2M1 = Largest(6, 6)
    E4M3 = Largest(448, 448)
    E5M2 = Largest(57344, 57344)
    HYBRID = Largest(448, 57344)


@dataclass(frozen=True)
class MMParams:
    """Of one GEMM. It has no effect: each product has one way of accumulation."""

    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    """Of one operand's cast. `amax_epsilon` must be 0."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


def _variable(name: str, default: str | None) -> Any:
    """A field whose default is Transformer Engine's environment variable."""
    return dataclasses.field(default_factory=lambda: os.environ.get(f"NVTE_{name}", default))


def _switch(name: str) -> Any:
    return dataclasses.field(default_factory=lambda: os.environ.get(f"NVTE_{name}") == "1")


def _dropping_unknown_keywords(cls: _Class) -> _Class:
    """For a dataclass, since clients pass the keywords of other releases."""
    made: Any = cls
    strict, known = made.__init__, {field.name for field in dataclasses.fields(made)}

    @functools.wraps(strict)
    def lenient(self: Any, *arguments: Any, **options: Any) -> None:
        strict(self, *arguments, **{name: options[name] for name in options.keys() & known})

    made.__init__ = lenient
    return cls


#: Equal recipes give one object, by whose identity a step finds its plan.
_planned = functools.cache(planned.Recipe)


class Recipe:
    """The base of the recipes. Its class methods tell which kind one is."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None

    def __post_init__(self) -> None:
        self._check_choice("fp8_format", Format.E4M3, Format.HYBRID)
        self._check_choice("backward_override", None, "high_precision", "dequantized")

    def _check_choice(self, name: str, *choices: object) -> None:
        if (value := getattr(self, name)) not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(str, choices))}, got {value!r}")

    def _as_planned(self) -> planned.Recipe:
        """Raises for what blockscale lacks."""
        raise refuse(type(self).__name__)

    def _gradient_format(self, name: str) -> str:
        self._check_choice("fp8_format", Format.E4M3, Format.HYBRID)
        return with_e5m2(name) if self.fp8_format is Format.HYBRID else name

    def _casts(self, prefix: str) -> list[QParams]:
        """Of the input, the weight and the gradient."""
        names = "fwd_inp", "fwd_weight", "bwd_grad"
        casts: list[QParams] = [getattr(self, f"{prefix}_quant_{name}") for name in names]
        if any(cast.amax_epsilon for cast in casts):
            raise refuse("amax_epsilon in a recipe")
        return casts

    @classmethod
    def delayed(cls) -> bool:
        """Whether it is a `DelayedScaling`."""
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        """Whether it is a `Float8CurrentScaling`."""
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        """Whether it is one of those two."""
        return cls.delayed() or cls.float8_current_scaling()

    @classmethod
    def mxfp8(cls) -> bool:
        """Whether it is an `MXFP8BlockScaling`."""
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def float8_block_scaling(cls) -> bool:
        """Whether it is a `Float8BlockScaling`."""
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        """Whether it is an `NVFP4BlockScaling`."""
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        """Whether it is a `CustomRecipe`."""
        return issubclass(cls, CustomRecipe)


@_dropping_unknown_keywords
@dataclass
class DelayedScaling(Recipe):
    """FP8 with a scale for each tensor, from the maxima of earlier steps.

    The scales advance when backward ends. The first step, evaluation and a forward without
    gradients take theirs from the values at hand.

    Args:
        margin: the scales leave room for values `2**margin` times as large.
        amax_compute_algo: "max" or "most_recent", of the last `amax_history_len` steps.
        scaling_factor_compute_algo: must be `None`.
        reduce_amax: takes the maxima over the ranks of `autocast`'s `amax_reduction_group`.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _variable("BACKWARD_OVERRIDE", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("backward_override", None)
        if not callable(self.amax_compute_algo):
            self._check_choice("amax_compute_algo", "max", "most_recent")

    def _as_planned(self) -> planned.Recipe:
        for name in ("amax_compute_algo", "scaling_factor_compute_algo"):
            if callable(getattr(self, name)):
                raise refuse(f"a function as {name}")
        if (steps := self.amax_history_len) < 1:
            raise ValueError(f"amax_history_len must be at least 1, got {steps!r}")
        options = {"history": steps, "margin": self.margin, "algorithm": self.amax_compute_algo}
        return _planned("fp8", "fp8", self._gradient_format("fp8"), **options)


@_dropping_unknown_keywords
@dataclass
class Float8CurrentScaling(Recipe):
    """FP8 with a scale for each tensor, from its own maximum."""

    use_power_2_scales: bool = _switch("FP8_CURRENT_SCALING_POWER_2_SCALES")
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams(use_split_accumulator=False)
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _variable("BACKWARD_OVERRIDE", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        cast = QParams(power_2_scale=self.use_power_2_scales)
        self.fp8_quant_fwd_inp = self.fp8_quant_fwd_weight = self.fp8_quant_bwd_grad = cast

    def _as_planned(self) -> planned.Recipe:
        names = "fp8", "fp8", self._gradient_format("fp8")
        return _planned(*map(_with_rule, names, self._casts("fp8")))


def _with_rule(name: str, cast: QParams) -> str:
    return f"{name}:{'pow2' if cast.power_2_scale else 'exact'}"


@_dropping_unknown_keywords
@dataclass
class MXFP8BlockScaling(Recipe):
    """MXFP8. `enable_2d_quantization` gives weights blocks of 32x32, and `margin` has no effect."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _variable("BACKWARD_OVERRIDE", None)
    enable_2d_quantization: bool = False

    def _as_planned(self) -> planned.Recipe:
        weight = "mxfp8_32x32" if self.enable_2d_quantization else "mxfp8"
        return _planned("mxfp8", weight, self._gradient_format("mxfp8"))


@_dropping_unknown_keywords
@dataclass
class Float8BlockScaling(Recipe):
    """FP8 in blocks of 1x128 or, for the one operand whose `dim` is 2, of 128x128.

    Scales are powers of two unless `use_f32_scales`.
    """

    use_f32_scales: bool = _switch("FP8_BLOCK_SCALING_FP32_SCALES")
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = MMParams()
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _variable("BACKWARD_OVERRIDE", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._block_rows()
        cast = QParams(power_2_scale=not self.use_f32_scales)
        self.fp8_quant_fwd_inp = self.fp8_quant_fwd_weight = self.fp8_quant_bwd_grad = cast

    def _block_rows(self) -> list[int]:
        names = [f"{operand}_block_scaling_dim" for operand in ("x", "w", "grad")]
        for name in names:
            self._check_choice(name, 1, 2)
        rows = [1 if getattr(self, name) == 1 else 128 for name in names]
        if rows.count(128) > 1:
            raise ValueError(f"only one of {', '.join(names)} may be 2")
        return rows

    def _as_planned(self) -> planned.Recipe:
        x, weight, gradient = (f"fp8_{rows}x128" for rows in self._block_rows())
        names = x, weight, self._gradient_format(gradient)
        return _planned(*map(_with_rule, names, self._casts("fp8")))


@_dropping_unknown_keywords
@dataclass
class NVFP4BlockScaling(Recipe):
    """NVFP4, with the Hadamard transform, stochastic gradients and weights in blocks of 16x16.

    Args:
        row_scaled_activation: gives each row of the input a maximum of its own.
        nvfp4_4over6: where four over six applies: to "none", "weights", "activations" or "all".
            For activations it needs `disable_rht`.
        nvfp4_4over6_e4m3_use_256: where its largest block has the scale 256, and not 448.
    """

    disable_rht: bool = _switch("NVFP4_DISABLE_RHT")
    disable_stochastic_rounding: bool = _switch("NVFP4_DISABLE_STOCHASTIC_ROUNDING")
    disable_2d_quantization: bool = _switch("NVFP4_DISABLE_2D_QUANTIZATION")
    row_scaled_activation: bool = _switch("NVFP4_ROW_SCALED_ACTIVATION")
    nvfp4_4over6: str = _variable("NVFP4_4OVER6", "none")
    nvfp4_4over6_e4m3_use_256: str = _variable("NVFP4_4OVER6_E4M3_USE_256", "all")
    nvfp4_4over6_err_mode: str = _variable("NVFP4_4OVER6_ERR_MODE", "MAE")
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _variable("BACKWARD_OVERRIDE", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("fp4_format", Format.E2M1)
        self._check_choice("fp8_format", Format.E4M3)
        self._check_choice("nvfp4_4over6", *_SCOPES)
        self._check_choice("nvfp4_4over6_e4m3_use_256", *_SCOPES)
        self.nvfp4_4over6_err_mode = str(self.nvfp4_4over6_err_mode).upper()
        self._check_choice("nvfp4_4over6_err_mode", "MAE", "MSE")
        self.fp4_quant_fwd_inp = QParams(random_hadamard_transform=not self.disable_rht)
        self.fp4_quant_fwd_weight = QParams(fp4_2d_quantization=not self.disable_2d_quantization)
        self.fp4_quant_bwd_grad = dataclasses.replace(
            self.fp4_quant_fwd_inp, stochastic_rounding=not self.disable_stochastic_rounding
        )

    def _format_name(self, cast: QParams, scope: str) -> str:
        is_row_scaled = self.row_scaled_activation and scope == "activations"
        name = nvfp4_name(cast.fp4_2d_quantization, is_row_scaled)
        if scope == "gradients" or self.nvfp4_4over6 not in (scope, "all"):
            return name
        if cast.random_hadamard_transform:
            raise ValueError(f"nvfp4_4over6={self.nvfp4_4over6!r} needs disable_rht=True")
        e4m3_max = 256 if self.nvfp4_4over6_e4m3_use_256 in (scope, "all") else 448
        return f"{name}:{four_over_six_rule(e4m3_max, self.nvfp4_4over6_err_mode)}"

    def _as_planned(self) -> planned.Recipe:
        casts = x, weight, gradient = self._casts("fp4")
        hadamard = x.random_hadamard_transform
        if weight.random_hadamard_transform or gradient.random_hadamard_transform != hadamard:
            raise refuse("random_hadamard_transform, except for the input and gradient together")
        if x.stochastic_rounding or weight.stochastic_rounding:
            raise refuse("stochastic_rounding of the input or the weight")
        names = map(self._format_name, casts, ("activations", "weights", "gradients"))
        return _planned(*names, hadamard=hadamard, stochastic=gradient.stochastic_rounding)


@_dropping_unknown_keywords
@dataclass
class CustomRecipe(Recipe):
    """Quantizers from a function. It can be built, and `autocast` refuses it."""

    qfactory: Callable[..., Any]
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _variable("BACKWARD_OVERRIDE", None)
    quantization_alignment: int = 128


def as_planned(recipe: Recipe) -> planned.Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe must be one of te's, such as DelayedScaling(), got {type(recipe).__name__}"
        )
    if recipe.backward_override is not None:
        raise refuse(f"backward_override={recipe.backward_override!r}")
    return recipe._as_planned()


def get_align_size_for_quantization(recipe: Recipe) -> int:
    """The multiple of rows that Transformer Engine's GEMMs need. Those here take any number."""
    if isinstance(recipe, CustomRecipe):
        return recipe.quantization_alignment
    return 32 if recipe.mxfp8() else 128 if recipe.nvfp4() else 16
