"""`load_quantized` fills a model from a checkpoint, or changes nothing."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F

import blockscale as bs
from blockscale.nn import QuantizedLinear
from blockscale.nn.blocks.packed_experts import PackedExperts, unpack
from tests.support.checkpoints import SAMPLES, convert
from tests.support.helpers import sample


def build(name, device="cpu"):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(SAMPLES / f"original-{name}-bf16")
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def assert_decodes_to(model, plain, ids):
    """The CPU's kernel does not round the weights to bf16, so the logits are only near."""
    rounded = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            linear = torch.nn.Linear(1, 1)
            linear.weight = torch.nn.Parameter(bs.dequantize(layer.weight, torch.bfloat16))
            linear.bias = layer.bias
            rounded.set_submodule(name, linear)
        elif isinstance(layer, PackedExperts):
            unpack(rounded.get_submodule(name), torch.bfloat16, trains=False)
    expected = plain(ids).logits
    torch.testing.assert_close(rounded(ids).logits, expected)
    assert (model(ids).logits - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.* were decoded")
@pytest.mark.parametrize(
    ("start", "name", "format", "dialect", "layers"),
    [
        ("meta", "llama", "nvfp4", "compressed-tensors", 14),
        ("cpu", "llama", "fp8_128x128:exact", "deepseek", 14),
        ("meta", "qwen3moe", "nvfp4", "compressed-tensors", 4),
        ("cpu", "gptoss", "nvfp4", "modelopt", 8),
        ("meta", "gptoss", "mxfp4", "gpt-oss", 0),
    ],
)
def test_a_transformers_model_is_filled(native, start, name, format, dialect, layers, tmp_path):
    build(name).save_pretrained(tmp_path / "original")
    convert(
        tmp_path / "original", tmp_path / "packed", format, dialect=dialect, loaders="blockscale"
    )
    convert(tmp_path / "packed", tmp_path / "decoded", "bf16")
    model = bs.nn.load_quantized(build(name, start), tmp_path / "packed", device=native)
    assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) == layers
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "llama")

    plain = type(model).from_pretrained(tmp_path / "decoded").to(native)
    ids = torch.arange(16, device=native)[None]
    assert_decodes_to(model, plain, ids)
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 18)


TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 128,
}
VISION = TEXT | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
#: Each has a habit of its own: a tie, older names, one expert, a weight that is read, or a tower.
FAMILIES = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "gpt_neox": TEXT,
    "mixtral": TEXT | {"num_local_experts": 1, "num_experts_per_tok": 1},
    "mamba": TEXT | {"time_step_rank": 16},
    "llava": {"text_config": TEXT, "vision_config": VISION},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* were decoded", "error:the model has no place")
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_however_they_are_built(family, tmp_path):
    transformers, accelerate = map(pytest.importorskip, ("transformers", "accelerate"))
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    task = "ImageTextToText" if family == "llava" else "CausalLM"
    auto, ids = getattr(transformers, f"AutoModelFor{task}"), torch.arange(16)[None]
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "original")
    convert(tmp_path / "original", tmp_path / "packed", "nvfp4", dialect="modelopt")
    convert(tmp_path / "packed", tmp_path / "decoded", "bf16")
    plain = auto.from_pretrained(tmp_path / "decoded")
    for context in (
        torch.device("meta"),
        accelerate.init_empty_weights(),
        contextlib.nullcontext(),
    ):
        with context:
            model = auto.from_config(config, dtype=torch.bfloat16).eval()
        bs.nn.load_quantized(model, tmp_path / "packed")
        assert any(isinstance(module, QuantizedLinear) for module in model.modules())
        is_tied = model.lm_head.weight is model.get_input_embeddings().weight
        assert is_tied == (family in ("llama", "mamba"))
        assert_decodes_to(model, plain, ids)
        for name, buffer in plain.named_buffers():
            assert torch.equal(model.get_buffer(name), buffer)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", ["meta", "cpu"])
@pytest.mark.parametrize("head", ["equal", "other", "quantized"])
def test_a_tie_yields_to_a_head_of_other_values(start, head, tmp_path):
    table = sample((16, 32))
    stored = {"equal": table.clone(), "other": -table, "quantized": bs.quantize(table, "mxfp4")}
    bs.checkpoint.save({"0.weight": table, "1.weight": stored[head]}, tmp_path / "file")
    with torch.device(start):
        model = torch.nn.Sequential(torch.nn.Embedding(16, 32), torch.nn.Linear(32, 16, False))
    model.bfloat16()[1].weight = model[0].weight
    bs.nn.load_quantized(model, tmp_path / "file")
    expected = bs.dequantize(stored[head]) if head == "quantized" else stored[head]
    assert torch.equal(model(torch.arange(16)), F.linear(table, expected))
    assert (model[1].weight is model[0].weight) == (head == "equal")


def test_tensors_left_over_are_named(tmp_path):
    q = bs.quantize(sample((16, 32)), "mxfp8")
    bs.checkpoint.save({"0.weight": q, "0.bias": torch.ones(16)}, tmp_path / "file")
    with pytest.warns(UserWarning, match="no place for 1 of the checkpoint's tensors.*'0.bias'"):
        bs.nn.load_quantized(torch.nn.Sequential(torch.nn.Linear(32, 16, False)), tmp_path / "file")


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    q = bs.quantize(sample((16, 32)), "mxfp8")
    bs.checkpoint.save({"0.weight": q, "1.weight": q}, tmp_path / "file")
    for last, message in (
        (torch.nn.Linear(32, 16), "has no '1.bias', which the model needs"),
        (torch.nn.Linear(16, 32, False), r"\[16, 32\] in the checkpoint and \[32, 16\]"),
    ):
        model = torch.nn.Sequential(torch.nn.Linear(32, 16, False), last)
        with pytest.raises(bs.checkpoint.CheckpointError, match=message):
            bs.nn.load_quantized(model, tmp_path / "file")
        assert type(model[0]) is torch.nn.Linear
    model[1] = torch.nn.Linear(32, 16, False)
    model.register_buffer("table", torch.ones(4, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="the buffer 'table' is on the meta device"):
        bs.nn.load_quantized(model, tmp_path / "file")
