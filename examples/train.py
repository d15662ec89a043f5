"""Trains a small transformer on Python's own library source, in bf16 and then with each recipe.

    python examples/train.py --recipe fp8 --recipe nvfp4 --plot loss.svg
    torchrun --nproc-per-node 2 examples/train.py --recipe fp8 --fsdp

Every run starts from the same weights and sees the same batches. The tokens are bytes. On a CPU,
add `--width 128 --layers 2 --context 64`. The plot needs matplotlib.
"""

import argparse
import math
import os
import sysconfig
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import blockscale as bs

HEAD = 64
EVALUATIONS, EVALUATION_BATCHES = 20, 8


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(
            rotate(q, turns), rotate(k, turns), v, is_causal=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Rotary position embedding."""
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * turns).flatten(-2).to(heads.dtype)


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(256, width), nn.RMSNorm(width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.lm_head = nn.Linear(width, 256, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        positions = torch.arange(tokens.shape[1] - 1, device=tokens.device)
        rates = 1e4 ** -(torch.arange(0, HEAD, 2, device=tokens.device) / HEAD)
        turns = torch.exp(1j * positions[:, None] * rates)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x = self.embedding(tokens[:, :-1])
            for block in self.blocks:
                x = block(x, turns)
            logits = self.lm_head(self.norm(x))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def read_text(device: torch.device) -> list[Tensor]:
    """The bytes to train on, and those of every tenth file, to evaluate on."""
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    files = [f for f in files if f.parent.name not in ("test", "site-packages", "encodings")]
    parts = [f for i, f in enumerate(files) if i % 10], files[::10]
    texts = (bytearray(b"".join(file.read_bytes() for file in part)) for part in parts)
    return [torch.frombuffer(text, dtype=torch.uint8).to(device) for text in texts]


def draw_batches(text: Tensor, count: int, options: argparse.Namespace) -> Tensor:
    """This rank's share of batches that do not depend on the number of ranks."""
    generator = torch.Generator().manual_seed(options.seed)
    starts = torch.randint(len(text) - options.context, (count, options.batch), generator=generator)
    if dist.is_initialized():
        starts = starts.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    return text.unfold(0, options.context + 1, 1)[starts.to(text.device)]


def build(recipe: str, device: torch.device, options: argparse.Namespace) -> nn.Module:
    torch.manual_seed(options.seed)
    model = Transformer(options.width, options.layers).to(device)
    if recipe != "bf16":
        bs.nn.convert(model, recipe, skip=["lm_head"])
    if not dist.is_initialized():
        return model
    torch.manual_seed(options.seed + dist.get_rank())  # each rank rounds with bits of its own
    if not options.fsdp:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module)
    return model


@torch.no_grad()
def evaluate(model: nn.Module, batches: Tensor) -> float:
    loss = torch.stack([model(batch.long()) for batch in batches]).mean()
    if dist.is_initialized():
        dist.all_reduce(loss.div_(dist.get_world_size()))
    return loss.item()


def train(recipe: str, texts: list[Tensor], options: argparse.Namespace) -> dict[int, float]:
    """The loss on held-out text, by step."""
    model, steps = build(recipe, texts[0].device, options), options.steps
    optimizer = bs.optim.AdamW(model.parameters(), options.lr, (0.9, 0.95), max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(10 * (n + 1) / steps, (1 + math.cos(math.pi * n / steps)) / 2)
    )
    held_out, losses = draw_batches(texts[1], EVALUATION_BATCHES, options), {}
    for step, batch in enumerate(draw_batches(texts[0], steps, options), 1):
        model(batch.long()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if (steps - step) % math.ceil(steps / EVALUATIONS) == 0:
            losses[step] = evaluate(model, held_out)
    return losses


def plot(curves: dict[str, dict[int, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    whole, relative = figure.subplots(1, 2)
    for recipe, losses in curves.items():
        color = "black" if recipe == "bf16" else None
        whole.plot(losses.keys(), losses.values(), label=recipe, color=color)
        excess = [100 * (loss / curves["bf16"][step] - 1) for step, loss in losses.items()]
        relative.plot(losses.keys(), excess, color=color)
    whole.set(xlabel="Step", ylabel="Held-out loss, nats per byte")
    relative.set(xlabel="Step", ylabel="Above bf16's loss, %")
    whole.legend()
    figure.savefig(path)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--recipe", action="append", help="may be repeated; mxfp8 by default")
    sizes = {"steps": 600, "width": 512, "layers": 6, "batch": 32, "context": 256, "seed": 0}
    for name, default in (sizes | {"lr": 1e-3}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="%(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, in place of DDP")
    parser.add_argument("--plot", metavar="FILE", help="draws the losses")
    options = parser.parse_args()
    options.recipe = options.recipe or ["mxfp8"]
    try:
        for recipe in options.recipe:
            bs.nn.get_recipe(recipe)
    except ValueError as error:
        parser.error(str(error))
    if options.width % HEAD or options.batch % int(os.environ.get("WORLD_SIZE", 1)):
        parser.error(f"--width must be a multiple of {HEAD}, and --batch of the number of ranks")
    return options


def main() -> None:
    options = parse()
    device = torch.device(options.device)
    if "LOCAL_RANK" in os.environ:
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    speaks = not dist.is_initialized() or dist.get_rank() == 0
    texts, curves = read_text(device), {}
    for recipe in ("bf16", *options.recipe):
        start = time.perf_counter()
        curves[recipe] = train(recipe, texts, options)
        loss, baseline = (curves[name][options.steps] for name in (recipe, "bf16"))
        if speaks:
            seconds = time.perf_counter() - start
            print(
                f"{recipe}: loss {loss:.4f} ({loss / baseline - 1:+.2%}) in {seconds:.0f} s",
                flush=True,
            )
    if options.plot and speaks:
        plot(curves, options.plot)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
