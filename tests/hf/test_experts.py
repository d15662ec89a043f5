"""Experts stay packed, and their model does what the decoded one does."""

import copy

import pytest
import torch

import blockscale as bs
from tests.hf.helpers import (
    IDS,
    assert_same_tensors,
    assert_same_weights,
    auto,
    both_loaders,
    converted,
    decoded,
    device_types,
    error,
    logits,
    original,
    packed_experts,
)
from tests.support.checkpoints import config_of, convert, read, write

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.* were decoded"),
    pytest.mark.filterwarnings("ignore::blockscale.checkpoint.ConversionWarning"),
]
GPT_OSS = "gpt_oss", "mxfp4", {"dialect": "gpt-oss"}
QWEN = "qwen3_moe", "mxfp4", {}


def cases(*rows):
    return pytest.mark.parametrize(("kind", "to", "options"), rows)


def exact(folder, kind):
    """With no weight rounded, so that no token changes its experts."""
    convert(folder, folder.with_name("exact"), "fp32")
    return auto(kind).from_pretrained(folder.with_name("exact"), dtype=torch.float32)


def routed(tokens, device="cpu", dtype=torch.bfloat16):
    weights, chosen = torch.rand(tokens, 4).topk(2)
    return torch.randn(tokens, 128).to(device, dtype), chosen.to(device), weights.to(device, dtype)


@both_loaders
@cases(
    GPT_OSS,
    QWEN,
    ("gpt_oss", "nvfp4", {"dialect": "modelopt", "loaders": "blockscale"}),
    ("mixtral", "fp8", {"dialect": "modelopt", "loaders": "blockscale"}),
    ("deepseek_v3", "fp8_128x128", {"dialect": "deepseek", "loaders": "blockscale"}),
    ("nemotron_h", "fp8_row", {}),
)
def test_they_have_the_checkpoints_values(load, kind, to, options, tmp_path, recwarn):
    folder = converted(tmp_path, kind, to, **options)
    model, plain = load(folder, kind), decoded(folder, kind)
    assert not [warning for warning in recwarn if "were decoded" in str(warning.message)]
    stacks = {n.rpartition(".")[0] for n, _ in plain.named_parameters() if n.endswith("down_proj")}
    assert packed_experts(model).keys() == stacks != set()
    assert_same_weights(model, plain)
    assert model.num_parameters() == plain.num_parameters()
    assert "3-D" not in bs.nn.summary(model)
    model, plain = model.to(torch.float32), exact(folder, kind)
    assert error(logits(model), logits(plain)) < 1e-4
    tokens = (each.generate(IDS[:1], max_new_tokens=3, do_sample=False) for each in (model, plain))
    assert torch.equal(*tokens)


@both_loaders
def test_each_expert_and_part_keeps_its_own_tensor_scale(load, tmp_path):
    folder = converted(tmp_path, "qwen3_moe", loaders="blockscale")
    tensors = read(folder)
    for name in [name for name in tensors if ".experts." in name and "global_scale" in name]:
        tensors[name] = tensors[name] * (0.5 + torch.rand(1))
    folder = write(tmp_path / "scaled", tensors, config=config_of(folder))
    model = load(folder, "qwen3_moe")
    assert model.model.layers[0].mlp.experts.gate_up_proj_tensor_scale.unique().numel() == 8
    assert error(logits(model.to(torch.float32)), logits(exact(folder, "qwen3_moe"))) < 1e-4


@cases(GPT_OSS, QWEN)
def test_a_layer_gives_the_plain_ones_results_and_gradients(native, kind, to, options, tmp_path):
    folder = converted(tmp_path, kind, to, **options)
    ours = bs.hf.from_pretrained(folder, device=native).model.layers[0].mlp.experts
    theirs = exact(folder, kind).model.layers[0].mlp.experts
    for tokens in 1, 100:
        x, chosen, weights = routed(tokens, native)
        outcomes = []
        for layer, place in (ours, (native, x.dtype)), (theirs, ("cpu", torch.float32)):
            leaves = [t.to(*place).detach().requires_grad_() for t in (x, weights)]
            y = layer(leaves[0], chosen.to(place[0]), leaves[1])
            outcomes.append([t.cpu() for t in (y, *torch.autograd.grad(y.square().sum(), leaves))])
        assert max(map(error, *outcomes)) < 0.03


@pytest.mark.cuda
def test_a_compiled_layer_is_replayed_as_a_graph(tmp_path):
    folder = converted(tmp_path, *GPT_OSS[:2], **GPT_OSS[2])
    layer = bs.hf.from_pretrained(folder, device="cuda").model.layers[0].mlp.experts
    compiled = torch.compile(layer, backend="cudagraphs", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            arguments = routed(2, "cuda")
            assert error(compiled(*arguments), layer(*arguments)) < 1e-2


@cases(GPT_OSS, QWEN)
def test_generate_compiles_in_one_graph(kind, to, options, tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path, kind, to, **options))
    asked = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(IDS, **asked)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    assert torch.equal(model.generate(IDS, **asked), expected)


@both_loaders
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@cases(GPT_OSS, ("mixtral", "mxfp4", {}))
def test_they_are_saved_with_their_bytes(load, kind, to, options, dtype, tmp_path):
    folder = converted(tmp_path, kind, to, **options)
    tensors = read(folder)
    for name in [name for name in tensors if ".experts." in name and "scale" in name]:
        tensors[name].view(-1)[0] = 90  # too small for fp16
    model = load(write(tmp_path / "small", tensors, config=config_of(folder)), kind)
    model.to(dtype).save_pretrained(tmp_path / "again")
    saved = read(tmp_path / "again")
    assert saved.keys() == tensors.keys()
    codes = {name: t for name, t in tensors.items() if t.dtype == torch.uint8}
    assert_same_tensors({name: saved[name] for name in codes}, codes)


def test_a_refused_save_names_a_way_that_works(tmp_path):
    config = bs.hf.BlockscaleConfig("mxfp4")
    model = auto().from_pretrained(original(tmp_path, "mixtral"), quantization_config=config)
    with pytest.raises(bs.checkpoint.CheckpointError, match=r"After model\.dequantize\(\)"):
        model.save_pretrained(tmp_path / "saved")
    model.dequantize().save_pretrained(tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "again", "mxfp4")
    model = bs.hf.from_pretrained(tmp_path / "again")
    assert packed_experts(model)
    with pytest.raises(bs.checkpoint.CheckpointError, match="is packed already"):
        bs.nn.load_quantized(model, tmp_path / "again")


def test_other_scales_than_the_sources_are_not_lost_unasked(tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path, "qwen3_moe", "fp8_row"))
    model.model.layers[0].mlp.experts.down_proj_scales.view(torch.float32).mul_(1.1)
    with pytest.raises(bs.checkpoint.CheckpointError, match=r"packed experts .*allow_drop=True"):
        model.save_pretrained(tmp_path / "again")
    model.save_pretrained(tmp_path / "again", allow_drop=True)
    assert_same_weights(model, decoded(tmp_path / "again"))


@cases(GPT_OSS, QWEN)
@pytest.mark.parametrize("path", ["model.layers.1", "model"])
def test_they_are_offloaded_packed(kind, to, options, path, tmp_path):
    pytest.importorskip("accelerate")
    folder = converted(tmp_path, kind, to, **options)
    whole = bs.hf.from_pretrained(folder, fuse=False)
    parts = [f"model.{name}" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")]
    places = dict.fromkeys(["lm_head", *([] if path == "model" else parts)], "cpu") | {path: "disk"}
    model = bs.hf.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path / "offloaded", fuse=False
    )
    for _ in range(2):
        assert torch.equal(logits(model), logits(whole))
        assert device_types(model.model.layers[1].mlp.experts) == {"meta"}
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(read(tmp_path / "again"), read(folder))
    with pytest.raises(ValueError, match="is offloaded, and cannot be dequantized"):
        model.dequantize()


def test_dequantize_restores_transposed_experts(tmp_path):
    folder = converted(tmp_path, *GPT_OSS[:2], **GPT_OSS[2])
    model, plain = bs.hf.from_pretrained(folder).dequantize(), decoded(folder, "gpt_oss")
    assert [*map(type, model.modules())] == [*map(type, plain.modules())]
    assert_same_tensors(model.state_dict(), plain.state_dict())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_state_dict_may_be_packed_or_decoded(tmp_path):
    folder = converted(tmp_path, "qwen3_moe", "fp8_row")
    model = bs.hf.from_pretrained(folder).to(torch.float32)
    expected, state = logits(model), copy.deepcopy(model.state_dict())
    model.model.layers[0].mlp.experts.down_proj_data.zero_()
    model.load_state_dict(state)
    assert torch.equal(logits(model), expected)

    trained = bs.hf.from_pretrained(folder, pack_experts=False)
    trained.model.layers[0].mlp.experts.down_proj.data.mul_(1.1)
    model.load_state_dict(trained.state_dict())
    assert not packed_experts(model)
    assert torch.equal(logits(model), logits(trained.to(torch.float32)))

    other = bs.hf.from_pretrained(converted(tmp_path / "other", "qwen3_moe", "fp8", loaders="vllm"))
    with pytest.raises(RuntimeError, match=r"experts.weight is 'fp8_row_4x512x128"):
        other.load_state_dict(state)


@pytest.mark.parametrize("cause", ["asked for", "no interface", "own forward"])
def test_other_experts_are_decoded_with_a_warning(cause, tmp_path):
    kind = "llama4_text" if cause == "no interface" else "qwen3_moe"
    folder = converted(tmp_path, kind, "fp8_row", loaders="blockscale")
    model = auto(kind).from_pretrained(original(tmp_path, kind))
    for layer in model.model.layers if cause == "own forward" else ():
        own = type(layer.mlp.experts)
        forward = {"forward": lambda *arguments, own=own: 2 * own.forward(*arguments)}
        layer.mlp.experts.__class__ = type("Doubled", (own,), forward)
    with pytest.warns(UserWarning, match=r"experts.* were decoded"):
        bs.nn.load_quantized(model, folder, pack_experts=cause != "asked for")
    assert not packed_experts(model)
    assert_same_weights(model, decoded(folder, kind))


@pytest.mark.parametrize("odd", [None, "plain", "mxfp4"])
def test_a_layers_experts_stay_packed_only_together(odd, tmp_path):
    folder = original(tmp_path, "qwen3_moe")
    tensors, name = read(folder), "model.layers.0.mlp.experts.2.down_proj.weight"
    stored = {n: bs.quantize(t, "mxfp8") if ".experts." in n else t for n, t in tensors.items()}
    if odd:
        stored[name] = tensors[name] if odd == "plain" else bs.quantize(tensors[name], odd)
    bs.checkpoint.save(stored, tmp_path / "file")
    model = bs.nn.load_quantized(auto().from_pretrained(folder), tmp_path / "file")
    assert len(packed_experts(model)) == (1 if odd else 2)
    values = {n: t if isinstance(t, torch.Tensor) else bs.dequantize(t) for n, t in stored.items()}
    plain = auto().from_pretrained(write(tmp_path / "plain", values, config=config_of(folder)))
    assert_same_weights(model, plain)


def test_routing_of_the_wrong_shape_is_refused(tmp_path):
    layer = bs.hf.from_pretrained(converted(tmp_path, *QWEN[:2])).model.layers[0].mlp.experts
    x, chosen, weights = routed(3)
    with pytest.raises(ValueError, match=r"must both be \[3, top_k\], got \(3, 2\) and \(3, 1\)"):
        layer(x, chosen, weights[:, :1])
    with pytest.raises(TypeError, match="top_k_index must hold integers"):
        layer(x, weights, chosen)


def test_an_adapter_trains_through_them(tmp_path):
    peft = pytest.importorskip("peft")
    folder, gradients = converted(tmp_path, *QWEN[:2]), []
    for base in bs.hf.from_pretrained(folder, dtype=torch.float32), exact(folder, "qwen3_moe"):
        torch.manual_seed(0)
        peft.prepare_model_for_kbit_training(base)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config).train()
        model(IDS, labels=IDS).loss.backward()
        trained = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
        gradients.append((torch.cat(trained), model.get_nb_trainable_parameters()))
    (ours, our_counts), (theirs, their_counts) = gradients
    assert error(ours, theirs) < 1e-3 and our_counts == their_counts


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.(q|gate|up)_proj"},
        {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
    ],
)
def test_an_adapter_of_the_experts_needs_them_decoded(targets, tmp_path):
    peft = pytest.importorskip("peft")
    folder = converted(tmp_path, *QWEN[:2])
    model = bs.hf.from_pretrained(folder)
    keys = model.state_dict().keys()
    with pytest.raises(ValueError, match=r"packed experts take none.*pack_experts=False"):
        peft.get_peft_model(model, peft.LoraConfig(**targets))
    assert model.state_dict().keys() == keys
    model = bs.hf.from_pretrained(folder, pack_experts=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**targets))
    assert any("experts.lora_A" in name for name in adapted.state_dict())
