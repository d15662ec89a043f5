"""What `convert` estimates of a layer's inputs without text, for its scale search."""

import pytest
import torch

from tests.hf.helpers import auto, original, transformers  # isort: skip

import blockscale as bs
from blockscale.checkpoint.conversion.importance import LLAMA_LIKE, importance
from blockscale.checkpoint.model import open_model
from tests.support.checkpoints import DOWN, KEY, LAYER, config_of, convert, read, write

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", sorted(LLAMA_LIKE))
def test_attention_reads_a_norm_that_multiplies_by_its_weight(kind):
    with torch.device("meta"):
        model = auto().from_config(transformers.AutoConfig.for_model(kind, **SIZES))
    layer, seen = model.model.layers[0], []
    layer.input_layernorm.weight = weight = torch.nn.Parameter(torch.rand(64) + 0.1)

    def stop(module, args):
        seen.append(args[0])
        raise InterruptedError

    next(m for n, m in layer.self_attn.named_children() if n[0] == "q").register_forward_pre_hook(
        stop
    )
    x = torch.randn(1, 3, 64)
    with pytest.raises(InterruptedError):
        layer(x, position_embeddings=(x, x))
    torch.testing.assert_close(seen[0], torch.rms_norm(x, [64], weight), rtol=1e-3, atol=1e-3)


@pytest.fixture
def uneven(tmp_path):
    """A model in which every other channel of attention's and `down_proj`'s inputs is large."""
    tensors, sizes = read(original(tmp_path)), torch.tensor([4.0, 1.0]).bfloat16()
    tensors[LAYER + "input_layernorm.weight"] *= sizes.repeat(64)
    tensors[DOWN + ".weight"] /= sizes.repeat(128)
    return write(tmp_path / "uneven", tensors, config=config_of(tmp_path / "original"))


@pytest.mark.parametrize("layer", [KEY, DOWN])
def test_large_inputs_get_less_error(layer, uneven, tmp_path):
    convert(uneven, tmp_path / "out", "nvfp4")
    q, weight = (bs.checkpoint.load(f)[layer + ".weight"] for f in (tmp_path / "out", uneven))
    plain = bs.quantize(weight, "nvfp4:search", amax=q.tensor_scale * 2688)
    ours, theirs = ((bs.dequantize(c, torch.float32) - weight)[:, ::2].norm() for c in (q, plain))
    assert ours < 0.95 * theirs


def test_other_models_norms_and_zeros_tell_nothing(uneven, tmp_path):
    tensors = read(uneven)
    tensors[DOWN + ".weight"].zero_()
    model = open_model(write(tmp_path / "gemma", tensors, config={"model_type": "gemma"}))
    assert importance(model, model.weights[KEY + ".weight"], CPU) is None
    assert importance(model, model.weights[DOWN + ".weight"], CPU).eq(1).all()


@pytest.mark.cuda
def test_a_gpu_gets_the_same_bits(uneven):
    model = open_model(uneven)
    for weight in (
        model.weights[f"{LAYER}{n}.weight"] for n in ("self_attn.v_proj", "mlp.down_proj")
    ):
        on_gpu = importance(model, weight, torch.device("cuda"))
        assert torch.equal(on_gpu.cpu(), importance(model, weight, CPU))
