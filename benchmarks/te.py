"""`update_quantized` beside the native cast that it makes, on a GPU: `python benchmarks/te.py`."""

import functools

import torch

import blockscale as bs
import blockscale.te as te
from blockscale.bench import timing

E4M3, DEVICE = te.DType.kFloat8E4M3, torch.device("cuda", 0)
PAIR = functools.partial(bs.quantize_both, layout="linear")
CASES = {
    "MXFP8, rowwise": (
        te.MXFP8Quantizer(E4M3, columnwise=False),
        functools.partial(bs.quantize, format="mxfp8"),
    ),
    "MXFP8, both": (te.MXFP8Quantizer(E4M3), functools.partial(PAIR, format="mxfp8")),
    "NVFP4, both, Hadamard": (
        te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
        functools.partial(PAIR, format="nvfp4", transposed=True, hadamard=True),
    ),
    "FP8, both": (
        te.Float8CurrentScalingQuantizer(E4M3, DEVICE),
        functools.partial(PAIR, format="fp8", transposed=True),
    ),
}


def calls(quantizer, native, shape):
    x = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
    return {
        "te": functools.partial(quantizer.update_quantized, x, quantizer(x)),
        "native": functools.partial(native, x, out=native(x)),
    }


if __name__ == "__main__":
    for name, case in CASES.items():
        large = [calls(*case, (4096, 7168)) for _ in range(8)]
        kernel = timing.kernel_times(
            {key: [one[key] for one in large] * 8 for key in large[0]}, DEVICE
        )
        host = timing.host_times(calls(*case, (128, 128)), DEVICE, 500)
        figures = (
            f"{key}: kernel {kernel[key]:.1f} us, host {host[key]:.1f} us;" for key in kernel
        )
        print(f"{name}:", *figures, flush=True)
