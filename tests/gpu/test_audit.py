"""The launch audit. Compiling needs a process in which Triton does not interpret."""

import collections
import functools
import itertools
import json
import random
import textwrap

import pytest
import torch

from blockscale.gpu.audit.report import audit
from blockscale.jobs import Groups
from blockscale.jobs.casts import Blocking, DequantizeJob
from blockscale.jobs.multi_tensor import (
    AdamSettings,
    HistorySettings,
    Lists,
    MultiTensorJob,
    NormSettings,
    SgdSettings,
)
from blockscale.jobs.swizzles import ScaleLines, SwizzleJob, SwizzleListJob
from tests.support.helpers import DTYPES, LAYOUTS, run_python

triton = pytest.importorskip("triton")

from blockscale.gpu.audit import (
    checks,
    fused_probes,
    grouped_probes,
    instructions,
    packed_probes,
    probes,
)
from blockscale.gpu.casts import dequantize, fused, fused_tile_rules
from blockscale.gpu.multi_tensor import adam, histories, norms, scale, sgd
from blockscale.gpu.runtime.launch import REGISTER_FILE, Resources
from blockscale.gpu.swizzles import runs, swizzle

#: For each element on sm_100. No Blackwell times these casts, so this is what guards their speed.
MOST_INSTRUCTIONS = {
    "mxfp4, rowwise": 10,
    "nvfp4, rowwise": 10,
    "nvfp4, both, transposed": 20,
    "nvfp4, both, transposed, Hadamard, stochastic": 40,
}


@pytest.mark.slow
def test_no_kernel_spills_or_outgrows_its_gpu():
    arguments = ["selftest", "--resources", "--json"]
    code = f"from blockscale.cli import app; app({arguments}, standalone_mode=False)"
    report = json.loads(run_python(code))
    assert report["failures"] == []
    audited = {(row["kernel"], row["arch"]) for row in report["kernels"]}
    names = [kernel.fn.__name__ for kernel in checks.kernels()]
    assert audited == {(name, f"sm_{arch}") for name in names for arch in (80, 89, 90, 100, 120)}
    on_blackwell = {row["cast"]: row["sm_100"] for row in report["instructions"]}
    assert all(3 < on_blackwell[cast] <= most for cast, most in MOST_INSTRUCTIONS.items())


def test_the_audit_can_keep_to_some_gpus(monkeypatch):
    def check(variant, arch, store):
        return checks.Finding(variant, arch, Resources(128, arch, 0, 0), [])

    job = MultiTensorJob((1,), Lists(), {}, (), HistorySettings(True))
    variant = histories.describe(job, 90).variant()
    monkeypatch.setattr(checks, "select", lambda arch, every_tile: [variant])
    monkeypatch.setattr(checks, "check", check)
    monkeypatch.setattr(instructions, "per_element", lambda job, arch, store: arch / 8)
    monkeypatch.setattr("blockscale.gpu.runtime.launch.INTERPRETED", False)
    report = audit(False, [120, 89, 89])
    assert [(row["arch"], row["variants"]) for row in report["kernels"]] == [
        ("sm_89", 1),
        ("sm_120", 1),
    ]
    assert report["instructions"][0] == {"cast": "mxfp8, rowwise", "sm_89": 11.1, "sm_120": 15}
    with pytest.raises(ValueError, match=r"--arch must be one of \[80, .*got 75"):
        audit(False, [75])


FAULTY_KERNELS = """
import json, torch, triton, triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents
from blockscale.gpu import ptx
from blockscale.gpu.audit import checks
from blockscale.gpu.runtime.launch import Launch, Pointer

@triton.jit
def hoard(x_ptr: tl.tensor, N: tl.constexpr, SHARED: tl.constexpr):
    values = tl.load(x_ptr + tl.arange(0, N))
    values = tl.gather(values, values, 0) if SHARED else values - tl.sum(values)
    tl.store(x_ptr + tl.arange(0, N), values)

@triton.jit
def hasty(x_ptr: tl.tensor, FIRST: tl.constexpr):
    value = tl.load(x_ptr) if FIRST == "reads" else 0
    if FIRST == "writes":
        tl.store(x_ptr, 1)
    if FIRST == "invites":
        gdc_launch_dependents()
    ptx.follow_previous_kernel(FIRST != "ends")
    tl.store(x_ptr + 1, value)

def faults(kernel, warps, arch, **constants):
    arguments = {"x_ptr": Pointer(0, torch.int32, True), **constants}
    launch = Launch(kernel, (1, 1, 1), arguments, warps, overlap=kernel is hasty)
    return "; ".join(checks.check(launch.variant(), arch).faults)

sizes = (1024, 0, 90), (32768, 1, 90), (32768, 1, 120), (131072, 0, 90), (1000, 0, 90)
firsts = "waits", "invites", "reads", "writes", "ends"
print(json.dumps([
    [faults(hoard, 32, arch, N=size, SHARED=shared) for size, shared, arch in sizes],
    [faults(hasty, 1, 90, FIRST=first) for first in firsts],
]))
"""


@pytest.mark.slow
def test_kernels_that_are_oversized_or_do_not_wait_first_are_rejected(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_KERNELS)
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import faulty"
    (small, on_hopper, on_geforce, spilling, broken), races = json.loads(run_python(code))
    assert small == ""
    assert "shared memory" not in on_hopper
    assert "131072 bytes of shared memory exceed 99 KiB" in on_geforce
    assert "spills" in spilling
    assert "power of 2" in broken
    assert races == [
        "",
        "lets the next kernel start before its wait",
        "reads before its wait",
        "writes before its wait",
        "never waits for the previous kernel",
    ]


@pytest.mark.slow
def test_kernels_short_of_registers_that_the_pairwise_cover_misses():
    code = """
        import dataclasses, json, torch, blockscale as bs
        from blockscale.gpu.audit import checks
        from blockscale.gpu.casts import fused, grouped, quantize
        from blockscale.jobs import Groups
        from blockscale.jobs.casts import *

        fp32, noise = torch.float32, Options(seed=torch.int64)
        halves, vector = Rows(torch.bfloat16, 8192), Rows(torch.bfloat16, 0)

        def fields(rows, columns, format, *results, dtype=torch.bfloat16, step=1):
            matrix = dtype, rows, columns, step * columns, step
            return *matrix, results, bs.get_format(format), ((0, 0),) * len(results)

        def used(module, job, arch=90, aligned=True):
            return checks.check(module.describe(job, arch, aligned)[-1].variant(), arch).resources

        row, transposed = Blocking(1, "linear"), Blocking(0, "linear", True)
        gate = FusedJob(
            *fields(4096, 8192, "fp8_1x128", row, transposed),
            function=Function("silu"), inputs=Inputs(halves, up=halves, grad=halves),
        )
        norm = FusedJob(
            *fields(4095, 32768, "nvfp4", row), Options(amax=fp32),
            function=Function("layer_norm", values=True),
            inputs=Inputs(Rows(torch.bfloat16, 32768), weight=vector, bias=vector),
        )
        pair = Blocking(1, "swizzled"), Blocking(0, "swizzled")
        ragged = used(quantize, QuantizeJob(*fields(4097, 7200, "mxfp8", *pair)))
        spills = [used(fused, job).stack_bytes for job in (gate, norm)]

        squares = QuantizeJob(*fields(4095, 8188, "fp8_128x128", row, step=2), noise)
        delayed = FusedJob(
            *fields(4095, 8190, "fp8", row, dtype=torch.float16),
            Options(scale=fp32, amax_out=fp32), function=Function("rms_norm", values=True),
            inputs=Inputs(Rows(torch.float16, 8190), weight=Rows(fp32, 0)),
        )
        groups = GroupedJob(
            *fields(4095, 8191, "fp8_128x128:exact", row, step=2),
            noise._replace(group_sizes=torch.int32), groups=Groups(8, 1, torch.int32),
        )
        spills.append(used(grouped, groups, 120, False).stack_bytes)
        spills.append(used(quantize, squares, 100, False).stack_bytes)
        spills.append(used(fused, delayed, 120, False).stack_bytes)
        spills.append(used(grouped, groups, 80, False).stack_bytes)
        halves = dataclasses.replace(groups, dtype=torch.float16, row_stride=8191, column_stride=1)
        spills.append(used(grouped, halves, 89, False).stack_bytes)
        spills.append(used(quantize, squares, 80, False).stack_bytes)
        rotated = transposed, Blocking(1, "linear", True, hadamard=True)
        fp6 = fields(4096, 4096, "mxfp6:even", *rotated, dtype=torch.float32)
        spills.append(used(quantize, QuantizeJob(*fp6, noise), 100).stack_bytes)
        print(json.dumps([spills, ragged.threads * ragged.registers]))
    """
    spills, registers = json.loads(run_python(textwrap.dedent(code)))
    assert spills == [0] * 9
    assert 4 * registers <= REGISTER_FILE


@pytest.mark.slow
def test_known_miscompilations_stay_out():
    code = """
        import json, re, torch, blockscale as bs
        from blockscale.gpu.casts import dequantize, quantize, tile_rules
        from blockscale.gpu.memory.tiles import Tile
        from blockscale.gpu.runtime import launch
        from blockscale.jobs.casts import Blocking, DequantizeJob, Options, QuantizeJob

        def cast(format, result, arch, amax=None):
            format, matrix = bs.get_format(format), (torch.float32, 4096, 4096, 4096, 1)
            job = QuantizeJob(*matrix, (result,), format, ((1, 1),), Options(amax=amax))
            return launch.compile_variant(quantize.describe(job, arch, True)[0].variant(), arch)[0]

        rotated = Blocking(0, "linear", hadamard=True)
        job = DequantizeJob(bs.get_format("fp8_row"), torch.float32, 4096, 4096, rotated, (1, 1))
        decode = launch.compile_variant(dequantize.describe(job, 100, True).variant(), 100)[0]
        products = decode.asm["ptx"].count("mul.rn.f32 ")
        quarters = cast("mxfp4", rotated, 100).asm["ptx"].count("mul.rn.f32 ")
        # A round trip, since stored codes take the packed conversion that scales must not.
        squares = cast("nvfp4_16x16", Blocking(1, None), 90, torch.float32).asm["ptx"]
        assert "cvt.rn.satfinite.e4m3x2.f32" in squares

        # Four lanes share a row, so the other three bits of a lane wrap around its 4 runs of rows.
        tile_rules.choose = lambda *_: Tile(32, 16, 1, run=4, vector=4, depth=8)
        try:
            refusal = cast("nvfp4", Blocking(0, "linear"), 90, torch.float32) and ""
        except RuntimeError as error:
            refusal = str(error)
        print(json.dumps([products, quarters, re.findall(r"e4m3x2.f32 hi", squares), refusal]))
    """
    products, quarters, packed_scales, refusal = json.loads(run_python(textwrap.dedent(code)))
    assert min(products, quarters) >= 64  # scalar ones, which ptxas never fuses with a sum
    assert packed_scales == []
    assert "scattered lanes" in refusal


def test_transformer_engines_failure_to_launch_is_a_fault():
    assert checks.faults(Resources(1024, 64, 0, 0), 90) == []
    assert checks.faults(Resources(1024, 65, 0, 0), 90) == [
        "1024 threads of 65 registers exceed 65536"
    ]


def test_a_new_kernel_cannot_be_left_out(monkeypatch):
    def new_kernel():
        pass

    monkeypatch.setattr(runs, "new_kernel", triton.jit(new_kernel), raising=False)
    monkeypatch.setattr(probes, "launches", lambda arch: ())
    with pytest.raises(RuntimeError, match=r"no probe .* launches .*new_kernel"):
        checks.reachable(90)


def pairs_of(variants):
    """The pairs of option values that some variant has."""
    owners = collections.defaultdict(set)
    table = [checks.options(variant) for variant in variants]
    for name in sorted(set().union(*table).difference(checks._NOT_PAIRED)):
        for number, options in enumerate(table):
            owners[name, options.get(name)].add(number)
    return {
        (a, b)
        for a, b in itertools.combinations(owners, 2)
        if a[0] != b[0] and not owners[a].isdisjoint(owners[b])
    }


@functools.cache
def reachable(arch, _reachable=checks.reachable):
    return _reachable(arch)


@pytest.mark.slow
def test_the_cover_has_every_tile_and_every_pair_of_options(monkeypatch):
    monkeypatch.setattr(checks, "reachable", reachable)
    chosen = set(checks.select(90, every_tile=False))
    for variants in reachable(90).values():
        few = [variant for variant in variants if variant in chosen]
        assert set(map(checks.tile_of, few)) == set(map(checks.tile_of, variants))
        assert not pairs_of(variants) - pairs_of(few)


def random_launches(arch, generator):
    def size():
        return generator.randint(1, 2 ** generator.randint(1, 9)) << generator.randint(0, 9)

    def strides(rows, columns):
        padding = generator.choice([0, 0, 1, 4, 8, 16, 48])
        return generator.choice([(columns + padding, 1), (1, rows + padding), (3 * columns, 3)])

    pick, rows, columns = generator.choice, size(), size()
    aligned, axis, layout, dtype = pick([True, False]), pick([0, 1]), pick(LAYOUTS), pick(DTYPES)
    matrix = rows, columns, *strides(rows, columns)
    cast = probes.cast_of(matrix, generator)
    yield from probes.of_cast(cast, arch, aligned)
    yield from probes.of_list_and_groups(cast, arch, aligned, generator)
    if fused_tile_rules.fits_one_kernel(job := fused_probes.job_of(rows, 2 * columns, generator)):
        yield from fused.describe(job, arch, aligned)
    stack = [size() for _ in range(generator.randint(1, 3))]
    yield from packed_probes.of_sizes(min(size(), 256), stack, columns, arch, generator)
    yield from grouped_probes.of_sizes(size(), rows, columns, size(), arch, generator)
    yield packed_probes.of_experts(min(size(), 512), rows, columns, arch, generator)
    blocking = Blocking(axis, layout if cast.format.has_byte_scales else "linear")
    job = DequantizeJob(cast.format, dtype, rows, columns, blocking, (0, 0))
    yield dequantize.describe(job, arch, aligned)
    lines, inverse = ScaleLines(*matrix), pick([True, False])
    groups = pick([None, Groups(size(), 1, pick([torch.int32, torch.int64]))])
    yield swizzle.describe(SwizzleJob(lines, axis, inverse, groups), arch, aligned)
    items = (lines,) * pick([1, 2, 50]) + (ScaleLines(128, 4, 4, 1),) * pick([0, 1])
    job = SwizzleListJob(items, axis, inverse, pick([None, (0,) * len(items)]))
    yield swizzle.describe_list(job, arch, aligned)

    def on_lists(settings, *optional):
        names = ["grads", *(name for name in optional if pick([True, False]))]
        lists = Lists(**{name: (pick([dtype, torch.float32]),) * 2 for name in names})
        scalars = pick([({}, ("lr",)), ({"skip": torch.int32}, ())])
        return MultiTensorJob((rows, columns), lists, *scalars, settings)

    flags, either = generator.choices([True, False], k=6), ("masters", "steps")
    yield from scale.describe(on_lists(None, "out"), arch)
    yield from norms.describe(on_lists(NormSettings(*flags[:2])), arch)
    yield from adam.describe(on_lists(AdamSettings(*flags), *either, "max_exp_avg_sqs"), arch)
    yield from sgd.describe(on_lists(SgdSettings(*flags), *either, "momentum_buffers"), arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_the_probes_reach_whatever_random_calls_reach(arch):
    """By the audit's measure: each tile, and each pair of options."""
    probed, reached, generator = reachable(arch), collections.defaultdict(set), random.Random(5)
    for _ in range(3000):
        for launch in random_launches(arch, generator):
            reached[launch.function].add(launch.variant())
    for function, variants in reached.items():
        assert set(map(checks.tile_of, variants)) <= set(map(checks.tile_of, probed[function]))
        assert not pairs_of(variants) - pairs_of(probed[function]), function
