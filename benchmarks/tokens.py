"""The time of a generated token in whole models, on the GPU if there is one. It needs transformers.

python benchmarks/tokens.py step [--layers N]   # Llama-3-8B with random weights; --tiny for a CPU
python benchmarks/tokens.py generate            # a pretrained model, through its `generate`

With OMP_NUM_THREADS=1 a CPU's figures are CPU time, which other programs disturb less.

Beside bf16 are "layers", which only has QuantizedLinears for its Linears, and "fused", which
is what `blockscale.hf.from_pretrained` gives. The head stays in bf16, as in a checkpoint. The bf16
model has the decoded weights, and the logits of the others are checked against its own first.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig, StaticCache

import blockscale as bs
from blockscale.nn import QuantizedLinear
from blockscale.nn.models.fusing import fuse_blocks

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = dict(zip(LLAMA_3_8B, (256, 128, 256, 2, 4, 2), strict=True))
ROUNDS = 7
#: Rounding to bf16 alone gave 6% after 32 narrower layers with the same gain, on a CPU.
TOLERANCE = 0.15

Models = dict[str, Any]


def variants(plain: Any, format: str) -> Models:
    """They share their tensors. `plain` gets the values that the packed weights decode to."""
    shared: dict[int, Any] = {id(parameter): parameter for parameter in plain.parameters()}
    for layer in plain.base_model.modules():
        if type(layer) is torch.nn.Linear:
            shared[id(layer)] = packed = QuantizedLinear.from_linear(layer, format).eval()
            layer.weight.copy_(bs.dequantize(packed.weight))
    layers, fused = (copy.deepcopy(plain, dict(shared)) for _ in range(2))
    fuse_blocks(fused)
    return {"bf16": plain, "layers": layers, "fused": fused}


class Decoder:
    """Gives a model the same token again and again, after a prompt."""

    def __init__(self, model: Any, prompt: torch.Tensor, steps: int, is_static: bool) -> None:
        self.model, self.prompt, self.steps = model, prompt, steps
        self.token = prompt[:, -1:].clone()
        self.is_static, self.graph = is_static, None
        if is_static:
            self.cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + steps)

    def restart(self) -> None:
        if self.is_static:
            self.cache.reset()  # in place, so a graph's addresses hold
        else:
            self.cache = DynamicCache(config=self.model.config)
        self.model(self.prompt, past_key_values=self.cache, logits_to_keep=1)

    def step(self) -> torch.Tensor:
        if self.graph is None:
            self.logits = self.model(self.token, past_key_values=self.cache).logits
        else:
            self.graph.replay()  # a static cache counts its tokens on the device
        return self.logits

    def capture(self) -> None:
        self.restart()
        self.step()  # compiles the kernels
        self.restart()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        self.graph = graph

    def two_steps(self) -> torch.Tensor:
        """The second shows whether the cache has advanced."""
        self.restart()
        return torch.cat([self.step().to(torch.float32, copy=True) for _ in range(2)])

    def milliseconds(self) -> float:
        self.restart()
        return per_token(lambda: [self.step() for _ in range(self.steps)], self.steps, self.token)


def per_token(run: Callable[[], object], count: int, beside: torch.Tensor) -> float:
    wait = torch.get_device_module(beside.device).synchronize
    is_serial = beside.is_cpu and torch.get_num_threads() == 1
    clock = time.process_time if is_serial else time.perf_counter
    wait()
    start = clock()
    run()
    wait()
    return (clock() - start) * 1e3 / count


def check(label: str, logits: dict[str, torch.Tensor], expected: torch.Tensor) -> None:
    errors = {k: ((y - expected).norm() / expected.norm()).item() for k, y in logits.items()}
    cells = " | ".join(f"{name} {error:.1e}" for name, error in errors.items())
    if not all(error < TOLERANCE for error in errors.values()):
        raise SystemExit(f"{label}: wrong logits, off by {cells}")
    print(f"{label + ', error':28}", cells, flush=True)


def show(label: str, timers: dict[str, Callable[[], float]]) -> None:
    """They take turns, because the speeds of both the GPU and the host drift."""
    _, *rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS + 1)]
    times = {name: statistics.median(each[name] for each in rounds) for name in timers}
    cells = [f"{name} {t:.2f} ms ({times['bf16'] / t:.2f}x)" for name, t in times.items()]
    print(f"{label:28}", " | ".join(cells), flush=True)


def time_step(options: argparse.Namespace, device: torch.device) -> None:
    """A graph has a static cache, and eager the growing one that `generate` takes by default."""
    config = LlamaConfig(**(TINY if options.tiny else LLAMA_3_8B))
    config.num_hidden_layers = options.layers or config.num_hidden_layers
    with device:
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, options.context), device=device)
    static = "CUDA graph" if device.type == "cuda" else "static cache"
    print(f"{config.num_hidden_layers} layers, after {options.context} tokens")
    for format in options.formats or ["nvfp4"]:
        models = variants(plain, format)
        expected = Decoder(plain, prompt, 2, is_static=False).two_steps()
        for mode in static, "eager":
            decoders = {
                name: Decoder(model, prompt, max(2, options.tokens or 16), mode == static)
                for name, model in models.items()
            }
            if mode == "CUDA graph":
                for decoder in decoders.values():
                    decoder.capture()
            label = f"{format}, {mode}"
            check(label, {name: each.two_steps() for name, each in decoders.items()}, expected)
            show(label, {name: each.milliseconds for name, each in decoders.items()})


def time_generate(options: argparse.Namespace, device: torch.device) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    count = options.tokens or 32
    long_prompt = torch.randint(len(tokenizer), (1, options.prompt), device=device)

    def milliseconds(model: Any) -> float:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        run = functools.partial(model.generate, **prompt, **lengths, do_sample=False)
        return per_token(run, count, prompt.input_ids)

    def prompt_milliseconds(model: Any) -> float:
        return per_token(functools.partial(model, long_prompt, logits_to_keep=1), 1, long_prompt)

    for format in options.formats or ["nvfp4", "mxfp8"]:
        plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
        models = variants(plain.to(device), format)
        logits = {k: Decoder(m, prompt.input_ids, 2, False).two_steps() for k, m in models.items()}
        check(format, logits, logits["bf16"])
        show(format, {name: functools.partial(milliseconds, m) for name, m in models.items()})
        timers = {name: functools.partial(prompt_milliseconds, m) for name, m in models.items()}
        show(f"{format}, prompt of {options.prompt}", timers)


def main() -> None:
    tables = {"step": time_step, "generate": time_generate}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=tables)
    parser.add_argument("--formats", nargs="+")
    parser.add_argument("--tokens", type=int, help="new ones in each round")
    parser.add_argument("--layers", type=int, help="of step; with fewer, the head counts for more")
    parser.add_argument("--context", type=int, default=128, help="of step: the prompt's tokens")
    parser.add_argument("--prompt", type=int, default=300, help="of generate: a prompt timed alone")
    parser.add_argument("--tiny", action="store_true", help="of step: a model that suits a CPU")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = torch.zeros(1, device=options.device).device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    torch.manual_seed(0)
    with torch.no_grad():
        tables[options.table](options, device)


if __name__ == "__main__":
    main()
