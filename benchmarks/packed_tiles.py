"""Times the tile that `gpu/gemm/tile_rules.py` chooses for a packed weight, beside the others.

python benchmarks/packed_tiles.py

It compiles on all cores first, and checks each tile's result before it times it.
"""

import argparse
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import torch
from packed import ROTATED_BYTES, SHAPES

import blockscale as bs
from blockscale.bench import timing
from blockscale.gpu.audit.checks import faults
from blockscale.gpu.gemm import packed, tile_rules
from blockscale.gpu.gemm.tile_rules import Chip, DotTile, Tile, WarpTile
from blockscale.gpu.runtime import launch
from blockscale.jobs import Kernel
from blockscale.jobs.gemm import PackedJob
from blockscale.layouts import cdiv
from blockscale.ops.gemm.product import operand_of

BF16 = torch.bfloat16


def job_of(format: str, shape: str, tokens: int) -> PackedJob:
    rows, depth = map(int, shape.split("x"))
    weight = operand_of(bs.empty((rows, depth), format, device="meta"))
    return PackedJob((tokens, depth), BF16, weight, False, None, BF16)


def candidates(job: PackedJob, chip: Chip) -> list[Tile]:
    """The rule's choice comes first."""
    tiles, whole = [tile_rules.choose([job], chip)], 1 << (job.tokens - 1).bit_length()
    if whole <= 16:
        columns = max(whole, job.weight.format.element.bits // 2)
        sizes = product((16, 32), (4, 8, 16))
        tiles += [WarpTile(rows, columns, warps) for rows, warps in sizes]
    if whole >= 8:
        counts = [count for count in (64, 128, 256) if count <= whole] or [max(whole, 16)]
        depth, sides = 256 if whole < 64 else 128, ((64, 4), (128, 8))
        tiles += [
            DotTile(rows, tokens, warps, depth, splits, stages)
            for (rows, warps), tokens, splits, stages in product(
                sides, counts, (1, 2, 4), (3, 4, 6)
            )
        ]
    return [*dict.fromkeys(tile_rules.fit(tile, [job], chip, True) for tile in tiles)]


def fits(job: PackedJob, tile: Tile, arch: int) -> bool:
    """Compiles into Triton's cache on disk."""
    variants = [each.variant() for each in packed.describe([job], tile, arch)]
    return not any(faults(launch.compile_variant(variant, arch)[1], arch) for variant in variants)


def usable_tiles(jobs: list[PackedJob], chip: Chip) -> dict[PackedJob, list[Tile]]:
    variants = {
        (job, tile): packed.describe([job], tile, chip.arch)[-1].variant()
        for job in jobs
        for tile in candidates(job, chip)
    }
    examples = {variant: pair for pair, variant in variants.items()}
    print(f"compiling {len(examples)} kernels", flush=True)
    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, context) as pool:
        found = {key: pool.submit(fits, *pair, chip.arch) for key, pair in examples.items()}
    return {
        job: [tile for tile in candidates(job, chip) if found[variants[job, tile]].result()]
        for job in jobs
    }


def name_of(tile: Tile) -> str:
    size = f"{tile.rows}x{tile.tokens}"
    if isinstance(tile, WarpTile):
        return f"mma {size} w{tile.warps}"
    return f"dot {size}x{tile.depth} w{tile.warps} /{tile.splits} s{tile.stages}"


def time_tiles(
    job: PackedJob, tiles: list[Tile], arch: int, device: torch.device
) -> dict[str, float]:
    (tokens, rows), format = job.shape, job.weight.format
    x, values = (torch.randn(n, job.depth, dtype=BF16, device=device) for n in job.shape)
    count = max(2, cdiv(ROTATED_BYTES, values.numel() * format.element.bits // 8))
    weights = [bs.quantize(values, format) for _ in range(count)]
    expected = x.double() @ bs.dequantize(weights[0], torch.float32).double().T
    y = x.new_empty(tokens, rows)

    def run(kernel: Kernel, weight: bs.QuantizedTensor) -> None:
        tensors = x, *weight._buffers, y
        kernel(tensors, [tensor.data_ptr() for tensor in tensors])

    plains = [values.clone() for _ in range(max(2, cdiv(ROTATED_BYTES, values.nbytes)))]
    calls = {"bf16": [functools.partial(torch.nn.functional.linear, x, each) for each in plains]}
    for tile in tiles:
        kernel = packed.plan_packed([job], device, arch, tile)
        y.fill_(torch.nan)
        run(kernel, weights[0])
        if (error := (y - expected).norm() / expected.norm()) < 3e-3:
            calls[name_of(tile)] = [functools.partial(run, kernel, weight) for weight in weights]
        else:
            print(f"WRONG by {error:.1e}: {format.name}, {job.shape}, {tile}", flush=True)
    return timing.kernel_times(calls, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp8"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256])
    parser.add_argument("--best", type=int, default=4, help="how many tiles to print")
    options = parser.parse_args()
    device = torch.device("cuda", torch.cuda.current_device())
    arch = launch.device_arch(device)
    chip = Chip(arch, arch, launch.multiprocessors_of(device))
    jobs = [job_of(*case) for case in product(options.formats, options.shapes, options.tokens)]
    for job, tiles in usable_tiles(jobs, chip).items():
        times, chosen = time_tiles(job, tiles, arch, device), name_of(candidates(job, chip)[0])
        names = [chosen, *sorted(times.keys() - {"bf16"}, key=times.get)[: options.best]]
        cells = [f"{name} {times.get(name, torch.nan):.1f}" for name in ("bf16", *names)]
        label = f"{job.weight.format.name} {job.weight.rows}x{job.depth}, {job.tokens} tokens, µs:"
        print(label, " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
