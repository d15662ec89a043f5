"""`export` writes the weights that the forward's GEMMs got, or refuses."""

import copy
import warnings

import pytest
import torch

import blockscale as bs
from blockscale.checkpoint import CheckpointError, ConversionWarning
from blockscale.checkpoint.conversion.transfer import Transfer
from blockscale.checkpoint.held import values_of
from blockscale.checkpoint.model import open_model
from tests.hf.helpers import CONFIGS, IDS, auto, decoded, error, logits, transformers
from tests.support import blocks, expert_lists
from tests.support.checkpoints import config_of, contents, read
from tests.support.nn import RECIPES, each_recipe, observed_weights, weight_only

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
GPT2 = {"vocab_size": 256, "n_embd": 128, "n_layer": 1, "n_head": 4}


def trained(kind, recipe, device="cpu", dtype=torch.bfloat16, fields=(), **options):
    """Each weight has another maximum, so a scale that is shared shows."""
    torch.manual_seed(0)
    sizes = GPT2 if kind == "gpt2" else CONFIGS[kind] | {"num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes | dict(fields))
    model = auto(kind).from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, 0.03 + 0.03 * torch.rand(()).item())
    return bs.nn.convert(model.to(device), recipe, **options).eval()


def export(model, folder, **options):
    """The notes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConversionWarning)
        bs.hf.export(model, folder, **options)
    return " | ".join(str(w.message) for w in caught if w.category is ConversionWarning)


def assert_exact(run, folder):
    """The checkpoint's quantized rows are those that the GEMMs of `run()` get, and no others."""
    checkpoint = open_model(folder).check()
    weights = [weight for weight in checkpoint.weights.values() if weight.format]
    stored = [values_of(w, torch.float32) for w in weights]
    stored = [t.mT if w.transposed else t for t, w in zip(stored, weights, strict=True)]
    with observed_weights(any(w.storage.divides for w in weights)) as seen, torch.no_grad():
        run()

    def rows(matrices):
        flat = (matrix.flatten(0, -2).contiguous().numpy() for matrix in matrices)
        return sorted(row.tobytes() for matrix in flat for row in matrix)

    assert seen and rows(stored) == rows(seen)


def assert_in_place(model, folder, kind):
    """Each weight is under its own name, and those that are not quantized are as they were."""
    state = decoded(folder, kind).state_dict()
    for name, tensor in model.state_dict().items():
        module = model.get_submodule(name.rpartition(".")[0])
        if hasattr(module, "recipe") and not name.endswith("bias"):
            assert 0 < error(state[name], tensor.cpu()) < 0.2, name
        else:
            assert torch.equal(state[name].bfloat16(), tensor.cpu().bfloat16()), name


@each_recipe
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_weights_are_those_of_forward(native, tmp_path, kind, fuse, recipe):
    model = trained(kind, recipe, native, fuse=fuse)
    ids = IDS.to(native)
    model.train()(ids, labels=ids).loss.backward()  # which gives delayed scaling a history
    for parameter in model.parameters():
        parameter.data -= 0.5 * parameter.grad
    export(model, tmp_path / "out", loaders="vllm" if fuse else "blockscale")
    assert_exact(lambda: logits(model.eval()), tmp_path / "out")
    assert_in_place(model, tmp_path / "out", kind)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("recipe", ["nvfp4", weight_only("nvfp4")], ids=["all", "weight-only"])
def test_modelopt_has_the_global_scales_to_the_bit(native, tmp_path, kind, recipe):
    model = trained(kind, recipe, native)
    export(model, tmp_path / "out", dialect="modelopt")
    assert_exact(lambda: logits(model), tmp_path / "out")
    assert_in_place(model, tmp_path / "out", kind)
    assert kind != "mixtral" or any("moe.experts.3.w3." in name for name in read(tmp_path / "out"))


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "fp8_delayed"])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_a_weight_only_model_has_the_logits_of_its_export(native, tmp_path, kind, name):
    model = trained(kind, weight_only(name), native, torch.float32)
    export(model, tmp_path / "out", loaders="blockscale")
    loaded = bs.hf.from_pretrained(tmp_path / "out", device=native, dtype=torch.float32)
    # A GPU's products of experts round to bf16, which may change a token's choice.
    is_rounded = native == "cuda" and kind == "qwen3_moe"
    assert error(logits(loaded), logits(model)) < (0.05 if is_rounded else 1e-4)
    assert native == "cuda" or error(logits(bs.nn.revert(model)), logits(loaded)) > 0.01


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_transformers_reads_the_default_output(tmp_path, name):
    pytest.importorskip("compressed_tensors")
    model = trained("qwen2", weight_only(name))
    model.generation_config.max_new_tokens = 7
    assert export(model, tmp_path / "out") == ""
    loaded = auto().from_pretrained(tmp_path / "out")
    assert "lm_head.weight" not in read(tmp_path / "out")
    assert loaded.generation_config.max_new_tokens == 7
    assert error(logits(loaded), logits(model)) < 0.02
    assert error(logits(loaded), logits(bs.nn.revert(model))) > 0.06


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8", "fp8_delayed"])
def test_a_block_that_steps_back_still_has_what_engines_need(native, tmp_path, recipe):
    model = trained("llama", recipe, native)
    for layer in model.model.layers:
        layer.self_attn.k_proj.register_forward_hook(lambda *_: None)
        layer.mlp.up_proj.register_forward_hook(lambda *_: None)
    export(model, tmp_path / "out", loaders="vllm")
    assert_exact(lambda: logits(model), tmp_path / "out")


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8"])
def test_scales_that_training_kept_apart_are_refused_for_engines(tmp_path, recipe):
    model = trained("llama", recipe, fuse=False)
    with pytest.raises(CheckpointError, match=r"vLLM keeps one scale.*loaders='transformers'"):
        export(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())
    export(model, tmp_path / "out", loaders="transformers")
    assert_exact(lambda: logits(model), tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "recipe", "options", "cause", "remedy"),
    [
        ("qwen3_moe", "nvfp4", {}, "transformers", {"loaders": "vllm"}),
        ("qwen3_moe", "fp8_block", {}, "transformers", {"dialect": "deepseek"}),
        ("gpt2", "nvfp4", {}, "Conv1D", {"dialect": "modelopt", "loaders": "blockscale"}),
        ("llama", "mxfp4", {"skip": "k_proj"}, "unquantized in", {"loaders": "transformers"}),
    ],
)
def test_a_refusal_names_what_works(tmp_path, kind, recipe, options, cause, remedy):
    model = trained(kind, recipe, **options)
    with pytest.raises(CheckpointError, match=cause) as refusal:
        export(model, tmp_path / "out")
    assert ", ".join(f"{key}={value!r}" for key, value in remedy.items()) in str(refusal.value)
    export(model, tmp_path / "out", **remedy)
    assert_exact(lambda: logits(model), tmp_path / "out")
    assert_in_place(model, tmp_path / "out", kind)


@pytest.mark.parametrize("format", ["nvfp4:search", "mxfp4:search"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_searched_scales(native, tmp_path, kind, format):
    model = trained(kind, weight_only("nvfp4").replace(weight=format), native)
    with bs.nn.cached_weights(model):
        model(IDS.to(native), labels=IDS.to(native)).loss.backward()
    export(model, tmp_path / "out", loaders="vllm")
    assert_exact(lambda: logits(model), tmp_path / "out")


def test_the_transposed_experts_of_gpt_oss(native, tmp_path):
    model = trained("gpt_oss", weight_only("mxfp4"), native, skip="self_attn")
    export(model, tmp_path / "out")
    assert open_model(tmp_path / "out").dialect == "gpt-oss"
    assert_exact(lambda: logits(model), tmp_path / "out")
    assert_in_place(model, tmp_path / "out", "gpt_oss")


def test_several_recipes_and_a_scale_rule(tmp_path):
    model = trained("llama", weight_only("mxfp4").replace(weight="mxfp4:even"), skip="layers.0")
    model.model.layers[1].mlp.down_proj.recipe = "fp8_row"
    model.model.layers[1].self_attn.o_proj.recipe = bs.nn.get_recipe("fp8").replace(weight=None)
    export(model, tmp_path / "out")
    weights = open_model(tmp_path / "out").weights
    found = {
        n.split(".")[-2]: (w.format.name, w.activations) for n, w in weights.items() if w.format
    }
    assert found.pop("down_proj") == ("fp8_row", "dynamic")
    assert found == {f"{leaf}_proj": ("mxfp4", "none") for leaf in ("q", "k", "v", "gate", "up")}
    model.model.layers[1].self_attn.o_proj = torch.nn.Linear(128, 128, dtype=torch.bfloat16)
    assert_exact(lambda: logits(model), tmp_path / "out")


@pytest.mark.parametrize(
    ("recipe", "dialect", "declared", "note"),
    [
        ("mxfp8", None, "dynamic", ""),
        ("fp8_block", None, "dynamic", ""),
        ("fp8_delayed", None, "dynamic", ""),
        (weight_only("fp8_row"), None, "none", ""),
        ("nvfp4", None, "none", "written weight-only"),
        ("fp8", "modelopt", "none", "written weight-only"),
        (bs.nn.get_recipe("mxfp4").replace(input="mxfp8"), None, "none", "written weight-only"),
    ],
)
def test_inputs_are_declared_as_trained_or_noted(tmp_path, recipe, dialect, declared, note):
    notes = export(trained("llama", recipe), tmp_path / "out", dialect=dialect)
    assert note in notes and bool(note) == bool(notes) and "|" not in notes
    assert declared_inputs(tmp_path / "out") == {declared}


def declared_inputs(folder):
    return {w.activations for w in open_model(folder).weights.values() if w.format}


@pytest.mark.parametrize(
    ("kind", "recipe", "asked", "remedies"),
    [
        ("llama", "fp8_block", {"dialect": "deepseek"}, [{"dialect": "compressed-tensors"}, {}]),
        ("llama", "mxfp8", {"dialect": "modelopt"}, [{"dialect": "compressed-tensors"}, {}]),
        ("llama", "mxfp8", {"loaders": "sglang"}, [{"loaders": "vllm"}, {}]),
        ("qwen3_moe", "fp8", {}, [{"loaders": "transformers"}, {}]),
        ("qwen3_moe", "fp8_row", {"loaders": "vllm"}, [{"loaders": "blockscale"}, {}]),
        ("qwen3_moe", "fp8_block", {}, [{"loaders": "blockscale"}, {"loaders": "vllm"}]),
    ],
)
def test_unquantized_inputs_are_quantized_only_on_request(tmp_path, kind, recipe, asked, remedies):
    model, (exact, quantized) = trained(kind, weight_only(recipe)), remedies
    with pytest.raises(CheckpointError) as refusal:
        export(model, tmp_path / "out", **asked)
    assert not any(tmp_path.iterdir())
    remedies = {"none": exact, "dynamic": quantized | {"activations": True}}
    texts = (", ".join(f"{k}={v!r}" for k, v in each.items()) for each in remedies.values())
    assert str(refusal.value).endswith(f"; {' or '.join(texts)} would work")
    for declared, remedy in remedies.items():
        assert "weight-only" not in export(model, tmp_path / declared, **asked | remedy)
        assert declared_inputs(tmp_path / declared) == {declared}
        assert_exact(lambda: logits(model), tmp_path / declared)


def test_one_weight_only_layer_keeps_its_formats_inputs_unquantized(tmp_path):
    model = trained("llama", "fp8_block")
    model.model.layers[0].mlp.down_proj.recipe = weight_only("fp8_block")
    with pytest.raises(CheckpointError, match="cannot be weight-only"):
        export(model, tmp_path / "out", dialect="deepseek")
    assert "written weight-only" in export(model, tmp_path / "out")
    assert declared_inputs(tmp_path / "out") == {"none"}


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"activations": True}, "the source has none; activations=False would work"),
        ({"dialect": "deepseek"}, "and not nvfp4; dialect='compressed-tensors' would work"),
    ],
)
def test_a_refusal_names_no_option_of_the_command(tmp_path, options, ending):
    with pytest.raises(CheckpointError, match=f"^((?!--).)*{ending}$"):
        export(trained("llama", weight_only("nvfp4")), tmp_path / "out", **options)


def test_a_tied_head_that_was_quantized_is_untied(tmp_path):
    model = trained("qwen2", weight_only("mxfp4"), dtype=torch.float32, include="lm_head")
    export(model, tmp_path / "out", loaders="blockscale")
    assert not config_of(tmp_path / "out")["tie_word_embeddings"]
    assert model.config.tie_word_embeddings
    assert_exact(lambda: logits(model), tmp_path / "out")
    loaded = bs.hf.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert error(logits(loaded), logits(model)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_fp32_parameters_under_autocast(native, tmp_path, kind):
    model = trained(kind, "nvfp4", native, torch.float32)
    export(model, tmp_path / "out", dialect="modelopt")
    assert_exact(torch.autocast(native, torch.bfloat16)(lambda: logits(model)), tmp_path / "out")


def test_the_model_is_unchanged_and_wrappers_change_no_byte(tmp_path, one_rank):
    model = trained("qwen3_moe", "fp8_delayed").train()
    model(IDS, labels=IDS).loss.backward()

    def state():
        tensors = model.state_dict() | bs.nn.scaling_state_dict(model)
        tensors["random"] = torch.get_rng_state()
        raw = {name: tensor.float().numpy().tobytes() for name, tensor in tensors.items()}
        return raw, model.config.to_dict(), model.training, bs.nn.summary(model), [*vars(model)]

    before = state()
    export(model, tmp_path / "out")
    assert state() == before
    model.model.layers[0] = torch.compile(model.model.layers[0])
    wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
    export(wrapped, tmp_path / "wrapped")
    assert contents(tmp_path / "wrapped") == contents(tmp_path / "out")


@pytest.mark.parametrize("make", [blocks.Block, expert_lists.Masked])
def test_a_plain_module(native, tmp_path, make):
    plain = make().to(native)
    x = blocks.sample(native) if make is blocks.Block else torch.randn(9, 144, device=native)
    model = bs.nn.convert(copy.deepcopy(plain), weight_only("nvfp4"))
    export(model, tmp_path / "out", dialect="modelopt")
    assert_exact(lambda: model(x), tmp_path / "out")
    loaded = bs.nn.load_quantized(plain, tmp_path / "out")
    assert error(loaded(x), model(x)) < (1e-4 if native == "cpu" else 0.02)


def test_a_failure_leaves_the_destination_as_it_was(tmp_path, monkeypatch):
    model, folder = trained("llama", "mxfp4"), tmp_path / "out"
    export(model, folder)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="overwrite"):
        export(model, folder)
    model.model.layers[1].mlp.down_proj.weight.data[3, 5] = torch.nan
    with pytest.raises(CheckpointError, match=r"down_proj.*NaN"):
        export(model, folder, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Transfer, "_moved", lambda *_: 1 / 0)
        export(model, tmp_path / "other")
    assert contents(tmp_path) == before and [*tmp_path.iterdir()] == [folder]
    export(trained("llama", "fp8"), folder, overwrite=True)
    assert contents(tmp_path) != before


def test_what_no_checkpoint_holds(tmp_path, one_rank):
    def refuse(model, cause):
        with pytest.raises(CheckpointError, match=cause):
            export(model, tmp_path / "out")
        assert not any(tmp_path.iterdir())

    refuse(bs.nn.revert(trained("llama", "fp8")), "no layer of the model quantizes")
    refuse(trained("llama", "fp8_block", fields={"intermediate_size": 192}), "fuse=False")
    refuse(trained("llama", weight_only("fp8").replace(weight="fp8_e5m2")), "and not fp8_e5m2")
    refuse(blocks.shard(trained("llama", "fp8"), ["model.layers.0"]), "is sharded")
    refuse(trained("gpt_oss", "nvfp4"), "3-D experts.*another recipe")
    refuse(trained("t5", "fp8", include="lm_head"), "always ties it")
    refuse(trained("llama", "fp8").to("meta"), "meta device")
    refuse(torch.nn.Sequential(bs.nn.GroupedLinear(2, 32, 32), bs.nn.Linear(32, 32)), "'0.weight'")
    model = trained("llama", "fp8")
    torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.down_proj)
    refuse(model, "parametrization")


@pytest.mark.parametrize("format", ["nvfp4_row", "fp8_e5m2_1x128", "fp8_e5m2_128x128:exact"])
def test_a_format_of_no_dialect_is_named(tmp_path, format):
    layer = bs.nn.Linear(128, 128, recipe=bs.nn.Recipe(None, format, None))
    with pytest.raises(CheckpointError, match=f"'0.weight' is {format}, which no dialect has"):
        export(torch.nn.Sequential(layer), tmp_path / "out")


def test_an_adapter_must_be_merged_first(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(trained("llama", "nvfp4"), config)
    with pytest.raises(CheckpointError, match="merge_and_unload"):
        export(model, tmp_path / "out")
    merged = model.merge_and_unload()
    export(merged, tmp_path / "out")
    assert_exact(lambda: logits(merged), tmp_path / "out")
