"""Trains a small model through one of Transformer Engine's clients, in bf16 and quantized.

    python -m blockscale.te sweeps/te_clients.py layer-delayed
    python -m blockscale.te sweeps/te_clients.py megatron-experts --steps 200

Nothing here imports blockscale. Both runs start from the same weights and see the same batches of
Python's own source, as bytes. It exits with 1 unless:

- the mean loss of the last fifth of the steps is within 1% of bf16's, or 2% in NVFP4;
- that of bf16 has fallen below the entropy of single bytes, so the model uses its context;
- each of TE's linear modules errs as a quantized product does, and in bf16 none does.

The clients need accelerate and transformers, lightning, or megatron-core and a GPU.
"""

import argparse
import contextlib
import functools
import math
import sys
import sysconfig
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes

BYTES, WIDTH, INNER, HEADS, GROUPS, LAYERS = 256, 256, 512, 4, 2, 2
BATCH, CONTEXT = 16, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRODUCTS = te.Linear, te.LayerNormLinear, te.LayerNormMLP, te.GroupedLinear
#: Between the relative error of bf16, which is none, and that of 8 bits, which is about 3%.
LEAST_ERROR = 0.005

# Each client builds a model, and returns a function that takes a step and gives its loss.


def next_byte_loss(logits, tokens):
    return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


def layer(recipe, quantized, quantized_weights=False):
    """`TransformerLayer` under `autocast`, as in Transformer Engine's quickstart."""
    options = {"device": DEVICE, "dtype": torch.bfloat16}
    with te.quantized_model_init(quantized and quantized_weights, recipe()):
        blocks = [
            te.TransformerLayer(
                WIDTH,
                INNER,
                HEADS,
                GROUPS,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                params_dtype=torch.bfloat16,
                fuse_qkv_params=quantized_weights,
                device=DEVICE,
            )
            for _ in range(LAYERS)
        ]
    embedding = torch.nn.Embedding(BYTES, WIDTH, **options)
    head = torch.nn.Sequential(
        te.LayerNorm(WIDTH, **options), torch.nn.Linear(WIDTH, BYTES, **options)
    )
    angles = te.RotaryPositionEmbedding(WIDTH // HEADS)(CONTEXT)
    params = torch.nn.ModuleList([embedding, *blocks, head]).parameters()
    optimizer = te.optimizers.FusedAdam(params, master_weights=True)

    def step(tokens, rate):
        x = embedding(tokens[:, :-1].T)
        with te.autocast(enabled=quantized, recipe=recipe()):
            for block in blocks:
                x = block(x, rotary_pos_emb=angles)
        loss = next_byte_loss(head(x).transpose(0, 1), tokens)
        loss.backward()
        set_rate(optimizer, rate)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=BYTES,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def llama_step(model, optimizer, backward, tokens, rate):
    loss = next_byte_loss(model(tokens[:, :-1]).logits, tokens)
    backward(loss)
    set_rate(optimizer, rate)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def accelerate(quantized):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from accelerate.utils import TERecipeKwargs

    AcceleratorState._reset_state(True)  # a process otherwise keeps its first precision
    accelerator = Accelerator(
        mixed_precision="fp8" if quantized else "bf16",
        kwargs_handlers=[TERecipeKwargs()] if quantized else [],
    )
    model = llama().train()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    return functools.partial(llama_step, model, optimizer, accelerator.backward)


def lightning(quantized):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    fabric = Fabric(
        accelerator=DEVICE,
        devices=1,
        precision="transformer-engine" if quantized else "bf16-true",
        plugins=LightningEnvironment(),  # or Lightning starts MPI, to look for a cluster
    )
    model = fabric.setup_module(llama().to(torch.bfloat16).train())
    optimizer = te.optimizers.FusedAdam(model.parameters(), master_weights=True)
    optimizer = fabric.setup_optimizers(optimizer)
    return functools.partial(llama_step, model, optimizer, fabric.backward)


def megatron(quantized, recipe="delayed", experts=None, quantized_weights=False):
    """Megatron-Core's GPT, gradient buffers, optimizer and schedule, with two microbatches."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    if not torch.distributed.is_initialized():
        backend, store = "nccl" if DEVICE == "cuda" else "gloo", torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed())
    packed = quantized and quantized_weights
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        ffn_hidden_size=INNER,
        num_attention_heads=HEADS,
        num_query_groups=GROUPS,
        normalization="RMSNorm",
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        apply_rope_fusion=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        num_moe_experts=experts,
        moe_ffn_hidden_size=INNER if experts else None,
        moe_grouped_gemm=bool(experts),
        moe_aux_loss_coeff=0.01 if experts else 0.0,
        moe_token_dispatcher_type="alltoall",
        fp8="hybrid" if quantized else None,
        fp8_recipe=recipe,
        fp8_amax_history_len=16,
        fp8_amax_compute_algo="max",
        fp8_param=packed,
        finalize_model_grads_func=finalize_model_grads,
    )
    spec = get_gpt_layer_with_transformer_engine_spec(experts, bool(experts))
    model = GPTModel(config, spec, BYTES, CONTEXT, position_embedding_type="rope").to(DEVICE)
    for module in model.modules():  # Megatron's own layers would need Apex for it
        if isinstance(module, PRODUCTS):
            module.fuse_wgrad_accumulation = True
    sharding = {"use_distributed_optimizer": quantized_weights}
    buffers = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, fp8_param_gather=packed, **sharding
    )
    model = DistributedDataParallel(config, buffers, Float16Module(config, model))
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=0.0, bf16=True, params_dtype=torch.bfloat16, **sharding),
        [model],
        use_gloo_process_groups=False,
    )

    def mean_loss(losses):
        return losses.float().mean(), losses.detach().float().mean()

    def forward(microbatches, model):
        tokens = next(microbatches)
        return model(tokens[:, :-1], None, None, labels=tokens[:, 1:]), mean_loss

    def step(tokens, rate):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(tokens.chunk(2)),
            model=model,
            num_microbatches=2,
            seq_length=CONTEXT,
            micro_batch_size=BATCH // 2,
        )
        set_rate(optimizer, rate)
        optimizer.step()
        return sum(losses) / 2

    return step


CLIENTS = {
    "layer-delayed": functools.partial(layer, recipes.DelayedScaling),
    "layer-current": functools.partial(layer, recipes.Float8CurrentScaling),
    "layer-blockwise": functools.partial(layer, recipes.Float8BlockScaling),
    "layer-mxfp8": functools.partial(layer, recipes.MXFP8BlockScaling),
    "layer-nvfp4": functools.partial(layer, recipes.NVFP4BlockScaling),
    "layer-fp8-weights": functools.partial(
        layer, recipes.Float8CurrentScaling, quantized_weights=True
    ),
    "accelerate": accelerate,
    "lightning": lightning,
    "megatron": megatron,
    "megatron-experts": functools.partial(megatron, experts=4),
    "megatron-fp8-weights": functools.partial(
        megatron, recipe="tensorwise", quantized_weights=True
    ),
}


def recording_errors(errors):
    """For each linear module that runs, how far its result is from its unquantized one."""

    def compare(module, arguments, options, result):
        if isinstance(module, PRODUCTS):
            with torch.no_grad(), te.autocast(enabled=False):
                exact = module.forward(*arguments, **options)
                got, exact = (r[0] if isinstance(r, tuple) else r for r in (result, exact))
                errors[module] = float((got - exact).float().norm() / exact.float().norm())

    return torch.nn.modules.module.register_module_forward_hook(compare, with_kwargs=True)


def train(quantized, batches, options):
    """The loss of each step, and the modules' errors in the first."""
    torch.manual_seed(options.seed)
    step, count, losses, errors = CLIENTS[options.client](quantized), len(batches), [], {}
    for n, tokens in enumerate(batches):
        rate = options.lr * min(10 * (n + 1) / count, (1 + math.cos(math.pi * n / count)) / 2)
        # Trained layers err less, since their results have a large common part.
        with recording_errors(errors) if n == 0 else contextlib.nullcontext():
            losses.append(step(tokens, rate).detach())
    return torch.stack(losses).cpu(), list(errors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("client", choices=CLIENTS)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    shares = text.bincount() / len(text)
    entropy = float(torch.special.entr(shares).sum())
    generator = torch.Generator().manual_seed(options.seed)
    starts = torch.randint(len(text) - CONTEXT, (options.steps, BATCH), generator=generator)
    batches = text.unfold(0, CONTEXT + 1, 1)[starts].long().to(DEVICE)

    start = time.perf_counter()
    plain, plain_errors = train(False, batches, options)
    quantized, errors = train(True, batches, options)
    expected, got = (float(run[-(options.steps // 5 or 1) :].mean()) for run in (plain, quantized))
    gap, bound = got / expected - 1, 0.02 if "nvfp4" in options.client else 0.01
    checks = {
        f"the losses differ by more than {bound:.0%}": abs(gap) <= bound,
        f"bf16 does not beat the entropy of {entropy:.3f}": expected < entropy,
        "a linear module is not quantized": min(errors, default=0) > LEAST_ERROR,
        "bf16 is quantized": max(plain_errors, default=0) < LEAST_ERROR,
    }
    faults = [fault for fault, holds in checks.items() if not holds]
    print(
        f"{options.client} on {DEVICE}, {options.steps} steps from {plain[0]:.3f}: "
        f"bf16 {expected:.4f}, quantized {got:.4f} ({gap:+.2%}); {len(errors)} modules err by "
        f"{min(errors, default=0):.1%} to {max(errors, default=0):.1%}; "
        f"{time.perf_counter() - start:.0f} s; {'FAILED: ' + ', '.join(faults) if faults else 'ok'}"
    )
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
