"""`BlockscaleConfig` casts while transformers loads, and packed layers can be offloaded."""

import pytest
import torch

import blockscale as bs
from tests.hf.helpers import (
    assert_same_tensors,
    assert_same_weights,
    auto,
    converted,
    decoded,
    device_types,
    error,
    logits,
    original,
    packed_layers,
    transformers,
)
from tests.support.checkpoints import convert, read

pytestmark = pytest.mark.slow
Refused = bs.checkpoint.CheckpointError


def cast(folder, config="nvfp4", kind="llama", **options):
    config = bs.hf.BlockscaleConfig(config) if isinstance(config, str) else config
    return auto(kind).from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "nvfp4", {}),
        ("llama", "mxfp4", {"exclude": "layers.0", "include": "lm_head"}),
        ("llama", bs.get_format("mxfp4"), {}),
        ("llama", bs.get_format("nvfp4"), {}),
        ("qwen2", "fp8", {}),
        ("t5", "mxfp8", {}),
        ("nomic_bert", "nvfp4", {}),
    ],
)
def test_the_bytes_are_the_converters(kind, format, options, tmp_path):
    source = original(tmp_path, kind, shard="200KB")
    convert(source, tmp_path / "packed", format, loaders="blockscale", **options)
    model = cast(source, bs.hf.BlockscaleConfig(format, **options), kind)
    expected = bs.hf.from_pretrained(tmp_path / "packed")
    assert packed_layers(model)
    assert_same_tensors(model.state_dict(), expected.state_dict())
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("is_converted", [False, True])
def test_each_device_holds_and_saves_what_the_converter_writes(native, is_converted, tmp_path):
    folder = converted(tmp_path)
    if is_converted:
        model = bs.hf.from_pretrained(folder, device=native)
    else:
        model = cast(tmp_path / "original", device_map=native)
    assert device_types(model) == {native} and len(packed_layers(model)) == 14
    assert_same_tensors(model.state_dict(), bs.hf.from_pretrained(folder).state_dict())
    assert error(logits(model), logits(decoded(folder))) < 0.03
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read(tmp_path / "saved"), read(folder))


def test_experts_stay_as_they_are(tmp_path):
    source = original(tmp_path, "qwen3_moe")
    model = cast(source, "mxfp8")
    assert len(packed_layers(model)) == 8
    plain = auto().from_pretrained(source)
    assert_same_weights(model.model.layers[0].mlp, plain.model.layers[0].mlp)


def test_one_unquantized_weight_is_held_at_a_time(tmp_path, monkeypatch):
    from blockscale.hf.staging import Staging

    convert_weight, held = Staging.convert, []

    def counting(self, tensors, **context):
        weights = (self.model.get_parameter(name) for name in self.slots)
        held.append(len(tensors) + sum(not w.is_meta and w.numel() > 1 for w in weights))
        return convert_weight(self, tensors, **context)

    monkeypatch.setattr(Staging, "convert", counting)
    cast(original(tmp_path))
    assert held == [1] * 14


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("kind", ["qwen2", "nomic_bert"])
@pytest.mark.parametrize(
    ("main", "last"),
    [
        ("cpu", "disk"),
        (torch.device("cpu"), "cpu"),  # accelerate offloads from a torch.device as from a GPU
        pytest.param("cuda:0", "disk", marks=pytest.mark.cuda),
    ],
)
def test_offloaded_layers_hold_no_bytes_between_calls(main, last, kind, is_converted, tmp_path):
    pytest.importorskip("accelerate")
    folder = converted(tmp_path, kind, loaders="blockscale")
    whole = bs.hf.from_pretrained(folder, device=main)
    base = whole.base_model_prefix
    device_map = {name: main for name, _ in whole.named_children() if name != base}
    device_map |= {f"{base}.{name}": main for name, _ in whole.base_model.named_children()}
    del device_map[f"{base}.layers"]
    device_map |= {f"{base}.layers.0": "cpu", f"{base}.layers.1": last}
    options = {"device_map": device_map, "offload_folder": tmp_path / "offloaded"}
    if is_converted:
        model = bs.hf.from_pretrained(folder, **options)
    else:
        model = cast(tmp_path / "original", kind=kind, **options)
    for _ in range(2):
        assert error(logits(model), logits(whole)) < 0.02
        for name, layer in packed_layers(model).items():
            is_offloaded = "layers.1" in name or main != "cpu"
            assert {buffer.is_meta for buffer in layer.buffers()} == {is_offloaded}
    is_split = kind == "nomic_bert"  # transformers reads such layers only decoded
    with pytest.warns(UserWarning):
        model.save_pretrained(tmp_path / "saved", allow_drop=is_split)
        whole.save_pretrained(tmp_path / "expected", allow_drop=is_split)
    assert_same_tensors(read(tmp_path / "saved"), read(tmp_path / "expected"))


def test_a_device_map_counts_packed_sizes(tmp_path):
    pytest.importorskip("accelerate")
    source = original(tmp_path, num_hidden_layers=8)
    size = sum(tensor.nbytes for tensor in read(source).values())
    options = {"device_map": "auto", "offload_folder": tmp_path / "offloaded"}
    for share, fits in (0.5, True), (0.2, False):
        model = cast(source, max_memory={"cpu": int(share * size)}, **options)
        assert fits != any(buffer.is_meta for buffer in model.buffers())


def test_a_config_comes_back_from_its_dict():
    config = bs.hf.BlockscaleConfig("mxfp4", exclude="a,b", activations="mxfp8", fuse=False)
    assert bs.hf.BlockscaleConfig.from_dict(config.to_dict()).to_dict() == config.to_dict()


def test_what_cannot_be_cast_is_refused(tmp_path):
    source = original(tmp_path)
    with pytest.raises(ValueError, match="bf16 is no quantized format"):
        bs.hf.BlockscaleConfig("bf16")
    with pytest.raises(ValueError, match="unknown format 'int4'"):
        bs.hf.BlockscaleConfig("int4")
    with pytest.raises(Refused, match=r"^exclude 'nowhere' matches no weight"):
        cast(source, bs.hf.BlockscaleConfig("nvfp4", exclude="nowhere"))
    convert(source, tmp_path / "packed", "nvfp4", dialect="modelopt")
    with pytest.raises(Refused, match="is quantized already"):
        cast(tmp_path / "packed")
    torch.save(read(source), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    with pytest.raises(Refused, match="only checkpoints in safetensors"):
        cast(source)


def test_a_refusal_offers_no_option_of_the_command(tmp_path):
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=64)
    auto().from_config(config).save_pretrained(tmp_path)
    with pytest.raises(Refused, match="a Conv1D") as refusal:
        cast(tmp_path)
    assert " --" not in str(refusal.value)
