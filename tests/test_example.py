import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"
SMALL = "--width 64 --layers 1 --context 32 --batch 8 --steps 40 --lr 0.01 --device cpu"


def losses_under_torchrun(*options):
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    options = *SMALL.split(), "--recipe", "fp8_row", *options
    command = [sys.executable, *torchrun.split(), SCRIPT, *options]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", process.stdout)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
def test_the_example_learns_alone_and_under_torchrun(example, tmp_path):
    pytest.importorskip("matplotlib")
    alone = example(*SMALL.split(), "--recipe", "fp8_row", "--plot", tmp_path / "loss.svg")
    plain, quantized = (float(loss) for _, loss in alone)
    assert plain < 3.2  # it starts at 5.5
    assert quantized == pytest.approx(plain, rel=0.02)
    assert "fp8_row" in (tmp_path / "loss.svg").read_text()
    for options in ([], ["--fsdp"]):
        assert losses_under_torchrun(*options) == pytest.approx([plain, quantized], rel=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
def test_a_mixture_learns(example):
    pytest.importorskip("transformers")
    losses = example(*SMALL.split(), "--recipe", "fp8_row", "--experts", 4)
    plain, quantized = (float(loss) for _, loss in losses)
    assert plain < 3.2
    assert quantized == pytest.approx(plain, rel=0.02)


@pytest.fixture
def example(monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", [str(word) for word in (SCRIPT, *options)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return re.findall(r"(\w+): loss (\S+)", capsys.readouterr().out)

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
def test_curves_trained_apart_are_plotted_together(example, tmp_path):
    pytest.importorskip("matplotlib")
    short, svg = [*SMALL.split(), "--steps", 2], tmp_path / "loss.svg"
    files = [tmp_path / f"{name}.json" for name in ("bf16", "nvfp4", "other")]
    together = example(*short, "--recipe", "all")
    assert len(together) == 8
    for file in files[:2]:
        assert len(example(*short, "--recipe", file.stem, "--no-baseline", "--save", file)) == 1
    assert example("--load", *files[:2], "--plot", svg) == [together[0], together[2]]
    assert "nvfp4" in svg.read_text()
    with pytest.raises(SystemExit, match="neither trained nor loaded"):
        example("--load", files[1], "--plot", svg)
    example(*short, "--recipe", "bf16", "--seed", 1, "--save", files[2])
    with pytest.raises(SystemExit, match="trained with --seed 1"):
        example("--load", *files)


def test_fsdp_stays_on_the_cpu_of_a_machine_with_a_gpu(one_rank, monkeypatch):
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *SMALL.split(), "--fsdp"])
    script = runpy.run_path(str(SCRIPT))
    model = script["build"]("bf16", torch.device("cpu"), script["parse"]())
    assert {weight.device_mesh.device_type for weight in model.parameters()} == {"cpu"}
