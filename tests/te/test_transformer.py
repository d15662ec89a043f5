"""`MultiheadAttention` and `TransformerLayer`, against torch's own layers with the same weights."""

import copy

import pytest
import torch
import torch.distributed as dist

import blockscale.te as te

WIDTH, INNER, HEADS = 64, 128, 4


def layer(**options):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "device": "cpu"} | options
    module = te.TransformerLayer(WIDTH, INNER, HEADS, **options)
    with torch.no_grad():
        for name, param in module.named_parameters():
            param.normal_(float("norm_weight" in name), 0.1)
    return module


def attention_state(ours, prefix, norm):
    state = ours.state_dict()
    names = [name for name in state if "layer_norm" not in name and not name.startswith("proj")]
    result = {}
    for kind in ("weight", "bias"):
        result[f"{prefix}.in_proj_{kind}"] = torch.cat(
            [state[n] for n in names if n.endswith(kind)]
        )
        result[f"{prefix}.out_proj.{kind}"] = state[f"proj.{kind}"]
        result[f"{norm}.{kind}"] = next(v for n, v in state.items() if n.endswith(f"norm_{kind}"))
    return result


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_a_layer_is_torchs(kind):
    ours, is_decoder = layer(layer_type=kind, activation="relu"), kind == "decoder"
    theirs = torch.nn.TransformerDecoderLayer if is_decoder else torch.nn.TransformerEncoderLayer
    theirs = theirs(WIDTH, HEADS, INNER, 0.0, norm_first=True)
    state = attention_state(ours.self_attention, "self_attn", "norm1")
    if is_decoder:
        state |= attention_state(ours.inter_attention, "multihead_attn", "norm2")
    names = {"fc1": "linear1", "fc2": "linear2", "layer_norm": f"norm{2 + is_decoder}"}
    for name, param in ours.layernorm_mlp.named_parameters():
        part, _, last = name.rpartition("_")
        state[f"{names[part]}.{last}"] = param
    theirs.load_state_dict(state)
    x, memory = torch.randn(8, 2, WIDTH, requires_grad=True), torch.randn(5, 2, WIDTH)
    mask = torch.ones(8, 8, dtype=torch.bool).triu(1)
    outs = ours(x, encoder_output=memory), theirs(x, *[memory] * is_decoder, mask)
    got, expected = ((out, *torch.autograd.grad(out.square().sum(), x)) for out in outs)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_the_keys_are_transformer_engines():
    names = {
        "self_attention.layernorm_qkv": "layer_norm_weight query_weight key_weight value_weight",
        "self_attention.core_attention": "",
        "self_attention.proj": "weight",
        "layernorm_mlp": "layer_norm_weight fc1_weight fc2_weight",
    }
    expected = [
        f"{path}.{n}" for path, own in names.items() for n in [*own.split(), "_extra_state"]
    ]
    module = layer(bias=False, normalization="RMSNorm")
    state = module.state_dict()
    assert [key for key in state if not key.endswith("bias")] == expected
    del state["self_attention.core_attention._extra_state"]  # as in its older checkpoints
    assert not module.load_state_dict(state).missing_keys


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_fused_weight_has_the_heads_in_transformer_engines_order(interleaved):
    options = {"num_gqa_groups": 2, "attention_dropout": 0.0, "bias": False, "device": "cpu"}
    apart = te.MultiheadAttention(WIDTH, HEADS, **options)
    fused = te.MultiheadAttention(
        WIDTH, HEADS, fuse_qkv_params=True, qkv_weight_interleaved=interleaved, **options
    )
    parts = [w.view(1 + interleaved, -1, WIDTH) for w in apart.qkv.parameters()]
    fused.qkv.weight.data, fused.proj = torch.cat(parts, 1).view(-1, WIDTH), apart.proj
    x = torch.randn(8, 2, WIDTH) * 9
    torch.testing.assert_close(fused(x), apart(x))


@pytest.mark.parametrize("norm", [None, "RMSNorm", "LayerNorm", "L2Normalization"])
def test_the_layouts_agree(norm):
    x, angles = torch.randn(2, 8, WIDTH), te.RotaryPositionEmbedding(WIDTH // HEADS).cpu()(8)

    def run(layout, x, angles=angles, **options):
        torch.manual_seed(1)
        module = layer(attn_input_format=layout, num_gqa_groups=2, qk_norm_type=norm)
        return module(x, rotary_pos_emb=angles, **options)

    expected = run("bshd", x)
    assert not torch.allclose(run("bshd", x, None), expected, atol=1e-4)
    by_position = run("sbhd", x.transpose(0, 1), (angles, angles.clone()))
    torch.testing.assert_close(by_position.transpose(0, 1), expected)
    options = {"self_attn_mask_type": "padding_causal", "cu_seqlens_q": torch.tensor([0, 8, 16])}
    torch.testing.assert_close(run("thd", x.flatten(0, 1), **options).view_as(x), expected)


def test_the_other_residual_connections():
    x = torch.randn(8, 2, WIDTH)
    module = layer(parallel_attention_mlp=True)
    torch.testing.assert_close(module(x), x + module.self_attention(x) + module.layernorm_mlp(x))
    module = layer(apply_residual_connection_post_layernorm=True)
    torch.testing.assert_close(module(x), sum(module.layernorm_mlp(sum(module.self_attention(x)))))
    module = layer(output_layernorm=True)
    middle = x + sum(module.self_attention(x))
    expected = module.layernorm(middle + sum(module.layernorm_mlp(middle)))
    torch.testing.assert_close(module(x), expected)


def test_a_dropped_path_leaves_its_sample_as_it_was():
    module = layer(drop_path_rate=0.5, parallel_attention_mlp=True, attn_input_format="bshd")
    x = torch.randn(32, 4, WIDTH)
    change, whole = module(x) - x, module.eval()(x) - x
    kept = change.flatten(1).any(1)
    assert 0 < kept.sum() < 32
    torch.testing.assert_close(change[kept], 2 * whole[kept])


def test_autocast_quantizes_the_layer(native):
    module = layer(device=native, params_dtype=torch.bfloat16, num_gqa_groups=2)
    x, results = torch.randn(32, 2, WIDTH, dtype=torch.bfloat16, device=native), []
    for enabled in (False, True):
        with te.autocast(enabled, recipe=te.Float8CurrentScaling()):
            out = module(x)
        grads = torch.autograd.grad(out.float().square().sum(), [*module.parameters()])
        results.append([out.float(), torch.cat([grad.float().flatten() for grad in grads])])
    for plain, quantized in zip(*results, strict=True):
        assert 0.01 < (quantized - plain).norm() / plain.norm() < 0.2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ub_tp_comm_overlap": True}, NotImplementedError, "ub_tp_comm_overlap"),
        ({"layer_type": "middle"}, ValueError, "layer_type"),
        ({"num_gqa_groups": 3}, ValueError, "num_gqa_groups"),
        ({"tp_size": 2}, ValueError, "set_parallel_mode"),
        ({"parallel_attention_mlp": True, "output_layernorm": True}, ValueError, "cannot go with"),
    ],
)
def test_a_layer_that_cannot_be_built_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        layer(**options)


def _run_in_parallel(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    whole, x = layer(num_gqa_groups=2), torch.randn(8, 2, WIDTH, requires_grad=True)
    expected = whole(x)
    expected.square().sum().backward()
    for sequence in (False, True):
        part = layer(
            num_gqa_groups=2, tp_size=2, set_parallel_mode=True, sequence_parallel=sequence
        )
        part.set_tensor_parallel_group(dist.group.WORLD)
        for mine, param in zip(part.parameters(), whole.parameters(), strict=True):
            is_whole = mine.shape == param.shape
            mine.data.copy_(param if is_whole else param.chunk(2, mine.partition_dim)[rank])
        rows = slice(4 * rank, 4 * rank + 4) if sequence else slice(None)
        own = x[rows].detach().requires_grad_()
        out = part(own)
        out.square().sum().backward()
        got, wanted = (out, own.grad), (expected[rows], x.grad[rows])
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    with pytest.raises(NotImplementedError, match="context parallelism"):
        whole.set_context_parallel_group(dist.group.WORLD, [0, 1], None)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_match_one(tmp_path):
    torch.multiprocessing.spawn(_run_in_parallel, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize("kind", ["L2Normalization", "RMSNorm", "LayerNorm"])
def test_the_norms_of_heads_load_with_and_without_an_extra_state(kind):
    saved, x = layer(qk_norm_type=kind), torch.randn(8, 2, WIDTH)
    state, keys = saved.state_dict(), {f"self_attention.{n}_norm._extra_state" for n in "qk"}
    assert keys <= state.keys()
    for given in (state, {name: state[name] for name in state.keys() - keys}):
        loaded = layer(qk_norm_type=kind)
        loaded.load_state_dict(given)
        assert torch.equal(loaded(x), saved(x))


def test_a_reset_forgets_the_scales_of_a_warm_up():
    warmed, x = layer(), torch.randn(8, 2, WIDTH)
    fresh = copy.deepcopy(warmed)
    with te.autocast(recipe=te.DelayedScaling()):
        warmed(torch.randn_like(x)).sum().backward()
        assert not torch.equal(warmed(x), expected := fresh(x))
        warmed.reset_fp8_meta_tensors()
        assert torch.equal(warmed(x), expected)
    with pytest.raises(NotImplementedError, match="get_fp8_meta_tensors"):
        warmed.layernorm_mlp.get_fp8_meta_tensors()
    with pytest.raises(NotImplementedError, match="fp8_meta_tensors"):
        warmed.layernorm_mlp.reset_fp8_meta_tensors({})


def test_errors_name_what_the_caller_can_change():
    with pytest.raises(ValueError, match=f"the input must have {WIDTH} features"):
        layer()(torch.randn(8, 2, WIDTH // 2))
    with te.quantized_model_init(), pytest.raises(NotImplementedError, match="fuse_qkv_params"):
        layer()
