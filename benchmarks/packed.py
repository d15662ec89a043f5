"""The tables of packed weights in docs/performance.md, on the GPU if there is one.

python benchmarks/packed.py layers      # QuantizedLinear beside nn.Linear in bf16
python benchmarks/packed.py generate    # a whole model; needs transformers
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable

import torch

import blockscale as bs
from blockscale.bench import timing
from blockscale.layouts import cdiv
from blockscale.nn import QuantizedLinear

#: N x K in Llama-3-8B: o; q, k and v together; gate and up together; and down.
SHAPES = ("4096x4096", "6144x4096", "28672x4096", "4096x14336")
#: Each contender goes through this many bytes of weights, so that none is found in a cache.
ROTATED_BYTES = 280 << 20
NEW_TOKENS, ROUNDS = 32, 7


def rotation(layer: torch.nn.Module) -> list[torch.nn.Module]:
    size = sum(tensor.nbytes for tensor in layer.state_dict().values())
    return [copy.deepcopy(layer) for _ in range(max(2, cdiv(ROTATED_BYTES, size)))]


def contenders(shape: str, formats: list[str], device: torch.device) -> dict[str, torch.nn.Module]:
    features, depth = map(int, shape.split("x"))
    plain = torch.nn.Linear(depth, features, bias=False, device=device, dtype=torch.bfloat16)
    return {"bf16": plain} | {name: QuantizedLinear.from_linear(plain, name) for name in formats}


def checked_tokens(layers: dict[str, torch.nn.Module], count: int) -> torch.Tensor:
    """Tokens for which each packed layer has just given the right product."""
    plain = layers["bf16"].weight
    x = torch.randn(count, plain.shape[1], dtype=plain.dtype, device=plain.device)
    for name, layer in layers.items():
        if isinstance(layer, QuantizedLinear):
            expected = x.double() @ bs.dequantize(layer.weight, torch.float32).double().T
            error = (layer(x) - expected).norm() / expected.norm()
            assert error < 3e-3, f"{name} is off by {error:.1e} for {count} tokens"
    return x


def show(label: str, times: dict[str, float], unit: str) -> None:
    cells = [f"{name} {t:.1f} {unit} ({times['bf16'] / t:.2f}x)" for name, t in times.items()]
    print(f"{label:24}", " | ".join(cells), flush=True)


def time_layers(options: argparse.Namespace, device: torch.device) -> None:
    for shape in options.shapes:
        layers = contenders(shape, options.formats, device)
        rotations = {name: rotation(layer) for name, layer in layers.items()}
        for count in options.tokens:
            x = checked_tokens(layers, count)
            calls = {k: [functools.partial(f, x) for f in each] for k, each in rotations.items()}
            show(f"{shape}, {count} tokens", timing.kernel_times(calls, device), "µs")
    layers = contenders("16x32", options.formats, device)  # so small that the host is all of it
    x = torch.ones(1, 1, 32, dtype=torch.bfloat16, device=device)
    hosts = {name: functools.partial(layer, x) for name, layer in layers.items()}
    show("host", timing.host_times(hosts, device, 500), "µs")


def time_generate(options: argparse.Namespace, device: torch.device) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    models = {"bf16": plain} | {name: copy.deepcopy(plain) for name in options.formats}
    for name in options.formats:
        body = models[name].base_model  # the head stays in bf16, as in a checkpoint
        for path, layer in list(body.named_modules()):
            if type(layer) is torch.nn.Linear:
                body.set_submodule(path, QuantizedLinear.from_linear(layer, name))

    def per_token(generate: Callable[..., torch.Tensor]) -> float:
        start = time.perf_counter()
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        generate(**prompt, **lengths, do_sample=False).cpu()
        return (time.perf_counter() - start) * 1e3 / NEW_TOKENS

    _, *rounds = [{k: per_token(m.generate) for k, m in models.items()} for _ in range(ROUNDS + 1)]
    show("a token", {k: statistics.median(times[k] for times in rounds) for k in models}, "ms")


def main() -> None:
    tables = {"layers": time_layers, "generate": time_generate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp8"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        tables[options.table](options, torch.zeros(1, device=options.device).device)


if __name__ == "__main__":
    main()
