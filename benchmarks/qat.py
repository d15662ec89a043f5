"""The served loss of a tiny Llama: plain training and `convert`, against QAT and `export`.

    python benchmarks/qat.py [--steps 800] [--tuning 400] [--seeds 3] [--device cpu]

The text is the source of Python's library. After `--steps` in fp32, each copy of the model takes
the same `--tuning` steps. Losses are on held-out text, of the checkpoint as it loads.
"""

import argparse
import copy
import sysconfig
import tempfile
import warnings
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import blockscale as bs
import blockscale.hf

#: With the scale rules that suit weights best, on both sides.
FORMATS = "nvfp4:search", "mxfp4:even"
BATCH, LENGTH = 16, 64
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}


def texts(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Windows of bytes to train on, and those of every tenth file."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))

    def windows(paths: list[Path]) -> torch.Tensor:
        data = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, paths))), dtype=torch.uint8)
        return data.unfold(0, LENGTH, LENGTH).long().to(device)

    return windows([f for n, f in enumerate(files) if n % 10]), windows(files[::10])[::8]


def train(model, windows: torch.Tensor, steps: int, seed: int, decays: bool):
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - decays * n / steps)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def loss(model, windows: torch.Tensor) -> float:
    total = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in windows.split(64))
    return total / len(windows)


def compare(arguments: argparse.Namespace, seed: int, folder: Path) -> None:
    device = arguments.device
    training, held_out = texts(device)

    def served(name: str) -> float:
        model = blockscale.hf.from_pretrained(folder / name, device=device, dtype=torch.float32)
        return loss(model, held_out)

    def tuned(model):
        return train(model, training, arguments.tuning, 2 * seed + 1, decays=True)

    torch.manual_seed(seed)
    config = AutoConfig.for_model("llama", vocab_size=256, num_attention_heads=4, **SIZES)
    start = AutoModelForCausalLM.from_config(config).to(device)
    train(start, training, arguments.steps, 2 * seed, decays=False)
    plain = tuned(copy.deepcopy(start))
    plain.save_pretrained(folder / "plain")
    for format in FORMATS:
        bs.checkpoint.convert(folder / "plain", folder / "rounded", format, overwrite=True)
        recipe = bs.nn.Recipe(None, bs.get_format(format), None)
        aware = tuned(bs.nn.convert(copy.deepcopy(start), recipe))
        blockscale.hf.export(aware, folder / "exported", overwrite=True)
        losses = loss(plain, held_out), served("rounded"), loss(aware, held_out), served("exported")
        print(f"| {format} | {seed} | {' | '.join(f'{each:.4f}' for each in losses)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--tuning", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bs.checkpoint.ConversionWarning)  # on the config's dtype
    print("| Format | Seed | Plain | Plain, converted | QAT | QAT, exported |\n" + "|---" * 6 + "|")
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments, seed, Path(folder))


if __name__ == "__main__":
    main()
