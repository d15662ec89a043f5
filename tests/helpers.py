import os
import subprocess
import sys
from pathlib import Path

import torch

import blockscale as bs
from blockscale.testing import (
    TestTensor,
    assert_same_bytes,
    reference_dequantize,
    reference_quantize,
)

DATA = Path(__file__).parent / "data"
FORMATS = ("mxfp8", "mxfp8_e5m2")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
DIRECTIONS = ("rowwise", "columnwise")
LAYOUTS = ("linear", "swizzled")
CALLS = (*DIRECTIONS, "both", "both_transposed")


def as_bytes(tensor):
    return tensor.view(torch.uint8)


def sample(shape, dtype=torch.bfloat16, device="cpu"):
    """Magnitudes vary along both axes, so that a scale in the wrong place shows."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-8, 8, shape)).to(dtype).to(device)


def guarded(x, format="mxfp8", direction="rowwise", layout="linear", offset=0):
    options = {"direction": direction, "layout": layout, "dtype": x.dtype, "device": x.device}
    return TestTensor(x.shape, format, offset=offset, **options)


def results_of(call, x):
    """For each result of a call: the tensor whose single cast it equals, and its direction."""
    if call in DIRECTIONS:
        return [(x, call)]
    if call == "both":
        return [(x, "rowwise"), (x, "columnwise")]
    return [(x, "rowwise"), (x.reshape(x.shape[:-1].numel(), x.shape[-1]).T, "rowwise")]


def cast(call, x, format="mxfp8", layout="linear", out=None, **options):
    """Any of `CALLS`, with a tuple for `out` and for the result."""
    if call in DIRECTIONS:
        out = out and out[0]
        return (bs.quantize(x, format, direction=call, layout=layout, out=out, **options),)
    transposed = call == "both_transposed"
    return bs.quantize_both(x, format, layout=layout, transposed=transposed, out=out, **options)


def expected_of(call, x, format="mxfp8", layout="linear"):
    return [
        reference_quantize(source.cpu().contiguous(), format, direction=direction, layout=layout)
        for source, direction in results_of(call, x)
    ]


def check_results(results, call, x, format="mxfp8", layout="linear"):
    for result, expected in zip(results, expected_of(call, x, format, layout), strict=True):
        assert_same_bytes(result, expected)


def check_cast(call, x, format="mxfp8", layout="linear", offset=0):
    """Cast into poisoned, guarded buffers and compare with the reference on the CPU."""
    outs = [guarded(s, format, direction, layout, offset) for s, direction in results_of(call, x)]
    cast(call, x, format, layout, out=[out.quantized for out in outs])
    check_results(outs, call, x, format, layout)


def check_round_trip(x, format="mxfp8", direction="rowwise"):
    (expected,) = expected_of(direction, x, format)
    actual = bs.fake_quantize(x, format, direction=direction)
    assert_same_bytes(actual, reference_dequantize(expected))


def run_python(code, **environment):
    """In a fresh process, without the interpreter's switch. Returns what it prints."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-c", code], env=inherited | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
