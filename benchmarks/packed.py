"""A packed layer beside nn.Linear in bf16, on the GPU if there is one.

python benchmarks/packed.py [--decoded] [--humming]

`--decoded` adds a decode of the whole weight before torch's GEMM, which shows where the kernel's
limit of tokens belongs. `--humming` adds that library's layer, and needs `humming-kernels`.
"""

import argparse
import copy
import functools

import torch
import torch.nn.functional as F

import blockscale as bs
from blockscale.bench import timing
from blockscale.layouts import cdiv
from blockscale.nn import QuantizedLinear

#: N x K in Llama-3-8B: o; q, k and v together; gate and up together; and down.
SHAPES = ("4096x4096", "6144x4096", "28672x4096", "4096x14336")
#: Each contender goes through this many bytes of weights, so that none is found in a cache.
ROTATED_BYTES = 280 << 20
_MX = {"group_size": 32, "scale_dtype": "float8e8m0"}
_NV = {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
HUMMING_CONFIGS = {
    "nvfp4": {"dtype": "float4e2m1", **_NV},
    "mxfp4": {"dtype": "float4e2m1", **_MX},
    "mxfp8": {"dtype": "float8e4m3", **_MX},
    "fp8": {"dtype": "float8e4m3", "scale_type": "tensor"},
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_128x128": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
Layers = dict[str, torch.nn.Module]


class DecodedLinear(QuantizedLinear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.linear(input, bs.dequantize(self.weight, input.dtype))


def humming_layer(plain: torch.nn.Linear, format: str) -> torch.nn.Module:
    from humming.layer import HummingLayer

    config, weight = dict(HUMMING_CONFIGS[format]), plain.weight
    layer = HummingLayer(*weight.shape, weight_config=config, torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def rotation(layer: torch.nn.Module) -> list[torch.nn.Module]:
    size = sum(tensor.nbytes for tensor in layer.state_dict().values())
    return [copy.deepcopy(layer) for _ in range(max(2, cdiv(ROTATED_BYTES, size)))]


def contenders(shape: str, options: argparse.Namespace, device: torch.device) -> Layers:
    features, depth = map(int, shape.split("x"))
    plain = torch.nn.Linear(depth, features, bias=False, device=device, dtype=torch.bfloat16)
    layers: Layers = {"bf16": plain}
    for name in options.formats:
        layers[name] = QuantizedLinear.from_linear(plain, name)
        if options.decoded:
            layers[f"{name} decoded"] = DecodedLinear(layers[name].weight)
        if options.humming:
            layers[f"{name} Humming"] = humming_layer(plain, name)
    return layers


def checked_tokens(layers: Layers, count: int) -> torch.Tensor:
    """Tokens for which each layer has just given the right product."""
    plain = layers["bf16"].weight
    x = torch.randn(count, plain.shape[1], dtype=plain.dtype, device=plain.device)
    for name, layer in layers.items():
        # Humming has cast the weight by its own rules, so only the format's error can be asked for.
        is_ours = isinstance(layer, QuantizedLinear)
        values = bs.dequantize(layer.weight, torch.float32) if is_ours else plain
        expected = x.double() @ values.double().T
        error = (layer(x) - expected).norm() / expected.norm()
        assert error < (3e-3 if is_ours else 0.2), f"{name} is off by {error:.1e} at {count} tokens"
    return x


def show(label: str, times: dict[str, float], unit: str) -> None:
    cells = [f"{name} {t:.1f} {unit} ({times['bf16'] / t:.2f}x)" for name, t in times.items()]
    print(f"{label:24}", " | ".join(cells), flush=True)


def time_layers(options: argparse.Namespace, device: torch.device) -> None:
    for shape in options.shapes:
        layers = contenders(shape, options, device)
        rotations = {name: rotation(layer) for name, layer in layers.items()}
        for count in options.tokens:
            x = checked_tokens(layers, count)
            calls = {k: [functools.partial(f, x) for f in each] for k, each in rotations.items()}
            show(f"{shape}, {count} tokens", timing.kernel_times(calls, device), "µs")
    # So small that the host is all of it. On a GPU, 64 tokens take a second launch.
    shape, counts = ("256x4096", (1, 64)) if device.type == "cuda" else ("16x32", (1,))
    layers = contenders(shape, options, device)
    for count in counts:
        x = checked_tokens(layers, count)
        hosts = {name: functools.partial(layer, x) for name, layer in layers.items()}
        show(f"host, {count} tokens", timing.host_times(hosts, device, 500), "µs")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp8"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256])
    parser.add_argument("--decoded", action="store_true")
    parser.add_argument("--humming", action="store_true")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = torch.zeros(1, device=options.device).device
    torch.manual_seed(0)
    with torch.no_grad():
        time_layers(options, device)


if __name__ == "__main__":
    main()
