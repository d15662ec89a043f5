"""peft trains, saves, loads and merges adapters of packed layers."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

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
    packed_layers,
    transformers,
)
from tests.support.checkpoints import config_of, read

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Unsupported layer type")]


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(0)
    options = {"init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))


@both_loaders
@pytest.mark.parametrize(("targets", "count"), [("all-linear", 14), (["q_proj", "v_proj"], 4)])
def test_packed_and_plain_layers_are_adapted_alike(load, targets, count, tmp_path):
    folder = converted(tmp_path, exclude="layers.0", include="lm_head")
    model, plain = adapted(load(folder), targets), adapted(decoded(folder), targets)
    assert len(model.base_model.targeted_module_names) == count
    for each in model, plain:
        each(IDS, labels=IDS).loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 2 * count
    for name, parameter in trained.items():
        assert error(parameter.grad, plain.get_parameter(name).grad) < 0.05, name


@pytest.mark.filterwarnings("ignore:.* were decoded")
@pytest.mark.parametrize(
    ("kind", "targets", "packs"),
    [
        ("mixtral", "all-linear", False),
        ("deepseek_v3", "all-linear", False),
        ("deepseek_v3", ["o_proj", "gate_proj", "up_proj", "down_proj"], False),
        ("deepseek_v3", ["shared_experts.down_proj"], True),
    ],
)
def test_a_mixture_takes_the_adapters_of_the_plain_one(kind, targets, packs, tmp_path):
    folder = converted(tmp_path, kind, "mxfp4")

    def base():
        return bs.hf.from_pretrained(folder, pack_experts=packs, dtype=torch.float32)

    def keys(model):
        return peft.get_peft_model_state_dict(model).keys()

    plain = adapted(decoded(folder, kind).float(), targets)
    assert keys(adapted(base(), targets)) == keys(plain)
    plain.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert error(logits(loaded), logits(plain)) < 1e-3


def test_an_adapter_trains_and_loads_again(native, tmp_path):
    folder, ids = converted(tmp_path), IDS.to(native)
    model = adapted(bs.hf.from_pretrained(folder, device=native), init_lora_weights=True)
    model.gradient_checkpointing_enable()
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 3e-3), []
    for _ in range(10):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]
    model.eval().save_pretrained(tmp_path / "adapter")
    base = config_of(tmp_path / "adapter", "adapter_config.json")["base_model_name_or_path"]
    again = bs.hf.from_pretrained(base, device=native)
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(again, tmp_path / "adapter")), logits(model)
    )


def test_a_step_and_a_merge_are_those_of_the_decoded_model(native, tmp_path):
    folder, ids = converted(tmp_path), IDS.to(native)
    model = adapted(bs.hf.from_pretrained(folder, device=native))
    plain = adapted(decoded(folder).to(native))
    peft.set_peft_model_state_dict(plain, peft.get_peft_model_state_dict(model))
    for each in model, plain:
        each(ids, labels=ids).loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert error(parameter.grad, plain.get_parameter(name).grad) < 0.05, name
    torch.optim.SGD(model.parameters(), 0.1).step()
    peft.set_peft_model_state_dict(plain, peft.get_peft_model_state_dict(model))
    before, merged = logits(model), model.merge_and_unload()
    assert device_types(merged) == {native} and not packed_layers(merged)
    assert_same_weights(merged, plain.merge_and_unload())
    assert error(logits(merged), before) < 0.03


def test_an_adapters_folder_loads_on_a_base_that_is_cast(tmp_path):
    folder, config = original(tmp_path), bs.hf.BlockscaleConfig("nvfp4")
    model = adapted(auto().from_pretrained(folder, quantization_config=config))
    model.save_pretrained(tmp_path / "adapter")
    again = auto().from_pretrained(tmp_path / "adapter", quantization_config=config)
    assert len(packed_layers(again)) == 14 and error(logits(again), logits(model)) < 0.02


WITHOUT_THE_IMPORT = """
import sys, blockscale as bs, peft, transformers as t
model = t.AutoModelForCausalLM.from_config(t.AutoConfig.from_pretrained(sys.argv[1]))
bs.nn.load_quantized(model, sys.argv[1])
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
assert len(model.base_model.targeted_module_names) == 14
"""


def test_load_quantized_registers_the_layer_itself(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_THE_IMPORT, converted(tmp_path)], check=True)


def test_transformers_own_adapter_methods_work(tmp_path):
    folder = converted(tmp_path)
    model, again = bs.hf.from_pretrained(folder), bs.hf.from_pretrained(folder)
    model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    again.load_adapter(str(tmp_path / "adapter"))
    assert (
        error(logits(again), logits(model)) < 0.02 < error(logits(decoded(folder)), logits(model))
    )


@both_loaders
@pytest.mark.parametrize(("targets", "left"), [("all-linear", 0), (["q_proj", "v_proj"], 10)])
@pytest.mark.filterwarnings("ignore:vLLM may refuse")
def test_a_merge_is_that_of_the_decoded_model_and_is_saved(load, targets, left, tmp_path):
    folder = converted(tmp_path, "qwen2")
    merged = adapted(load(folder), targets).merge_and_unload()
    plain = adapted(decoded(folder), targets).merge_and_unload()
    assert len(packed_layers(merged)) == left
    assert_same_weights(merged, plain)
    merged.save_pretrained(tmp_path / "merged")
    assert ("quantization_config" in config_of(tmp_path / "merged")) == bool(left)
    assert_same_weights(bs.hf.from_pretrained(tmp_path / "merged"), plain)
    assert error(logits(auto().from_pretrained(tmp_path / "merged")), logits(plain)) < 0.05


def test_a_merge_takes_the_dtype_that_the_model_has_by_then(tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path)).to(torch.float32)
    before = logits(model := adapted(model))
    assert error(logits(model.merge_and_unload()), before) < 1e-4


def test_an_unmerge_brings_the_packed_layers_back(tmp_path):
    model = adapted(bs.hf.from_pretrained(converted(tmp_path)))
    model.add_adapter("other", peft.LoraConfig(target_modules="all-linear"))
    before, layers = logits(model), packed_layers(model)
    model.merge_adapter()
    assert not packed_layers(model) and error(logits(model), before) < 0.03
    model.unmerge_adapter()
    assert packed_layers(model) == layers and torch.equal(logits(model), before)
    assert len(packed_layers(model.unload())) == 14


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "DoRA reads the base"),
        ({"init_lora_weights": "pissa"}, "rewrites"),
        ({"targets": ["q_proj"], "modules_to_save": ["down_proj"]}, "cannot train"),
        ({"targets": ["q_proj"], "modules_to_save": ["mlp"]}, "cannot train"),
    ],
)
def test_what_needs_a_plain_weight_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        adapted(bs.hf.from_pretrained(converted(tmp_path)), **options)


def test_the_base_of_an_adapter_is_not_saved_with_it(tmp_path):
    model = adapted(bs.hf.from_pretrained(converted(tmp_path)))
    with pytest.raises(bs.checkpoint.CheckpointError, match="q_proj has an adapter"):
        model.get_base_model().save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("by_peft", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3]},
    ],
)
def test_the_base_is_saved_once_its_last_adapter_is_deleted(by_peft, options, tmp_path):
    folder, config = converted(tmp_path), peft.LoraConfig(**options)
    model = owner = bs.hf.from_pretrained(folder)
    if by_peft:
        owner = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    owner.delete_adapter("default")
    modules = dict(model.named_modules())
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read(tmp_path / "saved"), read(folder))
    assert dict(model.named_modules()) == modules


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "up_proj"]])
def test_a_copy_of_an_adapted_model_fuses_alike(targets, is_merged, tmp_path):
    model = adapted(bs.hf.from_pretrained(converted(tmp_path)), targets)
    if is_merged:
        model.merge_adapter()
    other = copy.deepcopy(model)
    assert torch.equal(logits(other), logits(model))
    if is_merged:
        model.unmerge_adapter()
        other.unmerge_adapter()
    model, other = model.unload(), other.unload()
    assert bs.nn.summary(other) == bs.nn.summary(model)
    assert torch.equal(logits(other), logits(model))


def test_peft_counts_packed_weights(tmp_path):
    folder = converted(tmp_path)
    model, plain = adapted(bs.hf.from_pretrained(folder)), adapted(decoded(folder))
    assert model.get_nb_trainable_parameters() == plain.get_nb_trainable_parameters()
    model.merge_adapter()
    assert model.get_nb_trainable_parameters() == plain.get_nb_trainable_parameters()


def test_an_adapter_outlasts_dequantize(tmp_path):
    folder = converted(tmp_path, "qwen2")
    model, plain = adapted(bs.hf.from_pretrained(folder)), adapted(decoded(folder))
    model.dequantize()
    assert model.get_nb_trainable_parameters() == plain.get_nb_trainable_parameters()
    for each in model, plain:
        each.merge_adapter()
        each.unmerge_adapter()
    assert torch.equal(logits(model), logits(plain))
    assert_same_weights(model.merge_and_unload(), plain.merge_and_unload())


def test_an_unmerge_after_dequantize_gives_the_decoded_model(tmp_path):
    folder = converted(tmp_path)
    model = adapted(bs.hf.from_pretrained(folder))
    model.merge_adapter()
    model.dequantize()
    model.unmerge_adapter()
    assert not packed_layers(model)
    assert_same_weights(model.unload(), decoded(folder))


@pytest.mark.parametrize("dialect", [None, "modelopt"])
def test_pefts_auto_class_tells_how_to_load_a_packed_base(dialect, tmp_path):
    model = adapted(bs.hf.from_pretrained(converted(tmp_path, dialect=dialect)))
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(bs.checkpoint.CheckpointError, match=r"packed'.*hf\.from_pretrained"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")


def test_pefts_auto_class_casts_a_base_and_keeps_its_other_errors(tmp_path):
    folder, options = original(tmp_path), {"quantization_config": bs.hf.BlockscaleConfig("nvfp4")}
    model = adapted(auto().from_pretrained(folder, **options))
    model.save_pretrained(tmp_path / "adapter")
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", **options)
    assert torch.equal(logits(again), logits(model))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", vocab_size=300)


@pytest.mark.parametrize("is_converted", [False, True])
def test_the_example_learns(is_converted, tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = converted(tmp_path) if is_converted else original(tmp_path)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(256)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    tokenizer.save_pretrained(folder)
    (tmp_path / "text").write_text(" ".join(map(str, IDS.flatten().tolist() * 4)))
    script = Path(__file__).parents[2] / "examples" / "qlora.py"
    options = "--context", 16, "--steps", 10, "--lr", 3e-3
    arguments = script, folder, tmp_path / "text", tmp_path / "adapter", *options
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    runpy.run_path(str(script), run_name="__main__")
    model = bs.hf.from_pretrained(tmp_path / "packed" if is_converted else converted(tmp_path))
    before = model(IDS, labels=IDS).loss
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert model(IDS, labels=IDS).loss < 0.9 * before


@pytest.mark.parametrize("target", ["q_proj", "v_proj", "up_proj"])
def test_an_adapter_counts_among_layers_that_share_a_call(target, tmp_path):
    folder = converted(tmp_path)
    model = bs.hf.from_pretrained(folder)
    base = logits(model)
    model, plain = adapted(model, [target]), adapted(decoded(folder), [target])
    assert error(logits(model), logits(plain)) < 0.03 < error(base, logits(plain))
    assert f"{target} was replaced, wrapped or changed" in bs.nn.summary(model)
    assert torch.equal(logits(model.unload()), base)


@both_loaders
@pytest.mark.parametrize("checkpoints", [False, True])
def test_preparing_for_training_checkpoints_as_asked(load, checkpoints, tmp_path):
    folder, calls = converted(tmp_path), []
    model = peft.prepare_model_for_kbit_training(load(folder), checkpoints)
    assert model.dtype == torch.bfloat16
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *call: calls.append(call))
    model, plain = adapted(model).train(), adapted(decoded(folder))
    for each in model, plain:
        each(IDS, labels=IDS).loss.backward()
    assert len(calls) == 1 + checkpoints
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert error(parameter.grad, plain.get_parameter(name).grad) < 0.05, name


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_model_without_packed_layers_trains_as_a_plain_one(is_merged, tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path) if is_merged else original(tmp_path))
    if is_merged:
        model = adapted(model).merge_and_unload().requires_grad_()
    before = model.float()(IDS, labels=IDS).loss
    arguments = transformers.TrainingArguments(
        str(tmp_path / "run"), max_steps=3, learning_rate=1e-3, use_cpu=True, save_strategy="no"
    )
    examples = [{"input_ids": row, "labels": row} for row in IDS]
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    assert model(IDS, labels=IDS).loss < 0.9 * before


@pytest.mark.parametrize(
    "attach",
    [
        lambda model, folder: adapted(model),
        lambda model, folder: model.load_adapter(folder),
        peft.PeftModel.from_pretrained,
    ],
)
def test_an_offloaded_layer_takes_no_adapter(attach, tmp_path):
    folder = converted(tmp_path)
    adapted(bs.hf.from_pretrained(folder)).save_pretrained(tmp_path / "adapter")
    places = {"model": "disk", "lm_head": "cpu"}
    model = bs.hf.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offloaded")
    with pytest.raises(ValueError, match="is offloaded, or on the meta device, takes no adapter"):
        attach(model, str(tmp_path / "adapter"))


def test_an_adapters_folder_is_not_taken_for_a_model(tmp_path):
    adapted(bs.hf.from_pretrained(converted(tmp_path))).save_pretrained(tmp_path / "adapter")
    with pytest.raises(bs.checkpoint.CheckpointError, match=r"an adapter; load its base, .*packed"):
        bs.hf.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_adapter_takes_the_dtype_that_the_model_has_by_then(dtype, tmp_path):
    folder = converted(tmp_path)
    adapted(decoded(folder)).save_pretrained(tmp_path / "adapter")
    model, plain = bs.hf.from_pretrained(folder).to(dtype), decoded(folder).to(dtype)
    for each in model, plain:
        each.load_adapter(str(tmp_path / "adapter"))
    adapters = {name: p for name, p in plain.named_parameters() if "lora_" in name}
    assert_same_tensors({name: model.get_parameter(name) for name in adapters}, adapters)
