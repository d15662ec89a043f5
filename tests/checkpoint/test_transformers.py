"""Our output in the real loaders, and beside ModelOpt's."""

import pytest
import torch

from blockscale.checkpoint.files.container import Spec
from tests.support.checkpoints import (
    SAMPLES,
    actions,
    assert_within_a_step,
    config_of,
    convert,
    decode,
    read,
    write,
)
from tests.support.cli import fails, report

pytestmark = pytest.mark.slow
CT = "compressed-tensors"
IDS = torch.arange(16)[None]


def library():
    pytest.importorskip("compressed_tensors")
    return pytest.importorskip("transformers")


def original(name, folder):
    transformers = library()
    if name == "gpt2":
        config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2)
    else:
        config = transformers.AutoConfig.from_pretrained(SAMPLES / f"original-{name}-bf16")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "original")
    return folder / "original"


@torch.no_grad()
def loaded(folder):
    """The model after a forward pass, which expands its weights, and that pass's logits."""
    model, info = library().AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(info.values())
    return model, model(IDS).logits.float()


@pytest.mark.parametrize(
    ("name", "dialect", "format"),
    [
        *(("llama", CT, f) for f in ("mxfp8", "mxfp6", "mxfp4", "nvfp4", "nvfp4_4over6")),
        *(("llama", CT, f) for f in ("fp8", "fp8_row", "fp8_128x128", "fp8_128x128:exact")),
        *(("llama", "deepseek", f) for f in ("fp8_128x128", "fp8_128x128:exact")),
        *(("qwen3moe", CT, f) for f in ("mxfp4", "fp8_row")),
        ("qwen3moe", "deepseek", "fp8_128x128"),
        ("gptoss", "gpt-oss", "mxfp4"),
    ],
)
def test_transformers_decodes_our_values(name, dialect, format, tmp_path):
    source = original(name, tmp_path)
    convert(source, tmp_path / "out", format, dialect=dialect, loaders="transformers")
    decode(tmp_path / "out", "bf16")
    (model, logits), (plain, expected) = loaded(tmp_path / "out"), loaded(tmp_path / "out-decoded")
    weights = model.state_dict()
    for key, values in plain.state_dict().items():
        assert_within_a_step(weights[key], values)
        assert format[:2] != "mx" or torch.equal(weights[key], values)
    assert (logits - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("format", ["mxfp8", "fp8", "fp8_row", "fp8_128x128"])
def test_declared_activations_run(format, tmp_path):
    source = original("llama", tmp_path)
    convert(source, tmp_path / "out", format, activations=True)
    logits, expected = loaded(tmp_path / "out")[1], loaded(source)[1]
    assert 0 < (logits - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize(
    ("sample", "name", "format"),
    [
        ("modelopt-mxfp8", "llama", "mxfp8"),
        ("modelopt-fp8block", "llama", "fp8_128x128"),
        ("modelopt-fp8", "llama", "fp8"),
        ("modelopt-nvfp4", "llama", "nvfp4"),
        ("modelopt-nvfp4-gptoss", "gptoss", "nvfp4"),
    ],
)
def test_modelopt_output_is_laid_out_as_modelopts(sample, name, format, tmp_path):
    def listing(folder):
        return {f"{key} {Spec.of(tensor)}" for key, tensor in read(folder).items()}

    expected = set((SAMPLES / sample / "tensors.txt").read_text().splitlines())
    calibrated = {line.split()[0]: torch.tensor(0.01) for line in expected if "input_scale" in line}
    options = {"dialect": "modelopt", "loaders": "blockscale"}
    convert(original(name, tmp_path), tmp_path / "out", format, **options)
    assert listing(tmp_path / "out") == {line for line in expected if "input_scale" not in line}
    if weight_only := {"nvfp4": "W4A16_NVFP4", "fp8": "W8A16_FP8"}.get(format):
        assert config_of(tmp_path / "out")["quantization_config"]["quant_algo"] == weight_only

    tensors = read(tmp_path / "out") | calibrated
    source = write(tmp_path / "calibrated", tensors, config=config_of(SAMPLES / sample))
    convert(source, tmp_path / "again", format, **options)
    assert listing(tmp_path / "again") == expected
    for file in ("config.json", "hf_quant_config.json"):
        assert config_of(tmp_path / "again", file) == config_of(SAMPLES / sample, file)


def test_gpt2_is_blocked_along_the_reduced_axis_or_refused(tmp_path):
    source, name = original("gpt2", tmp_path), "transformer.h.0.mlp.c_fc.weight"
    (tmp_path / "bare.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    for path in (source, tmp_path / "bare.safetensors"):
        line = fails("convert", path, tmp_path / "out", "--to", "nvfp4")
        assert "nothing to quantize" in line
        assert "a Conv1D" in line
        assert "--dialect modelopt --for blockscale would work" in line
    done = convert(source, tmp_path / "out", "nvfp4", dialect="modelopt", loaders="blockscale")
    assert actions(done)[name] == "quantize"
    assert read(tmp_path / "out")[name].shape == (256, 32)
    assert (
        19 < report("inspect", tmp_path / "out", "--against", source)["total"]["stored_snr_db"] < 22
    )
    decode(tmp_path / "out", "bf16")
    logits, expected = loaded(tmp_path / "out-decoded")[1], loaded(source)[1]
    assert (logits - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        # Tied heads of other names, a renamed router and a renamed head.
        ("BertForMaskedLM", torch.bfloat16, {}),
        ("ModernBertForMaskedLM", torch.bfloat16, {}),
        ("BioGptForCausalLM", torch.bfloat16, {"exclude": "layers.0.fc1"}),
        ("PhimoeForCausalLM", torch.bfloat16, {"exclude": "experts"}),
        ("GPTNeoXForCausalLM", torch.bfloat16, {"include": "*"}),
        ("LlamaForCausalLM", torch.float16, {}),
        ("LlamaForCausalLM", torch.float32, {}),
    ],
)
def test_other_models_run_as_they_load_by_default(name, dtype, options, tmp_path):
    model = getattr(library(), name)
    config = model.config_class(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        pad_token_id=0,
    )
    model(config).to(dtype).save_pretrained(tmp_path / "original")
    done = convert(tmp_path / "original", tmp_path / "out", "mxfp8", **options)
    assert ["now bfloat16" in note for note in done["notes"]] == [True] * (dtype != torch.bfloat16)
    converted, info = model.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    expected = model.from_pretrained(tmp_path / "original")(IDS).logits.float()
    assert 0 < (converted(IDS).logits.float() - expected).norm() < 0.1 * expected.norm()
