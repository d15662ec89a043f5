import contextlib

import pytest
import torch
import torch.nn.functional as F

import blockscale as bs
from blockscale.jobs.casts import QuantizeJob
from blockscale.nn.layer import RecipeLayer
from blockscale.nn.step import experts as experts_step
from blockscale.nn.step import grouped as grouped_step
from blockscale.nn.step.description import WEIGHT
from blockscale.nn.step.products import Products
from blockscale.ops.gemm import kernels
from blockscale.ops.planning import plans
from blockscale.testing import reference_dequantize, reference_quantize

RECIPES = ("mxfp8", "nvfp4", "mxfp4", "fp8", "fp8_row", "fp8_block", "fp8_delayed")
#: One for each way through a layer's step: fused casts, the 4-bit options, maxima, a history.
DISTINCT_RECIPES = ("mxfp8", "nvfp4", "fp8_row", "fp8_delayed")
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def values(q):
    return reference_dequantize(q.to("cpu"), torch.float32).double()


def assert_product(actual, a, b, bias=None, summing=None):
    """`a @ b.T` of fp64 matrices, within the error of the sum and of one rounding.

    A GPU's FP8 GEMM keeps about 14 bits while it adds up a run of products.
    """
    expected = a @ b.T + (0 if bias is None else bias.detach().cpu().double())
    share = summing or (2**-11 if actual.is_cuda else 2**-19)
    summing = share * (a.abs() @ b.abs().T + expected.abs())
    finfo = torch.finfo(actual.dtype)
    rounding = (expected.abs() * finfo.eps / 2).clamp(min=finfo.tiny * finfo.eps)
    assert actual.shape == expected.shape
    assert ((actual.detach().cpu().double() - expected).abs() <= summing + rounding).all()


def reference_operands(recipe, x, weight, dy, seed=None, scales=(None,) * 3):
    """The decoded operands of the three GEMMs, from the specification alone."""
    recipe = bs.nn.get_recipe(recipe)
    x, weight, dy = (t.detach().cpu() for t in (x, weight, dy))
    rows = len(x)
    if recipe.hadamard:
        x, dy = (F.pad(t, (0, 0, 0, -rows % 16)) for t in (x, dy))

    def both(t, format, scale, hadamard=False, seed=None):
        first = reference_quantize(t, format, scale=scale, seed=seed)
        second = reference_quantize(
            t.T, format, scale=scale, hadamard=hadamard, seed=seed, result=1
        )
        return values(first), values(second)

    x, xt = both(x, recipe.input, scales[0], recipe.hadamard)
    w, wt = both(weight, recipe.weight, scales[1])
    seed = seed.cpu() if recipe.stochastic else None
    dy, dyt = both(dy, recipe.gradient, scales[2], recipe.hadamard, seed)
    return (x[:rows], w), (dy[:rows], wt), (dyt, xt)


def step(model, x, dy=None, seed=1):
    """The output, the input's gradient and the parameters'."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = model(x)
    torch.manual_seed(seed)
    y.backward(y.detach() if dy is None else dy)
    return [y.detach(), x.grad, *(p.grad for p in model.parameters())]


def mlp(recipe, device="cpu", widths=(64, 96, 48), dtype=torch.bfloat16):
    torch.manual_seed(2)
    options = {"recipe": recipe, "device": device, "dtype": dtype}
    first, second = (bs.nn.Linear(*widths[i : i + 2], **options) for i in range(2))
    return torch.nn.Sequential(first, torch.nn.ReLU(inplace=True), second)


def assert_all_equal(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert torch.equal(a, b)


def gated(recipe, device="cpu", dtype=torch.bfloat16, bias=True, sizes=(64, 96), **options):
    torch.manual_seed(2)
    layer = bs.nn.GatedMLP(*sizes, bias, device, dtype, recipe=recipe, **options)
    layer.norm.weight.data.uniform_(0.5, 1.5)
    return layer


def nearest(recipe):
    return bs.nn.get_recipe(recipe).replace(stochastic=False)


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, RecipeLayer)]


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def recorded_jobs(monkeypatch):
    """The list gets the job of each cast that runs from now on."""

    class Recording(plans.Plan):
        def __init__(self, planner, job, *arguments, **options):
            super().__init__(planner, job, *arguments, **options)
            self.job = job

        def run(self, tensors):
            if isinstance(self.job, QuantizeJob) and self.job.results:
                jobs.append(self.job)
            super().run(tensors)

    jobs = []
    plans.cache.clear()
    monkeypatch.setattr(plans, "Plan", Recording)
    return jobs


def weight_only(recipe):
    return bs.nn.get_recipe(recipe).replace(input=None, gradient=None)


@contextlib.contextmanager
def observed_weights(through_reciprocal=False):
    """The list gets the decoded `[out, in]` weight of each GEMM of a forward pass, in fp32.

    A global scale that is stored as its reciprocal may come back with another last bit.
    """
    seen, plan_y = [], Products.y

    def decode(encoding, buffers):
        buffers = [*buffers]
        if through_reciprocal and encoding.format.has_tensor_scale:
            buffers[2] = buffers[2].cpu().reciprocal().reciprocal().to(buffers[2].device)
        return bs.dequantize(bs.QuantizedTensor(encoding, tuple(buffers)), torch.float32).cpu()

    def y(self):
        product, projection = plan_y(self), self.projection
        encoding = self.encoding(WEIGHT, (sum(projection.widths), projection.depth))

        def multiply(a, b, bias):
            seen.append(decode(encoding, b))
            return product.multiply(a, b, bias)

        return product._replace(multiply=multiply)

    def recording(multiply):
        def record(a, b, *rest):
            experts = decode(b._encoding, b._buffers)
            seen.extend(experts if b.direction == "rowwise" else experts.mT)
            return multiply(a, b, *rest)

        return record

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Products, "y", y)
        patch.setattr(kernels, "plan_direct", lambda *_: None)  # it only views the same bytes
        for module in (experts_step, grouped_step):
            patch.setattr(module, "multiply", recording(module.multiply))
        plans.cache.clear()
        try:
            yield seen
        finally:
            plans.cache.clear()
