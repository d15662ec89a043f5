"""A layer of packed experts beside transformers' routes in bf16, on the GPU if there is one.

python benchmarks/packed_experts.py [--compile] [--eager-tokens N ...]

The layer is Qwen3-30B-A3B's. On a GPU each route is replayed as a CUDA graph. `--compile` adds each
under torch.compile. `--eager-tokens` are timed without a graph, as a prompt is.
"""

import argparse
import copy
import functools
from collections.abc import Callable

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import blockscale as bs
from blockscale.bench import timing
from blockscale.nn.blocks.packed_experts import PackedExperts, pack
from blockscale.ops.gemm.expert_weights import stack

HIDDEN, INNER, TOP_K = 2048, 768, 8
#: The calls that take turns choose other experts, so that none is found in a cache.
ROUTINGS = 16
Layers = dict[str, Callable[..., torch.Tensor]]
Routing = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def layer_of(experts: int, route: str) -> torch.nn.Module:
    config = Qwen3MoeConfig(hidden_size=HIDDEN, moe_intermediate_size=INNER, num_experts=experts)
    config._experts_implementation = route
    with torch.device("meta"):
        return Qwen3MoeExperts(config).bfloat16()


def contenders(options: argparse.Namespace, device: torch.device) -> Layers:
    count, layers = options.experts, {}
    state = layer_of(count, "eager").to_empty(device=device).state_dict()
    state = {name: tensor.normal_(0, 0.02) for name, tensor in state.items()}
    # `eager` waits for the host, which no graph can. On a CPU, `batched_mm` only copies more.
    for route in "grouped_mm", "batched_mm" if device.type == "cuda" else "eager":
        layers[route] = layer_of(count, route)
        layers[route].load_state_dict(state, assign=True)
    for format in options.formats:
        weights = {}
        for name, parts in ("gate_up_proj", 2), ("down_proj", 1):
            casts = (bs.quantize(w, format) for expert in state[name] for w in expert.chunk(parts))
            weights[name] = stack(casts, count, parts)
        pack(layers.setdefault(format, layer_of(count, "eager")), weights)
    return layers


def routing(tokens: int, experts: int, device: torch.device) -> Routing:
    scores, chosen = torch.randn(tokens, experts, device=device).topk(TOP_K)
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device=device)
    return x, chosen, scores.softmax(1).bfloat16()


def check(layer: PackedExperts, plain: torch.nn.Module, arguments: Routing) -> None:
    """Against transformers' own code on the decoded weights."""
    decoded = copy.copy(plain)
    decoded._parameters = {
        name: layer.as_parameter(layer.packed(name)) for name in plain._parameters
    }
    actual, expected = layer(*arguments).float(), decoded(*arguments).float()
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()
    assert error < 0.02, f"{layer} is off by {error:.1e} at {len(actual)} tokens"


def show(label: str, times: dict[str, float], formats: list[str]) -> None:
    best = min(time for name, time in times.items() if name.split()[0] not in formats)
    cells = [f"{name} {time:.1f} µs ({best / time:.2f}x)" for name, time in times.items()]
    print(f"{label:20}", " | ".join(cells), flush=True)


def call_and_wait(layer: Callable[..., torch.Tensor], arguments: Routing) -> None:
    layer(*arguments)[0, 0].item()


def time_layers(options: argparse.Namespace, device: torch.device) -> None:
    layers, formats = contenders(options, device), options.formats
    for tokens in (*options.tokens, *options.eager_tokens):
        for format in formats:
            check(layers[format], layers["grouped_mm"], routing(tokens, options.experts, device))
    for tokens in options.eager_tokens:
        arguments, names = routing(tokens, options.experts, device), ["grouped_mm", *formats]
        calls = {name: functools.partial(call_and_wait, layers[name], arguments) for name in names}
        show(f"{tokens} tokens, eager", timing.host_times(calls, device, 1), formats)
    if options.compile:
        graphs = (name for name in layers if name != "eager")
        layers |= {f"{n} compiled": torch.compile(layers[n], dynamic=False) for n in graphs}
    for tokens in options.tokens:
        count = ROUTINGS if device.type == "cuda" else max(ROUTINGS // tokens, 1)
        routings = [routing(tokens, options.experts, device) for _ in range(count)]
        turns = {name: [functools.partial(f, *r) for r in routings] for name, f in layers.items()}
        show(f"{tokens} tokens", timing.kernel_times(turns, device), formats)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--eager-tokens", nargs="+", type=int, default=[])
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = torch.zeros(1, device=options.device).device
    torch.manual_seed(0)
    with torch.no_grad():
        time_layers(options, device)


if __name__ == "__main__":
    main()
