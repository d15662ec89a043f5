"""A training step of whole transformers models, with the GPU's time split by kind of kernel.

python benchmarks/models.py MODEL [VARIANT]...

MODEL is llama-8b (4 of its layers), llama-1b, qwen3-moe (2 layers of Qwen3-30B-A3B), or tiny, which
also runs on a CPU. A variant is bf16, torchao, liger (its norms and gates or experts, in bf16) or a
recipe. With the suffix `+compile` each decoder layer is compiled, and `+unfused` gives `convert`
the option `fuse=False`. The default is bf16 and the FP8 recipes. Speeds are multiples of the first
variant's.

The weights are random bf16, and the head stays in bf16. A step is forward with the loss, and
backward, without an optimizer.
"""

import collections
import math
import re
import statistics
import sys
import time
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM

import blockscale as bs
from blockscale.nn.recipes import RECIPES


def _config(kind, layers, hidden, heads, key_heads, vocabulary, **fields):
    return AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        use_cache=False,
        **fields,
    )


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
#: Each with the shape of its batch of tokens.
MODELS = {
    "llama-8b": (_config("llama", 4, 4096, 32, 8, 16032, intermediate_size=14336), (2, 4096)),
    "llama-1b": (
        _config("llama", 16, 2048, 32, 8, 128256, intermediate_size=8192, tie_word_embeddings=True),
        (2, 2048),
    ),
    "qwen3-moe": (_config("qwen3_moe", 2, 2048, 32, 4, 6336, head_dim=128, **_EXPERTS), (4, 4096)),
    "tiny": (_config("llama", 2, 128, 4, 2, 256, intermediate_size=256), (2, 64)),
}
DEFAULT_VARIANTS = "bf16", "fp8", "fp8_delayed", "fp8_row", "fp8_block"
#: The first pattern that a kernel's name matches gives its kind.
KINDS = {
    "attention": r"flash|fmha|sdpa|attention|cudnn",
    "GEMMs": r"nvjet|gemm|cutlass|cublas|^(tokens|weights)_kernel$",
    "compiled": r"^triton_",
    "torch": r"at::|^Mem(cpy|set)|softmax",
    "blockscale": r"^[a-z_]+_kernel$",
    "other": r"",
}
ROUNDS = 7


def build(config, variant, device):
    method, _, option = variant.partition("+")
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    if method == "torchao":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
    elif method == "liger":
        from liger_kernel import transformers as liger

        patch = getattr(liger, f"apply_liger_kernel_to_{config.model_type}")
        # It also replaces names in the model's module, which the other variants share.
        with mock.patch.dict(vars(sys.modules[type(model).__module__])):
            patch(model=model, fused_linear_cross_entropy=False)
    elif method != "bf16":
        bs.nn.convert(model, method, fuse=option != "unfused")
    if option == "compile":
        for layer in model.model.layers:
            layer.compile()
    return model


def step(model, tokens):
    """The loss, and the wall time in ms."""
    torch.get_device_module(tokens.device).synchronize()
    start = time.perf_counter()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    result = loss.item(), (time.perf_counter() - start) * 1e3  # `item` waits for backward too
    model.zero_grad()
    return result


def kernel_milliseconds(model, tokens):
    """By kind. A dependent launch counts from the end of the kernel that it waits for."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step(model, tokens)
    kernels = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    times, busy_until = collections.Counter(), 0
    for event in sorted(kernels, key=lambda event: event.time_range.start):
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.name))
        start = max(busy_until, event.time_range.start)
        busy_until = max(busy_until, event.time_range.end)
        times[kind] += (busy_until - start) / 1e3
    return times


def warm_up(config, variant, tokens):
    """The model, and its peak GB without what other variants hold."""
    held = torch.cuda.memory_allocated() if tokens.is_cuda else 0
    model = build(config, variant, tokens.device)
    step(model, tokens)  # compiles
    if not tokens.is_cuda:
        return model, math.nan
    torch.cuda.reset_peak_memory_stats()
    step(model, tokens)
    return model, (torch.cuda.max_memory_allocated() - held) / 1e9


def measure(config, variants, tokens):
    """A row for each. They take turns, because the speeds of both the GPU and the host drift."""
    models, peaks = zip(*(warm_up(config, variant, tokens) for variant in variants), strict=True)
    rounds = []
    for _ in range(ROUNDS):
        # Of two steps the second counts, which finds the caches as a training loop leaves them.
        rounds.append([[step(model, tokens) for _ in range(2)][-1] for model in models])
    first = statistics.median(turns[0][1] for turns in rounds)
    for model, peak, *steps in zip(models, peaks, *rounds, strict=True):
        ms = statistics.median(ms for _, ms in steps)
        row = {"loss": steps[-1][0], "step ms": ms, "speed": first / ms, "peak GB": peak}
        if tokens.is_cuda:
            kernels = kernel_milliseconds(model, tokens)
            row |= {"kernels ms": kernels.total()} | {kind: kernels[kind] for kind in KINDS}
        yield row


def main(name=None, *variants):
    methods = "bf16", "torchao", "liger", *RECIPES
    known = {method + suffix for method in methods for suffix in ("", "+compile")}
    known |= {f"{recipe}+unfused" for recipe in RECIPES}
    has_gpu = torch.cuda.is_available()
    if name not in MODELS or set(variants) - known or not (has_gpu or name == "tiny"):
        sys.exit(__doc__)
    print(f"{torch.cuda.get_device_name() if has_gpu else 'CPU'}, torch {torch.__version__}")
    config, shape = MODELS[name]
    tokens = torch.randint(config.vocab_size, shape, device="cuda" if has_gpu else "cpu")
    variants = variants or DEFAULT_VARIANTS
    rows = measure(config, variants, tokens)
    for number, (variant, row) in enumerate(zip(variants, rows, strict=True)):
        if number == 0:
            print(f"{name:20}", *(f"{column:>10}" for column in row))
        print(f"{variant:20}", *(f"{value:10.2f}" for value in row.values()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
