import pytest
import torch
import torch.nn.functional as F
from checkpoint_helpers import SAMPLES, convert
from helpers import sample
from nn_helpers import assert_all_equal, assert_product, step, values

import blockscale as bs
from blockscale.nn import QuantizedLinear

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
    convert(tmp_path / "original", tmp_path / "packed", format, dialect=dialect)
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
