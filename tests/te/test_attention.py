"""Attention against its formula in float64, taken for one sequence at a time."""

import itertools
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import blockscale.te as te

HEADS, GROUPS, FEATURES = 6, 2, 16


def formula(q, k, v, before=None, after=None, from_end=False, bias=0, hidden=None):
    """Of one sequence, as `[tokens, heads, features]`."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[2]) + bias
    seen, shift = torch.ones(len(q), len(k), dtype=torch.bool), (len(k) - len(q)) * from_end
    seen = seen if before is None else seen.triu(shift - before)
    seen = seen if after is None else seen.tril(shift + after)
    seen = seen if hidden is None else seen & ~hidden
    weights = scores.masked_fill(~seen, -1e9).softmax(-1) * seen
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


def random_heads(queries, keys):
    """With these leading axes, and with values that bf16 holds."""
    shapes = (*queries, HEADS), (*keys, GROUPS), (*keys, GROUPS)
    return [torch.randn(*s, FEATURES).bfloat16().double().requires_grad_() for s in shapes]


def assert_follows(run, expected, inputs, device):
    """In the result and in each gradient. A GPU's fast kernels need 16 bits."""
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 6e-2)
    copies = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    grad = torch.randn(expected.shape).bfloat16()
    # Any kernel but the one that stores all scores.
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(fused + [SDPBackend.MATH] * (device == "cpu")):
        out = run(*copies)
    got = out, *torch.autograd.grad(out, copies, grad.to(out))
    wanted = expected, *torch.autograd.grad(expected, inputs, grad.double())
    for one, other in zip(got, wanted, strict=True):
        torch.testing.assert_close(one.cpu().double(), other, atol=tolerance, rtol=tolerance)


def attention(**options):
    return te.DotProductAttention(HEADS, FEATURES, GROUPS, **{"qkv_format": "bshd"} | options)


BANDS = [
    ({"attn_mask_type": "no_mask"}, {}),
    ({"attn_mask_type": "causal"}, {"after": 0}),
    ({"attn_mask_type": "causal_bottom_right"}, {"after": 0, "from_end": True}),
    ({"attn_mask_type": "causal", "window_size": (3, 0)}, {"before": 3, "after": 0}),
    ({"attn_mask_type": "causal", "window_size": (99, 0)}, {"after": 0}),
    (
        {"attn_mask_type": "no_mask", "window_size": (2, 1)},
        {"before": 2, "after": 1, "from_end": True},
    ),
    (
        {"attn_mask_type": "no_mask", "window_size": (2, 1), "bottom_right_diagonal": False},
        {"before": 2, "after": 1},
    ),
]


@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (8, 24), (24, 8), (1, 8)])
@pytest.mark.parametrize(("options", "band"), BANDS, ids=str)
def test_masks_and_windows_in_sbhd(native, options, band, queries, keys):
    inputs = random_heads((queries, 2), (keys, 2))
    expected = torch.stack([formula(*(x[:, n] for x in inputs), **band) for n in range(2)], 1)
    assert_follows(attention(qkv_format="sbhd", **options), expected, inputs, native)


PADDED = {
    "padding": {},
    "padding_causal": {"after": 0},
    "padding_causal_bottom_right": {"after": 0, "from_end": True},
}


@pytest.mark.parametrize("given_as", ["lengths", "mask", "left mask"])
@pytest.mark.parametrize("kind", ["self", "cross"])
@pytest.mark.parametrize("mask_type", PADDED)
def test_padding(native, mask_type, kind, given_as):
    lengths = torch.tensor([[16, 5, 0], [16, 5, 0] if kind == "self" else [9, 12, 3]])
    real = torch.arange(16) < lengths[:, :, None]
    real = real.flip(2) if given_as == "left mask" else real
    q, k, v = inputs = random_heads((3, 16), (3, 16))
    expected = torch.zeros(3, 16, HEADS * FEATURES, dtype=torch.float64)
    for n, (rows, columns) in enumerate(zip(*real, strict=True)):
        expected[n, rows] = formula(q[n, rows], k[n, columns], v[n, columns], **PADDED[mask_type])
    masks = tuple(~real[:, :, None, None].to(native))
    ends = torch.nn.functional.pad(lengths.cumsum(1), (1, 0)).int().to(native)
    options = {"attention_mask": masks[0] if kind == "self" else masks}
    if given_as == "lengths":
        options = {"cu_seqlens_q": ends[0], "cu_seqlens_kv": ends[1]}
    module = attention(attn_mask_type=mask_type, attention_type=kind)
    assert_follows(lambda *heads: module(*heads, **options), expected, inputs, native)


def cumulative(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@pytest.mark.parametrize("gap", [0, 3])
@pytest.mark.parametrize("key_lengths", [(5, 70, 0, 9), (8, 3, 4, 0)], ids=str)
@pytest.mark.parametrize("mask_type", PADDED)
def test_packed_sequences(native, mask_type, key_lengths, gap):
    lengths = (5, 70, 0, 9), key_lengths
    starts = [cumulative([n + gap for n in each], native) for each in lengths]
    q, k, v = inputs = random_heads(*((int(each[-1]) + 2,) for each in starts))
    expected = torch.zeros(len(q), HEADS * FEATURES, dtype=torch.float64)
    for n in range(4):
        rows, columns = (slice(s[n], s[n] + m[n]) for s, m in zip(starts, lengths, strict=True))
        expected[rows] = formula(q[rows], k[columns], v[columns], **PADDED[mask_type])
    options = {"cu_seqlens_q": cumulative(lengths[0]), "cu_seqlens_kv": cumulative(lengths[1])}
    if gap:
        options |= {"cu_seqlens_q_padded": starts[0], "cu_seqlens_kv_padded": starts[1]}
    module = attention(qkv_format="thd", attn_mask_type=mask_type)
    assert_follows(lambda *heads: module(*heads, **options), expected, inputs, native)


@pytest.mark.parametrize("kind", ["pre_scale_bias", "post_scale_bias"])
def test_a_bias_under_an_arbitrary_mask(native, kind):
    inputs = [*random_heads((1, 16), (1, 16)), torch.randn(1, HEADS, 16, 16).bfloat16().double()]
    q, k, v, bias = (x.requires_grad_()[0] for x in inputs)
    hidden = (torch.rand(16, 16) < 0.5).index_fill(0, torch.tensor(3), True)
    expected = formula(q, k, v, bias=bias / (4 if "pre" in kind else 1), hidden=hidden)[None]
    module, mask = attention(attn_mask_type="arbitrary"), hidden.to(native)

    def run(q, k, v, bias):
        return module(q, k, v, mask, core_attention_bias_type=kind, core_attention_bias=bias)

    assert_follows(run, expected, inputs, native)


def test_alibi_has_the_slopes_of_its_paper(native):
    inputs, steps = random_heads((1, 16), (1, 16)), torch.arange(16)
    slopes = 0.5 ** torch.tensor([2, 4, 6, 8, 1, 3])[:, None, None]
    bias = (steps - steps[:, None]) * slopes
    expected, module = formula(*(x[0] for x in inputs), after=0, bias=bias)[None], attention()
    assert_follows(
        lambda *x: module(*x, core_attention_bias_type="alibi"), expected, inputs, native
    )


@pytest.mark.parametrize("options", [{}, {"attn_mask_type": "no_mask"}, {"window_size": (16, 0)}])
def test_the_usual_call_reaches_torch_without_a_mask_or_a_copy(monkeypatch, options):
    calls, real = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *given, **named: calls.append(given) or real(*given, **named),
    )
    inputs = [x.bfloat16() for x in random_heads((2, 16), (2, 16))]
    attention(**options)(*inputs)
    ((*heads, mask, _, _),) = calls
    assert mask is None and [x.data_ptr() for x in heads] == [x.data_ptr() for x in inputs]


def test_stacked_inputs():
    q, k, v = random_heads((2, 8), (2, 8))
    assert torch.equal(attention()(q, kv_layer=torch.stack([k, v], 2)), attention()(q, k, v))


def test_dropout_forks_the_tracker_and_is_replayed_in_a_recomputation():
    inputs, results = random_heads((2, 8), (2, 8)), []
    for recomputes in (False, True):
        tracker = te.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", 5)
        module = attention(attention_dropout=0.5, get_rng_state_tracker=lambda t=tracker: t)
        state = torch.get_rng_state()
        out = module(*inputs, checkpoint_core_attention=recomputes)
        results.append((out, *torch.autograd.grad(out.square().sum(), inputs)))
        assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(*results)
    assert not torch.allclose(out, module.eval()(*inputs))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inference_params": 1}, NotImplementedError, "inference_params"),
        ({"score_mod": print}, NotImplementedError, "score_mod"),
        ({"attn_mask_type": "padding"}, ValueError, "needs attention_mask"),
        ({"attn_mask_type": "arbitrary", "attention_mask": torch.ones(8)}, TypeError, "boolean"),
        ({"attn_mask_type": "full"}, ValueError, "attn_mask_type"),
        ({"window_size": (-2, 0)}, ValueError, "window_size"),
        ({"core_attention_bias": torch.ones(8)}, ValueError, "takes no core_attention_bias"),
        ({"qkv_format": "thd"}, ValueError, "3 axes"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        attention()(*random_heads((2, 8), (2, 8)), **options)


def test_lengths_beyond_the_tokens_are_refused():
    module, ends = attention(qkv_format="thd", attn_mask_type="padding"), cumulative([4, 5])
    with pytest.raises(ValueError, match="do not fit 8 tokens"):
        module(*random_heads((8,), (8,)), cu_seqlens_q=ends, cu_seqlens_kv=ends)


def test_fp8_attention_and_sinks_are_refused():
    with pytest.raises(NotImplementedError, match="softmax_type"):
        attention(softmax_type="learnable")
    with (
        pytest.raises(NotImplementedError, match="fp8_dpa"),
        te.autocast(recipe=te.DelayedScaling(fp8_dpa=True)),
    ):
        attention()(*random_heads((2, 8), (2, 8)))


def rotated(x, positions, interleaved):
    """Turns the first 8 features of `[tokens, heads, features]`, as 4 complex numbers."""
    order = torch.arange(8) if interleaved else torch.arange(8).view(2, 4).T.flatten()
    turns = torch.exp(1j * positions[:, None, None] * 10000.0 ** (-torch.arange(4).double() / 4))
    numbers = torch.view_as_complex(x[..., order].unflatten(-1, (4, 2)).contiguous()) * turns
    return x.index_copy(-1, order, torch.view_as_real(numbers).flatten(-2))


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_the_rotary_embedding(native, layout, interleaved, in_torch):
    x, starts = random_heads((2, 8), (1,))[0], torch.tensor([0, 5 * (layout != "sbhd")])
    expected = torch.stack(
        [rotated(x[n], torch.arange(8) + starts[n], interleaved) for n in (0, 1)]
    )
    arrange = {"sbhd": lambda t: t.transpose(0, 1), "thd": lambda t: t.flatten(0, 1)}
    arrange = arrange.get(layout, torch.clone)
    freqs = te.RotaryPositionEmbedding(FEATURES, 0.5, interleaved=interleaved).to(native)(20)
    options = {
        "start_positions": starts.to(native) if starts.any() else None,
        "cu_seqlens": cumulative([8, 8], native),
        "interleaved": interleaved,
    }
    freqs.requires_grad_(in_torch)  # the kernel has no gradient for them

    def run(x):
        return te.apply_rotary_pos_emb(arrange(x), freqs, layout, **options)

    assert_follows(run, arrange(expected), [x], native)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize(("options", "band"), BANDS, ids=str)
def test_in_fp32_a_mask_joins_a_causal_mask_or_a_window(options, band, mask_dtype):
    inputs, hidden = random_heads((1, 8), (1, 8)), torch.arange(8) % 3 == 1
    expected = formula(*(x[0] for x in inputs), **band, hidden=hidden if band else None)[None]
    module, mask = attention(**options), hidden.view(1, 1, 1, 8).to(mask_dtype)
    assert_follows(lambda *heads: module(*heads, mask), expected, inputs, "cpu")
    halves = [x.bfloat16() for x in inputs]
    assert torch.equal(module(*halves, mask), module(*halves))
