"""Runs a stand-in for a module on small CPU tensors, to confirm what the module computes.

Equal numbers alone would miss a clamp at a high limit or a dropout whose rate is zero for now. So
the run may use only the operations that the formula needs, and cannot see how many rows it has.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ...torch_private import without_dispatch_modes
from .fusion import Unrecognised
from .settings import Partial, Settings

_COMMON = {
    *("add", "radd", "mul", "rmul", "div", "truediv", "rdiv", "rtruediv", "pow"),
    *("to", "float", "type", "type_as", "contiguous", "dtype", "shape", "size"),
}
#: In fp32, GELU differs from its approximation by 20 times this.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.05, torch.float16: 0.05}


class _Unknown:
    """A value that the result must not depend on."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unrecognised("its result may depend on more than its input's values")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = _refuse
    __hash__ = object.__hash__


class _Only(TorchFunctionMode):
    """Refuses any other operation before it runs, so a random one draws nothing."""

    def __init__(self, operations: frozenset[str]) -> None:
        self.operations = operations | _COMMON

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name not in self.operations:
            raise Unrecognised(f"it uses {name}")
        if _takes_some_rows(name, args, kwargs or {}):
            raise Unrecognised(f"it uses {name} on its rows")
        result = func(*args, **kwargs or {})
        if name in ("shape", "size"):
            if isinstance(result, tuple):
                return *(_Unknown() for _ in result[:-1]), result[-1]
            return result if args[1:] == (-1,) or kwargs == {"dim": -1} else _Unknown()
        return result


def _takes_some_rows(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A cut such as `x[:4096]` would leave a trial's few rows whole."""
    if name == "getitem":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        axes = [item for item in index if item is not None]
        if any(item is ... for item in axes) or len(axes) == args[0].dim():
            axes.pop()  # of the features
        return not all(
            item is ... or (type(item) is slice and item == slice(None)) for item in axes
        )
    if name in ("chunk", "split", "narrow"):
        place = 1 if name == "narrow" else 2
        axis = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", 0))
        return axis not in (-1, args[0].dim() - 1)
    return False


@contextlib.contextmanager
def probing() -> Iterator[Callable[..., Tensor]]:
    """Leaves the caller's modes, and gives a `randn` with a generator of its own."""
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        generator = torch.Generator("cpu").manual_seed(0)
        yield functools.partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)


def stand_in(settings: Settings, members: Mapping[str, Any], training: bool) -> Callable[..., Any]:
    """The `forward` of a new module, with `members` for its parameters and children."""
    module = object.__new__(settings.kind)
    Module.__init__(module)
    attributes = vars(module)
    attributes.update({name: _Unknown() for name in settings.unread}, training=training)
    for name, value in settings.values:
        is_partial = isinstance(value, Partial)
        attributes[name] = (
            functools.partial(value.func, **dict(value.keywords)) if is_partial else value
        )
    attributes.update(members)
    before = dict(attributes)

    def forward(*args: Any, **kwargs: Any) -> Any:
        result = settings.forward(module, *args, **kwargs)
        if any(before.get(name) is not value for name, value in attributes.items()):
            raise Unrecognised("its forward sets an attribute")
        return result

    return forward


def agree(
    function: Callable[..., Any],
    formula: Callable[..., Any],
    inputs: Sequence[Tensor],
    operations: frozenset[str],
) -> bool:
    """Whether both give the same tensors, and in fp32 the same gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    expected = formula(*leaves)
    try:
        with _Only(operations):
            actual = function(*leaves)
        if type(actual) is not type(expected):
            return False
        if isinstance(expected, Tensor):
            actual, expected = (actual,), (expected,)
        if not are_close(actual, expected):
            return False
        if expected[0].dtype != torch.float32:
            return True
        generator = torch.Generator("cpu").manual_seed(1)
        grads = [torch.empty_like(y).normal_(generator=generator) for y in expected]
        return are_close(*(torch.autograd.grad(ys, leaves, grads) for ys in (actual, expected)))
    except Unrecognised:
        raise
    except Exception as error:  # the code is the model's, and may raise anything
        raise Unrecognised(f"a trial run of it raised {type(error).__name__}") from error


def are_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return len(actual) == len(expected) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and (a.double() - b.double()).norm() <= _TOLERANCES[b.dtype] * b.double().norm()
        for a, b in zip(actual, expected, strict=True)
    )


def remembered(confirm: Callable[..., Any]) -> Callable[..., Any]:
    """`functools.lru_cache`, for refusals too: a model has many modules of each kind."""

    @functools.lru_cache(1024)
    def outcome(*key: Any) -> tuple[Any, str | None]:
        try:
            return confirm(*key), None
        except Unrecognised as refusal:
            return None, str(refusal)

    @functools.wraps(confirm)
    def recall(*key: Any) -> Any:
        result, reason = outcome(*key)
        if reason is not None:
            raise Unrecognised(reason)
        return result

    vars(recall)["cache_clear"] = outcome.cache_clear
    return recall
