import contextlib

import pytest
import torch
import torch.nn.functional as F

import blockscale as bs
from blockscale.nn import QuantizedLinear
from tests.support.checkpoints import SAMPLES, convert
from tests.support.helpers import sample
from tests.support.nn import assert_all_equal, assert_product, step, values

FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_row", "fp8_128x128")


def frozen(format, device, **options):
    layer = torch.nn.Linear(300, 130, device=device, dtype=torch.bfloat16)
    return QuantizedLinear.from_linear(layer, format, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_weight_only(native, format):
    layer, x, saved = frozen(format, native), sample((2, 3, 300), device=native), []
    weight = bs.dequantize(layer.weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, dx, db = step(layer, x)
    torch.testing.assert_close(y, F.linear(x, weight, layer.bias))
    torch.testing.assert_close(dx, y @ weight)
    assert (db, saved) == (None, [])


@pytest.mark.parametrize(
    ("format", "activations"), [("nvfp4",) * 2, ("fp8_128x128", "fp8_1x128"), ("fp8", "fp8_row")]
)
def test_quantized_activations(native, format, activations):
    layer, x = frozen(format, native, activations=activations), sample((5, 300), device=native)
    y, dx, _ = step(layer, x)
    assert_product(y, values(bs.quantize(x, activations)), values(layer.weight), layer.bias)
    torch.testing.assert_close(dx, y @ bs.dequantize(layer.weight))


@pytest.mark.parametrize("format", FORMATS)
def test_changes_of_dtype_and_device_keep_the_bytes(native, format):
    layer = frozen(format, "cpu")
    expected = values(layer.weight)
    layer.to(native, torch.float16).bfloat16().float()
    other = frozen(format, "cpu")
    other.load_state_dict(layer.state_dict())
    assert_all_equal([values(layer.weight), values(other.weight)], [expected] * 2)
    assert layer(torch.ones(300, device=native)).dtype == torch.float32
    assert sum(t.nbytes for t in layer.buffers()) == layer.weight.nbytes


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_compiled_under_autocast(native, activations):
    torch.compiler.reset()
    layer, x = frozen("nvfp4", native, activations=activations), torch.randn(8, 300, device=native)
    with torch.autocast(native, torch.bfloat16):
        actual, expected = step(torch.compile(layer, fullgraph=True), x), step(layer, x)
    assert actual[0].dtype == torch.bfloat16
    torch.testing.assert_close(actual[:2], expected[:2], rtol=2**-6, atol=2**-6)


def test_errors():
    x = sample((16, 32))
    for arguments, message in (
        ((x,), "from_linear casts a layer"),
        ((bs.quantize(x, "mxfp8", direction="columnwise"),), "must be a rowwise"),
        ((bs.quantize(x, "mxfp8"), x[0]), r"bias must have shape \(16,\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            QuantizedLinear(*arguments)


def build(name, device="cpu"):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(SAMPLES / f"original-{name}-bf16")
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize("start", ["meta", "cpu"])
@pytest.mark.parametrize(
    ("name", "format", "dialect", "layers", "experts"),
    [
        ("llama", "nvfp4", "compressed-tensors", 14, 0),
        ("llama", "fp8_128x128:exact", "deepseek", 14, 0),
        ("qwen3moe", "nvfp4", "compressed-tensors", 4, 6),
        ("gptoss", "nvfp4", "modelopt", 8, 4),
        ("gptoss", "mxfp4", "gpt-oss", 0, 4),
    ],
)
def test_a_transformers_model_is_filled(
    native, start, name, format, dialect, layers, experts, tmp_path, recwarn
):
    build(name).save_pretrained(tmp_path / "original")
    convert(
        tmp_path / "original", tmp_path / "packed", format, dialect=dialect, loaders="blockscale"
    )
    convert(tmp_path / "packed", tmp_path / "decoded", "bf16")
    model = bs.nn.load_quantized(build(name, start), tmp_path / "packed", device=native)
    said = [str(w.message).split()[0] for w in recwarn if "were decoded" in str(w.message)]
    assert said == ([str(experts)] if experts else [])
    assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) == layers
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "llama")

    plain = type(model).from_pretrained(tmp_path / "decoded").to(native)
    ids = torch.arange(16, device=native)[None]
    torch.testing.assert_close(model(ids).logits, plain(ids).logits)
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
        torch.testing.assert_close(model(ids).logits, plain(ids).logits)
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
