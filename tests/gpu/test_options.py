"""Each kind of cast has a kernel of its own, and none may leave an option out in silence."""

from dataclasses import replace

import pytest
import torch

import blockscale as bs
from blockscale.jobs import Groups, casts

pytest.importorskip("triton")

from blockscale.gpu.casts import fused, fused_tile_rules, grouped, lists, quantize
from blockscale.gpu.runtime.launch import Pointer

#: The options that never reach each kernel, because `ops` refuses them or takes another way.
#: No backend sees `maxima_out`. A new option must be read by every kernel, or be listed here.
NOT_PASSED = {
    "plain": {"group_sizes"},
    "list": {"group_sizes", "seed", "importance", "min_amax"},
    "grouped": {"second_amax", "importance", "min_amax"},
    "fused": {"group_sizes", "seed", "skip", "importance", "min_amax"},
}
DTYPES = {"seed": torch.int64, "group_sizes": torch.int32}


def launches_of(kind, job):
    if kind == "plain":
        return quantize.describe(job, 90, True)
    if kind == "list":
        batches = lists.describe(casts.QuantizeListJob((job,)), 90, [True])
        return [launch for batch in batches for launch in batch.launches]
    if kind == "grouped":
        job = casts.GroupedJob(**vars(job.with_results([0])), groups=Groups(2, 1, torch.int32))
        return grouped.describe(job, 90, True)
    inputs = casts.Inputs(casts.Rows(job.dtype, job.row_stride))
    job = casts.FusedJob(**vars(job), function=casts.Function("silu"), inputs=inputs)
    assert fused_tile_rules.fits_one_kernel(job)
    return fused.describe(job, 90, True)


def tensors_read(launches):
    values = [launch.arguments[name] for launch in launches for name in launch.function.arg_names]
    return {value.index for value in values if isinstance(value, Pointer)}


@pytest.mark.parametrize("kind", NOT_PASSED)
def test_a_kernel_gets_every_option(kind):
    names = set(casts.Options._fields) - NOT_PASSED[kind] - {"maxima_out"}
    options = casts.Options(**{name: DTYPES.get(name, torch.float32) for name in names})
    results = casts.Blocking(1, "linear"), casts.Blocking(0, "linear")
    matrix = torch.bfloat16, 256, 256, 256, 1
    job = casts.QuantizeJob(*matrix, results, bs.get_format("fp8"), ((1, 1),) * 2, options)
    with_all = tensors_read(launches_of(kind, job))
    for name in names - {"amax", "group_sizes"}:  # a kernel cannot do without these two
        without = replace(job, options=options._replace(**{name: None}))
        assert len(tensors_read(launches_of(kind, without))) == len(with_all) - 1, name
