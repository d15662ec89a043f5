"""The instructions that the usual casts take for each element.

Where a GPU is not at hand, this is the figure to tune: a cast cannot reach the speed of memory if
its instructions take longer to issue.
"""

import torch

from ...formats import get_format
from ...jobs.casts import Blocking, Options, QuantizeJob
from ..casts import quantize
from ..runtime import launch
from ..runtime.launch import Variant
from .store import Store

_ROWS, _COLUMNS = 4096, 7168
_ROWWISE, _TRANSPOSED = Blocking(1, "swizzled"), Blocking(0, "swizzled", transposed=True)


def _job(name: str, *results: Blocking, seed: torch.dtype | None = None) -> QuantizeJob:
    format = get_format(name)
    amax = torch.float32 if format.takes_amax else None
    options = Options(amax=amax, second_amax=amax if results[-1].hadamard else None, seed=seed)
    strides = ((0, 0),) * len(results)
    return QuantizeJob(
        torch.bfloat16, _ROWS, _COLUMNS, _COLUMNS, 1, results, format, strides, options
    )


_FORMATS = "mxfp8", "mxfp6", "mxfp4", "nvfp4"
CASTS = {
    **{f"{name}, rowwise": _job(name, _ROWWISE) for name in _FORMATS},
    **{f"{name}, both, transposed": _job(name, _ROWWISE, _TRANSPOSED) for name in _FORMATS},
    "nvfp4, both, transposed, Hadamard, stochastic": _job(
        "nvfp4", _ROWWISE, Blocking(0, "swizzled", transposed=True, hadamard=True), seed=torch.int64
    ),
}


def per_element(job: QuantizeJob, arch: int, store: Store) -> float:
    """Each instruction in a kernel counts once, whether or not a branch skips it."""
    launches = quantize.describe(job, arch, aligned=True)
    return float(sum(store.recall(_of_variant, each.variant(), arch) for each in launches))


def _of_variant(variant: Variant, arch: int) -> float:
    compiled, used = launch.compile_variant(variant, arch)
    rows, columns = variant.constant("TILE").size
    return float(launch.count_instructions(compiled) * used.threads / (rows * columns))
