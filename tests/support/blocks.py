"""Plain transformer blocks, and the comparison of a fused model with an unfused one."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import blockscale as bs
from tests.support.nn import relative_error

WIDTH, INNER, HEAD = 64, 96, 16


class Norm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width) + 0.5), 1e-5

    def _scale(self, x):
        return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * (x.float() * self._scale(x.float())).to(x.dtype)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER)
        self.down, self.act = nn.Linear(INNER, WIDTH), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rope(q, k, cos, sin):
    cos, sin = cos[:, None], sin[:, None]
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def tables(like, length, features=HEAD):
    angles = torch.arange(length * features, device=like.device).view(1, length, features) / 7
    return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, cos, sin):
        shape = *x.shape[:-1], -1, HEAD
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        q, k = rope(q, k, cos, sin)
        return self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(), Attention(), Norm(), MLP()

    def forward(self, x):
        cos, sin = tables(x, x.shape[1])
        h = self.norm1(x)
        x = x + self.attention(h, cos, sin)
        return x + self.mlp(self.norm2(x))


#: The fused steps of one call of a `Block`.
WHOLE_BLOCK = {"project3+norm": 1, "rotate": 1, "silu+norm": 1}


def sample(device="cpu", dtype=torch.float32):
    return torch.randn(2, 8, WIDTH, generator=torch.Generator().manual_seed(3)).to(device, dtype)


def versions(model, recipe="mxfp8", **options):
    """The model itself, a converted copy and a fused one."""
    unfused = bs.nn.convert(copy.deepcopy(model), recipe, fuse=False, **options)
    return model, unfused, bs.nn.convert(copy.deepcopy(model), recipe, **options)


def results(model, run):
    """The output of `run(model)`, and each parameter's gradient."""
    torch.manual_seed(4)
    model.zero_grad()
    y = run(model)
    # A compiled checkpoint on a GPU draws from the default generator.
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(4)).to(y))
    return {"output": y.detach()} | {name: p.grad for name, p in model.named_parameters()}


def assert_as_close(models, run=lambda model: model(sample())):
    """The fused model is about as close to the original as the one that is only converted."""
    exact, unfused, fused = (results(model, run) for model in models)
    assert exact.keys() == fused.keys()
    for name, expected in exact.items():
        assert (fused[name] is None) == (expected is None), name
        if expected is not None:
            assert fused[name].dtype == unfused[name].dtype, name
            # The error of a short vector varies by a factor of two from one rounding to another.
            factor = 1.5 if expected.numel() > 256 else 2.5
            allowed = factor * relative_error(unfused[name], expected) + 0.02
            assert relative_error(fused[name], expected) <= allowed, name


def shard(model, names):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    for name in names:
        fully_shard(model.get_submodule(name), mesh=mesh)
    return model
