"""Times `grouped_matmul` in FP8 with row scales beside torch's grouped GEMM in bf16, in TFLOP/s.

python benchmarks/grouped.py [--tiles]

Groups are uneven, and the casts are not timed. Each result is checked first, and its relative error
is printed. "alone" is the product's kernel, without the table and the transposes before it.
"""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch

import blockscale as bs
from blockscale.bench import timing
from blockscale.gpu.audit.checks import faults
from blockscale.gpu.gemm.grouped import launches, tile_rules
from blockscale.gpu.gemm.grouped.tile_rules import GroupTile
from blockscale.gpu.runtime import launch
from blockscale.jobs.grouped import GroupedMatmulJob, Tensors
from blockscale.ops.gemm.grouped import job_of, parts

BF16 = torch.bfloat16
#: Groups, rows, N and K: Qwen3-MoE's two layers, a rank's part of DeepSeek-V3, and Mixtral.
SHAPES = ["128x131072x1536x2048", "128x131072x2048x768", "8x32768x4096x7168", "8x16384x28672x4096"]
DIRECTIONS = {
    "forward": ("rowwise", "rowwise"),
    "input gradient": ("rowwise", "columnwise"),
    "weight gradient": ("columnwise", "columnwise"),
}


def alternatives(job: GroupedMatmulJob, tile: GroupTile) -> list[GroupTile]:
    if job.sums_tokens:
        return [
            replace(tile, stages=3),
            replace(tile, band=16),
            replace(tile, columns=128, keeps_pairs=False),
        ]
    if job.b.axis == 0:
        return []
    return [
        replace(tile, stages=4),
        replace(tile, resident=0),
        *(replace(tile, band=band) for band in (2, 4, 16, 32)),
    ]


def name_of(tile: GroupTile) -> str:
    return f"{tile.rows}x{tile.columns} w{tile.warps} s{tile.stages} p{tile.resident} b{tile.band}"


def uneven(count: int, rows: int) -> list[int]:
    """Multiples of 16, as torch's weight gradient may need."""
    shares = torch.rand(count, generator=torch.Generator().manual_seed(0)) + 0.5
    sizes = (shares / shares.sum() * rows / 16).long() * 16
    sizes[-1] += rows - sizes.sum()
    return sizes.tolist()


def operands(
    shape: str, product: str, device: str
) -> tuple[list[torch.Tensor], list[bs.QuantizedTensor], torch.Tensor]:
    """Plain and cast, and the sizes."""
    count, rows, width, depth = map(int, shape.split("x"))
    sizes = torch.tensor(uneven(count, rows), device=device)
    first = rows, depth if product == "forward" else width
    second = (rows, depth) if product == "weight gradient" else (count, width, depth)
    groups = sizes, sizes if len(second) == 2 else torch.full_like(sizes, width)
    plain = [torch.randn(each, dtype=BF16, device=device) for each in (first, second)]
    casts = [
        bs.quantize_grouped(x, own, "fp8_row", direction=direction)
        for x, own, direction in zip(plain, groups, DIRECTIONS[product], strict=True)
    ]
    return plain, casts, sizes


def error_of(result: torch.Tensor, a: torch.Tensor, b: torch.Tensor, sizes: list[int]) -> float:
    """The largest of any group, against a loop of bf16 products with fp32 results."""
    if result.dim() == 3:
        triples = zip(result, (x.T for x in a.split(sizes)), b.split(sizes), strict=True)
    else:
        triples = zip(result.split(sizes), a.split(sizes), b, strict=True)
    errors = []
    for actual, left, right in triples:
        expected = torch.mm(left, right, torch.float32)
        errors.append((actual - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


def fits(job: GroupedMatmulJob, tile: GroupTile, arch: int) -> bool:
    """Compiles into Triton's cache on disk."""
    variants = [each.variant() for each in launches.describe(job, tile, arch, 1)]
    return not any(faults(launch.compile_variant(variant, arch)[1], arch) for variant in variants)


def other_tiles(shape: str, arch: int) -> dict[str, list[GroupTile]]:
    """Those that fit, for each product. They are compiled side by side."""
    pending = []
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        for product in DIRECTIONS:
            _, casts, sizes = operands(shape, product, "meta")
            job = replace(job_of(*casts, sizes, None, BF16), values_dtype=torch.uint8)
            for tile in alternatives(job, tile_rules.choose(job, arch)):
                pending.append((product, tile, pool.submit(fits, job, tile, arch)))
    return {
        product: [tile for name, tile, found in pending if name == product and found.result()]
        for product in DIRECTIONS
    }


def measure(shape: str, product: str, others: list[GroupTile], arch: int) -> None:
    (x, y), (a, b), sizes = operands(shape, product, "cuda")
    job, device, ends = job_of(a, b, sizes, None, BF16), x.device, sizes.cumsum(0).int()
    decoded = [bs.dequantize(q) for q in (a, b)]
    if product == "forward":
        y, decoded[1] = y.mT, decoded[1].mT
    out = bs.grouped_matmul(a, b, sizes)
    both = *parts(a, job.values_dtype), *parts(b, job.values_dtype)
    tensors = Tensors(*both, sizes, tokens=sizes, bias=sizes, out=out)

    def on_scratch(tile: GroupTile) -> list[timing.Call]:
        """All launches, and the last one alone."""
        words = launches.scratch(job, tile)
        given = [*tensors, *(torch.empty(size, device=device) for size in words)]
        addresses = [tensor.data_ptr() for tensor in given]
        described = launches.describe(job, tile, arch, launch.multiprocessors_of(device))
        kernels = [
            launch.bind(lambda _, some=some: some, device) for some in (described, described[-1:])
        ]
        return [functools.partial(kernel, given, addresses) for kernel in kernels]

    errors = {"fp8": error_of(out, *decoded, sizes.tolist())}
    left = x.T if job.sums_tokens else x
    calls = {
        "bf16": functools.partial(torch.nn.functional.grouped_mm, left, y, offs=ends),
        "fp8": functools.partial(bs.grouped_matmul, a, b, sizes),
    }
    for number, tile in enumerate([tile_rules.choose(job, arch), *others]):
        name, (whole, alone) = f"{name_of(tile)} alone" if number else "alone", on_scratch(tile)
        out.fill_(torch.nan)
        whole()
        errors[name], calls[name] = error_of(out, *decoded, sizes.tolist()), alone
    # The decode's rounding to bf16 and the result's are about 3e-3 of it.
    if wrong := [name for name, error in errors.items() if not error < 1e-2]:
        print(f"WRONG: {shape}, {product}: {errors}", flush=True)
    times = timing.kernel_times({k: [v] for k, v in calls.items() if k not in wrong}, device)
    work = 2 * job.rows * job.columns * job.width
    cells = [
        f"{name} {work / time / 1e6:.0f} ({times['bf16'] / time:.2f}x)"
        for name, time in times.items()
    ]
    print(f"{shape} {product}:", " | ".join(cells), f"| error {errors['fp8']:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="GxMxNxK")
    parser.add_argument("--products", nargs="+", default=list(DIRECTIONS), choices=DIRECTIONS)
    parser.add_argument("--tiles", action="store_true", help="time other tiles than the rule's too")
    options = parser.parse_args()
    arch = launch.device_arch(torch.device("cuda"))
    print(torch.cuda.get_device_name(), flush=True)
    others = other_tiles(options.shapes[0], arch) if options.tiles else {}
    for product in options.products:
        for shape in options.shapes:
            measure(shape, product, others.get(product, []), arch)


if __name__ == "__main__":
    main()
