"""Checks and times `MXFP8Quantizer.update_quantized`, as a script for Transformer Engine would.

    python examples/profile_mxfp8.py --shape 4096 7168 --source fp16 --directions rowwise

On a GPU the timed calls run in a CUDA graph, over up to eight buffers, which keeps L2 cold at the
default size but not at small ones. The same calls also run once outside the graph, in an NVTX range
named "update_quantized", for a profiler.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import blockscale.te as te
from blockscale.testing import assert_same_bytes, reference_quantize

SOURCES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DESTINATIONS = {
    "e4m3": (te.DType.kFloat8E4M3, "mxfp8"),
    "e5m2": (te.DType.kFloat8E5M2, "mxfp8_e5m2"),
}
#: Several times the L2 of any GPU.
COLD_BYTES = 600_000_000
ROUNDS = 7


def check(x: torch.Tensor, result: te.MXFP8Tensor, format: str, directions: list[str]) -> int:
    """Returns the bytes that a call must move."""
    moved = x.nbytes
    for direction in directions:
        expected = reference_quantize(x, format, direction=direction)
        rows, columns = expected.scales.shape
        scales = getattr(result, f"_{direction}_scale_inv")[:rows, :columns]
        assert_same_bytes(getattr(result, f"_{direction}_data"), expected.data.view(torch.uint8))
        assert_same_bytes(scales, expected.scales.view(torch.uint8))
        moved += expected.nbytes
    return moved


def seconds_on_gpu(run: Callable[[], None], laps: int = 8) -> float:
    with torch.cuda.nvtx.range("update_quantized"):
        run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(laps):
            run()
    times = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / laps)
    return statistics.median(times)


def seconds_on_cpu(run: Callable[[], None]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 7168), metavar=("M", "K"))
    parser.add_argument("--source", choices=SOURCES, default="bf16")
    parser.add_argument("--destination", choices=DESTINATIONS, default="e4m3")
    parser.add_argument("--directions", choices=("rowwise", "columnwise", "both"), default="both")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.shape) < 1:
        parser.error("--shape needs two positive sizes")

    element, format = DESTINATIONS[options.destination]
    directions = [way for way in ("rowwise", "columnwise") if options.directions in (way, "both")]
    quantizer = te.MXFP8Quantizer(
        element, rowwise="rowwise" in directions, columnwise="columnwise" in directions
    )
    first = torch.randn(options.shape, dtype=SOURCES[options.source], device=options.device)
    count = max(2, min(8, COLD_BYTES // first.nbytes))
    inputs = [first, *(torch.randn_like(first) for _ in range(count - 1))]
    results = [quantizer.make_empty(x.shape, dtype=x.dtype, device=x.device) for x in inputs]

    def run() -> None:
        for x, result in zip(inputs, results, strict=True):
            quantizer.update_quantized(x, result)

    run()
    moved = check(first, results[0], format, directions)
    if first.is_cuda:
        with torch.cuda.device(first.device):
            seconds = seconds_on_gpu(run) / count
    else:
        seconds = seconds_on_cpu(run) / count
    print(
        f"{options.source} to {options.destination}, {options.directions}, "
        f"{'x'.join(map(str, first.shape))} on {first.device}: equals the reference; "
        f"{seconds * 1e6:.1f} us, {moved / seconds / 1e9:.1f} GB/s"
    )


if __name__ == "__main__":
    main()
