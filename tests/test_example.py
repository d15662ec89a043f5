import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"
SMALL = "--width 64 --layers 1 --context 32 --batch 8 --steps 40 --lr 0.01 --device cpu"


def losses(launcher, *options):
    command = [sys.executable, *launcher, SCRIPT, *SMALL.split(), "--recipe", "fp8_row", *options]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", process.stdout)]


def test_the_example_learns_alone_and_under_torchrun(tmp_path):
    pytest.importorskip("matplotlib")
    plain, quantized = losses([], "--plot", tmp_path / "loss.svg")
    assert plain < 3.2  # it starts at 5.5
    assert quantized == pytest.approx(plain, rel=0.02)
    assert "fp8_row" in (tmp_path / "loss.svg").read_text()
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    for options in ([], ["--fsdp"]):
        assert losses(torchrun, *options) == pytest.approx([plain, quantized], rel=0.02)
