import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def random(*shape, dtype, device, offset=0):
    """Contiguous, and `offset` elements past an aligned address."""
    size = torch.Size(shape).numel()
    return torch.randn(offset + size).to(device, dtype)[offset:].view(shape)


def exact(tensor):
    """A leaf in fp64."""
    return tensor.detach().cpu().double().requires_grad_()


def assert_rounded(actual, expected, dtype, ulps=0.5):
    """Off by its rounding to `dtype`, and by fp32's errors in a sum of terms like the largest."""
    assert actual.dtype == dtype
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected.detach(),
        rtol=ulps * torch.finfo(dtype).eps,
        atol=2e-6 * largest + 1e-7,
    )


def spread_out(tensor):
    """A hook for saved tensors that changes every stride."""
    return torch.stack([tensor.detach()] * 2, -1)[..., 0]


def assert_replays(step, inputs):
    """A CUDA graph of `step` gives, for new values of the inputs, what an eager call gives."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))
