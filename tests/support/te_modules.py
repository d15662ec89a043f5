"""Recipes, and twins from torch and `blockscale.nn`, for the tests of te's modules."""

import torch

import blockscale as bs
from blockscale import te

#: By the name of the same recipe in `blockscale.nn`.
RECIPES = {
    "fp8_delayed": te.DelayedScaling,
    "fp8": te.Float8CurrentScaling,
    "mxfp8": te.MXFP8BlockScaling,
    "fp8_block": te.Float8BlockScaling,
    "nvfp4": te.NVFP4BlockScaling,
}
#: All tests share these sizes, so a GPU compiles few kernels.
ROWS, WIDTH = 64, 128


def under(name, **options):
    """`None` is high precision."""
    return te.autocast(name is not None, recipe=name and RECIPES[name](**options))


def options(device, dtype=torch.bfloat16):
    return {"device": device, "params_dtype": dtype}


def inputs(device, dtype=torch.bfloat16, seed=0, shape=(ROWS, WIDTH)):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device, dtype)


def varied(module):
    """Biases and gains start as constants, which would hide their faults."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return module


def step(function, x, parameters, name=None, **recipe):
    """The result, x's gradient and those of the parameters. Backward is outside `autocast`."""
    x, parameters = x.detach().requires_grad_(), list(parameters)
    with under(name, **recipe):
        y = function(x)
    torch.manual_seed(1)  # for stochastic rounding
    y.backward(inputs(y.device, y.dtype, seed=99, shape=y.shape))
    results = [y.detach(), x.grad, *[parameter.grad for parameter in parameters]]
    for parameter in parameters:
        parameter.grad = None
    return results


def module_step(module, x, name=None, *arguments, **recipe):
    return step(lambda x: module(x, *arguments), x, module.parameters(), name, **recipe)


def linear_twin(weight, bias, name):
    layer = bs.nn.Linear(*weight.shape[::-1], bias is not None, weight.device, weight.dtype)
    layer.recipe = name
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def assert_equal(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_near(actual, expected, tolerance):
    """By the norm of the difference, over the norm."""
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm()
