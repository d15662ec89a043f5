"""Tiny models of transformers, and their conversions. Importing this skips a module without it."""

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

import blockscale as bs
import blockscale.hf
from blockscale.nn import QuantizedLinear
from blockscale.nn.blocks.experts_interface import projections
from blockscale.nn.blocks.packed_experts import PackedExperts
from tests.support.checkpoints import convert

SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
_GROUPED = SMALL | {"num_key_value_heads": 2}
CONFIGS = {
    "llama": SMALL,
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "falcon": {key: value for key, value in SMALL.items() if key != "intermediate_size"},
    "nomic_bert": SMALL,
    "t5": {"vocab_size": 256, "d_model": 128, "d_ff": 256, "num_layers": 1, "num_heads": 2},
    "qwen3_moe": _GROUPED
    | {"moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "gpt_oss": _GROUPED
    | {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    "deepseek_v3": SMALL
    | {"num_key_value_heads": 4, "moe_intermediate_size": 192, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"q_lora_rank": 128, "kv_lora_rank": 128},
    # Its experts' down_proj is square, so only values tell a wrong orientation.
    "llama4_text": _GROUPED
    | {"intermediate_size": 128, "intermediate_size_mlp": 256, "num_local_experts": 2}
    | {"head_dim": 32},
    "nemotron_h": {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 64,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "mamba_num_heads": 4,
        "n_groups": 1,
    },
}
_TASKS = {"nomic_bert": "MaskedLM", "t5": "Seq2SeqLM"}
IDS = torch.arange(3, 35).view(2, 16)


def auto(kind="llama"):
    return getattr(transformers, f"AutoModelFor{_TASKS.get(kind, 'CausalLM')}")


def original(folder, kind="llama", dtype=torch.bfloat16, shard="1GB", **fields):
    """Saves a model with random weights and biases, and returns its folder."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | fields)
    model = auto(kind).from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 or name.endswith("proj.bias"):
            parameter.data.normal_(0, 0.05)
    model.save_pretrained(folder / "original", max_shard_size=shard)
    return folder / "original"


def converted(folder, kind="llama", to="nvfp4", **options):
    convert(original(folder, kind), folder / "packed", to, **options)
    return folder / "packed"


def decoded(folder, kind="llama"):
    """The model that transformers makes of a checkpoint's decoding."""
    output = folder.with_name(f"{folder.name}-decoded")
    convert(folder, output, "bf16", overwrite=True)
    return auto(kind).from_pretrained(output)


def filled(folder, kind="llama"):
    """By `load_quantized`."""
    with torch.device("meta"):
        empty = auto(kind).from_config(transformers.AutoConfig.from_pretrained(folder))
    return bs.nn.load_quantized(empty, folder)


def pretrained(folder, kind="llama"):
    return blockscale.hf.from_pretrained(folder)


both_loaders = pytest.mark.parametrize("load", [filled, pretrained])


def packed_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLinear)}


def packed_experts(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, PackedExperts)}


@torch.no_grad()
def logits(model):
    ids = IDS.to("cpu" if model.device.type == "meta" else model.device)
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, use_cache=False, **more).logits.cpu()


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def device_types(model):
    return {tensor.device.type for tensor in (*model.parameters(), *model.buffers())}


def assert_same_weights(model, plain):
    """Exactly, once the packed ones are decoded."""
    layers = packed_layers(model).items()
    state = model.state_dict() | {f"{n}.weight": bs.dequantize(m.weight) for n, m in layers}
    for name, m in packed_experts(model).items():
        state |= {f"{name}.{leaf}": m.as_parameter(m.packed(leaf)) for leaf in projections(m)}
    for name, expected in plain.state_dict().items():
        assert torch.equal(state[name].cpu().float(), expected.cpu().float()), name


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        ours, theirs = (t.cpu().reshape(-1).view(torch.uint8) for t in (actual[name], tensor))
        assert torch.equal(ours, theirs), name
