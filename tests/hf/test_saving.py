"""`save_pretrained` writes a standard checkpoint with the model's bytes, or refuses."""

import copy
import io
import shutil
import subprocess
import sys

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import blockscale as bs
from blockscale.nn import QuantizedLinear
from tests.hf.helpers import (
    SMALL,
    assert_same_tensors,
    assert_same_weights,
    auto,
    both_loaders,
    converted,
    decoded,
    error,
    logits,
    original,
    packed_layers,
    transformers,
)
from tests.support.checkpoints import config_of, convert, read, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* were decoded")]
Refused = bs.checkpoint.CheckpointError


def error_in_transformers(folder, model, kind="llama"):
    pytest.importorskip("compressed_tensors")
    return error(logits(auto(kind).from_pretrained(folder)), logits(model))


@both_loaders
@pytest.mark.parametrize(
    ("kind", "to", "dialect"),
    [
        ("llama", "nvfp4", None),
        ("llama", "fp8_128x128", "deepseek"),
        ("qwen2", "fp8_row", None),
        ("falcon", "mxfp8", None),
        ("qwen3_moe", "mxfp4", None),
        ("llama4_text", "nvfp4", None),
    ],
)
def test_a_loaded_model_saves_the_checkpoint_that_it_came_from(load, kind, to, dialect, tmp_path):
    folder, again = converted(tmp_path, kind, to, dialect=dialect), tmp_path / "again"
    model = load(folder, kind)
    model.save_pretrained(again, max_shard_size="200KB")
    assert_same_tensors(read(again), read(folder))
    assert config_of(again)["quantization_config"] == config_of(folder)["quantization_config"]
    assert torch.equal(logits(load(again, kind)), logits(model))
    assert error_in_transformers(again, model, kind) < 0.05


@pytest.mark.parametrize("to", ["nvfp4", "mxfp4", "fp8", "fp8_128x128"])
def test_it_needs_no_source_and_may_replace_it(to, tmp_path):
    folder = converted(tmp_path, "qwen2", to)
    model, plain = bs.hf.from_pretrained(folder), decoded(folder)
    shutil.rmtree(folder)
    for _ in range(2):
        model.save_pretrained(folder)
        assert_same_weights(bs.hf.from_pretrained(folder), plain)
    assert error_in_transformers(folder, model) < 0.05


@both_loaders
@pytest.mark.parametrize(("kind", "to"), [("llama", "nvfp4"), ("qwen3_moe", "mxfp4")])
def test_a_model_within_the_model_is_saved_too(load, kind, to, tmp_path):
    folder = converted(tmp_path, kind, to)
    load(folder, kind).model.save_pretrained(tmp_path / "base")
    assert_same_weights(bs.hf.from_pretrained(tmp_path / "base"), decoded(folder).model)


def test_what_changed_since_loading_is_saved(tmp_path):
    folder = converted(tmp_path, "qwen3_moe", "fp8_row")
    model = bs.hf.from_pretrained(folder, pack_experts=False)
    layer = model.model.layers[0]
    layer.self_attn.o_proj.weight_data.copy_(layer.self_attn.o_proj.weight_data.flip(0))
    for each in model.model.layers:
        each.mlp.experts.down_proj.data.mul_(1.1)
        each.mlp.experts.gate_up_proj.data.mul_(1.1)
    model.save_pretrained(tmp_path / "again")
    assert_same_weights(model, decoded(tmp_path / "again"))
    assert len(packed_layers(bs.hf.from_pretrained(tmp_path / "again"))) == 8


@pytest.mark.filterwarnings("ignore::blockscale.checkpoint.ConversionWarning")
@pytest.mark.parametrize(("to", "dialect"), [("fp8_row", None), ("fp8_128x128", "deepseek")])
@pytest.mark.parametrize("experts", [1, slice(None)])
def test_a_changed_expert_leaves_its_layer_unquantized(experts, to, dialect, tmp_path):
    folder = converted(tmp_path, "qwen3_moe", to, dialect=dialect)
    model = bs.hf.from_pretrained(folder, pack_experts=False)
    model.model.layers[0].mlp.experts.down_proj.data[experts].mul_(1.1)
    model.save_pretrained(tmp_path / "again")
    assert_same_weights(model, decoded(tmp_path / "again"))
    assert not [n for n in read(tmp_path / "again") if ".0.mlp.experts." in n and "scale" in n]
    assert error_in_transformers(tmp_path / "again", model) < 0.05


def test_bytes_are_kept_that_only_vllm_would_refuse(tmp_path):
    source = original(tmp_path, "qwen2", hidden_size=256, num_key_value_heads=1)
    convert(source, tmp_path / "packed", "fp8_128x128", loaders="transformers")
    with pytest.warns(bs.checkpoint.ConversionWarning, match="vLLM may refuse"):
        bs.hf.from_pretrained(tmp_path / "packed").save_pretrained(tmp_path / "again")
    assert_same_tensors(read(tmp_path / "again"), read(tmp_path / "packed"))


def calibrated(folder):
    """An NVFP4 checkpoint with scales for its inputs and its KV cache."""
    tensors, config = read(folder), config_of(folder)
    for name in [name for name in tensors if name.endswith("weight_global_scale")]:
        tensors[name.replace("weight_global", "input_global")] = torch.tensor([37.0])
        if name.endswith(("k_proj.weight_global_scale", "v_proj.weight_global_scale")):
            tensors[name.replace("_proj.weight_global", "")] = torch.tensor([0.25])
    fields = config["quantization_config"]
    (group,) = fields["config_groups"].values()
    group["input_activations"] = group["weights"] | {"dynamic": "local"}
    fields["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    fields["kv_cache_scheme"] |= {"dynamic": False, "symmetric": True}
    return write(folder.with_name("calibrated"), tensors, config=config)


@both_loaders
@pytest.mark.parametrize("source", ["deleted", "changed", "the destination"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_codes_and_calibrated_scales_outlast_the_source(load, source, kind, tmp_path):
    if kind == "llama":
        folder = calibrated(converted(tmp_path))
    else:
        folder = converted(tmp_path, kind, "mxfp4")
    tensors, config, model = read(folder), config_of(folder), load(folder, kind)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    if source != "the destination":
        shutil.rmtree(folder)
    if source == "changed":
        write(
            folder,
            {
                n: t * 2 if t.dtype == torch.float32 else t.view(torch.uint8).flip(0).view(t.dtype)
                for n, t in tensors.items()
            },
            config=config,
        )
    again = folder if source == "the destination" else tmp_path / "again"
    for shard in ("200KB", "1GB"):
        model.save_pretrained(again, max_shard_size=shard)
        assert_same_tensors(read(again), tensors)
        assert config_of(again)["quantization_config"] == config["quantization_config"]


@pytest.mark.filterwarnings("ignore::blockscale.checkpoint.ConversionWarning")
@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("to", "options"),
    [
        ("nvfp4", {"dialect": "modelopt", "loaders": "vllm"}),
        ("fp8_128x128", {"dialect": "deepseek"}),
    ],
)
def test_a_copy_in_any_dtype_has_the_codes_of_its_experts(to, options, dtype, packs, tmp_path):
    folder = converted(tmp_path, "qwen3_moe", to, **options)
    expected = {n: t.clone() for n, t in read(folder).items() if ".experts." in n}
    model, pickled = bs.hf.from_pretrained(folder, pack_experts=packs), io.BytesIO()
    shutil.rmtree(folder)
    torch.save(copy.deepcopy(model), pickled)
    model = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    model.to(dtype).save_pretrained(folder)
    assert_same_tensors({n: t for n, t in read(folder).items() if ".experts." in n}, expected)


@pytest.mark.filterwarnings("ignore::blockscale.checkpoint.ConversionWarning")
@pytest.mark.parametrize("layers", [1, 2])
def test_trained_experts_cost_no_other_layer_its_calibrated_scales(layers, tmp_path):
    folder = calibrated(converted(tmp_path, "qwen3_moe", loaders="vllm"))
    model = bs.hf.from_pretrained(folder, pack_experts=False)
    for layer in model.model.layers[:layers]:
        layer.mlp.experts.down_proj.data[0, 0, 0] += 0.001
        layer.mlp.experts.gate_up_proj.data.mul_(1.1)
    model.save_pretrained(tmp_path / "again")
    assert_same_weights(model, decoded(tmp_path / "again"))
    saved = read(tmp_path / "again")  # in ModelOpt's dialect, whose scales multiply
    for attention in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        assert saved[f"{attention}.o_proj.input_scale"].item() == pytest.approx(1 / 37)
        assert saved[f"{attention}.k_proj.k_scale"].item() == 0.25


def with_input_scales(folder, **fields):
    tensors, config = read(folder), config_of(folder)
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        tensors[name.replace("weight_scale", "input_scale")] = torch.tensor(0.5)
    config["quantization_config"] |= fields
    for group in config["quantization_config"].get("config_groups", {}).values():
        group["input_activations"] = group["weights"] | {"strategy": "tensor", "dynamic": False}
    return write(folder.with_name("calibrated"), tensors, config=config)


def test_calibrated_scales_move_to_another_dialect(tmp_path):
    folder = converted(tmp_path, to="fp8", dialect="modelopt", loaders="blockscale")
    model = bs.hf.from_pretrained(with_input_scales(folder, quant_algo="FP8"))
    model.save_pretrained(tmp_path / "again")
    saved = read(tmp_path / "again")
    assert [t.item() for name, t in saved.items() if name.endswith("input_scale")] == [0.5] * 14


@pytest.mark.filterwarnings("ignore:vLLM may refuse")
def test_experts_move_to_a_dialect_in_which_transformers_reads_them(tmp_path):
    folder = converted(tmp_path, "qwen3_moe", "fp8_128x128", loaders="blockscale")
    model = bs.hf.from_pretrained(folder)
    model.save_pretrained(tmp_path / "again")
    weights = [
        {name: t for name, t in read(each).items() if name.endswith(".weight")}
        for each in (tmp_path / "again", folder)
    ]
    assert_same_tensors(*weights)
    assert_same_weights(model, decoded(tmp_path / "again"))
    assert error_in_transformers(tmp_path / "again", model) < 0.05


@pytest.mark.parametrize("lost", ["written unquantized", "dropped 14 calibrated input scales"])
def test_a_loss_is_refused_unless_it_is_allowed(lost, tmp_path):
    if "calibrated" in lost:
        folder = with_input_scales(converted(tmp_path, to="fp8_row"))
    else:
        folder = converted(tmp_path, "qwen3_moe", "mxfp8", loaders="blockscale")
    model = bs.hf.from_pretrained(folder)
    files = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.warns(bs.checkpoint.ConversionWarning, match=lost):
        model.save_pretrained(tmp_path / "again", allow_drop=True)
    assert_same_weights(model, decoded(tmp_path / "again"))
    with pytest.raises(Refused, match=f"allow_drop=True .*{lost}"):
        model.save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


def test_no_file_of_an_earlier_model_hides_the_new_one(tmp_path):
    folder = converted(tmp_path, dialect="modelopt", loaders="vllm")
    model = bs.hf.from_pretrained(folder)
    for name, layer in packed_layers(model).items():  # as a merge of adapters does
        plain = torch.nn.Linear(layer.in_features, layer.out_features, False, dtype=model.dtype)
        model.set_submodule(name, plain)
    model.save_pretrained(folder, max_shard_size="200KB")
    assert_same_weights(bs.hf.from_pretrained(folder), model)
    assert_same_weights(auto().from_pretrained(folder), model)


def swapped(model, format, ends, **options):
    for name, layer in list(model.named_modules()):
        if name.endswith(ends):
            model.set_submodule(name, QuantizedLinear.from_linear(layer, format, **options))
    return model


@pytest.mark.filterwarnings("ignore::blockscale.checkpoint.ConversionWarning")
@pytest.mark.parametrize(
    ("kind", "format", "ends"),
    [
        ("llama", "nvfp4", "_proj"),
        ("llama", "mxfp8", "0.self_attn.q_proj"),
        ("qwen2", "fp8_row", ("_proj", "lm_head")),
        ("qwen3_moe", "fp8_row", "o_proj"),
    ],
)
def test_layers_that_were_swapped_by_hand_are_saved(kind, format, ends, tmp_path):
    model = swapped(auto(kind).from_pretrained(original(tmp_path, kind)), format, ends)
    state, config = model.state_dict(), model.config.to_dict()
    model.save_pretrained(tmp_path / "saved", allow_drop="lm_head" in ends)
    assert_same_weights(model, decoded(tmp_path / "saved"))
    untied = packed_layers(model).keys() - {"lm_head"}  # which is written decoded
    assert packed_layers(bs.hf.from_pretrained(tmp_path / "saved")).keys() == untied
    assert error_in_transformers(tmp_path / "saved", model) < 0.05
    assert_same_tensors(model.state_dict(), state)
    assert model.config.to_dict() == config
    assert getattr(model, "hf_quantizer", None) is None


@pytest.mark.parametrize("is_unpickled", [False, True])
def test_a_layer_that_is_older_than_the_import_of_transformers_is_saved(is_unpickled, tmp_path):
    model = auto().from_pretrained(original(tmp_path))
    torch.save(swapped(model, "mxfp8", "0.self_attn.o_proj"), tmp_path / "model.pt")
    program = f"""
import sys, torch, blockscale as bs
layer = bs.nn.QuantizedLinear(bs.quantize(torch.randn(128, 128), "mxfp8"))
assert "transformers" not in sys.modules
if {is_unpickled}:
    model = torch.load(sys.argv[1] + "/model.pt", weights_only=False)
else:
    import transformers
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{SMALL}))
    model.model.layers[0].self_attn.o_proj = layer
model.save_pretrained(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert [*packed_layers(bs.hf.from_pretrained(tmp_path))] == ["model.layers.0.self_attn.o_proj"]


def test_swapped_layers_that_no_checkpoint_holds_leave_the_folder_as_it_was(tmp_path):
    folder = original(tmp_path)
    model = swapped(swapped(auto().from_pretrained(folder), "nvfp4", "q_proj"), "mxfp8", "k_proj")
    files = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(Refused, match="would have to be cast anew"):
        model.save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


def test_a_packed_layer_in_the_place_of_a_conv1d_is_refused(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2))
    attention = model.transformer.h[0].attn
    attention.c_proj = QuantizedLinear(bs.quantize(attention.c_proj.weight.T, "mxfp8"))
    with pytest.raises(Refused, match="c_proj as a Conv1D"):
        model.save_pretrained(tmp_path)


def test_a_state_dict_that_would_be_ignored_is_refused(tmp_path):
    folder = converted(tmp_path)
    model = bs.hf.from_pretrained(folder)
    state = model.state_dict()
    model.save_pretrained(tmp_path / "again", state_dict=state)
    assert_same_tensors(read(tmp_path / "again"), read(folder))
    state["model.norm.weight"] = state["model.norm.weight"] * 2
    with pytest.raises(Refused, match="state_dict has others"):
        model.save_pretrained(tmp_path / "again", state_dict=state)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("is_cast_later", [False, True])
def test_a_model_of_another_dtype_loads_in_transformers(dtype, is_cast_later, tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path), dtype=None if is_cast_later else dtype)
    if is_cast_later:
        model.to(dtype)
    model.save_pretrained(tmp_path / "again")
    again = bs.hf.from_pretrained(tmp_path / "again")
    # `to` also rounds the frequencies of the rotary embedding, which are not saved.
    assert error(logits(again), logits(model)) <= (0.005 if is_cast_later else 0)
    assert error_in_transformers(tmp_path / "again", model) < 0.05


def test_layers_that_transformers_splits_are_written_as_it_reads_them(tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path, "nomic_bert", loaders="blockscale"))
    with pytest.raises(Refused, match=r"rearranges it as it loads.*allow_drop=True"):
        model.save_pretrained(tmp_path / "again")
    with pytest.warns(bs.checkpoint.ConversionWarning, match="rearranges it as it loads"):
        model.save_pretrained(tmp_path / "again", allow_drop=True)
    assert_same_weights(model, decoded(tmp_path / "again", "nomic_bert"))
    assert error_in_transformers(tmp_path / "again", model, "nomic_bert") < 0.05


def test_experts_that_transformers_would_misread_make_it_raise(tmp_path):
    folder = converted(tmp_path, "qwen3_moe", loaders="vllm")
    with pytest.warns(bs.checkpoint.ConversionWarning, match="in ModelOpt's dialect, for vLLM"):
        bs.hf.from_pretrained(folder).save_pretrained(tmp_path / "again")
    assert_same_weights(bs.hf.from_pretrained(tmp_path / "again"), decoded(folder))
    with pytest.raises(RuntimeError):
        auto().from_pretrained(tmp_path / "again")


@pytest.mark.parametrize(
    ("format", "hadamard", "message"),
    [
        ("fp8_1x128", False, "compressed-tensors has .*, and not fp8_1x128"),
        ("nvfp4", True, "down_proj.weight' would have to be cast anew"),
    ],
)
def test_what_no_checkpoint_holds_is_refused(format, hadamard, message, tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path))
    weight = bs.quantize(torch.randn(128, 256), format, hadamard=hadamard)
    model.model.layers[0].mlp.down_proj = QuantizedLinear(weight)
    with pytest.raises(Refused, match=message):
        model.save_pretrained(tmp_path / "again")
    assert not list((tmp_path / "again").iterdir())


def test_experts_that_no_dialect_suits_are_refused(tmp_path):
    convert(original(tmp_path, "qwen3_moe"), tmp_path / "packed", "mxfp8", loaders="vllm")
    model = bs.hf.from_pretrained(tmp_path / "packed")
    with pytest.raises(Refused, match="transformers cannot read experts"):
        model.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
@pytest.mark.parametrize("path", ["model.layers.0", "model.layers.1.mlp.up_proj", "lm_head"])
def test_wrappers_leave_no_trace_in_the_names(wrap, path, tmp_path):
    folder = converted(tmp_path, "qwen2")
    model = bs.hf.from_pretrained(folder)
    model.set_submodule(path, wrap(model.get_submodule(path)))
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(read(tmp_path / "again"), read(folder))
