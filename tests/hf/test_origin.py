"""Values and scales give back the codes of checkpoints that other libraries wrote."""

from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

from blockscale.checkpoint.held import held_plain, values_of
from blockscale.checkpoint.model import open_model
from blockscale.hf.origin import origin_of, restored

pytestmark = pytest.mark.slow
FILES = sorted((Path(__file__).parents[1] / "data" / "checkpoints").glob("*/model.safetensors"))


def held(values):
    return held_plain("weight", values.shape, values.dtype, lambda: values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.parent.name)
def test_only_unchanged_values_give_the_codes_back(file, dtype):
    checkpoint = open_model(file.parent).check()
    origin = origin_of(checkpoint, [])
    assert origin.weights
    for name, old in origin.weights.items():
        stored = checkpoint.weights[name]
        values = values_of(stored, dtype)
        again = restored(old, held(values))
        assert torch.equal(values_of(again, torch.float32), values_of(stored, torch.float32))
        values.view(-1)[values.abs().argmax()] *= 0.99
        assert restored(old, held(values)) is None
