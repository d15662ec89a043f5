"""Tokens times the packed experts that they chose."""

import pytest
import torch

from blockscale.formats import FORMATS
from blockscale.ops.gemm import sorted_experts
from blockscale.ops.gemm.expert_weights import stack
from blockscale.ops.gemm.packed_experts import multiply
from blockscale.ops.planning import plans
from tests.gemm.packed_products import SERVED, exact, guarded, weight

BF16 = torch.bfloat16


def experts_of(format, sizes, device):
    """With their exact values. Each part has a magnitude, and so a tensor scale, of its own."""
    count, parts, rows, depth = sizes
    casts = [weight(format, rows, depth, "cpu", 1 + index % 7) for index in range(count * parts)]
    values = torch.cat([*map(exact, casts)]).view(count, parts * rows, depth)
    return stack((q.to(device) for q in casts), count, parts), values


def inputs_of(values, tokens, top_k, device, dtype=BF16):
    count, outputs, depth = values.shape
    x, bias = torch.randn(tokens, depth).to(device, dtype), torch.randn(count, outputs)
    return x, torch.randint(count, (tokens * top_k,)).to(device), bias.to(device, dtype)


def expected_of(x, chosen, values, bias=None):
    x = x.detach().cpu().double().repeat_interleave(len(chosen) // len(x), 0)
    y = x.new_zeros(len(x), values.shape[1])
    for expert, matrix in enumerate(values):
        rows, shift = chosen.cpu() == expert, 0 if bias is None else bias[expert].cpu().double()
        y[rows] = x[rows] @ matrix.T + shift
    return y


def assert_rows(actual, expected, tolerance=6e-3):
    """Each on its own, so that one from a wrong expert shows. A row of zeros must be exact."""
    assert actual.shape == expected.shape
    errors = (actual.detach().cpu().double() - expected).norm(dim=1)
    assert (errors <= tolerance * expected.norm(dim=1)).all()


def check(x, chosen, weights, values, bias=None):
    y = multiply(x, chosen, weights, bias)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_rows(y, expected_of(x, chosen, values, bias))


@pytest.mark.parametrize(
    "format", [pytest.param(SERVED[0], marks=pytest.mark.interpreted), *SERVED[1:]]
)
def test_few_tokens(shape_device, format, in_interpreter):
    """The rows end within a block of 128, and the depth within a later step of the kernel."""
    sizes = (16, 128) if in_interpreter and format == "nvfp4" else (144, 576)
    weights, values = experts_of(format, (3, 2, *sizes), shape_device)
    x, chosen, bias = inputs_of(values, 1 if in_interpreter else 3, 2, shape_device)
    check(x, chosen, weights, values, bias if SERVED.index(format) % 2 == 0 else None)


@pytest.mark.not_on("sm80")
@pytest.mark.parametrize(
    ("format", "rows", "depth", "offset", "dtype"),
    [
        ("mxfp4", 21, 96, 0, BF16),  # only the first matrix has aligned scales
        ("nvfp4", 19, 72, 0, torch.float16),
        ("mxfp4", 32, 64, 0, torch.float16),
        ("fp8_1x128", 20, 144, 1, BF16),
    ],
)
def test_ragged_and_misaligned_tensors(shape_device, format, rows, depth, offset, dtype):
    weights, values = experts_of(format, (3, 2, rows, depth), shape_device)
    x, chosen, bias = inputs_of(values, 2, 2, shape_device, dtype)
    tensors = x, bias, *weights.buffers
    rooms, (x, bias, *buffers) = zip(
        *(guarded(t, shape_device, offset) for t in tensors), strict=True
    )
    check(x, chosen, weights._replace(buffers=buffers), values, bias)
    for room in rooms:
        room.check_guards()


@pytest.mark.not_on("sm80")
@pytest.mark.parametrize("tokens", [1, 5])
def test_an_index_of_no_expert_gives_zeros(shape_device, tokens):
    weights, values = experts_of("nvfp4", (3, 2, 24, 128), shape_device)
    x, _, bias = inputs_of(values, tokens, 1, shape_device)
    chosen = torch.tensor([3, 2, -1, 1 << 32, 0, -(1 << 62)], device=shape_device).repeat(tokens)
    check(x, chosen, weights, values, bias)


@pytest.mark.not_on("sm80")
@pytest.mark.parametrize("tokens", [1, 20])
def test_an_idle_expert_is_not_read(shape_device, tokens):
    weights, values = experts_of("nvfp4", (3, 2, 16, 128), shape_device)
    weights.buffers[-1][1] = torch.nan
    x, _, bias = inputs_of(values, tokens, 1, shape_device)
    check(x, torch.tensor([2, 0], device=shape_device).repeat(tokens), weights, values, bias)


@pytest.mark.not_on("sm80")
@pytest.mark.parametrize(
    ("format", "rows", "tokens", "dtype"),
    [
        ("nvfp4", 16, 2, BF16),
        ("nvfp4", 16, 30, BF16),
        ("mxfp4", 16, 30, torch.float16),
        ("mxfp4", 21, 30, BF16),  # which torch's grouped GEMM does not take
        ("fp8", 16, 30, BF16),
        ("fp8_128x128", 144, 30, BF16),
        ("mxfp4", 16, 2, torch.float32),  # which no kernel of a GPU takes
    ],
)
def test_any_number_of_tokens_and_their_gradients(
    shape_device, format, rows, tokens, dtype, monkeypatch
):
    """A GPU decodes the experts in runs of two, two and one."""
    monkeypatch.setattr(sorted_experts, "_DECODED_AT_ONCE", 4 * rows * 128)
    weights, values = experts_of(format, (5, 2, rows, 128), shape_device)
    x, chosen, bias = inputs_of(values, tokens, 2, shape_device, dtype)
    chosen[chosen == 2] = 5  # no expert has these, and one is idle
    y = multiply(x.requires_grad_(), chosen, weights, bias.requires_grad_())
    assert_rows(y, expected_of(x, chosen, values, bias.detach()))
    y.backward(dy := torch.randn_like(y))
    dx = expected_of(dy, chosen, values.mT).view(tokens, 2, -1).sum(1)
    assert_rows(x.grad, dx, 1e-2)
    sums = [dy[chosen == expert].cpu().double().sum(0) for expert in range(5)]
    assert_rows(bias.grad, torch.stack(sums))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_decodes_as_its_parts(format):
    weights, values = experts_of(format, (3, 2, 144, 160), "cpu")
    assert torch.equal(weights.decode(torch.float32).double(), values)
    x, chosen, bias = inputs_of(values, 3, 2, "cpu")
    check(x, chosen, weights, values, bias)


def test_no_tokens():
    weights, values = experts_of("nvfp4", (3, 2, 16, 128), "cpu")
    x, chosen, bias = inputs_of(values, 0, 2, "cpu")
    multiply(x.requires_grad_(), chosen, weights, bias).sum().backward()
    assert x.grad.shape == (0, 128)


def test_what_does_not_fit_is_refused():
    weights, values = experts_of("nvfp4", (3, 2, 16, 128), "cpu")
    x, chosen, bias = inputs_of(values, 2, 2, "cpu")
    data, scales, tensor_scales = weights.buffers
    check(x, chosen, weights, values, bias)
    for arguments, message in (
        ((x[:, :64], chosen, weights, bias), r"must be \[tokens, 128\], got \(2, 64\)"),
        ((x, chosen[:3], weights, bias), "each of 2 tokens must have equally many"),
        ((x, chosen.int(), weights, bias), "int64, got .*int32"),
        ((x, chosen, weights, bias[:2]), r"bias must have shape \(3, 32\)"),
        ((x, chosen, weights, bias.float()), "bias must be torch.bfloat16"),
        ((x, chosen, weights._replace(buffers=[data, scales[:2], tensor_scales]), bias), "scales"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            multiply(*arguments)
    with pytest.raises(RuntimeError, match=r"torch.func .*pack_experts=False"):
        torch.func.jvp(lambda x: multiply(x, chosen, weights, None), (x,), (x,))


@pytest.mark.slow
def test_one_compiled_graph_takes_any_tokens_both_ways():
    weights, values = experts_of("nvfp4", (3, 2, 16, 128), "cpu")
    compiled = torch.compile(multiply, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in (5, "default"), (40, "fail_on_recompile"):
        x, chosen, bias = inputs_of(values, tokens, 2, "cpu")
        with torch.compiler.set_stance(stance):
            ys = [f(x.requires_grad_(), chosen, weights, bias) for f in (compiled, multiply)]
        assert torch.equal(*ys)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in ys))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("format", "sizes", "choices"),
    [
        ("nvfp4", (4, 2, 768, 2048), 8),  # Qwen3-30B-A3B
        ("nvfp4", (4, 1, 2048, 768), 32),
        ("mxfp4", (2, 1, 2880, 2880), 4),  # gpt-oss
        ("fp8_128x128", (2, 2, 256, 7168), 2),
        ("fp8_128x128", (2, 2, 768, 640), 16),  # enough programs for each to have two warps
        ("mxfp4", (4, 1, 2048, 768), 32),
    ],
)
def test_the_tiles_of_real_models(format, sizes, choices):
    weights, values = experts_of(format, sizes, "cuda")
    x, chosen, bias = inputs_of(values, choices // 2, 2, "cuda")
    check(x, chosen, weights, values, bias)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_graph_follows_indexes_that_the_kernel_before_it_writes(tokens):
    weights, values = experts_of("nvfp4", (3, 2, 16, 128), "cuda")
    x, wanted, bias = inputs_of(values, tokens, 2, "cuda")
    multiply(x, wanted, weights, bias)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = multiply(x, wanted + 0, weights, bias)
    for _ in range(3):
        wanted.random_(3), x.normal_()
        graph.replay()
        assert_rows(y, expected_of(x, wanted, values, bias))


@pytest.mark.not_on("reference", "numba", "sm80")
def test_a_graph_takes_the_kernel_or_is_refused(shape_device, monkeypatch):
    monkeypatch.setattr(plans, "is_capturing", lambda device: True)
    weights, values = experts_of("nvfp4", (1, 1, 16, 128), shape_device)
    x, chosen, bias = inputs_of(values, 9, 1, shape_device)
    check(x, chosen, weights, values, bias)
    with pytest.raises(RuntimeError, match=r"a CUDA graph holds only .*pack_experts=False"):
        multiply(x.float(), chosen, weights, None)
