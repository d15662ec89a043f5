"""Trains a small transformer on Python's own library source, in bf16 and then with each recipe.

    python examples/train.py --recipe fp8 --recipe nvfp4 --plot loss.svg
    python examples/train.py --recipe all --plot loss.svg
    python examples/train.py --recipe fp8_row --experts 8
    torchrun --nproc-per-node 2 examples/train.py --recipe fp8 --fsdp

Separate processes can train a curve each, to be plotted together:

    python examples/train.py --recipe bf16 --save bf16.json
    python examples/train.py --recipe fp8 --no-baseline --save fp8.json
    python examples/train.py --load bf16.json fp8.json --plot loss.svg

Every run starts from the same weights and sees the same batches. The tokens are bytes. On a CPU,
add `--width 128 --layers 2 --context 64`. The plot needs matplotlib, and `--experts`, which makes
each MLP a mixture of experts, needs transformers.
"""

import argparse
import importlib.util
import json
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
from blockscale.nn.recipes import RECIPES

HEAD = 64
EVALUATIONS, EVALUATION_BATCHES = 20, 8
#: With their defaults. Curves can be compared only if they agree in all of these.
SETTINGS = {
    "steps": 600,
    "width": 512,
    "layers": 6,
    "experts": 0,
    "batch": 32,
    "context": 256,
    "seed": 0,
    "lr": 1e-3,
}

#: For each recipe, the loss on held-out text by step.
Curves = dict[str, dict[int, float]]


class MLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.gate_up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(self.norm(x)).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


def mixture(width: int, experts: int) -> nn.Module:
    """Qwen3's, in which each token chooses two experts."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

    config = qwen3.Qwen3MoeConfig(
        hidden_size=width,
        moe_intermediate_size=width,
        num_experts=experts,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        experts_implementation="eager",  # which follows autocast
    )
    block = qwen3.Qwen3MoeSparseMoeBlock(config)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    return nn.Sequential(nn.RMSNorm(width, eps=1e-5), block)


class Block(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = mixture(width, experts) if experts else MLP(width, 3 * width)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(
            rotate(q, turns), rotate(k, turns), v, is_causal=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Rotary position embedding."""
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * turns).flatten(-2).to(heads.dtype)


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, experts: int = 0) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(256, width), nn.RMSNorm(width)
        self.blocks = nn.ModuleList(Block(width, experts) for _ in range(layers))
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
    model = Transformer(options.width, options.layers, options.experts).to(device)
    if recipe != "bf16":
        bs.nn.convert(model, recipe)  # which also fuses its blocks
    if not dist.is_initialized():
        return model
    torch.manual_seed(options.seed + dist.get_rank())  # each rank rounds with bits of its own
    if not options.fsdp:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    # Without a mesh, FSDP takes the machine's GPU whichever device was asked for.
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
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


def save(curves: Curves, options: argparse.Namespace) -> None:
    settings = {name: getattr(options, name) for name in SETTINGS}
    options.save.write_text(json.dumps({"settings": settings, "curves": curves}))


def load(options: argparse.Namespace) -> Curves:
    """Without a recipe to train, `options` takes the settings of the first file."""
    curves: Curves = {}
    for path in options.load:
        saved = json.loads(path.read_text())
        if not (curves or options.recipe):
            vars(options).update(saved["settings"])
        for name, value in saved["settings"].items():
            if value != (wanted := getattr(options, name)):
                raise SystemExit(
                    f"{path} was trained with --{name} {value}, the others with {wanted}"
                )
        for recipe, losses in saved["curves"].items():
            curves[recipe] = {int(step): loss for step, loss in losses.items()}
    return curves


def summary(recipe: str, curves: Curves, step: int) -> str:
    loss = curves[recipe][step]
    excess = f" ({loss / curves['bf16'][step] - 1:+.2%})" if "bf16" in curves else ""
    return f"{recipe}: loss {loss:.4f}{excess}"


def plot(curves: Curves, path: Path) -> None:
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
    parser.add_argument(
        "--recipe",
        action="append",
        choices=["bf16", *RECIPES, "all"],
        help="may be repeated; without --load, mxfp8 by default",
    )
    for name, default in SETTINGS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="%(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, in place of DDP")
    parser.add_argument("--no-baseline", action="store_true", help="does not add bf16")
    files = {"metavar": "FILE", "type": Path}
    parser.add_argument("--save", **files, help="writes the losses as JSON")
    parser.add_argument("--load", **files, nargs="+", default=[], help="adds saved losses")
    parser.add_argument("--plot", **files, help="draws the losses")
    options = parser.parse_args()
    named = options.recipe or ([] if options.load else ["mxfp8"])
    options.recipe = [one for name in named for one in (RECIPES if name == "all" else [name])]
    if options.width % HEAD or options.batch % int(os.environ.get("WORLD_SIZE", 1)):
        parser.error(f"--width must be a multiple of {HEAD}, and --batch of the number of ranks")
    if options.experts < 0 or options.experts == 1:
        parser.error("--experts must be 2 or more, or 0 for plain MLPs")
    for path in options.load:
        if not path.is_file():
            parser.error(f"there is no file {path}")
    # These would otherwise fail only after the training.
    for path in (options.save, options.plot):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib; --save keeps the losses for a machine that has it")
    return options


def main() -> None:
    options = parse()
    curves, recipes = load(options), options.recipe
    if recipes and not options.no_baseline and "bf16" not in curves:
        recipes = ["bf16", *recipes]
    if options.plot and "bf16" not in (*curves, *recipes):
        raise SystemExit("--plot compares with bf16, which is neither trained nor loaded")
    device = torch.device(options.device)
    if "LOCAL_RANK" in os.environ:
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    speaks = not dist.is_initialized() or dist.get_rank() == 0
    for recipe in curves if speaks else ():
        print(summary(recipe, curves, options.steps))
    texts = read_text(device) if recipes else []
    for recipe in dict.fromkeys(recipes):
        start = time.perf_counter()
        curves[recipe] = train(recipe, texts, options)
        if speaks:
            seconds = time.perf_counter() - start
            print(f"{summary(recipe, curves, options.steps)} in {seconds:.0f} s", flush=True)
            if options.save:  # after each, so that an interrupted run keeps those that ended
                save(curves, options)
    if options.save and speaks and not recipes:
        save(curves, options)
    if options.plot and speaks:
        plot(curves, options.plot)
    if dist.is_initialized():
        # A gloo thread that still holds the last tensor when Python ends would abort the process.
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
