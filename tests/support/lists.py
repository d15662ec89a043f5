import torch

from blockscale.testing import Buffer, assert_same_bytes

#: Whole chunks of every kernel with a tail, and sizes around a masked piece.
SIZES = (8192 + 1025, 1, 1024, 77)


def random_list(device, dtypes=(torch.float32,), sizes=SIZES):
    return [torch.randn(size).to(dtype).to(device) for dtype in dtypes for size in sizes]


def clones(tensors, device=None, dtype=None):
    return [tensor.detach().to(device, dtype, copy=True) for tensor in tensors]


def flag(device, dtype=torch.int32, value=0):
    return torch.full((1,), value, dtype=dtype, device=device)


def guarded_copies(tensors, offsets):
    """Each between guard bytes, so many elements off its alignment. Returns the buffers too."""
    buffers = [
        Buffer(tensor.nbytes, tensor.device, offset=offset * tensor.itemsize)
        for tensor, offset in zip(tensors, offsets, strict=True)
    ]
    views = [b.device_view(t.dtype).copy_(t) for b, t in zip(buffers, tensors, strict=True)]
    return views, buffers


def assert_same_lists(actual, expected):
    """In every byte, but that any NaN is as good as another."""
    for got, wanted in zip(actual, expected, strict=True):
        got, wanted = got.detach().cpu(), wanted.detach().cpu()
        assert torch.equal(got.isnan(), wanted.isnan())
        assert_same_bytes(*(t.masked_fill(t.isnan(), 0).contiguous() for t in (got, wanted)))


def assert_close_lists(actual, expected, **tolerances):
    torch.testing.assert_close(clones(actual, "cpu"), clones(expected, "cpu"), **tolerances)


def set_grads(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else grad.to(param, copy=True)


def snapshot(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return clones([*params, *(t for p in params for t in optimizer.state.get(p, {}).values())])
