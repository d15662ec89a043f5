"""A pass over a model's weights must not grow the process by the size of the model."""

import sys
import textwrap

import pytest
import torch

from tests.hf.helpers import transformers
from tests.support.checkpoints import convert
from tests.support.helpers import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

#: The call, the figure of /proc that shows it, and the share of the bf16 model that it may add.
#: transformers maps its files, which the peak would count, and the packed weights are 0.28.
PASSES = {
    "evaluation": ("hf.evaluate(folder / 'packed', folder / 'plain', tokens)", "VmHWM", 0.25),
    "loading": ("load(folder / 'plain', quantization_config=config)", "RssAnon", 0.5),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("depths")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    for layers in (1, 16):
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=layers, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(root / f"{layers}/plain")
        convert(root / f"{layers}/plain", root / f"{layers}/packed", "nvfp4:nearest")
    return root


@pytest.mark.parametrize(("call", "figure", "share"), PASSES.values(), ids=PASSES)
def test_free_memory_does_not_pile_up_with_the_layers(models, call, figure, share):
    code = f"""
        import pathlib, re, transformers
        from blockscale import hf

        load, resident = transformers.AutoModelForCausalLM.from_pretrained, []
        config, tokens = hf.BlockscaleConfig("nvfp4:nearest"), [list(range(256))]
        for layers in ("1", "16"):
            folder = pathlib.Path({str(models)!r}, layers)
            result = {call}
            status = pathlib.Path("/proc/self/status").read_text()
            resident.append(1024 * int(re.search(r"{figure}:\\s*(\\d+)", status)[1]))
        print(resident[1] - resident[0])
    """
    growth = int(run_python(textwrap.dedent(code), OMP_NUM_THREADS="1"))
    assert growth < share * (models / "16/plain/model.safetensors").stat().st_size
