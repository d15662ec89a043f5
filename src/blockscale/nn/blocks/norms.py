"""RMS norms: one kernel each, or none where the next layer's cast takes them in."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...formats import FLOAT_DTYPES
from ...ops.planning.plans import PLAIN_TYPES, is_eager
from ...torch_private import is_in_dual_level, parameters_of
from ..projections import Norm
from ..step.norm import rms_norm
from .fusion import Finding, Fusion, Unrecognised, direct_fusion, is_autocast, only_argument
from .probes import agree, probing, remembered, stand_in
from .settings import Settings, code_of_forward, input_name, names_in_forward, settings_of

WHAT = "RMS norm"
_ROOTS = frozenset({"rms_norm", "rsqrt", "sqrt"})
_OPERATIONS = _ROOTS | {"mean", "sum", "square", "reciprocal"}


class Deferred:
    """The result of a norm, not yet computed. It answers what code asks of a tensor's form."""

    __slots__ = "dtype", "norm", "x"
    #: The attributes and methods that it shares with a tensor.
    FORM = frozenset({"shape", "dtype", "device", "ndim", "size", "dim"})

    def __init__(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> None:
        self.x, self.norm, self.dtype = x, norm, dtype

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    def __getattr__(self, name: str) -> Any:
        if name not in self.FORM:
            raise AttributeError(f"a deferred norm has no {name}")
        return getattr(self.x, name)

    def fits_cast(self) -> bool:
        """Whether a layer's result has the same dtype from `x` as from the norm's result."""
        return self.dtype == self.x.dtype or is_autocast(self.x)

    def compute(self) -> Tensor:
        y = rms_norm(self.x, self.norm.weight, self.norm.eps)
        return y if y.dtype == self.dtype else y.to(self.dtype)


def computed(x: Any) -> Any:
    return x.compute() if type(x) is Deferred else x


class FusedNorm(Fusion):
    """`x * rsqrt(mean(x * x) + eps) * (weight + offset)`, over the last dimension."""

    def __init__(
        self, settings: Settings, weight: str | None, width: int | None, eps: float, offset: int
    ) -> None:
        self.kind, self.forward, self.settings = settings.kind, settings.forward, settings
        self.input = input_name(settings.forward)
        self.weight, self.width, self.eps, self.offset = weight, width, eps, offset
        #: Of the result, by the dtypes of x and the weight, the device and autocast.
        self.dtypes: dict[tuple[Any, ...], torch.dtype] = {}

    def run(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = only_argument(args, kwargs, self.input)
        if (operands := self._operands(module, x)) is None:
            return self.forward(module, *args, **kwargs)
        weight, dtype = operands
        y = rms_norm(x, weight, self.eps)
        return y if y.dtype == dtype else y.to(dtype)

    def defer(self, module: Module, x: Any) -> Deferred | None:
        if (operands := self._operands(module, x)) is None:
            return None
        weight, dtype = operands
        return Deferred(x, Norm(weight, self.eps), dtype)

    def _operands(self, module: Module, x: Any) -> tuple[Tensor | None, torch.dtype] | None:
        """The weight with its offset, and the result's dtype. `None` if the module's own code must
        run, which a compiler fuses with its neighbours."""
        if not is_eager(x) or is_in_dual_level() or not self.settings.hold_for(module):
            return None
        if x.dtype not in FLOAT_DTYPES:
            return None
        if not (x.is_cuda or x.is_cpu) or not x.ndim or self.width not in (None, x.shape[-1]):
            return None
        weight = None
        if self.weight is not None:
            weight = self._weight_of(module)
            if weight is None or weight.device != x.device:
                return None
        key = x.dtype, weight is None or weight.dtype, x.is_cuda, is_autocast(x)
        if key not in self.dtypes:
            # Models differ in where they round, and autocast's rules differ between devices.
            with torch.no_grad():
                self.dtypes[key] = self.forward(module, x.new_ones(1, x.shape[-1])).dtype
        if self.offset and weight is not None:
            weight = weight.float() + self.offset
        return weight, self.dtypes[key]

    def _weight_of(self, module: Module) -> Tensor | None:
        """A replica of `DataParallel` holds it as a plain attribute."""
        assert self.weight is not None
        weight: Any = parameters_of(module).get(self.weight)
        if weight is None:
            weight = module.__dict__.get(self.weight)
        is_fit = type(weight) in PLAIN_TYPES and weight.dtype in FLOAT_DTYPES
        return weight if is_fit and weight.shape == (self.width,) else None

    def obstacle(self, module: Module) -> str | None:
        if not self.settings.hold_for(module):
            return "an attribute or a global has changed since convert"
        if self.weight is not None:
            weight = parameters_of(module).get(self.weight)
            if weight is None or weight.dtype not in FLOAT_DTYPES:
                return "its weight is no parameter of 16 or 32 bits"
        return None

    def findings(self, module: Module) -> Iterator[Finding]:
        yield Finding(WHAT, self.obstacle(module))


def defer(norm: Module | None, x: Any) -> Deferred | None:
    """In place of `norm(x)`, if nothing would miss that call."""
    if torch.compiler.is_compiling():
        return None
    fusion = direct_fusion(norm)
    return fusion.defer(norm, x) if norm is not None and type(fusion) is FusedNorm else None


def can_defer(norm: Module | None) -> bool:
    fusion = direct_fusion(norm)
    return norm is not None and type(fusion) is FusedNorm and fusion.obstacle(norm) is None


def looks_like_norm(module: Module, kind: type[Module]) -> bool:
    """Keeps trial runs from modules that have nothing of a norm."""
    if next(module.children(), None) is not None:
        return False
    return "rms" in kind.__name__.lower() or bool(_ROOTS & names_in_forward(kind))


def recognise(module: Module, kind: type[Module]) -> FusedNorm:
    parameters = dict(module.named_parameters())
    if len(parameters) > 1 or next(module.buffers(), None) is not None:
        raise Unrecognised("it has tensors besides a weight")
    name, shape = None, getattr(module, "normalized_shape", None)
    for name, weight in parameters.items():
        if torch.nn.parameter.is_lazy(weight) or weight.dim() != 1 or not len(weight):
            raise Unrecognised(f"its {name} is no vector")
        shape = weight.shape
    width = shape[-1] if isinstance(shape, tuple) and shape else None
    fusion: FusedNorm = _confirm(settings_of(module, kind), name, width)
    return fusion


@remembered
def _confirm(settings: Settings, weight: str | None, width: int | None) -> FusedNorm:
    numbers = [value for _, value in settings.values]
    numbers += [value for code in code_of_forward(settings.kind) for value in code.co_consts]
    numbers.append(torch.finfo(torch.float32).eps)  # what torch's own makes of no eps
    candidates = dict.fromkeys(n for n in numbers if isinstance(n, float) and 0 < n < 1)
    for eps, offset in itertools.product(candidates, (0, 1) if weight else (0,)):
        if _is_rms_norm(settings, weight, width, eps, offset):
            return FusedNorm(settings, weight, width, eps, offset)
    raise Unrecognised("it computes something else")


def _is_rms_norm(
    settings: Settings, name: str | None, width: int | None, eps: float, offset: int
) -> bool:
    def module(training: bool, x: Tensor, *weight: Tensor) -> Any:
        return stand_in(settings, {name: weight[0]} if name else {}, training)(x)

    def formula(x: Tensor, *weight: Tensor) -> Tensor:
        y = x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt()
        return (y * (weight[0].double() + offset) if weight else y).to(x.dtype)

    small = math.sqrt(eps)  # where eps counts as much as the input
    cases = (
        (torch.float32, small, (2, 3)),
        (torch.float32, 1, (5,)),
        (torch.float32, 1e6, (2, 3, 2)),
        (torch.bfloat16, small, (2, 3)),
        (torch.float16, 1, (2, 3)),
    )
    with probing() as randn:
        for (dtype, magnitude, rows), training in itertools.product(cases, (True, False)):
            features = width or 16 * sum(rows)
            inputs = [magnitude * randn(*rows, features), *([randn(features)] if name else [])]
            inputs = [tensor.to(dtype) for tensor in inputs]
            if not agree(functools.partial(module, training), formula, inputs, _OPERATIONS):
                return False
    return True
