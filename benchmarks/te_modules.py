"""te's modules, forward and backward in eager: beside `blockscale.nn`, and in a whole layer.

python benchmarks/te_modules.py [modules] [layer] [host] [profile] [--sizes S] [--recipes R ...]

With no section it runs `modules` and `layer`. The sizes `llama-8b` have the grouped queries and the
sequences of that model in `models.py`, and a CPU can run `tiny`.
"""

import argparse
import functools
import itertools
import statistics
import time
from typing import NamedTuple

import torch

import blockscale as bs
from blockscale import te

#: By the name of the same recipe in `blockscale.nn`.
RECIPES = {
    "fp8_delayed": te.DelayedScaling,
    "fp8": te.Float8CurrentScaling,
    "fp8_block": te.Float8BlockScaling,
    "mxfp8": te.MXFP8BlockScaling,
    "nvfp4": te.NVFP4BlockScaling,
}
DEVICE, DTYPE = "cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16
TE_OPTIONS = {"device": DEVICE, "params_dtype": DTYPE}
NN_OPTIONS = {"device": DEVICE, "dtype": DTYPE}


class Sizes(NamedTuple):
    sequence: int = 2048
    batch: int = 4
    hidden: int = 4096
    ffn: int = 14336
    heads: int = 32
    experts: int = 8
    key_heads: int = 32

    @property
    def tokens(self):
        return self.sequence * self.batch


TINY = Sizes(32, 2, 128, 256, 4, 2, key_heads=4)
SIZES = {"default": Sizes(), "llama-8b": Sizes(sequence=4096, batch=2, key_heads=8), "tiny": TINY}


def stepper(module, shape, name=None, *arguments, **options):
    """`name` is the recipe of `te.autocast`, which is entered anew in each step."""
    x = torch.randn(shape, **NN_OPTIONS, requires_grad=True)
    inputs, recipe = (x, *module.parameters()), name and RECIPES[name]()

    def forward():
        if name is None:
            return module(x, *arguments, **options)
        with te.autocast(recipe=recipe):
            return module(x, *arguments, **options)

    dy = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), inputs, dy)


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def milliseconds(steps, rounds=5, calls=6):
    """Medians of wall time. The steps take turns, as a GPU's clock follows its heat."""
    times = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(rounds + 1), steps.items()):
        step()
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        times[name].append((time.perf_counter() - start) / calls * 1e3)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def twins(sizes, name):
    """Each module's step, and that of the same layer in `blockscale.nn`."""
    shape, features = (sizes.tokens, sizes.hidden), (sizes.hidden, sizes.ffn)
    ours, theirs = {"bias": False, **TE_OPTIONS}, {"bias": False, "recipe": name, **NN_OPTIONS}
    linear = stepper(te.Linear(*features, **ours), shape, name)
    yield "Linear", linear, stepper(bs.nn.Linear(*features, **theirs), shape)

    mlp = te.LayerNormMLP(*features, normalization="RMSNorm", activation="swiglu", **ours)
    gated = bs.nn.GatedMLP(*features, **theirs)
    yield "LayerNormMLP", stepper(mlp, shape, name), stepper(gated, shape)

    splits = [sizes.tokens // sizes.experts] * sizes.experts
    on_device = torch.tensor(splits, device=DEVICE)
    for width in sizes.hidden, sizes.ffn:  # a slow host bounds the first
        features = sizes.experts, sizes.hidden, width
        grouped = stepper(te.GroupedLinear(*features, **ours), shape, name, splits)
        twin = stepper(bs.nn.GroupedLinear(*features, **theirs), shape, None, on_device)
        yield f"GroupedLinear to {width}", grouped, twin


def modules(sizes, recipes, calls=6):
    for name in recipes:
        for kind, ours, theirs in twins(sizes, name):
            ms = milliseconds({"te": ours, "nn": theirs}, calls=calls)
            times = f"te {ms['te']:.3f} ms, nn {ms['nn']:.3f} ms"
            print(f"{kind}, {name}: {times}, ratio {ms['te'] / ms['nn']:.3f}", flush=True)


def host(sizes, recipes):
    """At sizes so small that only the host's time counts."""
    with torch.autograd.set_multithreading_enabled(False):
        modules(TINY, recipes, calls=100)


def layer_steps(sizes, recipes, normalization, activation):
    """Each recipe has a layer of its own, since a change of recipe restarts delayed scaling."""
    build = functools.partial(
        te.TransformerLayer,
        sizes.hidden,
        sizes.ffn,
        sizes.heads,
        sizes.key_heads,
        hidden_dropout=0,
        attention_dropout=0,
        normalization=normalization,
        activation=activation,
        bias=normalization == "LayerNorm",
        **TE_OPTIONS,
    )
    shape = sizes.sequence, sizes.batch, sizes.hidden
    return {name or "bf16": stepper(build(), shape, name) for name in (None, *recipes)}


def layer(sizes, recipes):
    for kind in itertools.product(("RMSNorm", "LayerNorm"), ("swiglu", "gelu")):
        times = milliseconds(layer_steps(sizes, recipes, *kind))
        for name, ms in times.items():
            speed = f"{ms:.2f} ms, {times['bf16'] / ms:.2f} of bf16's speed"
            print(f"TransformerLayer, {', '.join(kind)}, {name}: {speed}", flush=True)


def profile(sizes, recipes):
    """The kernels of one step of the default layer."""
    for name, step in layer_steps(sizes, recipes[:1], "LayerNorm", "gelu").items():
        milliseconds({name: step}, rounds=1)
        with torch.profiler.profile() as profiler:
            step()
            synchronize()
        order = "self_device_time_total" if DEVICE == "cuda" else "self_cpu_time_total"
        print(name, profiler.key_averages().table(sort_by=order, row_limit=40), sep="\n")


def main():
    sections = {section.__name__: section for section in (modules, layer, host, profile)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sections", nargs="*", default=["modules", "layer"])
    parser.add_argument("--sizes", choices=SIZES, default="default")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["fp8_delayed", "fp8"])
    given = parser.parse_args()
    if unknown := set(given.sections) - sections.keys():
        parser.error(f"no section is named {min(unknown)}")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch", torch.__version__)
    for name in given.sections:
        sections[name](SIZES[given.sizes], given.recipes)


if __name__ == "__main__":
    main()
