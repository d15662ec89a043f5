"""What vLLM and SGLang need of an output. sweeps/vllm_sweep.py finds these needs in vLLM itself."""

import re

import pytest
import torch

from blockscale.checkpoint import CheckpointError
from tests.support.checkpoints import LAYER, config_of, convert, read, weight, write


def source(tmp_path, kind, *modules, **shapes):
    """Its layers differ in magnitude, and are 256x256 unless `shapes` names their last part."""
    tensors = {}
    for index, module in enumerate(("self_attn.o_proj", *modules)):
        shape = shapes.get(module.rpartition(".")[2], (256, 256))
        name = module if module == "lm_head" else LAYER + module
        tensors[name + ".weight"] = weight(*shape) * (1 + index)
    config = {"model_type": kind, "tie_word_embeddings": False}
    return write(tmp_path / "source", tensors, config=config)


def quantized(folder):
    found = (re.fullmatch(r".*?(\w+)\.weight_scale(_inv)?", name) for name in read(folder))
    return {match[1] for match in found if match}


def fields_of(folder):
    return config_of(folder)["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "leaves", "count"),
    [
        ("bert", "query key value", 1),
        ("exaone", "c_fc_0 c_fc_1", 1),
        ("nomic_bert", "fc11 fc12", 1),
        ("beam", "q_proj k_proj v_proj gate_proj", 1),
        ("olmo_hybrid", "q_proj k_proj v_proj g_proj", 1),
        ("glm5_next_text", "q_proj k_proj v_proj b_proj f_a_proj g_a_proj", 1),
        ("laguna", "q_proj k_proj v_proj g_proj", 2),
    ],
)
def test_fused_layers_share_a_global_scale(tmp_path, kind, leaves, count):
    modules = [f"mixer.{leaf}" for leaf in leaves.split()]
    convert(source(tmp_path, kind, *modules), tmp_path / "out", "nvfp4", loaders="vllm")
    tensors = read(tmp_path / "out")
    assert len({tensors[f"{LAYER}{m}.weight_global_scale"].item() for m in modules}) == count


@pytest.mark.parametrize(
    ("kind", "module", "to", "is_left"),
    [
        ("deepseek_v32", "self_attn.indexer.wk", "fp8_row", True),
        ("deepseek_v4", "attn.compressor.wgate", "fp8_row", True),
        ("minicpm3", "self_attn.q_a_proj", "fp8_row", True),
        ("deepseek_v3", "self_attn.q_a_proj", "fp8_row", False),
        ("bloom", "self_attention.query_key_value", "nvfp4", True),
        ("bloom", "self_attention.query_key_value", "mxfp8", False),
    ],
)
def test_layers_that_vllm_cannot_quantize_are_left(tmp_path, kind, module, to, is_left):
    convert(source(tmp_path, kind, module), tmp_path / "out", to, loaders="vllm")
    assert (read(tmp_path / "out")[f"{LAYER}{module}.weight"].dtype == torch.bfloat16) == is_left


@pytest.mark.parametrize("loader", ["vllm", "sglang"])
def test_partial_blocks_are_left_where_kernels_need_whole_ones(tmp_path, loader):
    attention = [f"self_attn.{leaf}" for leaf in ("q_proj", "k_proj", "kv_a_proj_with_mqa")]
    shapes = {"k_proj": (64, 256), "kv_a_proj_with_mqa": (192, 256), "down_proj": (256, 192)}
    shapes["o_proj"] = 1024, 256  # so that the others are a minor share
    folder = source(tmp_path, "llama", *attention, "mlp.down_proj", "lm_head", **shapes)
    convert(folder, tmp_path / "out", "fp8_128x128", loaders=loader, include="lm_head")
    assert quantized(tmp_path / "out") == {"o_proj", "kv_a_proj_with_mqa"}


def test_a_lone_block_is_left_in_modelopt(tmp_path):
    folder = source(tmp_path, "llama", "mlp.down_proj", down_proj=(128, 128))
    convert(folder, tmp_path / "out", "fp8_128x128", dialect="modelopt")
    assert quantized(tmp_path / "out") == {"o_proj"}


@pytest.mark.parametrize("include", [(), "lm_head"])
def test_a_quantized_head_is_a_target(tmp_path, include):
    convert(source(tmp_path, "llama", "lm_head"), tmp_path / "out", "fp8_row", include=include)
    (group,) = fields_of(tmp_path / "out")["config_groups"].values()
    patterns = [target[3:] for target in group["targets"] if target.startswith("re:")]
    assert any(re.match(p, "language_model.lm_head") for p in patterns) == bool(include)


@pytest.mark.parametrize(
    ("to", "dialect", "key"),
    [
        ("nvfp4", None, "ignore"),
        ("nvfp4", "modelopt", "ignore"),
        ("fp8_128x128", "deepseek", "modules_to_not_convert"),
    ],
)
def test_an_unquantized_group_is_ignored_by_its_fused_name_too(tmp_path, to, dialect, key):
    folder = source(tmp_path, "bert", "self.query", "self.key", "self.value")
    convert(folder, tmp_path / "out", to, dialect=dialect, exclude="key")
    assert LAYER + "output.qkv_proj" in fields_of(tmp_path / "out")[key]


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("blip-2", {}, "vLLM misreads this model"),
        ("minicpm3", {"dialect": "modelopt"}, "vLLM misreads this model"),
        ("exaone", {"exclude": "down_proj"}, "vLLM renames this model's layers"),
    ],
)
def test_what_vllm_misreads_is_refused(tmp_path, kind, options, cause):
    folder = source(tmp_path, kind, "mlp.down_proj")
    with pytest.raises(CheckpointError, match=cause):
        convert(folder, tmp_path / "out", "nvfp4", **options)
    convert(folder, tmp_path / "out", "nvfp4", loaders="blockscale", **options)
    assert "o_proj" in quantized(tmp_path / "out")


def with_stacks(tmp_path, kind):
    """Two layers of `[E, in, out]` experts."""
    shapes = {"gate_up_proj": (2, 128, 512), "down_proj": (2, 256, 128)}
    tensors = {
        f"model.layers.{layer}.mlp.experts.{leaf}": weight(*shape)
        for layer in range(2)
        for leaf, shape in shapes.items()
    }
    return write(tmp_path / "source", tensors, config={"model_type": kind})


def test_llama4_has_its_experts_in_one_form(tmp_path):
    folder = with_stacks(tmp_path, "llama4")
    convert(folder, tmp_path / "out", "fp8_row", loaders="vllm", exclude="layers.0")
    assert all(tensor.dim() < 3 for tensor in read(tmp_path / "out").values())


@pytest.mark.parametrize(
    ("kind", "to", "options"),
    [
        ("gpt_oss", "mxfp4", {"dialect": "gpt-oss", "exclude": "layers.0"}),
        ("gpt_oss", "nvfp4", {"dialect": "modelopt"}),
        ("llama4_text", "nvfp4", {"dialect": "modelopt"}),
    ],
)
def test_stacks_that_vllm_cannot_load_are_refused(tmp_path, kind, to, options):
    with pytest.raises(CheckpointError, match="vLLM"):
        convert(with_stacks(tmp_path, kind), tmp_path / "out", to, **options)


@pytest.mark.parametrize("to", ["mxfp8", "fp8_128x128"])
def test_sglang_needs_declared_inputs(tmp_path, to):
    convert(source(tmp_path, "llama"), tmp_path / "out", to, loaders="sglang")
    (group,) = fields_of(tmp_path / "out")["config_groups"].values()
    assert group["input_activations"]["dynamic"] is True


@pytest.mark.parametrize(("to", "dialect"), [("mxfp6", None), ("fp8", "modelopt")])
def test_what_sglang_lacks_is_refused(tmp_path, to, dialect):
    with pytest.raises(CheckpointError, match="SGLang cannot"):
        convert(source(tmp_path, "llama"), tmp_path / "out", to, dialect=dialect, loaders="sglang")
