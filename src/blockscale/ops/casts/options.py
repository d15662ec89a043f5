"""The options of a cast: their keywords, the record that holds them, and their checks."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import torch

from ...checks import (
    check_dense,
    check_flag,
    check_input,
    check_not_negated,
    check_not_searched,
    check_scalar,
    check_tensor,
)
from ...formats import Format, Hadamard, check_takes
from ...jobs.casts import Options, named
from ...layouts import matrix_shape
from ...tensor import Encoding
from ..planning.list_plans import SEQUENCES
from ..planning.registered import Written

Rounding = Literal["nearest", "stochastic"]
TensorOptions = Options[torch.Tensor]
#: Most calls have none, and a warm one tests for this very object.
NO_OPTIONS: TensorOptions = Options()


class OptionKeywords(TypedDict, total=False):
    """The keywords that every cast takes. `quantize` documents them."""

    skip: torch.Tensor | None
    amax: torch.Tensor | Sequence[torch.Tensor] | None
    scale: torch.Tensor | None
    amax_out: torch.Tensor | None
    hadamard: Hadamard
    rounding: Rounding
    seed: torch.Tensor | None
    generator: torch.Generator | None


def gather(
    x: torch.Tensor,
    amax: torch.Tensor | Sequence[torch.Tensor] | None = None,
    scale: torch.Tensor | None = None,
    amax_out: torch.Tensor | None = None,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    skip: torch.Tensor | None = None,
    importance: torch.Tensor | None = None,
    min_amax: torch.Tensor | None = None,
    seed_shape: tuple[int, ...] = (),
) -> TensorOptions:
    """The keywords as a record, with a new seed if one is needed. `check` looks at the tensors."""
    if rounding != "nearest" or seed is not None or generator is not None:
        seed = _seed(x, rounding, seed, generator, seed_shape)
    elif (
        amax is None
        and scale is None
        and amax_out is None
        and skip is None
        and importance is None
        and min_amax is None
    ):
        return NO_OPTIONS
    if amax is None or isinstance(amax, torch.Tensor) or not isinstance(amax, SEQUENCES):
        return Options(scale, amax_out, seed, skip, importance, min_amax, amax=amax)  # type: ignore[arg-type]
    if len(amax) != 2:
        raise TypeError(f"amax must be a tensor or a pair of them, got {len(amax)} items")
    check_dense("amax", amax[0])
    check_dense("amax[1]", amax[1])
    return Options(
        scale, amax_out, seed, skip, importance, min_amax, amax=amax[0], second_amax=amax[1]
    )


def _seed(
    x: torch.Tensor,
    rounding: str,
    seed: torch.Tensor | None,
    generator: torch.Generator | None,
    shape: tuple[int, ...],
) -> torch.Tensor:
    if rounding == "nearest":
        raise ValueError("seed= and generator= need rounding='stochastic'")
    if rounding != "stochastic":
        raise ValueError(f"rounding must be 'nearest' or 'stochastic', got {rounding!r}")
    if seed is not None:
        if generator is not None:
            raise ValueError("give seed= or generator=, not both")
        return seed
    check_input(x)
    if generator is None:
        return torch.randint(2**63 - 1, shape, device=x.device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if generator.device.type != x.device.type:
        raise ValueError(f"generator must be on device {x.device}, got {generator.device}")
    return torch.randint(2**63 - 1, shape, device=x.device, generator=generator)


def signature(record: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    """All that the checks read of the tensors of a record, for the key of a plan."""
    key: tuple[Any, ...] = ()
    place = 0  # `enumerate` takes twice as long
    for t in record:
        place += 1  # noqa: SIM113
        if t is not None:
            shape = t.shape  # most have rank 0, and so no strides to read
            key += (place, shape, shape and t.stride(), t.dtype, t.device, t.is_neg())
    return key


def for_op(options: TensorOptions) -> Options[Any]:
    """As a registered op takes them."""
    marked: dict[str, Any] = {"amax_out": Written(options.amax_out)}
    return Options(**named(options) | marked)


def check(
    options: TensorOptions,
    encodings: Sequence[Encoding],
    shape: Sequence[int],
    device: torch.device,
    items: int | None = None,
) -> None:
    """Raise unless the options suit each other, and these results, the first of this `shape`, or
    the results of each of a list's `items`."""
    groups = encodings[0].groups
    count, part = (items, "tensor") if groups is None else (groups[0], "group")
    format, hadamard, results = encodings[0].format, encodings[-1].hadamard, len(encodings)
    is_pair = options.second_amax is not None
    if options.amax is not None:
        if count is not None:
            check_takes(format, f"amax= for each {part}", lambda other: other.takes_amax)
        check_takes(format, "amax=", lambda other: other.takes_amax or other.takes_line_amax)
        if not is_pair and results == 2 and format.takes_line_amax:
            raise ValueError(f"for {format.name} amax must be a pair: of rows, and of columns")
        if is_pair and results == 1:
            raise TypeError("amax must be one tensor: only quantize_both takes a pair")
        if not is_pair and results == 2 and hadamard:
            raise ValueError(
                "with hadamard=True amax must be a pair, since the transform changes the maximum: "
                "blockscale.amax(x) and blockscale.amax(x, hadamard=True, direction='columnwise')"
            )
    if options.scale is not None or options.amax_out is not None:
        check_takes(format, "delayed scaling (scale=, amax_out=)", lambda f: f.is_one_block)
        if options.scale is None:
            raise ValueError("amax_out= needs scale=; blockscale.amax finds a maximum by itself")
        if options.amax is not None or hadamard:
            raise ValueError(f"scale= cannot go with {'hadamard=True' if hadamard else 'amax='}")
    if options.seed is not None:
        check_not_searched(format, "rounding='stochastic'")

    # Each with the axis of the matrix that gives its length, if it has an element for each line.
    for name, tensor, axis in (
        ("amax", options.amax, 1 - encodings[0].axis),
        ("amax[1]", options.second_amax, 1),
        ("scale", options.scale, 0),
        ("amax_out", options.amax_out, 0),
    ):
        if tensor is None:
            continue
        if count is not None:
            _check_vector(name, tensor, count, part, device)
        elif format.takes_line_amax:
            _check_vector(name, tensor, matrix_shape(shape)[axis], ("row", "column")[axis], device)
        else:
            check_scalar(name, tensor, (torch.float32,), device)
        check_not_negated(name, tensor)
    if options.seed is not None:
        check_dense("seed", options.seed)
        if items is None or options.seed.numel() == 1:
            check_scalar("seed", options.seed, (torch.int64,), device)
        else:
            _check_vector("seed", options.seed, items, part, device, torch.int64)
        check_not_negated("seed", options.seed)
    if options.skip is not None:
        check_flag("skip", options.skip, device)
    if options.importance is not None:
        _check_importance(options.importance, encodings[0], shape, device, count is not None)
    if options.min_amax is not None:
        _check_min_amax(options.min_amax, format, device, count is not None)
    if options.maxima_out is not None:
        maxima = results if hadamard else 1
        _check_vector("maxima_out", options.maxima_out, maxima, "maximum", device)
        check_not_negated("maxima_out", options.maxima_out)


def _check_importance(
    importance: torch.Tensor,
    encoding: Encoding,
    shape: Sequence[int],
    device: torch.device,
    has_parts: bool,
) -> None:
    if not encoding.format.search_steps:
        raise ValueError(
            f"importance= does not apply to {encoding.format.name}; it needs the scale rule "
            "search, as in 'nvfp4:search'"
        )
    if has_parts:
        raise ValueError("importance= does not apply to a list; cast each tensor by itself")
    length, part = matrix_shape(shape)[encoding.axis], ("row", "column")[encoding.axis]
    _check_vector("importance", importance, length, part, device)
    check_not_negated("importance", importance)


def _check_min_amax(
    min_amax: torch.Tensor, format: Format, device: torch.device, has_parts: bool
) -> None:
    check_takes(format, "min_amax=", lambda f: not f.has_byte_scales and f.block_length > 0)
    if has_parts:
        raise ValueError("min_amax= does not apply to a list; cast each tensor by itself")
    check_scalar("min_amax", min_amax, (torch.float32,), device)
    check_not_negated("min_amax", min_amax)


def _check_vector(
    name: str,
    vector: torch.Tensor,
    count: int,
    part: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> None:
    check_tensor(name, vector, (dtype,), device)
    if vector.shape != (count,) or not vector.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous vector of {count}, one for each {part}, got shape "
            f"{tuple(vector.shape)} and strides {vector.stride()}"
        )
