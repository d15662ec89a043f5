"""One Linear without bias, forward and backward, in eager, beside bf16 and torchao on a GPU.

python benchmarks/linear.py [speed] [peer] [crossover] [host] [memory]
"""

import statistics
import sys
import time

import torch

import blockscale as bs
from blockscale.nn.recipes import RECIPES

TOKENS, IN, OUT = 16384, 4096, 14336
OPTIONS = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}


def layers(features, recipes=RECIPES):
    ours = {name: bs.nn.Linear(*features, recipe=name, **OPTIONS) for name in recipes}
    return {"bf16": torch.nn.Linear(*features, **OPTIONS)} | ours


def stepper(layer, x, dy):
    parameters = x, *layer.parameters()
    return lambda: torch.autograd.grad(layer(x), parameters, dy)


def operands(tokens, features):
    x, dy = (torch.randn(tokens, n, device="cuda", dtype=torch.bfloat16) for n in features)
    return x.requires_grad_(), dy


def milliseconds(candidates, tokens, features, rounds=7, calls=10, make=stepper):
    """Medians of wall time. The candidates take turns, as a GPU's clock follows its heat."""
    x, dy = operands(tokens, features)
    steps = {name: make(layer, x, dy) for name, layer in candidates.items()}
    times = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            step()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e3)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def compare(candidates):
    x, dy = operands(TOKENS, (IN, OUT))
    for name, layer in candidates.items():
        next(layer.parameters()).data.copy_(candidates["bf16"].weight)
        stepper(layer, x, dy)()  # gives delayed scaling its first maxima
        for ours, plain in zip(
            *(stepper(own, x, dy)() for own in (layer, candidates["bf16"])), strict=True
        ):
            assert (ours - plain).norm() < (0.3 if "fp4" in name else 0.08) * plain.norm(), name
    times = milliseconds(candidates, TOKENS, (IN, OUT))
    for name, own in times.items():
        print(f"{name}: {own:.2f} ms, {times['bf16'] / own:.2f} of bf16's speed", flush=True)


def peers():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    found = {}
    for recipe in ("tensorwise", "rowwise"):
        config = Float8LinearConfig.from_recipe_name(recipe)
        layer = convert_to_float8_training(torch.nn.Linear(IN, OUT, **OPTIONS), config=config)
        found |= {f"torchao {recipe}": layer, f"torchao {recipe}, compiled": torch.compile(layer)}
    return found


def speed():
    compare(layers((IN, OUT)) | (peers() if "peer" in sys.argv else {}))


def captured(layer, x, dy):
    step, graph = stepper(layer, x, dy), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.autograd.set_multithreading_enabled(False)
def crossover():
    """Backward stays on this thread. `host` shows what handing it to another costs."""
    native = "fp8", "fp8_delayed", "fp8_row", "fp8_block"
    sizes = [(tokens, IN, OUT) for tokens in (256, 512, 1024, 2048, 4096)]
    sizes += [(TOKENS, n, n) for n in (1024, 1536, 2048, 3072, 4096)]
    for tokens, *features in sizes:
        for mode, make in (("eager", stepper), ("graph", captured)):
            times = milliseconds(layers(features, native), tokens, features, 3, 20, make)
            ratios = ", ".join(f"{name} {times['bf16'] / times[name]:.2f}" for name in native)
            print(
                f"{tokens} x {features}, {mode}: bf16 {times['bf16']:.3f} ms; {ratios}", flush=True
            )


def host():
    candidates, sizes = layers((128, 128)), (128, (128, 128))
    columns = {"step": milliseconds(candidates, *sizes, 3, 30)}
    with torch.autograd.set_multithreading_enabled(False):
        columns["step on one thread"] = milliseconds(candidates, *sizes, 5, 100)
    with torch.no_grad():
        columns["inference"] = milliseconds(
            candidates, *sizes, 5, 100, lambda f, x, _: lambda: f(x)
        )
    for name in candidates:
        print(
            name, *(f"{key} {own[name] * 1e3:.0f} us;" for key, own in columns.items()), flush=True
        )


def memory():
    x = operands(TOKENS, (IN, OUT))[0]
    for name, layer in layers((IN, OUT)).items():
        saved = []

        def note(tensor, saved=saved):
            saved.append(tensor)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer(x.detach())
        print(f"{name}: saves {sum(t.nbytes for t in saved) / x.nbytes:.3f} of the input's bytes")


if __name__ == "__main__":
    for measure in (speed, crossover, host, memory):
        if measure.__name__ in sys.argv or len(sys.argv) == 1:
            measure()
