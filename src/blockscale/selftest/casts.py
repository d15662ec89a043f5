"""Casts, decodes and maxima against the reference on the CPU.

Each combination is a compilation, so operations, shapes, dtypes and layouts take turns.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import reference
from ..formats import FLOAT_DTYPES, VARIANTS, WHOLE, Format
from ..layouts import Direction, Layout, block_axis
from ..ops import amax, dequantize, fake_quantize, quantize, quantize_both
from ..testing import TestTensor, assert_same_bytes, reference_dequantize, reference_quantize

_OPERATIONS = ("rowwise", "both transposed", "columnwise", "fake_quantize", "transposed", "both")
#: Whole tiles and ragged ones. The transform needs multiples of 16.
_WHOLE, _RAGGED, _RAGGED_BY_16 = (512, 256), (131, 200), (144, 208)
#: So many plain casts are shared among the formats, which get from 2 to 12 each.
_PLAIN_CASTS = 28
#: Scale rules and options, each with an operation and the formats that best show it.
_RULES = (
    ("floor", "rowwise", "mxfp4"),
    ("even", "columnwise", "mxfp6_e3m2"),
    ("search", "rowwise", "nvfp4"),
    ("search", "columnwise", "mxfp4"),
    ("pow2", "rowwise", "fp8_row"),
    ("exact", "both", "fp8_1x128"),
)
_OPTIONS = (
    (("amax",), "columnwise", ("nvfp4", "fp8")),
    (("delayed",), "both transposed", ("fp8_e5m2",)),
    (("hadamard",), "rowwise", ("mxfp4",)),
    (("hadamard",), "columnwise", ("fp8",)),
    (("stochastic",), "rowwise", ("mxfp8",)),
    (("stochastic",), "both", ("mxfp6",)),
    (("amax", "hadamard", "stochastic"), "both transposed", ("nvfp4",)),
)
_Check = tuple[str, Callable[[], None]]


class _Trial(NamedTuple):
    format: Format
    operation: str
    options: tuple[str, ...] = ()
    ragged: bool = False
    decodes: bool = False


def checks(formats: list[Format], device: torch.device) -> Iterator[_Check]:
    trials = [*_plain(formats), *_other_rules(formats), *_with_options(formats)]
    for turn, trial in enumerate(trials):
        ragged = _RAGGED_BY_16 if "hadamard" in trial.options else _RAGGED
        shape, dtype = ragged if trial.ragged else _WHOLE, FLOAT_DTYPES[(turn + turn // 6) % 3]
        swizzled = trial.format.has_byte_scales and turn % 4 in (0, 3)
        layout: Layout = "swizzled" if swizzled else "linear"
        words = trial.format.name, trial.operation, *trial.options, f"{shape[0]}x{shape[1]}"
        x = _sample(shape, dtype, trial.format.takes_amax or trial.format.block_length == WHOLE)
        check = functools.partial(_check, trial, x, layout, device)
        yield f"{' '.join(words)} {dtype} {layout}", check
    yield from _maxima(device)


def _plain(formats: list[Format]) -> Iterator[_Trial]:
    """Each format is decoded, and cast on whole and on ragged tiles."""
    each = min(max(2, _PLAIN_CASTS // len(formats)), 2 * len(_OPERATIONS))
    operations = itertools.cycle(_OPERATIONS)
    for number, format in enumerate(formats):
        for turn, operation in zip(range(each), operations, strict=False):
            ragged = (number // 3 + turn + turn // len(_OPERATIONS)) % 2 == 1
            yield _Trial(format, operation, ragged=ragged, decodes=each > 2 or turn == 0)


def _other_rules(formats: list[Format]) -> Iterator[_Trial]:
    """Each rule that is not the default, on one of the formats that can have it."""
    for rule, operation, preferred in _RULES:
        able = [format for format in formats if f"{format.name}:{rule}" in VARIANTS]
        for format in _choose(able, (preferred,)):
            yield _Trial(format.replace(scale_rule=rule), operation, ragged=True)


def _with_options(formats: list[Format]) -> Iterator[_Trial]:
    for turn, (options, operation, preferred) in enumerate(_OPTIONS):
        able = [format for format in formats if all(_takes(format, name) for name in options)]
        for format in _choose(able, preferred):
            yield _Trial(format, operation, options, turn % 2 == 1, options == ("hadamard",))


def _choose(able: list[Format], preferred: tuple[str, ...]) -> list[Format]:
    """Another format stands in for preferred ones that were not asked for."""
    return [format for format in able if format.name in preferred] or able[:1]


def _takes(format: Format, option: str) -> bool:
    limited = {"amax": format.takes_amax, "delayed": format.is_one_block}
    return limited.get(option, not format.compares_scales)


def _sample(shape: tuple[int, int], dtype: torch.dtype, bounded: bool) -> torch.Tensor:
    """Normal values of many magnitudes, then 16-bit patterns in order: all, if there is room.

    Under a scale for a whole row or tensor, the largest would flush all others unless `bounded`.
    """
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-20, 12, (shape[0], 1), generator=generator)
    x = (torch.randn(shape, generator=generator) * 2.0**exponents).to(dtype)
    tail = x.view(-1)[x.numel() // 2 :]
    patterns = torch.linspace(-(2**15), 2**15 - 1, len(tail), dtype=torch.float64).to(torch.int16)
    tail.copy_(patterns.view(torch.float16 if dtype == torch.float16 else torch.bfloat16))
    return x.where(~x.isfinite() | (x.abs() < 3000), 1) if bounded else x


def _results(operation: str, x: torch.Tensor) -> list[tuple[torch.Tensor, Direction]]:
    """The tensor whose single cast each result equals, and its direction."""
    last: tuple[torch.Tensor, Direction] = (x.T if "transposed" in operation else x), "rowwise"
    if operation in ("columnwise", "both"):
        last = x, "columnwise"
    return [(x, "rowwise"), last] if operation.startswith("both") else [last]


def _check(trial: _Trial, on_cpu: torch.Tensor, layout: Layout, device: torch.device) -> None:
    format, x, hadamard = trial.format, on_cpu.to(device), "hadamard" in trial.options
    values = {"amax": 1000.0, "scale": 0.3, "seed": -0x123456789ABCDEF}
    names = {"amax": "amax", "delayed": "scale", "stochastic": "seed"}
    tensors = {names[o]: torch.tensor(values[names[o]]) for o in trial.options if o in names}
    sources = _results(trial.operation, on_cpu)
    shared: dict[str, Any] = {"layout": layout, **tensors}
    expected = [
        reference_quantize(
            source,
            format,
            direction=direction,
            hadamard=hadamard and number == len(sources) - 1,
            result=number,
            **shared,
        )
        for number, (source, direction) in enumerate(sources)
    ]

    options: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
    options |= {"hadamard": hadamard, "rounding": "stochastic" if "seed" in tensors else "nearest"}
    if "scale" in tensors:
        options["amax_out"] = torch.zeros((), device=device)
    if "amax" in tensors and hadamard and len(sources) == 2:
        options["amax"] = [options["amax"]] * 2
    if trial.operation == "fake_quantize":
        assert_same_bytes(fake_quantize(x, format, **options), reference_dequantize(expected[0]))
        return

    common: dict[str, Any] = {"layout": layout, "dtype": x.dtype, "device": device}
    guarded = [
        TestTensor(q.shape, format, direction=q.direction, hadamard=q.hadamard, **common)
        for q in expected
    ]
    outs = [tensor.quantized for tensor in guarded]
    if len(outs) == 2:
        transposed = "transposed" in trial.operation
        quantize_both(x, format, layout=layout, transposed=transposed, out=outs, **options)
    else:
        ((source, direction),) = _results(trial.operation, x)
        quantize(source, format, direction=direction, layout=layout, out=outs[0], **options)
    for actual, wanted in zip(guarded, expected, strict=True):
        assert_same_bytes(actual, wanted)
    if "scale" in tensors:
        assert_same_bytes(options["amax_out"], reference.find_amax(on_cpu))
    if trial.decodes:
        assert_same_bytes(dequantize(outs[-1]), reference_dequantize(expected[-1]))


def _maxima(device: torch.device) -> Iterator[_Check]:
    def check(x: torch.Tensor, hadamard: bool, direction: Direction) -> None:
        expected = reference.find_amax(x, block_axis(direction), hadamard)
        assert_same_bytes(amax(x.to(device), hadamard, direction), expected)

    plain = _sample(_RAGGED, torch.bfloat16, bounded=False)
    yield "amax", functools.partial(check, plain, False, "rowwise")
    by_16 = _sample(_RAGGED_BY_16, torch.bfloat16, bounded=True)
    yield "amax hadamard rowwise", functools.partial(check, by_16, True, "rowwise")
    yield "amax hadamard columnwise", functools.partial(check, by_16, True, "columnwise")
